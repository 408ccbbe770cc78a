"""xIELU, the expanded integral of ELU."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxacts._activations import fitting
from jaxacts._activations.base import Parameterization, Params
from jaxacts._activations.tables import align_operands
from jaxacts._validation import Table, as_floating, promote_to_float32

_BETA = 0.5
_EPSILON = -1e-6
_INITIAL_ALPHA = 0.8
_MIN_FITTED_SOFTPLUS = 1e-2  # Near 0, the gradient of a softplus vanishes.


def xielu(x: Table, alpha_p: Table, alpha_n: Table, *, axis: int = -1) -> Array:
    """xIELU: `alpha_p * x² + x / 2` for x > 0, else `alpha_n * (expm1(min(x, ε)) - x) + x / 2`.

    ε is -1e-6. The layers store a and b, and pass `alpha_p = softplus(a)` and
    `alpha_n = 0.5 + softplus(b)`.

    Args:
        x: The input, of any shape.
        alpha_p: A scalar, or `(channels,)`.
        alpha_n: A scalar, or `(channels,)`.
        axis: The channel axis of x.

    Returns:
        An array of x's shape and floating dtype.

    Examples:
        >>> xielu([-100.0, 2.0], 1.0, 0.75).tolist()
        [24.25, 5.0]

    References:
        Huang and Schlag, Deriving Activation Functions Using Integration, arXiv:2411.13010.
    """
    return _xielu(x, alpha_p, alpha_n, axis)


@partial(jax.jit, static_argnames="axis")
def _xielu(x: Table, alpha_p: Any, alpha_n: Any, axis: int) -> Array:
    x = as_floating(x)
    z, alpha_p, alpha_n = align_operands(x, axis, alpha_p=alpha_p, alpha_n=alpha_n)
    positive = (alpha_p * z + _BETA) * z
    negative = alpha_n * jnp.expm1(jnp.minimum(z, _EPSILON)) + (_BETA - alpha_n) * z
    return jnp.where(z > 0, positive, negative).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class XIELUParameterization(Parameterization):
    names = ("activation_xielu_a", "activation_xielu_b")

    def evaluate(self, x: Array, params: Params, **options: Any) -> Array:
        a, b = (promote_to_float32(params[name][..., 0]) for name in self.names)
        return xielu(x, jax.nn.softplus(a), _BETA + jax.nn.softplus(b), axis=options["axis"])

    def compute_default_params(self) -> list[np.ndarray]:
        return _compute_stored_params(_INITIAL_ALPHA, _INITIAL_ALPHA)

    def fit(self, target: fitting.Target) -> list[np.ndarray]:
        points = fitting.SMOOTH_FIT_POINTS
        negative = np.minimum(points, 0)
        # The columns are orthogonal, so clipping each coefficient gives the constrained optimum.
        basis = np.c_[np.maximum(points, 0) ** 2, np.expm1(negative) - negative]
        return _compute_stored_params(*np.linalg.lstsq(basis, target(points) - _BETA * points)[0])


def _compute_stored_params(alpha_p: float, alpha_n: float) -> list[np.ndarray]:
    """Returns a and b, by the inverse of softplus."""
    values = np.maximum([[alpha_p], [alpha_n - _BETA]], _MIN_FITTED_SOFTPLUS)
    return list(values + np.log(-np.expm1(-values)))
