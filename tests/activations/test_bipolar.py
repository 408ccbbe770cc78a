import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from jaxacts import bipolar, brelu, prelu
from tests.reference import assert_close, normal


def test_brelu_passes_or_zeroes_alternating_signs():
    x = [1, -2, 3, -4, 5, -6, 7, -8]
    assert brelu(x).tolist() == x
    assert brelu(-np.array(x)).tolist() == [0] * 8


@pytest.mark.parametrize("derivative", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("function", [brelu, bipolar(jax.nn.relu)])
def test_the_derivative_is_plus_one_or_zero(derivative, function):
    x = jnp.array([2.0, 2.0, -2.0, -2.0, 0.0, 0.0, -0.0, -0.0])
    assert jnp.diag(derivative(function)(x)).tolist() == [1, 0, 0, 1, 0, 0, 0, 0]


def test_special_values():
    x = np.float32([np.inf, np.inf, -np.inf, -np.inf, np.nan, np.nan])
    np.testing.assert_array_equal(brelu(x), [np.inf, 0, 0, -np.inf, np.nan, np.nan])
    assert brelu(np.uint8([3, 3])).tolist() == [3, 0]
    assert brelu(np.ones((2, 0))).shape == (2, 0)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(
    ("layout", "signs"), [("alternate", [1, -1, 1, -1, 1]), ("halves", [-1, -1, 1, 1, 1])]
)
def test_layouts_along_any_axis(axis, layout, signs):
    x = normal((5, 5, 5))
    signs = np.moveaxis(np.reshape(signs, (5, 1, 1)), 0, axis)
    options = {"axis": axis, "layout": layout}
    assert_close(brelu(x, **options), np.where(signs > 0, np.maximum(x, 0), np.minimum(x, 0)), 0)
    assert_close(bipolar(jnp.exp, **options)(x), signs * np.exp(signs * x))


def test_bipolar_forwards_other_arguments():
    assert bipolar(prelu)(jnp.array([-4.0, 4.0]), 0.25).tolist() == [-1, 1]


@given(arrays(np.float32, (3, 6), elements=st.integers(-99, 99)))
def test_brelu_x_minus_brelu_negative_x_equals_x(x):
    np.testing.assert_array_equal(brelu(x) - brelu(-x), x)


@pytest.mark.parametrize("mean", [-1.0, 0.0, 2.0])
def test_the_mean_is_halved(mean):
    assert float(brelu(normal((4000, 100)) + mean).mean()) == pytest.approx(mean / 2, abs=0.005)


def test_invalid_arguments_are_rejected():
    with pytest.raises(ValueError, match="scalar"):
        brelu(1.0)
    with pytest.raises(ValueError, match="axis=1 is out of range"):
        brelu(jnp.ones(2), axis=1)
    with pytest.raises(ValueError, match=r"'alternate', 'halves'.*got 'odd'"):
        bipolar(jnp.tanh, layout="odd")
    with pytest.raises(TypeError, match=r"jaxacts\.linen\.Bipolar"):
        bipolar(nn.PReLU())


def test_bipolar_rejects_an_nnx_layer():
    with pytest.raises(TypeError, match=r"jaxacts\.nnx\.Bipolar"):
        bipolar(nnx.PReLU())
