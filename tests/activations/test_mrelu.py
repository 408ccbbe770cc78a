from functools import partial

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jax.test_util import check_grads

from jaxacts import PARTITIONS, mrelu, piecewise_linear
from tests import reference
from tests.reference import FIGURE_4, PARTITION_2, assert_close, normal

parametrize_forward_mode = pytest.mark.parametrize("forward_mode", [False, True])
RELU = np.repeat(np.float32([0, 1]), 4)


@partial(jax.jit, static_argnames=("axis", "forward_mode"))
def compute_value_and_gradients(
    x, slopes, breakpoints, intercepts=None, *, cotangent=None, **options
):
    def function(x, slopes, intercepts):
        if intercepts is None:
            return mrelu(x, slopes, breakpoints, **options)
        return piecewise_linear(x, slopes, intercepts, breakpoints, **options)

    y, pullback = jax.vjp(function, x, slopes, intercepts)
    return y, *pullback(jnp.ones_like(y) if cotangent is None else cotangent)


def assert_matches_reference(*args, tolerance=1e-5, forward_mode=False, **options):
    results = compute_value_and_gradients(*args, forward_mode=forward_mode, **options)
    for actual, expected in zip(results, reference.piecewise(*args, **options), strict=True):
        if actual is not None:
            assert_close(actual, expected, tolerance)
    return results


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True, with_device=True, without_device=True)
    def test_matches_the_example_in_the_paper(self):
        x = np.float32([-8, -7, -3, -2, -1, 0, 0.5, 1, 3, 7])
        expected = [-0.8, -1.75, -1.5, -1, -1, 0, 0.5, 0.5, 0.75, 0.7]
        assert_close(self.variant(mrelu)(x, FIGURE_4, PARTITIONS[2]), expected, 1e-7)


def test_partitions_match_the_paper():
    assert dict(PARTITIONS) == {
        1: (-15, -7, -3, 0, 3, 7, 15),
        2: (-7, -3, -1, 0, 1, 3, 7),
        3: (-3, -2, -1, 0, 1, 2, 3),
        4: (-15, -7, -3, 0),
        5: (-7, -3, -1, 0),
        6: (-3, -2, -1, 0),
    }


@pytest.mark.parametrize("count", [1, 2, 8, 65, 256])
@pytest.mark.parametrize("per_channel", ["", "k", "b", "kcb"])
def test_each_table_is_shared_or_per_channel(count, per_channel):
    def create_table(letter, length):
        return normal((5, length) if letter in per_channel else length, ord(letter), scale=2)

    x, g = normal((3, 5, 7), scale=3), normal((3, 5, 7), 1)
    tables = (
        create_table("k", count),
        np.sort(create_table("b", count - 1)),
        create_table("c", count),
    )
    assert_matches_reference(x, *tables, axis=1, cotangent=g)


@pytest.mark.parametrize(("rows", "count"), [(3, 8), (300, 8), (300, 40)])
def test_many_channels_on_each_side_of_the_implementation_thresholds(rows, count):
    x, breakpoints = normal((rows, 100), scale=3), np.sort(normal(count - 1, 1, scale=2))
    assert_matches_reference(x, normal((100, count), 2), breakpoints, normal(count, 3))


@pytest.mark.parametrize(
    ("shape", "axis"), [((), None), ((0,), None), ((4, 0), 0), ((0, 3), 0), ((2, 3, 1, 2, 5), -4)]
)
def test_any_shape(shape, axis):
    slopes = FIGURE_4 if axis is None else normal((shape[axis], 8))
    assert_matches_reference(normal(shape, scale=4), slopes, PARTITION_2, axis=axis or 0)


@parametrize_forward_mode
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [("float16", 1e-3), ("bfloat16", 8e-3), ("float32", 1e-6), ("float64", 1e-14)],
)
def test_output_has_the_input_dtype_and_gradients_the_argument_dtypes(
    dtype, tolerance, forward_mode
):
    with jax.enable_x64(dtype == "float64"):
        x = normal((33, 4), scale=4, dtype=jnp.dtype(dtype))
        slopes = normal((4, 8), dtype=np.float64 if dtype == "float64" else np.float32)
        for intercepts in (None, slopes[0]):
            y, dx, dslopes, _ = assert_matches_reference(
                x, slopes, PARTITION_2, intercepts, tolerance=tolerance, forward_mode=forward_mode
            )
            assert (y.dtype, dx.dtype, dslopes.dtype) == (x.dtype, x.dtype, slopes.dtype)
            assert_close(dslopes, reference.piecewise(x, slopes)[2], min(tolerance, 1e-6))


def test_bfloat16_inputs_are_compared_with_breakpoints_in_float32():
    x = jnp.array([1.0], jnp.bfloat16)  # 1.001 is 1.0 in bfloat16
    assert mrelu(x, [2.0, 3.0], [1.001]).tolist() == [2.0]


def test_integers_are_promoted_and_bfloat16_slopes_get_bfloat16_gradients():
    y = mrelu(np.uint8([1, 200]), FIGURE_4)
    assert (y.dtype, y.tolist()) == (np.float32, [0.5, 20.0])
    assert jax.grad(lambda k: mrelu(2.0, k))(jnp.ones(8, jnp.bfloat16)).dtype == jnp.bfloat16


@parametrize_forward_mode
def test_breakpoint_value_belongs_to_the_right_interval(forward_mode):
    x, slopes = np.float32([*PARTITION_2, -0.0]), np.arange(8, dtype=np.float32)
    y, dx, dslopes, _ = compute_value_and_gradients(
        x, slopes, PARTITION_2, forward_mode=forward_mode
    )
    assert y.tolist() == [-7, -6, -3, 0, 5, 18, 49, 0]
    assert dx.tolist() == [1, 2, 3, 4, 5, 6, 7, 4]
    assert dslopes.tolist() == [0, -7, -3, -1, 0, 1, 3, 7]


@parametrize_forward_mode
@pytest.mark.parametrize("count", [4, 100])
def test_infinities_and_nan(forward_mode, count):
    breakpoints = np.linspace(-1, 1, count - 1)
    run = partial(compute_value_and_gradients, breakpoints=breakpoints, forward_mode=forward_mode)
    zeros, inner = np.zeros(count, np.float32), [0.0] * (count - 2)

    y, dx, dslopes, _ = run(np.float32([-np.inf, np.inf]), zeros)
    assert (y.tolist(), dx.tolist()) == ([0, 0], [0, 0])
    assert dslopes.tolist() == [-np.inf, *inner, np.inf]
    assert run(np.float32([-np.inf, np.inf]), zeros - 2)[0].tolist() == [np.inf, -np.inf]

    y, _, dslopes, _ = run(np.float32([np.nan, -2]), zeros)
    np.testing.assert_array_equal(y, [np.nan, 0])
    np.testing.assert_array_equal(dslopes, [-2, *inner, np.nan])


def test_infinity_affects_only_one_column_of_jacfwd():
    jacobian = jax.jacfwd(partial(mrelu, forward_mode=True), 1)(np.float32([-np.inf, 2]), RELU)
    assert jacobian.tolist() == [[-np.inf, 0, 0, 0, 0, 0, 0, 0], [0, 0, 0, 0, 0, 2, 0, 0]]


def test_breakpoints_get_a_zero_gradient():
    gradient = jax.grad(lambda b: mrelu(normal(9), FIGURE_4, b).sum())(jnp.array(PARTITION_2))
    assert gradient.tolist() == [0] * 7


@parametrize_forward_mode
@pytest.mark.parametrize(
    "in_axes", [(1, None, None), (None, 0, None), (None, None, 0), (1, 0, 0)], ids=str
)
def test_vmap_inside_and_outside_grad(in_axes, forward_mode):
    stacked = normal((5, 3, 4), scale=3), normal((3, 4, 8), 1), np.sort(normal((3, 7), 2))
    first = stacked[0][:, 0], stacked[1][0], stacked[2][0]
    args = [
        single if axis is None else batch
        for single, batch, axis in zip(first, stacked, in_axes, strict=True)
    ]
    results = [
        reference.piecewise(
            *(a if axis is None else a.take(i, axis) for a, axis in zip(args, in_axes, strict=True))
        )
        for i in range(3)
    ]
    y, dx, dslopes, _ = map(np.stack, zip(*results, strict=True))

    inside = jax.vmap(partial(compute_value_and_gradients, forward_mode=forward_mode), in_axes)(
        *args
    )
    for actual, expected in zip(inside, (y, dx, dslopes), strict=False):
        assert_close(actual, expected)

    mapped = jax.vmap(partial(mrelu, forward_mode=forward_mode), in_axes)
    outside = jax.jit(jax.grad(lambda *a: mapped(*a).sum(), (0, 1)))(*args)
    assert_close(outside[0], dx.sum(0) if in_axes[0] is None else dx.swapaxes(0, 1))
    assert_close(outside[1], dslopes.sum(0) if in_axes[1] is None else dslopes)


@pytest.mark.parametrize(("forward_mode", "modes"), [(False, ["rev"]), (True, ["fwd", "rev"])])
def test_second_derivatives_match_finite_differences(forward_mode, modes):
    @jax.jit
    def function(x, slopes, intercepts):
        return jnp.sin(
            piecewise_linear(x, slopes, intercepts, (-1.0, 0.5), forward_mode=forward_mode)
        )

    with jax.enable_x64():
        args = [normal(shape, dtype=float, scale=2) for shape in ((5, 2), (2, 3), (3,))]
        check_grads(function, args, order=2, modes=modes, eps=1e-6)


@parametrize_forward_mode
def test_hessian(forward_mode):
    x = normal(9, scale=4)
    masks = np.searchsorted(PARTITION_2, x, side="right")[:, None] == np.arange(8)
    k = masks @ FIGURE_4

    def compute_loss(x, slopes):
        return (mrelu(x, slopes, forward_mode=forward_mode) ** 2).sum() / 2

    (xx, xk), (kx, kk) = jax.jit(jax.hessian(compute_loss, (0, 1)))(x, FIGURE_4)
    assert_close(xx, np.diag(k**2))
    assert_close(kk, np.diag(x**2 @ masks))
    assert_close(xk, (2 * k * x)[:, None] * masks)
    assert_close(kx.T, xk)


@parametrize_forward_mode
def test_traced_breakpoints_under_scan_and_checkpoint(forward_mode):
    x, breakpoints = normal(20, scale=3), np.sort(normal((2, 7), 1))

    def compute_loss(slopes):
        step = jax.checkpoint(lambda x, b: (mrelu(x, slopes, b, forward_mode=forward_mode), None))
        return jax.lax.scan(step, x, breakpoints)[0].sum()

    def compute_reference_loss(slopes):
        hidden = reference.piecewise(x, slopes, breakpoints[0])[0]
        return reference.piecewise(hidden, slopes, breakpoints[1])[0].sum()

    assert_close(
        jax.grad(compute_loss)(FIGURE_4),
        reference.finite_differences(compute_reference_loss, FIGURE_4),
    )


@pytest.mark.parametrize(
    "differentiate",
    [
        lambda f, x: jax.jvp(f, (x,), (x,)),
        lambda f, x: jax.jacfwd(f)(x),
        lambda f, x: jax.jit(jax.jacfwd(jax.vmap(f)))(x),
        lambda f, x: jax.linearize(f, x)[1](x),
    ],
    ids=["jvp", "jacfwd", "jit", "linearize"],
)
def test_the_forward_mode_error_names_the_keyword(differentiate):
    with pytest.raises(TypeError, match="requires forward_mode=True"):
        differentiate(lambda x: mrelu(x, FIGURE_4), jnp.ones(2))


def test_forward_over_reverse_mode_in_different_arguments():
    x = normal(9, scale=4)
    masks = np.searchsorted(PARTITION_2, x, side="right") == np.arange(8)[:, None]
    gradient = jax.grad(lambda x, slopes: mrelu(x, slopes).sum(), 1)
    assert_close(jax.jacfwd(gradient)(x, FIGURE_4), masks)


def test_matches_the_reference_with_jit_disabled():
    with jax.disable_jit():
        assert_matches_reference(normal(5, scale=4), FIGURE_4, PARTITION_2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"breakpoints": (1.0, 0.0)}, r"increasing order, got \[1.0, 0.0\]"),
        ({"breakpoints": np.array([[0, 1], [1, 0]])}, "increasing order"),
        ({"breakpoints": [0, np.inf]}, "finite"),
        ({"breakpoints": jnp.array([np.nan])}, "finite"),
        ({"breakpoints": 0.0}, r"breakpoints must have shape \(n,\)"),
        ({"slopes": np.ones(7)}, r"for 7 breakpoints\) must have shape \(8,\).*got \(7,\)"),
        ({"slopes": np.ones((2, 3, 8))}, r"got \(2, 3, 8\)"),
        ({"slopes": np.ones((1, 8))}, r"1 channels, but x of shape \(2, 3\) has 3"),
        ({"slopes": np.ones((3, 8)), "x": 1.0}, "scalar"),
        ({"axis": 2}, r"axis=2 is out of range .* expected -2 to 1"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    arguments = {"x": np.ones((2, 3)), "slopes": FIGURE_4} | arguments
    with pytest.raises(ValueError, match=message):
        mrelu(**arguments)
    with pytest.raises(ValueError, match=message):
        jax.jit(lambda: mrelu(**arguments))()


def test_complex_input_is_rejected():
    with pytest.raises(TypeError, match="x must be real"):
        mrelu(1j, FIGURE_4)


def generate_arrays(size):
    grid = st.integers(-8, 8).map(lambda i: i / 2)  # so that values often equal breakpoints
    any_float = st.floats(-100, 100, width=32).filter(lambda v: abs(v) > 1e-10)
    return arrays(np.float32, size, elements=grid | any_float)


@given(generate_arrays(24), generate_arrays(6), generate_arrays(5).map(np.sort))
def test_any_values_match_the_reference(x, slopes, breakpoints):
    y, dx, dslopes, _ = compute_value_and_gradients(x, slopes, breakpoints)
    expected = reference.piecewise(x, slopes, breakpoints)
    np.testing.assert_array_equal(y, expected[0].astype(np.float32))
    np.testing.assert_array_equal(dx, expected[1])
    np.testing.assert_allclose(dslopes, expected[2], atol=1e-6 * np.abs(x).sum())


@given(generate_arrays(24), generate_arrays(6), generate_arrays(5).map(np.sort))
def test_scaling_x_and_the_breakpoints_scales_the_output(x, slopes, breakpoints):
    scaled = mrelu(4 * x, slopes, 4 * breakpoints)
    np.testing.assert_array_equal(scaled, 4 * np.asarray(mrelu(x, slopes, breakpoints)))
