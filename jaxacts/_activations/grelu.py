"""Generalized ReLU, and S-shaped ReLU, which is its case with two endpoints."""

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
    compute_continuous_intercepts,
    cumsum_from_anchor,
    insert_column,
    sort_by_key,
)
from jaxacts._piecewise import apply_piecewise_linear
from jaxacts._validation import (
    Table,
    as_table,
    broadcast_tables,
    check_increasing,
    promote_to_float32,
    propagate_invalid,
)

SRELU_ENDPOINTS = (0.0, 1.0)


def grelu(
    x: Table,
    slopes: Table,
    endpoints: Table,
    *,
    left: int | None = None,
    axis: int = -1,
    forward_mode: bool = False,
) -> Array:
    """Generalized ReLU: continuous and piecewise linear, and the identity on one interval.

    Args:
        x: The input, of any shape.
        slopes: `(m,)` or `(channels, m)`: the slopes of the other intervals, from left to right.
        endpoints: `(m,)` or `(channels, m)`, in increasing order. Traced ones are sorted, so
            the function stays continuous if they cross in training.
        left: The number of intervals left of the identity. By default half, rounded up.
        axis: The channel axis of x.
        forward_mode: As in `mrelu`.

    Returns:
        An array of x's shape and floating dtype.

    Examples:
        >>> grelu(jnp.array([-3.0, 0.5, 2.0]), [0.5, 2.0], [-1.0, 1.0]).tolist()
        [-2.0, 0.5, 3.0]

    References:
        Chen and Ho, arXiv:1807.03116.
    """
    if not check_increasing(endpoints, "endpoints"):
        endpoints = _sort_endpoints(endpoints)
    return _apply_sorted_grelu(x, slopes, endpoints, left, axis, forward_mode)


def srelu(
    x: Table, slopes: Table, endpoints: Table, *, axis: int = -1, forward_mode: bool = False
) -> Array:
    """S-shaped ReLU: the identity between two endpoints, and one more slope on each side.

    Args:
        x: The input, of any shape.
        slopes: `(2,)` or `(channels, 2)`: the left slope and the right one.
        endpoints: `(2,)` or `(channels, 2)`, in increasing order.
        axis: The channel axis of x.
        forward_mode: As in `mrelu`.

    Returns:
        An array of x's shape and floating dtype.

    Examples:
        >>> srelu(jnp.array([-4.0, 0.5, 3.0]), [0.25, 0.5], [0.0, 1.0]).tolist()
        [-1.0, 0.5, 2.0]

    References:
        Jin et al., Deep Learning with S-shaped Rectified Linear Activation Units,
        arXiv:1512.07030.
    """
    return grelu(x, as_table(slopes, "slopes", 2), endpoints, axis=axis, forward_mode=forward_mode)


@jax.jit
def _sort_endpoints(endpoints: Table) -> Array:
    endpoints = as_table(endpoints, "endpoints")
    return sort_by_key(endpoints, endpoints)[0]


@partial(jax.jit, static_argnames=("left", "axis", "forward_mode"))
def _apply_sorted_grelu(
    x: Table,
    slopes: Table,
    endpoints: Table,
    left: int | None,
    axis: int = -1,
    forward_mode: bool = False,
) -> Array:
    """`grelu` for endpoints that the caller keeps in increasing order."""
    endpoints = as_table(endpoints, "endpoints")
    count = endpoints.shape[-1]
    left = (count + 1) // 2 if left is None else left
    if not 0 < left < count:
        raise ValueError(
            f"left must be from 1 to {count - 1} for {count} endpoints, so that the identity has "
            f"one on each side, got {left}."
        )
    slopes = as_table(slopes, f"slopes (for {count} endpoints)", count)
    slopes, knots = broadcast_tables(slopes=slopes, endpoints=endpoints)
    slopes = propagate_invalid(insert_column(slopes, left, 1), knots, require_sorted=False)
    on_right = jax.lax.broadcasted_iota(jnp.int32, knots.shape, knots.ndim - 1) >= left
    intercepts = compute_continuous_intercepts(slopes, knots, on_right)
    return apply_piecewise_linear(x, slopes, intercepts, endpoints, axis, forward_mode)


@dataclasses.dataclass(frozen=True)
class GReLUParameterization(BreakpointParameterization):
    """Stores the endpoints as one position and the magnitudes of the gaps, so they stay sorted."""

    names = ("activation_outer_slopes", "activation_identity_start", "activation_endpoint_gaps")
    supports_slope_init = True

    breakpoints: Any = DEFAULT_BREAKPOINTS

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self._identity_index < len(self.breakpoints):
            raise ValueError(
                "breakpoints must include one value at or below 0 and one above it, because the "
                f"interval that contains 0 is the identity; got {self.breakpoints}."
            )

    @property
    def _identity_index(self) -> int:
        return sum(endpoint <= 0 for endpoint in self.breakpoints)

    def evaluate(self, x: Array, params: Params, **options: Any) -> Array:
        slopes, endpoints = params[self.names[0]], self.compute_breakpoints(params)
        return _apply_sorted_grelu(x, slopes, endpoints, left=self._identity_index, **options)

    def fit(self, target: fitting.Target) -> list[np.ndarray]:
        endpoints, index = np.array(self.breakpoints), self._identity_index
        identity = {endpoint: endpoint for endpoint in endpoints[index - 1 : index + 1]}
        slopes = fitting.fit_spline(target, endpoints, identity).get_interval_slopes(endpoints)
        return [np.delete(slopes, index, -1), endpoints[index - 1 : index], np.diff(endpoints)]

    def compute_breakpoints(self, params: Params) -> Array:
        _, anchor, gaps = (promote_to_float32(params[name]) for name in self.names)
        indices = jax.lax.broadcasted_iota(jnp.int32, gaps.shape, gaps.ndim - 1)
        return anchor + cumsum_from_anchor(jnp.abs(gaps), indices >= self._identity_index - 1)


@dataclasses.dataclass(frozen=True)
class SReLUParameterization(GReLUParameterization):
    breakpoints: Any = SRELU_ENDPOINTS
