import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxacts
import jaxacts.nnx
from jaxacts import penalties
from tests.reference import FIGURE_4, PARTITION_2


def test_jumps_equal_the_discontinuities_of_mrelu():
    sides = [jaxacts.mrelu(PARTITION_2 + offset, FIGURE_4) for offset in (-1e-5, 0)]
    assert penalties.jumps(FIGURE_4) == pytest.approx(np.abs(sides[1] - sides[0]).sum(), 1e-4)


def test_layers_are_summed_and_channels_are_averaged():
    tree = {
        "a": {"activation_slopes": np.stack([FIGURE_4, np.ones(8)]), "kernel": np.eye(3)},
        "c": {"activation_joined_slopes": np.array([0.0, 7])},
        "b": {
            "activation_calibrated_slopes": np.array([1.0, 3]),
            "activation_breakpoints": np.array([-5.0]),
        },
    }
    assert penalties.total_variation(tree) == pytest.approx(1.8 / 2 + 2 + 7)
    assert penalties.jumps(tree) == pytest.approx(4.6 / 2 + 10)
    assert penalties.jumps({"c": tree["c"]}) == 0


def test_jumps_accepts_an_nnx_state():
    state = nnx.state(jaxacts.nnx.MReLU(breakpoints=(2.0,), like=jnp.sign, calibrated=True))
    step = float(jnp.abs(jnp.diff(state["activation_calibrated_slopes"][...]))[0])
    assert penalties.jumps(state) == pytest.approx(2 * step)


def test_total_variation_has_zero_gradient_between_equal_slopes():
    assert jax.grad(penalties.total_variation)(jnp.array([0.0, 0, 1, 1])).tolist() == [0, -1, 1, 0]


def test_invalid_arguments_are_rejected():
    with pytest.raises(ValueError, match="5 slopes need 4 breakpoints, got 7"):
        penalties.jumps(jnp.ones(5))
    with pytest.raises(ValueError, match="activation_slopes"):
        penalties.total_variation({"kernel": jnp.ones(3)})


@pytest.mark.parametrize("get_tree", [lambda model: model, nnx.state])
def test_jumps_use_the_breakpoints_of_each_nnx_layer(get_tree):
    def create_layer(**options):
        return jaxacts.nnx.MReLU(slope_init=lambda key, shape, dtype: jnp.arange(8.0), **options)

    model = nnx.Sequential(
        create_layer(),
        jaxacts.nnx.Bipolar(create_layer(breakpoints=jaxacts.PARTITIONS[1])),
        create_layer(breakpoints=jaxacts.PARTITIONS[3], calibrated=True),
    )
    # Adjacent slopes differ by 1, so each layer adds the sum of its |breakpoints|.
    assert jax.jit(penalties.jumps)(get_tree(model)) == 22 + 50 + 12


def test_the_argument_does_not_override_the_breakpoints_of_an_nnx_layer():
    layer = jaxacts.nnx.MReLU(slope_init=lambda key, shape, dtype: jnp.arange(8.0))
    assert penalties.jumps(layer, jaxacts.PARTITIONS[1]) == 22


def test_jumps_reject_unsorted_breakpoints_or_give_nan_if_traced():
    slopes, breakpoints = jnp.arange(3.0), jnp.array([1.0, -1])
    with pytest.raises(ValueError, match="increasing"):
        penalties.jumps(slopes, breakpoints)
    assert jnp.isnan(jax.jit(penalties.jumps)(slopes, breakpoints))


def test_slope_penalties_accept_a_spline():
    params = {"act": {"activation_coefficients": np.float32([0, 0, 1, 3, 3])}}
    assert (penalties.total_variation(params), penalties.jumps(params)) == (1 + 1 + 2, 0)
