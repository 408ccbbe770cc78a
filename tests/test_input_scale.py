"""`input_scale` and `learn_scale`, in every interface."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxacts
import jaxacts.nnx
from jaxacts import calibration, catalog, linen, optim
from tests.contract import NAMES
from tests.reference import assert_close, normal

KEY = jax.random.key(0)
X = normal((5, 4))


def apply_interfaces(text, num_channels=None):
    """Returns the output and the parameters of the pytree, the Linen layer and the NNX layer."""
    name, options = catalog.parse(text)
    pytree = jaxacts.create_activation(text, num_channels=num_channels)
    linen_layer = catalog.linen_factory(name, **options)()
    nnx_layer = catalog.nnx_layer(name, num_channels=num_channels, **options)
    return [
        (pytree(X), pytree),
        linen_layer.init_with_output(KEY, X, deterministic=True),
        (nnx_layer(X, deterministic=True), nnx.state(nnx_layer, nnx.Param)),
    ]


@pytest.mark.parametrize("name", NAMES)
def test_scale_multiplies_the_input_of_any_activation(name):
    plain = jaxacts.create_activation(name)
    for y, params in apply_interfaces(f"{name}:input_scale=2.5"):
        assert_close(y, plain(2.5 * X))
        assert len(jax.tree.leaves(params)) == len(plain.parameters)


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("tanh", (1,)),
        ("tanh:per_channel=true", (4, 1)),
        ("brelu:per_channel=true:axis=1", (4, 1)),
        ("bipolar_prelu:per_channel=true", (4, 1)),
        ("rational:groups=2", (1,)),
    ],
)
def test_learnable_scale_is_a_masked_parameter(text, shape):
    text += ":input_scale=3:learn_scale=true"
    results = apply_interfaces(text, shape[0] if len(shape) > 1 else None)
    for y, params in results:
        assert_close(y, results[0][0])
        assert all(jax.tree.leaves(optim.activation_mask(params)))
        leaves = jax.tree.leaves_with_path(params)
        (scale,) = (leaf for path, leaf in leaves if "input_scale" in jax.tree_util.keystr(path))
        np.testing.assert_array_equal(scale, np.full(shape, 3), strict=False)
        assert scale.shape == shape


def test_gradient_of_the_adaptive_tanh():
    activation = jaxacts.create_activation("tanh:input_scale=2:learn_scale=true", num_channels=4)
    gradient = jax.grad(lambda activation: activation(X).sum())(activation)
    expected = (X / np.cosh(2 * np.float64(X)) ** 2).sum(0)
    assert_close(gradient.parameters["activation_input_scale"][:, 0], expected)
    assert activation(X.astype(jnp.bfloat16)).dtype == jnp.bfloat16


def test_layers_wrap_a_function_and_are_observed_after_the_scale():
    layer = linen.Bipolar(linen.Scaled(jax.nn.relu, 3, learn_scale=True))
    y, variables = layer.init_with_output(KEY, X)
    nnx_layer = jaxacts.nnx.Bipolar(jaxacts.nnx.Scaled(jax.nn.relu, 3, learn_scale=True))
    pytree = jaxacts.create_activation("bipolar_relu:input_scale=3")
    chex.assert_trees_all_close(y, nnx_layer(X), jaxacts.brelu(3 * X))
    for model, options in [(layer, {"variables": variables}), (nnx_layer, {}), (pytree, {})]:
        (observation,) = calibration.observe(model, [X], **options).values()
        assert_close(observation.inputs.std, (3 * X * np.float32([[1, -1, 1, -1]])).std())
        assert_close(observation.output_mean, y.mean())
        assert_close(observation.curves(np.array([-1.0, 2.0])), [0, 2])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("input_scale=0", "input_scale must be a positive number, got 0"),
        ("input_scale=-2", "input_scale must be a positive number, got -2"),
        ("input_scale=nan", "input_scale must be a number, got nan"),
        ("learn_scale=1", "learn_scale must be true or false, got 1"),
        ("input_scal=2", "Did you mean 'input_scale'"),
        ("input_scale=2:per_channel=true", "sin has no option 'per_channel'"),
    ],
)
def test_invalid_options_are_rejected(option, message):
    with pytest.raises(ValueError, match=message):
        jaxacts.create_activation(f"sin:{option}")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sin", np.sin(X)),
        ("gaussian", np.exp(-(X**2))),
        ("abs", np.abs(X)),
        ("identity", X),
        ("snake", X + (1 - np.cos(2 * X)) / 2),
    ],
)
def test_definitions_of_the_elementary_functions(name, expected):
    assert_close(jaxacts.create_activation(name)(X), expected)


def test_gaussian_and_snake_have_their_limits_at_infinity():
    x = np.float32([-np.inf, np.inf])
    np.testing.assert_array_equal(jax.vmap(jax.value_and_grad(jaxacts.gaussian))(x), 0)
    np.testing.assert_array_equal(jaxacts.snake(x), x)
