"""The spline against SciPy's `BSpline`, and its smoothness, special values and errors."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet
from scipy.interpolate import BSpline

import jaxacts
import jaxacts.nnx
from jaxacts import catalog, linen, penalties
from tests.reference import assert_close, build_spline_basis, finite_differences, normal

BOUNDS = (-2.0, 3.0)
b_spline = partial(jaxacts.spline, bounds=BOUNDS, base=None)


def differentiate_forward(function):
    return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]


def differentiate_reverse(function):
    return jax.grad(lambda x: function(x).sum())


@pytest.mark.parametrize("degree", range(1, 6))
def test_values_between_the_bounds_are_the_base_plus_scipy_b_spline(degree):
    coefficients, x = normal(11 + degree - 1), np.linspace(*BOUNDS, 101, dtype=np.float32)
    knots = BOUNDS[0] + 0.5 * np.arange(-degree, 11 + degree)
    actual = jaxacts.spline(x, coefficients, BOUNDS, base=jnp.tanh, degree=degree)
    assert_close(actual, np.tanh(x) + BSpline(knots, coefficients, degree)(x))


@pytest.mark.parametrize(
    ("degree", "modes"), [(1, "fr"), (2, "rrr"), (3, "ffff"), (3, "rfr"), (5, "frfrfr")]
)
def test_derivatives_and_their_gradients_match_scipy_in_any_mode(degree, modes):
    coefficients, x = normal(26 + degree - 1), normal(60, 1, scale=3)

    @jax.jit
    def compute_derivatives(coefficients):
        function = partial(b_spline, coefficients=coefficients, degree=degree)
        derivatives = []
        for mode in modes:
            function = (differentiate_forward if mode == "f" else differentiate_reverse)(function)
            derivatives.append(function(x))
        return derivatives

    derivatives, pullback = jax.vjp(compute_derivatives, coefficients)
    bases = [build_spline_basis(x, 26, degree, BOUNDS, m + 1) for m in range(len(modes))]
    for derivative, basis in zip(derivatives, bases, strict=True):
        assert_close(derivative, basis @ coefficients, 1e-4)
    assert_close(pullback([x] * len(modes))[0], x @ sum(bases), 1e-4)


def test_derivatives_of_the_coefficients_gradient_match_scipy():
    coefficients, x, direction = normal(28), normal(30, 1, scale=3), normal(28, 2)

    def compute_gradient(x):
        return jax.grad(lambda c: (x * b_spline(x, c)).sum())(coefficients)

    values, slopes = (build_spline_basis(x, 26, 3, BOUNDS, order) for order in (0, 1))
    expected = values + x[:, None] * slopes
    assert_close(jax.jit(jax.jacfwd(compute_gradient))(x), expected.T, 1e-4)
    actual = jax.jit(jax.grad(lambda x: compute_gradient(x) @ direction))(x)
    assert_close(actual, expected @ direction, 1e-4)


@pytest.mark.parametrize("length", [8, 80])
def test_jet_gives_taylor_coefficients(length):
    coefficients, x = normal(length), normal(20, 1, scale=2)
    series = [np.ones_like(x), np.zeros_like(x)]
    _, derivatives = jet.jet(lambda x: b_spline(x, coefficients), (x,), (series,))
    for order, derivative in enumerate(derivatives, 1):
        expected = build_spline_basis(x, length - 2, 3, BOUNDS, order) @ coefficients
        assert_close(derivative, expected, 1e-4)


@pytest.mark.parametrize("degree", range(1, 6))
def test_it_is_as_smooth_at_and_beyond_the_bounds_as_inside(degree):
    knots = BOUNDS[0] + np.arange(-degree - 2.0, degree + 9)
    with jax.enable_x64():
        function = partial(b_spline, coefficients=normal(5 + degree), degree=degree)
        for _ in range(degree):
            left, right = np.asarray(function(np.stack([knots - 1e-9, knots + 1e-9])))
            np.testing.assert_allclose(left, right, atol=1e-6)
            function = differentiate_forward(function)


def test_gradient_of_the_bounds_matches_finite_differences():
    with jax.enable_x64():
        x, coefficients = (normal(shape, dtype=np.float64) for shape in ((9, 2), (2, 8)))
        compute_loss = jax.jit(lambda bounds: jaxacts.spline(3 * x, coefficients, bounds).sum())
        bounds = np.array([BOUNDS, (-1, 0.5)])
        assert_close(jax.grad(compute_loss)(bounds), finite_differences(compute_loss, bounds))


@pytest.mark.parametrize("length", [8, 40])
def test_infinities_have_the_outer_coefficients_and_nan_propagates(length):
    coefficients, x = normal(length), np.float32([-np.inf, -3e38, 3e38, np.inf])
    y, pullback = jax.vjp(b_spline, x, coefficients)
    assert_close(y, coefficients[[0, 0, -1, -1]], 1e-6)
    dx, dcoefficients = pullback(np.ones_like(x))
    np.testing.assert_array_equal(dx, 0)
    assert_close(dcoefficients, 2 * np.isin(np.arange(length), [0, length - 1]), 1e-6)
    y, pullback = jax.vjp(b_spline, np.float32([np.nan, 1]), coefficients)
    assert np.isnan(y).tolist() == [True, False]
    assert np.isnan(pullback(np.ones(2, np.float32))[1]).any()


def test_valid_input_passes_the_nan_and_infinity_checks():
    with jax.debug_nans(), jax.debug_infs(), jax.disable_jit():
        gradient = jax.grad(lambda c: b_spline(normal(5, scale=9), c).sum())(normal(6))
    assert_close(gradient.sum(), 5)  # The basis is a partition of unity.


@pytest.mark.parametrize("bounds", [(1, 1), (2, 1), (0, np.inf), (np.nan, 1)])
def test_invalid_bounds_raise_or_give_nan_if_traced(bounds):
    with pytest.raises(ValueError, match=r"bounds must be .*, got \["):
        jaxacts.spline(0.5, normal(6), bounds)
    assert np.isnan(jax.jit(jaxacts.spline)(0.5, normal(6), np.float32(bounds)))


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("base", [jax.nn.relu, jax.nn.silu, jnp.sin])
def test_initial_function_is_the_base(base, dtype):
    x = normal(200, scale=4, dtype=dtype)
    actual = linen.Spline(base).init_with_output(jax.random.key(0), x)[0]
    np.testing.assert_allclose(np.float32(actual), np.float32(jax.jit(base)(x)), 0.01)
    assert dtype != jnp.float32 or (actual == jax.jit(base)(x)).all()


@pytest.mark.parametrize("degree", [1, 3, 5])
def test_like_fits_the_function_between_the_bounds(degree):
    function = catalog.function("spline", base="relu", like=jnp.abs, bounds=(-2, 2), degree=1)
    x = np.linspace(-2, 2, 101, dtype=np.float32)
    assert_close(function(x), np.abs(x))
    function = catalog.function("spline", base="tanh", like="sin", bounds=(-2, 2), degree=degree)
    assert_close(function(x), np.sin(x), 2e-3 if degree == 1 else 1e-5)


def test_roughness_approximates_the_integrated_squared_curvature():
    spacing, x = 0.05, np.linspace(0, 2 * np.pi, 1001)
    coefficients = np.sin(np.arange(0, 2 * np.pi, spacing), dtype=np.float32)
    expected = spacing**3 * np.trapezoid(np.sin(x) ** 2, x)
    assert_close(penalties.roughness(coefficients), expected, 0.01)
    tree = {
        "shared": {"activation_coefficients": coefficients},
        "per_channel": {"activation_calibrated_coefficients": np.stack([coefficients] * 3)},
        "line": {"activation_coefficients": np.arange(5.0), "kernel": coefficients},
    }
    assert_close(penalties.roughness(tree), 2 * expected, 0.01)
    with pytest.raises(ValueError, match="pytree with one of activation_coefficients"):
        penalties.roughness(jaxacts.create_activation("mrelu"))


@pytest.mark.parametrize(
    "create",
    [linen.Spline, jaxacts.nnx.Spline, partial(catalog.linen_factory, "spline")],
    ids=["linen", "nnx", "catalog"],
)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("knots", value) for value in (1, 0, -3, 2.5, True, 10**6)),
        *(("degree", value) for value in (0, 6, 3.0)),
        *(("bounds", value) for value in ((1.0, 1.0), (2.0, -2.0), (0.0, np.inf), 3.0)),
        ("bounds", (0.0, 1.0, 2.0)),
        *(("min_slope", value) for value in (np.nan, "a", True)),
        ("max_slope", np.inf),
    ],
)
def test_invalid_option_is_named_with_its_value(create, name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*got") as error:
        create(**{name: value})
    assert str(np.ravel(value)[-1]) in str(error.value).partition("got")[2]


def test_too_few_coefficients_are_rejected():
    with pytest.raises(ValueError, match=r"at least 4 entries for degree=3, got shape \(3,\)"):
        jaxacts.spline(1.0, np.ones(3))
