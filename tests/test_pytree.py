"""`create_activation`. `test_contract.py` compares every activation with its Flax layers."""

import equinox as eqx
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

from jaxacts import PARTITIONS, calibration, create_activation, optim, penalties, plots
from tests import reference
from tests.reference import assert_close, normal

KEY = jax.random.key(0)
WEIGHT_DECAY = optax.add_decayed_weights(0.1, optim.decay_mask)
X = normal((32, 4), scale=3)


class Model(eqx.Module):
    linear: eqx.nn.Linear
    activation: object
    output_function: object = jnp.negative  # A leaf that is not an array.

    def __call__(self, x):
        return self.output_function(self.activation(jax.vmap(self.linear)(x)))


def create_model(text):
    return Model(eqx.nn.Linear(4, 4, key=KEY), create_activation(text, num_channels=4))


@pytest.mark.parametrize(
    ("text", "num_channels", "expected_shapes"),
    [
        ("bipolar_elu", 4, []),
        ("bounded_relu:n=2", None, []),
        ("mrelu:partition=4", None, [(5,)]),
        ("mrelu:calibrated=true", 4, [(4, 8)]),
        ("mrelu:per_channel=false", 4, [(8,)]),
        ("pwlu:per_channel=true", 4, [(4, 2), (4, 17), (4, 2)]),
    ],
)
def test_leaves_are_the_trainable_parameters(text, num_channels, expected_shapes):
    activation = create_activation(text, num_channels=num_channels)
    assert [leaf.shape for leaf in jax.tree.leaves(activation)] == expected_shapes
    assert jax.jit(activation)(X).shape == X.shape


def test_options_are_applied():
    activation = create_activation("bipolar_prelu:start=2:axis=0:layout=halves", num_channels=2)
    assert activation([[1.0, -1, 3], [1, -1, 3]]).tolist() == [[2, -1, 6], [1, -2, 3]]
    activation = create_activation("mrelu:like=relu:forward_mode=true:param_dtype=bfloat16")
    assert activation.parameters["activation_slopes"].dtype == jnp.bfloat16
    np.testing.assert_array_equal(jax.jvp(activation, (X,), (X,))[1], np.maximum(X, 0))


def test_stacked_activations_work_under_jit_vmap_and_grad():
    stack = jax.tree.map(
        lambda *leaves: jnp.stack(leaves), *(create_activation(f"mrelu:start={k}") for k in (1, 2))
    )
    compute_loss = jax.value_and_grad(lambda activation: activation(X).sum())
    losses, gradients = jax.jit(jax.vmap(compute_loss))(stack)
    assert_close(losses, [X.sum(), 2 * X.sum()])
    expected = reference.piecewise(X, np.ones(8))[2]
    assert_close(gradients.parameters["activation_slopes"], [expected] * 2)
    with pytest.raises(ValueError, match=r"got shape \(2, 8\).*jax\.vmap"):
        stack(X[:, :2])


def test_rrelu_samples_only_with_a_key():
    activation, x = create_activation("rrelu"), -np.ones(9, np.float32)
    assert np.unique(activation(x, key=KEY)).size == 9
    assert_close(activation(x), x * 11 / 48)
    assert_close(activation(x, key=KEY, deterministic=True), x * 11 / 48)
    with pytest.raises(ValueError, match="requires a random key"):
        create_activation("rrelu:deterministic=false")(x)


@pytest.mark.parametrize(
    ("optimizer", "expected_changes"),
    [
        (optim.train_only(optax.rmsprop(0.01)), [False, True]),
        (optim.freeze(optax.rmsprop(0.01)), [True, False]),
        (optim.scale(optax.chain(WEIGHT_DECAY, optax.sgd(0.01)), 2), [True, True]),
    ],
)
def test_equinox_module_trains_with_the_optim_transformations(optimizer, expected_changes):
    def compute_loss(model):
        return jnp.square(model(X)).mean()

    @eqx.filter_jit
    def train_step(model):
        params = eqx.filter(model, eqx.is_array)
        gradients = eqx.filter_grad(compute_loss)(model)
        updates, _ = optimizer.update(gradients, optimizer.init(params), params)
        return eqx.apply_updates(model, updates)

    model = create_model("bipolar_mrelu")
    trained = train_step(model)
    assert compute_loss(trained) < compute_loss(model)
    changes = [
        not eqx.tree_equal(getattr(model, name), getattr(trained, name))
        for name in ("linear", "activation")
    ]
    assert changes == expected_changes


def test_penalties_use_the_breakpoints_of_each_activation():
    texts = "mrelu", "bipolar_mrelu:partition=1", "mrelu:partition=3:calibrated=true"
    tree = {
        f"block/{text}": create_activation(text) for text in (*texts, "continuous_mrelu", "elu")
    }
    tree = jax.tree.map(lambda _: jnp.arange(8.0), tree)
    # Adjacent slopes differ by 1, so each MReLU adds the sum of its |breakpoints|.
    assert jax.jit(penalties.jumps)(tree, PARTITIONS[6]) == 22 + 50 + 12
    assert penalties.total_variation(tree) == 4 * 7


def test_plot_draws_each_channel_and_their_mean():
    activation = create_activation("prelu", num_channels=3)
    activation = jax.tree.map(lambda _: jnp.array([[0.0], [1], [5]]), activation)
    lines = plots.activation(activation, ax=plt.Figure().subplots()).lines
    assert [line.get_ydata()[0] for line in lines[:4]] == [0, -4, -20, -8]


def test_plot_draws_a_bipolar_activation_along_any_axis():
    activation = create_activation("bipolar_relu:axis=0")
    even, odd = plots.activation(activation, ax=plt.Figure().subplots()).lines[:2]
    assert_close(even.get_ydata(), np.maximum(even.get_xdata(), 0))
    assert_close(odd.get_ydata(), np.minimum(odd.get_xdata(), 0))


@pytest.mark.parametrize("text", ["bipolar_relu", "bipolar_mrelu:like=relu"])
def test_equinox_module_is_observed(text):
    model = create_model(text)
    observation = calibration.observe(model, [X])["activation"]
    inputs = np.asarray(jax.vmap(model.linear)(X)) * [1, -1, 1, -1]
    assert observation.inputs.mean == pytest.approx(float(inputs.mean()), 1e-4)
    assert observation.output_mean == pytest.approx(-float(model(X).mean()), 1e-4)
    assert (observation.curves(np.array([-1, 2])) == [0, 2]).all()


def test_calibrate_sets_pwlu_bounds_and_rejects_static_breakpoints():
    model = create_model("pwlu")
    calibrated = calibration.calibrate(model, [X / 10])
    assert np.abs(calibrated.activation.parameters["activation_bounds"]).max() < 2
    assert_close(calibrated(X), model(X))
    with pytest.raises(ValueError, match="breakpoints of a pytree are static"):
        calibration.calibrate(create_model("mrelu:calibrated=true"), [X])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mrleu", "Did you mean 'mrelu'"),
        ("mrelu:per_channel=true", "requires num_channels"),
        ("mrelu:breakpoints=1/0", "increasing"),
        ("bipolar_elu:layout=odd", "layout must be"),
        ("bounded_relu:n=0", "must be positive"),
        ("rrelu:lower=1:upper=0", "lower=1 and upper=0"),
        ("pwlu:start=1", "no slopes"),
        ("mrelu:like=brelu", "elementwise"),
    ],
)
def test_invalid_activation_string_is_rejected(text, message):
    with pytest.raises(ValueError, match=message):
        create_activation(text)


def test_calibrated_spline_does_not_load_into_an_uncalibrated_one(tmp_path):
    calibrated = create_activation("spline:calibrated=true")
    eqx.tree_serialise_leaves(tmp_path / "saved.eqx", calibrated)
    with pytest.raises(RuntimeError, match="changed shape"):
        eqx.tree_deserialise_leaves(tmp_path / "saved.eqx", create_activation("spline"))
