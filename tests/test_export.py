"""Exported polynomials and source code have the activation's values."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.interpolate import BSpline, PPoly

import jaxacts
import jaxacts.nnx
from jaxacts import calibration, catalog, export, linen
from tests.reference import normal

CHANNEL_COUNT = 3
UNSUPPORTED_NAMES = ("rational", "xielu", "acon")
POINTS = np.float32(
    np.r_[normal(80, scale=3), -7, -3, -1, 0, 1, 3, 7, 0.1, 0.7, -0.1, -0.7, 1e-20, -50, 50]
)
X = np.tile(POINTS[:, None], CHANNEL_COUNT)
EXTREME_X = np.tile(np.float32([[-np.inf], [np.inf], [np.nan], [-1e12], [1e12]]), CHANNEL_COUNT)
PIECEWISE_TEXTS = [
    *("mrelu", "prelu", "grelu", "apl", "pwlu", "star_relu", "continuous_mrelu:min_slope=0.3"),
    "bipolar_mrelu:breakpoints=-0.7/0.1/0.1/0.7",
    "bipolar_srelu:layout=halves:input_scale=2:learn_scale=true",
    "spline:base=null:degree=5:knots=7:coefficient_scale=0.25",
]
TEXTS = [
    *PIECEWISE_TEXTS,
    *("corrected:base=mish", "spline:base=tanh:min_slope=0", "bipolar_spline:base=relu:degree=2"),
    "sin:input_scale=3:learn_scale=true",
]


def create_trained(text, num_channels):
    activation = jaxacts.create_activation(text, num_channels=num_channels)
    return jax.tree.map(lambda p: p + normal(p.shape, p.size, scale=0.3), activation)


def load_function(activation, library, **options):
    source = export.format_source(activation, library, **options)
    assert "import jaxacts" not in source
    assert library == "jax" or "import jax" not in source
    namespace = {}
    exec(source, namespace)
    function = namespace["activation"]
    if library == "torch":
        return lambda x, **kwargs: function(namespace["torch"].tensor(x), **kwargs).numpy()
    return jax.jit(function, static_argnames="axis") if library == "jax" else function


def assert_matches(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=2e-5, atol=2e-5)


parametrize_libraries = pytest.mark.parametrize(
    "library", ["numpy", "jax", pytest.param("torch", marks=pytest.mark.peer)]
)


@pytest.mark.parametrize(
    ("library", "num_channels"),
    [
        ("numpy", None),
        ("jax", CHANNEL_COUNT),
        *(pytest.param("torch", count, marks=pytest.mark.peer) for count in (None, CHANNEL_COUNT)),
    ],
)
@pytest.mark.parametrize("text", TEXTS)
def test_source_matches_for_all_inputs(text, num_channels, library):
    activation = create_trained(text, num_channels)
    function = load_function(activation, library)
    x = np.r_[X, EXTREME_X[: 3 if text.startswith("sin") else None]]
    y = function(x)
    assert y.dtype == np.float32
    assert_matches(y, activation(x))
    assert_matches(function(x.T[None, :, :, None], axis=1)[0, :, :, 0].T, y)


@parametrize_libraries
@pytest.mark.parametrize("name", [n for n in catalog.NAMES if n not in UNSUPPORTED_NAMES])
def test_every_initial_activation_is_exported(name, library):
    activation = jaxacts.create_activation(name)
    x = np.r_[X, EXTREME_X[:3]]
    assert_matches(load_function(activation, library)(x), activation(x))


@parametrize_libraries
def test_source_takes_a_default_axis_and_checks_the_channel_count(library):
    activation = create_trained("mrelu", CHANNEL_COUNT)
    function = load_function(activation, library, axis=0)
    assert_matches(function(X.T).T, activation(X))
    with pytest.raises(ValueError, match="Expected 3 channels on axis 0"):
        function(X)


@parametrize_libraries
def test_source_calls_a_handwritten_base_and_keeps_dtypes(library):
    def base(x):
        return jnp.where(x > 0, x * jax.scipy.special.erf(x), -(jnp.clip(x, -2, 0) ** 2))

    layer = jaxacts.nnx.Spline(base, like=jnp.tanh, knots=5)
    function = load_function(layer, library)
    assert_matches(function(X), layer(X))
    assert function(np.float16(X)).dtype == np.float16
    assert_matches(function(np.array(2, np.int32)), layer(2.0))


@pytest.mark.parametrize(
    ("text", "num_channels"),
    [*((text, CHANNEL_COUNT) for text in PIECEWISE_TEXTS), (PIECEWISE_TEXTS[-3], None)],
)
def test_polynomials_match_in_each_channel(text, num_channels):
    activation = create_trained(text, num_channels)
    polynomials = export.to_ppoly(activation, num_channels=CHANNEL_COUNT)
    assert_matches(np.stack([p(POINTS) for p in polynomials], 1), activation(X))


def test_polynomial_of_a_spline_is_scipys_and_excludes_the_base():
    activation = create_trained("spline:base=tanh:knots=5:bounds=-2/2", None)
    actual = export.to_ppoly(activation)
    coefficients = np.float64(activation.parameters["activation_coefficients"])
    expected = PPoly.from_spline(BSpline(np.arange(-5.0, 6), coefficients, 3))
    assert_matches(actual.x[3:-3], expected.x[3:-3])
    assert_matches(actual.c[:, 3:-3], expected.c[:, 3:-3])
    assert_matches(actual(POINTS) + np.tanh(POINTS), activation(POINTS))


@pytest.mark.parametrize(
    "text",
    [
        "bipolar_spline:calibrated=true:per_channel=true:input_scale=2:learn_scale=true",
        "mrelu:calibrated=true",
        "pwlu:input_scale=0.5",
    ],
)
def test_calibrated_layers_are_exported(text):
    name, options = catalog.parse(text)
    options |= {"like": "elu"}
    layer = catalog.linen_factory(name, **options)()
    variables = calibration.calibrate(layer, [X[:80]], variables=layer.init(jax.random.key(0), X))
    function = load_function(layer, "numpy", variables=variables)
    assert_matches(function(X), layer.apply(variables, X))
    layer = calibration.calibrate(catalog.nnx_layer(name, num_channels=3, **options), [X[:80]])
    assert_matches(load_function(layer, "numpy")(X), layer(X))


@pytest.mark.parametrize("name", UNSUPPORTED_NAMES)
def test_activation_that_is_not_piecewise_polynomial_is_rejected(name):
    for convert in (export.to_ppoly, lambda activation: export.format_source(activation, "jax")):
        with pytest.raises(ValueError, match="not a piecewise polynomial"):
            convert(jaxacts.create_activation(name))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: export.to_ppoly(create_trained("tanh", None)), "fixed function"),
        (lambda: export.to_ppoly(create_trained("bipolar_prelu", None)), "Pass num_channels"),
        (lambda: export.to_ppoly(create_trained("prelu", 3), num_channels=4), "must be 3, got 4"),
        (lambda: export.to_ppoly({"a": create_trained("prelu", None)}), "got dict"),
        (lambda: export.to_ppoly(linen.PReLU(), variables={"params": {}}), "variables has no"),
        (lambda: export.to_ppoly(linen.PReLU()), "requires variables="),
        (lambda: export.format_source(create_trained("prelu", None), "keras"), "got 'keras'"),
        (lambda: export.format_source(jaxacts.nnx.Spline(jax.nn.softmax), "jax"), "elementwise"),
        (
            lambda: export.to_ppoly(jax.tree.map(lambda p: p[None], create_trained("prelu", None))),
            r"stack of shape \(1,\)",
        ),
        (
            lambda: export.to_ppoly(
                jax.tree.map(lambda p: p * np.nan, create_trained("apl", None))
            ),
            "not finite",
        ),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_bipolar_layer_around_a_function_is_exported():
    layer = jaxacts.nnx.Bipolar(jax.nn.elu)
    assert_matches(load_function(layer, "numpy")(X), layer(X))
