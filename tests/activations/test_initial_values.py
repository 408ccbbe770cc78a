"""The default and fitted curves of the activations without breakpoints."""

from functools import partial

import numpy as np
import pytest

import jaxacts
from jaxacts import catalog
from tests.reference import assert_close

X = np.linspace(-3, 3, 25, dtype=np.float32)


@pytest.mark.parametrize(
    ("name", "definition"),
    [
        ("mish", lambda x: x * np.tanh(np.log1p(np.exp(x)))),
        ("tanh", np.tanh),
        ("squared_relu", lambda x: np.maximum(x, 0) ** 2),
        ("star_relu", lambda x: np.maximum(x, 0) ** 2),
        ("xielu", lambda x: x / 2 + 0.8 * np.where(x > 0, x**2, np.exp(x) - 1 - x)),
        ("acon", lambda x: x / (1 + np.exp(-x))),
    ],
)
def test_default_curve(name, definition):
    assert_close(jaxacts.create_activation(name)(X), definition(X.astype(float)), 1e-6)


@pytest.mark.parametrize(
    ("name", "like"),
    [
        ("star_relu", partial(jaxacts.star_relu, scale=0.9, bias=-0.4)),
        ("xielu", partial(jaxacts.xielu, alpha_p=0.3, alpha_n=1.5)),
        ("acon", partial(jaxacts.acon, p1=1.5, p2=-0.2, beta=2.0)),
        ("acon", partial(jaxacts.acon, p1=0.5, p2=2.0, beta=-3.0)),
    ],
)
def test_like_recovers_a_function_of_the_same_family(name, like):
    assert_close(catalog.function(name, like=like)(X), like(X))


def test_xielu_fit_is_clipped_to_the_range_of_softplus():
    # The unconstrained fit to ELU has alpha_n < 0.5.
    params = jaxacts.create_activation("xielu:like=elu").parameters
    assert_close(np.logaddexp(0, np.asarray(params["activation_xielu_b"])), [0.01])
