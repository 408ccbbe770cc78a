"""Squared ReLU, and StarReLU, which adds a learnable scale and bias."""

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
from jaxacts._validation import Table, as_floating


def squared_relu(x: Table) -> Array:
    """`relu(x) ** 2`, in x's shape and floating dtype.

    Examples:
        >>> squared_relu([-2.0, 3.0]).tolist()
        [0.0, 9.0]

    References:
        So et al., Primer, arXiv:2109.08668.
    """
    return jnp.square(jax.nn.relu(as_floating(x)))


def star_relu(x: Table, scale: Table, bias: Table, *, axis: int = -1) -> Array:
    """StarReLU: `scale * relu(x) ** 2 + bias`.

    Args:
        x: The input, of any shape.
        scale: A scalar, or `(channels,)`.
        bias: A scalar, or `(channels,)`.
        axis: The channel axis of x.

    Returns:
        An array of x's shape and floating dtype.

    Examples:
        >>> star_relu([-2.0, 3.0], 0.5, -1.0).tolist()
        [-1.0, 3.5]

    References:
        Yu et al., MetaFormer Baselines for Vision, arXiv:2210.13452.
    """
    return _star_relu(x, scale, bias, axis)


@partial(jax.jit, static_argnames="axis")
def _star_relu(x: Table, scale: Any, bias: Any, axis: int) -> Array:
    x = as_floating(x)
    z, scale, bias = align_operands(x, axis, scale=scale, bias=bias)
    return (scale * squared_relu(z) + bias).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class StarReLUParameterization(Parameterization):
    names = ("activation_star_scale", "activation_star_bias")

    def evaluate(self, x: Array, params: Params, **options: Any) -> Array:
        scale, bias = (params[name][..., 0] for name in self.names)
        return star_relu(x, scale, bias, axis=options["axis"])

    def compute_default_params(self) -> list[np.ndarray]:
        return [np.ones(1), np.zeros(1)]

    def fit(self, target: fitting.Target) -> list[np.ndarray]:
        points = fitting.SMOOTH_FIT_POINTS
        basis = np.c_[np.maximum(points, 0) ** 2, np.ones_like(points)]
        return list(np.linalg.lstsq(basis, target(points))[0][:, None])

    def get_piece_degree(self) -> int:
        return 2

    def compute_breakpoints(self, params: Params) -> np.ndarray:
        return np.zeros(1)
