"""`min_slope` and `max_slope` hold for any parameters, and do not prevent learning."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxacts
import jaxacts.nnx
from jaxacts import catalog, linen
from tests.reference import assert_close, finite_differences, normal

CHANNEL_COUNT = 32
# Each channel has another random function, with parameters from 0.01 to 1e6.
MAGNITUDES = np.geomspace(1e-2, 1e6, CHANNEL_COUNT, dtype=np.float32)[:, None]
POINTS = np.float32(
    np.r_[-1e3, -40, np.linspace(-9, 0, 1800)[:-1], np.linspace(2e-6, 9, 1800), 40, 1e3]
)


def randomize(activation):
    return jax.tree.map(lambda p: MAGNITUDES * normal(p.shape), activation)


@pytest.mark.parametrize(
    ("text", "lower", "upper"),
    [
        ("continuous_mrelu", 0, 1),
        ("continuous_mrelu", 0.5, None),
        ("continuous_mrelu", None, -1),
        ("corrected:base=relu", 0, 1),
        ("corrected:base=sin:breakpoints=-1/0.5", -1, 1),
        ("spline:base=relu", 0, 1),
        ("spline:base=relu:degree=1:bounds=-1/2.3", 0, 1),
        ("spline:base=identity:degree=5", 0.1, 1),
        ("spline:base=tanh:degree=1", 0, 1),
        ("spline:base=tanh:knots=4:bounds=-30/50:degree=2", None, 1),
        ("spline:base=gaussian:bounds=-500/500:knots=2:degree=1", -1, None),
        ("spline:base=relu:degree=1:bounds=-2/2.00001", 0, 1),
        ("spline:base=abs", -1, 1),
        ("spline:base=gelu:degree=1:knots=5", -0.2, 1.2),
        ("bipolar_spline:base=elu", 0, None),
    ],
)
def test_limits_hold_for_any_parameters(text, lower, upper):
    limits = {"min_slope": lower, "max_slope": upper}
    text += "".join(f":{key}={value}" for key, value in limits.items() if value is not None)
    activation = randomize(jaxacts.create_activation(text, num_channels=CHANNEL_COUNT))
    x = np.tile(POINTS[:, None], CHANNEL_COUNT)
    slopes = np.asarray(jax.jit(jax.grad(lambda x: activation(x).sum()))(x))
    # With one limit, a slope is a difference of values as large as the parameters.
    tolerance = 2e-5 * (1 if None not in limits.values() else np.maximum(1, abs(slopes).max(0)))
    assert lower is None or (slopes >= lower - tolerance).all()
    assert upper is None or (slopes <= upper + tolerance).all()
    initial = jax.grad(lambda x: jaxacts.create_activation(text)(x).sum())(x)
    assert abs(slopes - initial).max() > 0.2
    with jax.enable_x64():
        quotients = np.diff(activation(np.float64(x)), axis=0) / np.diff(np.float64(x), axis=0)
    assert lower is None or (quotients >= lower - tolerance).all()
    assert upper is None or (quotients <= upper + tolerance).all()


@pytest.mark.parametrize(
    "text", ["continuous_mrelu:like=relu", "spline:base=relu:knots=9", "corrected:base=relu"]
)
@pytest.mark.parametrize("optimizer", [optax.sgd(0.05), optax.adam(0.01)], ids=["sgd", "adam"])
def test_slopes_initialized_on_a_limit_learn(text, optimizer):
    initial = jaxacts.create_activation(f"{text}:min_slope=0:max_slope=1")
    x = np.linspace(-3, 3, 64, dtype=np.float32)
    assert_close(initial(x), np.maximum(x, 0))

    def compute_loss(activation):
        return jnp.square(activation(x) - activation(0.0) - x / 2).mean()

    def take_step(carry, _):
        updates, state = optimizer.update(jax.grad(compute_loss)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    with jax.numpy_dtype_promotion("standard"):  # For Optax.
        (trained, _), _ = jax.lax.scan(take_step, (initial, optimizer.init(initial)), length=600)
    assert compute_loss(trained) < 0.3 * compute_loss(initial)


def test_parameters_within_the_limits_are_unchanged_and_others_are_reflected():
    x, limits = np.float32([-1, 1, 3]), {"min_slope": 0, "max_slope": 1}
    actual = jaxacts.continuous_mrelu(x, [-0.25, 0.5, 1.25], [0, 2], **limits)
    assert_close(actual, [-0.25, 0.5, 1.75])
    coefficients = normal(20, scale=0.01)
    free = jaxacts.spline(POINTS, coefficients, base=None)
    assert_close(jaxacts.spline(POINTS, coefficients, base=None, min_slope=-9, max_slope=9), free)


def test_gradient_beyond_the_limits_matches_finite_differences():
    with jax.enable_x64():
        x, coefficients = np.linspace(-4, 4, 30), normal(10, scale=3, dtype=np.float64)
        options = {"base": jax.nn.relu, "min_slope": 0, "max_slope": 1}
        compute_loss = jax.jit(lambda c: jnp.sin(jaxacts.spline(x, c, **options)).sum())
        expected = finite_differences(compute_loss, coefficients)
        assert_close(jax.grad(compute_loss)(coefficients), expected)


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [0.3, 0.5]), ({"start": 2}, [0.5, 0.5]), ({"like": "relu"}, [0.3, 0.5])],
)
def test_initial_slopes_are_clipped_to_the_limits(options, expected):
    function = catalog.function("continuous_mrelu", min_slope=0.3, max_slope=0.5, **options)
    assert_close(function(np.float32([-1, 1])) * np.float32([-1, 1]), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("spline:min_slope=0", "min_slope=0.0 .* base=gelu ranges from -0.129 to 1.129"),
        ("spline:base=silu:max_slope=1", "max_slope=1.0 .* base=silu"),
        ("corrected:base=sin:min_slope=0", "base=sin ranges from -1 to 1"),
        ("spline:base=tanh:min_slope=0.1", "base=tanh ranges from 0 to 1"),
        ("spline:base=squared_relu:max_slope=100", "base=squared_relu"),
        ("continuous_mrelu:min_slope=1:max_slope=0", "min_slope=1.0 and max_slope=0.0"),
        ("continuous_mrelu:max_slope=1:input_scale=2", "max_slope=1.0 .* input_scale=2"),
        ("continuous_mrelu:min_slope=0:learn_scale=true", "min_slope=0.0 .* learn_scale=true"),
        ("mrelu:min_slope=0", "mrelu has no option 'min_slope'"),
    ],
)
def test_limits_that_cannot_hold_are_rejected(text, message):
    with pytest.raises(ValueError, match=message):
        jaxacts.create_activation(text)


def test_base_with_a_jump_is_rejected():
    with pytest.raises(ValueError, match=r"max_slope=1\.0 .* base=sign"):
        linen.Spline(jnp.sign, max_slope=1)


def test_limits_hold_where_the_samples_of_the_base_would_alias():
    x, limits = np.linspace(-9, 9, 200, dtype=np.float32), {"min_slope": -1, "max_slope": 1}
    function = partial(jaxacts.spline, bounds=(-9502, 9502), base=jnp.sin, **limits)
    assert abs(jax.grad(lambda x: function(x, normal(51, scale=100)).sum())(x)).max() < 1.0001


@pytest.mark.parametrize("library", [linen, jaxacts.nnx])
def test_scaled_layer_rejects_limits_that_it_would_multiply(library):
    with pytest.raises(ValueError, match=r"max_slope=1\.0 .* input_scale=10"):
        library.Scaled(library.Bipolar(library.Spline(jnp.tanh, max_slope=1)), 10)
