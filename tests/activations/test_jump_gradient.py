import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxacts import catalog, create_activation, linen, mrelu, nnx, use_reference_implementation
from tests.reference import FIGURE_4, PARTITION_2, assert_close, normal

FIXED, RELATIVE = "jump_half_width", "jump_relative_half_width"
STEP = 2.0**-12
# Every breakpoint and window edge in these tests is a multiple of 1/16, and so in this grid.
GRID = np.arange(-160, 160, dtype=np.float32) / 16
SLOPES = np.float32(FIGURE_4)


def evaluate_smoothed(x, slopes, breakpoints, options):
    """MReLU in float64, with each step replaced by its convolution with the box kernel."""
    x, slopes, breakpoints = (np.asarray(a, np.float64) for a in (x, slopes, breakpoints))
    y = slopes[np.searchsorted(breakpoints, x, side="right")] * x
    for index, center in enumerate(breakpoints):
        gaps = [abs(other - center) for other in breakpoints if other != center]
        half_width = options.get(FIXED) or options[RELATIVE] * min(gaps, default=1e30)
        jump = slopes[index + 1] * center - slopes[index] * center
        y += jump * (np.clip((x - center + half_width) / (2 * half_width), 0, 1) - (x >= center))
    return y


def differentiate_smoothed(x, slopes=SLOPES, breakpoints=PARTITION_2, **options):
    """The forward difference, which is exact for a function that is linear on [x, x + STEP]."""
    x = np.asarray(x, np.float64)
    evaluate = partial(evaluate_smoothed, slopes=slopes, breakpoints=breakpoints, options=options)
    return (evaluate(x + STEP) - evaluate(x)) / STEP


def compile_quickly(function):
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


def compute_vjp(x, slopes, breakpoints=PARTITION_2, **options):
    y, pullback = jax.vjp(lambda x, k: mrelu(x, k, breakpoints, **options), x, slopes)
    return y, *pullback(jnp.ones_like(y))


@pytest.mark.parametrize(
    ("options", "dtype", "tolerance"),
    [({FIXED: 1.5}, jnp.float32, 1e-6), ({RELATIVE: 0.25}, jnp.bfloat16, 2**-8)],
)
def test_only_the_input_gradient_changes(options, dtype, tolerance):
    x, slopes = np.stack([GRID] * 3).astype(dtype), normal((3, 8))
    compute_both = jax.jit(lambda *args: [compute_vjp(*args, axis=0, **o) for o in (options, {})])
    (y, dx, dslopes), (default_y, _, default_dslopes) = compute_both(x, slopes)
    np.testing.assert_array_equal(y, default_y, strict=True)
    np.testing.assert_array_equal(dslopes, default_dslopes, strict=True)
    assert dx.dtype == dtype
    assert_close(dx, [differentiate_smoothed(GRID, k, **options) for k in slopes], tolerance)


@compile_quickly
def compute_traced_gradients(slopes, breakpoints):
    x = np.stack([GRID] * 2, -1)
    return [compute_vjp(x, slopes, breakpoints, **o)[1] for o in ({FIXED: 0.75}, {RELATIVE: 1.25})]


@given(st.lists(st.integers(-8, 8), min_size=8, max_size=8), st.integers(0, 2**16))
def test_traced_per_channel_breakpoints_match_finite_differences(integers, seed):
    slopes, breakpoints = normal((2, 5), seed), np.sort(np.float32(integers).reshape(2, 4)) / 4
    gradients = compute_traced_gradients(slopes, breakpoints)
    for actual, options in zip(gradients, ({FIXED: 0.75}, {RELATIVE: 1.25}), strict=True):
        rows = zip(slopes, breakpoints, strict=True)
        assert_close(actual.T, [differentiate_smoothed(GRID, *row, **options) for row in rows])


def test_unsorted_traced_breakpoints_give_nan_in_their_channel():
    breakpoints = np.float32([[0, 1, 2, 3], [0, 2, 1, 3]])
    for gradient in compute_traced_gradients(normal((2, 5)), breakpoints):
        assert np.isfinite(gradient[:, 0]).all()
        assert np.isnan(gradient[:, 1]).all()


@pytest.mark.parametrize("breakpoints", [np.float32([2]), np.arange(-35, 35, dtype=np.float32) / 4])
def test_single_breakpoint_and_binary_search(breakpoints):
    slopes = normal(breakpoints.size + 1)
    x = np.float32([-np.inf, *GRID, np.inf])
    compute = compile_quickly(lambda x, k: compute_vjp(x, k, breakpoints, jump_half_width=0.5)[1])
    expected = differentiate_smoothed(GRID, slopes, breakpoints, jump_half_width=0.5)
    assert_close(compute(x, slopes), [slopes[0], *expected, slopes[-1]])


def test_forward_mode_vmap_and_reference_implementation():
    slopes = normal((2, 8))

    def compute_tangent(slopes, **options):
        function = partial(mrelu, slopes=slopes, jump_half_width=0.5, **options)
        return jax.jvp(function, (GRID,), (np.ones_like(GRID),))[1]

    expected = [differentiate_smoothed(GRID, row, jump_half_width=0.5) for row in slopes]
    compute_tangents = compile_quickly(jax.vmap(partial(compute_tangent, forward_mode=True)))
    assert_close(compute_tangents(slopes), expected)
    with pytest.raises(TypeError, match="requires forward_mode=True"):
        jax.jit(compute_tangent).lower(SLOPES)
    with use_reference_implementation():
        traced = compile_quickly(partial(compute_vjp, jump_half_width=0.5)).trace(GRID, slopes[0])
    assert "by_interval" not in str(traced.jaxpr)
    assert_close(traced.lower().compile()(GRID, slopes[0])[1], expected[0])


@pytest.mark.parametrize("forward_mode", [False, True])
def test_second_derivatives(forward_mode):
    x, options = np.float32(1.25), {FIXED: 0.5}

    def compute_loss(x, slopes):
        return mrelu(x, slopes, forward_mode=forward_mode, **options) ** 2 / 2

    (dxx, dxk), (dkx, _) = compile_quickly(jax.hessian(compute_loss, (0, 1)))(x, k := normal(8))
    y, dy_dk, is_selected = k[5] * x, np.eye(8)[5] * x, np.eye(8)[5]
    dy_dx = differentiate_smoothed(x, k, **options)
    # ∂f/∂x is linear in the slopes.
    mixed = np.array([differentiate_smoothed(x, row, **options) for row in np.eye(8)])
    assert_close(dxx, dy_dx**2)
    assert_close(dxk, dy_dx * dy_dk + y * mixed)
    assert_close(dkx, dy_dx * dy_dk + y * is_selected)


@pytest.mark.parametrize("options", [{FIXED: 0.5}, {RELATIVE: 0.25}])
def test_layers_and_activation_string(options):
    ((name, value),) = options.items()
    breakpoints, slopes = (-1.0, 2.0), np.float32([0.5, 2, -1])
    arguments = {"breakpoints": breakpoints, "slope_init": lambda *_: jnp.asarray(slopes)} | options
    layer = linen.MReLU(calibrated=True, **arguments)
    pytree = pickle.loads(pickle.dumps(create_activation(f"mrelu:breakpoints=-1/2:{name}={value}")))
    functions = [
        lambda x: layer.init_with_output(jax.random.key(0), x)[0],
        nnx.MReLU(**arguments),
        jax.tree.map(lambda _: slopes, pytree),
    ]
    compute = compile_quickly(lambda x: [jax.vjp(f, x)[1](jnp.ones_like(x))[0] for f in functions])
    assert_close(compute(GRID), [differentiate_smoothed(GRID, slopes, breakpoints, **options)] * 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(
            ({name: value}, f"{name} must be a static, positive and finite number")
            for name in (FIXED, RELATIVE)
            for value in (0, -1.0, np.nan, np.inf, True, "wide", [0.5, 1.0])
        ),
        ({FIXED: 1, RELATIVE: 1}, "not both"),
        ({RELATIVE: 1, "breakpoints": [1.0]}, "at least 2 breakpoints"),
        ({FIXED: 1, "breakpoints": np.arange(256)}, "2 to 256 intervals, got 257"),
    ],
)
def test_rejects_invalid_options(options, message):
    for create in (partial(mrelu, GRID, SLOPES), linen.MReLU, nnx.MReLU):
        with pytest.raises(ValueError, match=message):
            create(**options)


def test_rejects_traced_half_width():
    with pytest.raises(ValueError, match="jump_half_width must be a static"):
        jax.jit(mrelu)(GRID, SLOPES, jump_half_width=0.5)


@pytest.mark.parametrize("name", [FIXED, RELATIVE])
def test_continuous_layers_reject_the_options(name):
    for module in (linen, nnx):
        for create in (module.ContinuousMReLU, partial(module.Corrected, jax.nn.gelu)):
            with pytest.raises(TypeError, match=f"unexpected keyword argument '{name}'"):
                create(**{name: 0.5})
    for activation in ("continuous_mrelu", "corrected"):
        with pytest.raises(ValueError, match=f"has no option '{name}'"):
            catalog.linen_factory(activation, **{name: 0.5})
