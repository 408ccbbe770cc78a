import jax
import numpy as np
import pytest

from jaxacts import catalog
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.training import Activation
from jaxacts.experiments.training.runs.display import describe_activations
from tests.experiments.training.small import create_small_trainer


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mrelu:lr_scal=2", "Did you mean 'lr_scale'"),
        ("relu:lr_scale=2", "no parameters to which lr_scale applies"),
        ("continuous_mrelu:jumps=1", "no parameters to which jumps applies"),
        ("mrelu:jumps=true", "jumps must be a finite number"),
        ("mrelu:total_variation=nan", "total_variation must be a finite number"),
        ("sin:input_scale=2:lr_scale=2", "no parameters to which lr_scale applies"),
        ("mrelu:roughness=1", "no parameters to which roughness applies"),
        ("relu:calibrated=true", "no option 'calibrated'"),
        ("mrelu:calibrated=1", "true or false"),
        ("mrelu:axis=0:per_channel=true", "axis 0 is the batch"),
        ("brelu:axis_name=model", "the trainer shards"),
    ],
)
def test_parse_rejects_invalid_or_inapplicable_option(text, message):
    with pytest.raises(UserError, match=message):
        Activation.parse(text)


def test_penalty_is_weighted_sum_at_layer_breakpoints():
    activation = Activation.parse("bipolar_mrelu:breakpoints=0/3:jumps=2:total_variation=10")
    params = {"act": {"activation_slopes": np.float32([0, 1, 0.5])}}
    assert activation.compute_penalty(params) == pytest.approx(2 * 0.5 * 3 + 10 * 1.5)


def test_penalty_regularizes_slopes_and_is_excluded_from_reported_loss():
    state, history = create_small_trainer("mrelu:total_variation=100:lr_scale=5").fit()
    # The initial slopes have a range of 0.75.
    assert np.ptp(state.variables["params"]["MReLU_0"]["activation_slopes"]) < 0.4
    assert history[0].train_loss < 2


def test_calibration_uses_training_mode_inputs():
    # With raw pixels, the layer's inputs are standard normal only under training batch statistics.
    trainer = create_small_trainer("mrelu:calibrated=true", device_count=8, pixels="raw")
    initial_params = jax.device_get(trainer.start().variables["params"]["MReLU_0"])
    octiles = [-1.15, -0.67, -0.32, 0, 0.32, 0.67, 1.15]
    np.testing.assert_allclose(initial_params["activation_breakpoints"], octiles, atol=0.1)
    final_params = trainer.fit().state.variables["params"]["MReLU_0"]
    np.testing.assert_array_equal(
        final_params["activation_breakpoints"], initial_params["activation_breakpoints"]
    )


@pytest.mark.slow
@pytest.mark.parametrize("text", [*catalog.NAMES, "bipolar_rrelu", "pwlu:calibrated=true"])
def test_training_reduces_loss_for_every_activation(text):
    history = create_small_trainer(text).fit().history
    assert history[-1].train_loss < history[0].train_loss


def test_per_channel_slopes_are_displayed_as_channel_mean():
    params = {"act1": {"activation_slopes": np.float32([[0, 1], [1, 2]])}, "conv": {"bias": 0}}
    assert describe_activations(Activation.parse("mrelu:breakpoints=0"), {"params": params}) == [
        "Learned slopes around 0 (the mean over channels):",
        "  act1   0.500   1.500",
    ]


def test_spline_and_limited_slopes_are_displayed_as_the_function_that_they_define():
    variables = {"params": {"act": {"activation_coefficients": np.float32([0, 8])}}}
    activation = Activation.parse("spline:base=identity:knots=2:degree=1:bounds=-4/4")
    heading, row = describe_activations(activation, variables)
    assert heading == "Learned function at 9 uniformly spaced points between its bounds, -4 and 4:"
    assert list(map(float, row.split()[1:])) == list(range(-4, 14, 2))
    variables = {"params": {"act": {"activation_joined_slopes": np.float32([-0.25, 1])}}}
    activation = Activation.parse("continuous_mrelu:breakpoints=0:min_slope=0")
    assert describe_activations(activation, variables)[1] == "  act   0.250   1.000"


def test_roughness_and_learning_rate_scale_apply_to_a_scaled_spline():
    activation = Activation.parse("bipolar_spline:learn_scale=true:roughness=2:lr_scale=3")
    params = {"act": {"activation_coefficients": np.float32([0, 1, 0])}}
    assert (activation.compute_penalty(params), activation.lr_scale) == (2 * 4, 3)
    assert Activation.parse("tanh:learn_scale=true").is_learnable
