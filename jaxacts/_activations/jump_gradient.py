"""MReLU's jump-aware ∂f/∂x, in which a box kernel replaces the Dirac delta of each jump."""

import dataclasses
import math
from numbers import Real
from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxacts._activations.tables import sort_by_key
from jaxacts._validation import make_hashable

# The derivative table is computed from all pairs of intervals and windows, in quadratic time.
_MAX_INTERVAL_COUNT = 256
_OPTION_NAMES = {False: "jump_half_width", True: "jump_relative_half_width"}  # by `is_relative`


@dataclasses.dataclass(frozen=True)
class JumpWindows:
    """The windows `[b - h, b + h)` around the breakpoints b. It is a `DerivativeRule`."""

    half_width: float
    is_relative: bool  # Whether h is `half_width` times the shorter adjacent nonempty interval.

    @property
    def option_name(self) -> str:
        return _OPTION_NAMES[self.is_relative]

    def check_breakpoint_count(self, count: int) -> None:
        if self.is_relative and count == 1:
            raise ValueError(
                "jump_relative_half_width requires at least 2 breakpoints, got 1: both intervals "
                "are unbounded. Use jump_half_width."
            )
        if not 1 <= count < _MAX_INTERVAL_COUNT:
            raise ValueError(
                f"{self.option_name} supports 2 to {_MAX_INTERVAL_COUNT} intervals, "
                f"got {count + 1:,}."
            )

    def compute_derivative(self, slopes: Array, breakpoints: Array) -> tuple[Array, Array]:
        """Returns the 3n breakpoints and 3n + 1 values of ∂f/∂x, for n `breakpoints`."""
        half_widths = self._compute_half_widths(breakpoints)
        lower, upper = breakpoints - half_widths, breakpoints + half_widths
        # Dividing by the rounded width, not by 2h, makes each window integrate to its jump.
        widths = jnp.where(upper > lower, upper - lower, 1)
        heights = (slopes[..., 1:] - slopes[..., :-1]) * (breakpoints / widths)
        edges = jnp.concatenate([lower, breakpoints, upper], -1)
        edges, _ = sort_by_key(edges, edges)

        # A cumulative sum would be linear in n, but leave rounding errors outside the windows.
        def sum_entries(table: Array, starts: Array, stops: Array) -> Array:
            points = edges[..., :, None]
            is_inside = (starts[..., None, :] <= points) & (points < stops[..., None, :])
            return (is_inside.astype(table.dtype) * table[..., None, :]).sum(-1)

        infinity = jnp.full_like(breakpoints[..., :1], jnp.inf)
        starts = jnp.concatenate([-infinity, breakpoints], -1)
        stops = jnp.concatenate([breakpoints, infinity], -1)
        values = sum_entries(slopes, starts, stops) + sum_entries(heights, lower, upper)
        first_value = slopes[..., :1] + jnp.zeros_like(values[..., :1])
        # The last edge can be infinite, and is then in no interval.
        last_value = slopes[..., -1:] + jnp.zeros_like(values[..., :1])
        return edges, jnp.concatenate([first_value, values[..., :-1], last_value], -1)

    def _compute_half_widths(self, breakpoints: Array) -> Array | float:
        if not self.is_relative:
            return self.half_width
        distances = jnp.abs(breakpoints[..., :, None] - breakpoints[..., None, :])
        # Multiplying before `min` prevents a fused multiply-add, which could round an edge
        # differently in each of its uses.
        return jnp.where(distances > 0, self.half_width * distances, jnp.inf).min(-1)


def create_jump_windows(half_width: Any, relative_half_width: Any) -> JumpWindows | None:
    """Validates the two options. Returns None if neither is set."""
    if half_width is None and relative_half_width is None:
        return None
    if half_width is not None and relative_half_width is not None:
        raise ValueError(
            "Pass jump_half_width or jump_relative_half_width, not both: got "
            f"{half_width!r} and {relative_half_width!r}."
        )
    is_relative = half_width is None
    name = _OPTION_NAMES[is_relative]
    value = make_hashable(relative_half_width if is_relative else half_width)
    if isinstance(value, bool) or not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise ValueError(f"{name} must be a static, positive and finite number, got {value!r}.")
    return JumpWindows(float(value), is_relative)
