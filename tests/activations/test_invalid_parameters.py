"""Invalid traced parameters, which cannot raise, never give plausible numbers."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxacts
from jaxacts import linen

X = np.float32([-9, -0.5, 0, 0.5, 9])[:, None].repeat(2, 1)
# Each takes x and a table of n breakpoints.
FUNCTIONS = {
    "mrelu": lambda x, b: jaxacts.mrelu(x, np.ones(b.shape[-1] + 1), b),
    "piecewise_linear": lambda x, b: jaxacts.piecewise_linear(x, *np.ones((2, b.shape[-1] + 1)), b),
    "continuous_mrelu": lambda x, b: jaxacts.continuous_mrelu(x, np.ones(b.shape[-1] + 1), b),
    "pwlu": lambda x, b: jaxacts.pwlu(x, np.ones(3), np.ones(2), b[..., -2:]),
    "grelu": lambda x, b: jaxacts.grelu(x, np.ones(b.shape[-1]), b),
    "apl": lambda x, b: jaxacts.apl(x, np.ones(b.shape[-1]), b),
}


@pytest.mark.parametrize("count", [2, 70])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_invalid_breakpoints_give_nan_in_their_channel(name, count):
    function = jax.jit(FUNCTIONS[name])
    breakpoints = np.tile(np.linspace(-1, 1, count, dtype=np.float32), (2, 1))
    expected = np.asarray(function(X, breakpoints))
    assert np.isfinite(expected).all()
    for last_value in (np.nan, np.inf) if name in ("grelu", "apl") else (np.nan, np.inf, -5):
        breakpoints[1, -1] = last_value
        actual = np.asarray(function(X, breakpoints))
        np.testing.assert_array_equal(actual[:, 0], expected[:, 0])
        assert np.isnan(actual[:, 1]).all()


@pytest.mark.parametrize("context", [contextlib.nullcontext, jaxacts.use_reference_implementation])
def test_unsorted_breakpoints_give_nan_gradients(context):
    gradient = jax.grad(lambda *arguments: jaxacts.mrelu(*arguments).sum(), (0, 1))
    with context():
        gradients = jax.jit(gradient)(X, jnp.ones(3), (1.0, -1.0))
    assert all(np.isnan(values).all() for values in gradients)


def test_valid_traced_parameters_pass_nan_debugging():
    with jax.debug_nans(True), jax.disable_jit():
        gradient = jax.grad(lambda b: jaxacts.grelu(X, jnp.ones(2), b).sum())(jnp.array([-1.0, 1]))
        assert jaxacts.bounded_relu(9.0) == 6
    assert gradient.tolist() == [0, 0]


@pytest.mark.parametrize("count", [2, 5, 70])
def test_grelu_sorts_traced_endpoints(count):
    slopes, endpoints = np.random.default_rng(1).uniform(-2, 2, (2, count))
    endpoints[:2] = 1, -1
    x, ordered, left = np.linspace(-3, 3, 601), np.sort(endpoints), (count + 1) // 2
    # The integral of the slopes, from the left endpoint of the identity.
    knots = np.r_[-3, ordered, 3]
    heights = np.r_[0, np.cumsum(np.insert(slopes, left, 1) * np.diff(knots))]
    expected = np.interp(x, knots, heights - heights[left] + knots[left])
    np.testing.assert_allclose(jax.jit(jaxacts.grelu)(x, slopes, endpoints), expected, atol=1e-4)


@pytest.mark.parametrize("n", [np.nan, 0.0, -1.0])
def test_an_invalid_traced_bound_gives_nan(n):
    assert np.isnan(jax.jit(jaxacts.bounded_relu)(X, n)).all()


@pytest.mark.parametrize(
    ("layer", "name"),
    [
        (linen.MReLU(calibrated=True), "activation_breakpoints"),
        (linen.GReLU(), "activation_identity_start"),
        (linen.APL(), "activation_hinges"),
        (linen.PWLU(), "activation_bounds"),
    ],
)
def test_a_nan_breakpoint_in_a_layer_gives_nan(layer, name):
    params = layer.init(jax.random.key(0), X)["params"]
    params[name] = params[name].at[-1].set(np.nan)
    assert np.isnan(layer.apply({"params": params}, X)).all()
