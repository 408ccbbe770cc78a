"""The adaptive piecewise linear unit."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxacts._activations import fitting
from jaxacts._activations.base import (
    BreakpointParameterization,
    Params,
)
from jaxacts._activations.mrelu import (
    DEFAULT_BREAKPOINTS,
)
from jaxacts._activations.tables import (
    cumsum_from_anchor,
    insert_column,
    sort_by_key,
)
from jaxacts._piecewise import apply_piecewise_linear
from jaxacts._validation import (
    Table,
    as_table,
    broadcast_tables,
    propagate_invalid,
)


def apl(
    x: Table, weights: Table, hinges: Table, *, axis: int = -1, forward_mode: bool = False
) -> Array:
    """Adaptive piecewise linear unit: `relu(x) + Σ weights[s] * max(0, hinges[s] - x)`.

    Args:
        x: The input, of any shape.
        weights: `(S,)` or `(channels, S)`.
        hinges: `(S,)` or `(channels, S)`, in any order.
        axis: The channel axis of x.
        forward_mode: As in `mrelu`.

    Returns:
        An array of x's shape and floating dtype.

    Examples:
        >>> apl(jnp.array([-3.0, 2.0]), [0.5], [-1.0]).tolist()
        [1.0, 2.0]

    References:
        Agostinelli, Hoffman, Sadowski and Baldi, Learning Activation Functions to Improve Deep
        Neural Networks, arXiv:1412.6830.
    """
    return _apl(x, weights, hinges, axis, forward_mode)


@partial(jax.jit, static_argnames=("axis", "forward_mode"))
def _apl(x: Table, weights: Table, hinges: Table, axis: int, forward_mode: bool) -> Array:
    hinges = as_table(hinges, "hinges")
    weights, hinges = broadcast_tables(
        weights=as_table(weights, "weights", hinges.shape[-1]), hinges=hinges
    )
    # relu(x) = x + max(0, 0 - x) is one more hinge.
    weights, hinges = insert_column(weights, 0, 1), insert_column(hinges, 0, 0)
    breakpoints, weights = sort_by_key(hinges, weights)
    # An interval depends on the hinges to its right, so the last one is the anchor of the sums.
    on_right = jnp.zeros_like(breakpoints, bool)
    slopes = propagate_invalid(
        1 + cumsum_from_anchor(weights, on_right), hinges, require_sorted=False
    )
    intercepts = -cumsum_from_anchor(weights * breakpoints, on_right)
    return apply_piecewise_linear(x, slopes, intercepts, breakpoints, axis, forward_mode)


@dataclasses.dataclass(frozen=True)
class APLParameterization(BreakpointParameterization):
    names = ("activation_hinge_weights", "activation_hinges")

    breakpoints: Any = DEFAULT_BREAKPOINTS

    def evaluate(self, x: Array, params: Params, **options: Any) -> Array:
        return apl(x, *(params[name] for name in self.names), **options)

    def fit(self, target: fitting.Target) -> list[np.ndarray]:
        hinges = np.array(self.breakpoints)
        last = max(self.breakpoints, default=0)  # Every hinge term is 0 to the right of it.
        spline = fitting.fit_spline(
            lambda points: target(points) - np.maximum(points, 0), hinges, {last: 0, last + 1: 0}
        )
        return [spline.get_slope_changes(hinges), hinges]

    def compute_breakpoints(self, params: Params) -> Array:
        _, hinges = (params[name] for name in self.names)
        return jnp.sort(jnp.concatenate([hinges, jnp.zeros_like(hinges[..., :1])], -1))
