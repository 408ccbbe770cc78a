"""The piecewise linear unit."""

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
    check_interval_count,
)
from jaxacts._piecewise import apply_piecewise_linear
from jaxacts._validation import (
    Table,
    as_table,
    broadcast_tables,
    check_increasing,
    make_hashable,
    promote_to_float32,
    propagate_invalid,
)

DEFAULT_INTERVAL_COUNT = 16
DEFAULT_BOUNDS = (-3.0, 3.0)


def pwlu(
    x: Table,
    heights: Table,
    outer_slopes: Table,
    bounds: Table,
    *,
    axis: int = -1,
    forward_mode: bool = False,
) -> Array:
    """Piecewise linear unit: linear interpolation between uniform knots, and two outer slopes.

    Args:
        x: The input, of any shape.
        heights: `(N + 1,)` or `(channels, N + 1)`: the values at the knots, bounds included.
        outer_slopes: `(2,)` or `(channels, 2)`: the slopes left and right of the bounds.
        bounds: `(2,)` or `(channels, 2)`, in increasing order.
        axis: The channel axis of x.
        forward_mode: As in `mrelu`.

    Returns:
        An array of x's shape and floating dtype.

    Examples:
        >>> pwlu(jnp.array([-2.0, 0.5, 3.0]), [1.0, 0.0, 2.0], [0.0, 1.0], [-1.0, 1.0]).tolist()
        [1.0, 1.0, 4.0]

    References:
        Zhou, Zhu and Zhong, Learning Specialized Activation Functions with the Piecewise Linear
        Unit, arXiv:2104.03693.
    """
    check_increasing(bounds, "bounds")
    return _pwlu(x, heights, outer_slopes, bounds, axis, forward_mode)


@partial(jax.jit, static_argnames=("axis", "forward_mode"))
def _pwlu(
    x: Table, heights: Table, outer_slopes: Table, bounds: Table, axis: int, forward_mode: bool
) -> Array:
    heights = as_table(heights, "heights")
    if heights.shape[-1] < 2:
        raise ValueError(f"heights must have at least 2 entries, got shape {heights.shape}.")
    bounds = as_table(bounds, "bounds", 2)
    breakpoints = _compute_uniform_knots(bounds, heights.shape[-1] - 1)
    heights, outer, knots = broadcast_tables(
        heights=heights, outer_slopes=as_table(outer_slopes, "outer_slopes", 2), bounds=breakpoints
    )
    widths = jnp.diff(knots)
    inner = jnp.diff(heights) / jnp.where(widths > 0, widths, 1)  # An empty one has any slope.
    slopes = propagate_invalid(jnp.concatenate([outer[..., :1], inner, outer[..., 1:]], -1), bounds)

    def select_left_ends(table: Array) -> Array:
        return jnp.concatenate([table[..., :1], table], -1)

    intercepts = select_left_ends(heights) - slopes * select_left_ends(knots)
    return apply_piecewise_linear(
        x, slopes, intercepts, breakpoints, axis, forward_mode, uniform=True
    )


def _compute_uniform_knots(bounds: Array, intervals: int) -> Array:
    """Returns `intervals + 1` evenly spaced knots between two bounds, along the last axis."""
    fractions = jnp.arange(intervals + 1, dtype=bounds.dtype) / intervals
    lower, upper = bounds[..., :1], bounds[..., 1:]
    return lower + (upper - lower) * jnp.expand_dims(fractions, range(bounds.ndim - 1))


@dataclasses.dataclass(frozen=True)
class PWLUParameterization(Parameterization):
    names = ("activation_heights", "activation_outer_slopes", "activation_bounds")

    intervals: int = DEFAULT_INTERVAL_COUNT
    bounds: Any = DEFAULT_BOUNDS

    def __post_init__(self) -> None:
        bounds = np.asarray(self.bounds, np.float64)
        check_increasing(bounds, "bounds")
        if self.intervals < 1 or bounds.shape != (2,) or bounds[0] == bounds[1]:
            raise ValueError(
                "Expected at least 1 interval between two different bounds, got "
                f"intervals={self.intervals} and bounds={self.bounds}."
            )
        check_interval_count(self.intervals)
        object.__setattr__(self, "intervals", make_hashable(self.intervals))
        object.__setattr__(self, "bounds", tuple(bounds.tolist()))

    def evaluate(self, x: Array, params: Params, **options: Any) -> Array:
        heights, outer_slopes, bounds = (params[name] for name in self.names)
        return pwlu(x, heights, outer_slopes, _sort_bounds(bounds), **options)

    def fit(self, target: fitting.Target) -> list[np.ndarray]:
        knots = np.linspace(self.bounds[0], self.bounds[1], self.intervals + 1)
        spline = fitting.fit_spline(target, knots, {})
        heights = spline.inner_heights[..., np.searchsorted(spline.knots[1:-1], knots, "right") - 1]
        return [heights, spline.slopes[..., [0, -1]], np.array(self.bounds)]

    def compute_default_params(self) -> list[np.ndarray]:
        return self.fit(partial(np.maximum, 0))

    def get_piece_degree(self) -> int:
        return 1

    def compute_breakpoints(self, params: Params) -> Array:
        return _compute_uniform_knots(_sort_bounds(params[self.names[2]]), self.intervals)


def _sort_bounds(bounds: Array) -> Array:
    first, second = jnp.unstack(promote_to_float32(bounds), axis=-1)
    return jnp.stack([jnp.minimum(first, second), jnp.maximum(first, second)], -1)
