"""Parametric ReLU."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxacts._activations import fitting
from jaxacts._activations.base import (
    Parameterization,
    Params,
)
from jaxacts._activations.mrelu import (
    mrelu,
)
from jaxacts._validation import (
    Table,
    as_column,
)


def prelu(x: Table, slope: Table, *, axis: int = -1, forward_mode: bool = False) -> Array:
    """Parametric ReLU: x for x ≥ 0, and `slope * x` below.

    Args:
        x: The input, of any shape.
        slope: A scalar, or `(channels,)`.
        axis: The channel axis of x.
        forward_mode: As in `mrelu`.

    Returns:
        An array of x's shape and floating dtype.

    Examples:
        >>> prelu(jnp.array([-2.0, 3.0]), 0.25).tolist()
        [-0.5, 3.0]

    References:
        He, Zhang, Ren and Sun, Delving Deep into Rectifiers, arXiv:1502.01852.
    """
    return _prelu(x, slope, axis, forward_mode)


@partial(jax.jit, static_argnames=("axis", "forward_mode"))
def _prelu(x: Table, slope: Table, axis: int, forward_mode: bool) -> Array:
    negative = as_column(slope, "slope")
    slopes = jnp.concatenate([negative, jnp.ones_like(negative)], -1)
    return mrelu(x, slopes, (0.0,), axis=axis, forward_mode=forward_mode)


@dataclasses.dataclass(frozen=True)
class PReLUParameterization(Parameterization):
    names = ("activation_negative_slope",)
    supports_slope_init = True

    def evaluate(self, x: Array, params: Params, **options: Any) -> Array:
        return prelu(x, params[self.names[0]][..., 0], **options)

    def fit(self, target: fitting.Target) -> list[np.ndarray]:
        return [fitting.fit_slopes_through_origin(target, np.zeros(1))[..., :1]]

    def get_piece_degree(self) -> int:
        return 1

    def compute_breakpoints(self, params: Params) -> Array:
        return jnp.zeros(1)
