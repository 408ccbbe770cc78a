"""ACON-C, a smooth maximum of two lines through the origin."""

import dataclasses
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxacts._activations import fitting
from jaxacts._activations.base import Parameterization, Params
from jaxacts._activations.tables import align_operands
from jaxacts._validation import Table, as_floating

_SILU_PARAMS = (1.0, 0.0, 1.0)
_MAX_FITTED_BETA = 10.0  # Without a bound, beta diverges on a nondifferentiable target.


def acon(x: Table, p1: Table, p2: Table, beta: Table, *, axis: int = -1) -> Array:
    """ACON-C: `d * sigmoid(beta * d) + p2 * x`, where `d = (p1 - p2) * x`.

    Args:
        x: The input, of any shape.
        p1: The slope of one asymptote: a scalar, or `(channels,)`.
        p2: The slope of the other: a scalar, or `(channels,)`.
        beta: The sharpness of the transition: a scalar, or `(channels,)`.
        axis: The channel axis of x.

    Returns:
        An array of x's shape and floating dtype.

    Examples:
        >>> acon([-2.0, 3.0], 1.0, 0.25, 100.0).tolist()
        [-0.5, 3.0]

    References:
        Ma, Zhang, Liu and Sun, Activate or Not, arXiv:2009.04759.
    """
    return _acon(x, p1, p2, beta, axis)


@partial(jax.jit, static_argnames="axis")
def _acon(x: Table, p1: Any, p2: Any, beta: Any, axis: int) -> Array:
    x = as_floating(x)
    z, p1, p2, beta = align_operands(x, axis, p1=p1, p2=p2, beta=beta)
    difference = p1 - p2
    return (z * (difference * jax.nn.sigmoid(beta * difference * z) + p2)).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class ACONParameterization(Parameterization):
    names = ("activation_acon_p1", "activation_acon_p2", "activation_acon_beta")

    def evaluate(self, x: Array, params: Params, **options: Any) -> Array:
        p1, p2, beta = (params[name][..., 0] for name in self.names)
        return acon(x, p1, p2, beta, axis=options["axis"])

    def compute_default_params(self) -> list[np.ndarray]:
        return list(np.array(_SILU_PARAMS)[:, None])

    def fit(self, target: fitting.Target) -> list[np.ndarray]:
        from scipy import optimize, special  # Deferred: it would slow down `import jaxacts`.

        points = fitting.SMOOTH_FIT_POINTS
        values = target(points)

        def compute_residuals(parameters: np.ndarray) -> np.ndarray:
            p1, p2, beta = parameters
            difference = (p1 - p2) * points
            return difference * special.expit(beta * difference) + p2 * points - values

        # A negative beta gives a smooth minimum, so each sign is a separate local optimum.
        limits = np.array([np.inf, np.inf, _MAX_FITTED_BETA])
        fits = [
            optimize.least_squares(compute_residuals, initial, bounds=(-limits, limits))
            for initial in (_SILU_PARAMS, (1.0, 0.0, -1.0))
        ]
        return list(min(fits, key=lambda fit: fit.cost).x[:, None])
