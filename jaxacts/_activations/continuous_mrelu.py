"""Continuous MReLU, alone and as a learned correction to a base function."""

import dataclasses
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxacts._activations import fitting, slope_limits
from jaxacts._activations.base import (
    Function,
    InitialParams,
    Params,
)
from jaxacts._activations.mrelu import (
    PARTITIONS,
    MReLUParameterization,
    validate_breakpoints,
)
from jaxacts._activations.slope_limits import SlopeRange
from jaxacts._activations.tables import (
    compute_continuous_intercepts,
)
from jaxacts._pickling import PickleMixin
from jaxacts._piecewise import apply_piecewise_linear
from jaxacts._validation import (
    Table,
    as_floating,
    as_table,
    broadcast_tables,
    promote_to_float32,
)

CONTINUOUS_SLOPES = "activation_joined_slopes"


def continuous_mrelu(
    x: Table,
    slopes: Table,
    breakpoints: Table = PARTITIONS[2],
    *,
    axis: int = -1,
    forward_mode: bool = False,
    min_slope: float | None = None,
    max_slope: float | None = None,
) -> Array:
    """The continuous piecewise linear function with MReLU's slopes and f(0) = 0.

    Args:
        x: The input, of any shape.
        slopes: `(n,)` or `(channels, n)`.
        breakpoints: `(n - 1,)` or `(channels, n - 1)`, in increasing order.
        axis: The channel axis of x.
        forward_mode: As in `mrelu`.
        min_slope: A lower limit on the slopes. A slope beyond a limit is reflected at it.
        max_slope: An upper limit.

    Returns:
        An array of x's shape and floating dtype.

    Examples:
        >>> continuous_mrelu([-1.0, 0.5, 3.0], [0.0, 1.0, 0.5], [0.0, 1.0]).tolist()
        [0.0, 0.5, 2.0]
    """
    slopes, breakpoints = validate_breakpoints(slopes, breakpoints)
    limits = SlopeRange(*slope_limits.validate_limits(min_slope, max_slope))
    return _continuous_mrelu(x, slopes, breakpoints, axis, forward_mode, limits)


@partial(jax.jit, static_argnames=("axis", "forward_mode", "limits"))
def _continuous_mrelu(
    x: Table, slopes: Table, breakpoints: Table, axis: int, forward_mode: bool, limits: SlopeRange
) -> Array:
    breakpoints = as_table(breakpoints, "breakpoints")
    count = breakpoints.shape[-1]
    slopes = limits.reflect(as_table(slopes, f"slopes (for {count} breakpoints)", count + 1))
    slopes, knots = broadcast_tables(slopes=slopes, breakpoints=breakpoints)
    intercepts = compute_continuous_intercepts(slopes, knots, knots > 0)
    return apply_piecewise_linear(x, slopes, intercepts, breakpoints, axis, forward_mode)


@dataclasses.dataclass(frozen=True)
class ContinuousMReLUParameterization(MReLUParameterization):
    names = (CONTINUOUS_SLOPES,)

    # It has no jumps. A `ClassVar` removes an inherited field from the constructor.
    jump_half_width: ClassVar[None] = None  # type: ignore[misc]
    jump_relative_half_width: ClassVar[None] = None  # type: ignore[misc]

    _: dataclasses.KW_ONLY
    min_slope: float | None = None
    max_slope: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        limits = slope_limits.validate_limits(self.min_slope, self.max_slope)
        object.__setattr__(self, "min_slope", limits[0])
        object.__setattr__(self, "max_slope", limits[1])

    def evaluate(self, x: Array, params: Params, **options: Any) -> Array:
        return self.evaluate_pieces(x, params, **options)

    def evaluate_pieces(self, x: Array, params: Params, **options: Any) -> Array:
        breakpoints = self.compute_breakpoints(params)
        return continuous_mrelu(x, self.compute_slopes(params), breakpoints, **options)

    def compute_slopes(self, params: Params) -> Array:
        """Returns the slopes of the pieces, which are within the limits."""
        slopes = promote_to_float32(jnp.asarray(params[self.trainable_names[0]]))
        return self._compute_slope_range(self.compute_breakpoints(params)).reflect(slopes)

    def clip_slopes(self, slopes: Array) -> Array:
        return self._compute_slope_range(np.array(self.breakpoints)).clip(slopes)

    def _compute_slope_range(self, breakpoints: Array | np.ndarray) -> SlopeRange:
        return SlopeRange(self.min_slope, self.max_slope)

    def fit(self, target: fitting.Target) -> list[np.ndarray]:
        breakpoints = np.array(self.breakpoints)
        slopes = fitting.fit_spline(target, breakpoints, {0: 0}).get_interval_slopes(breakpoints)
        if self.min_slope is None and self.max_slope is None:
            return [slopes]
        with jax.core.eval_context():
            return [np.asarray(self.clip_slopes(jnp.float32(slopes)))]


@dataclasses.dataclass(frozen=True)
class CorrectedParameterization(PickleMixin, ContinuousMReLUParameterization):
    """`base(x)` plus a continuous MReLU that is initialized to zero."""

    base: Function = jax.nn.gelu

    def __post_init__(self) -> None:
        super().__post_init__()
        if not callable(self.base):
            raise ValueError(f"base must be a function, got {self.base!r}.")
        slope_limits.check_base(self.base, self.min_slope, self.max_slope)

    def get_base(self) -> Function:
        return self.base

    def evaluate(self, x: Array, params: Params, **options: Any) -> Array:
        return self.base(as_floating(x)) + self.evaluate_pieces(x, params, **options)

    def _compute_slope_range(self, breakpoints: Array | np.ndarray) -> SlopeRange:
        if self.min_slope is None and self.max_slope is None:
            return SlopeRange(None, None)
        # Each outer interval is divided into parts of increasing width.
        inner = jnp.float32(breakpoints)
        anchors = inner if inner.size else jnp.zeros(1, inner.dtype)
        distances = jnp.expand_dims(
            jnp.float32(slope_limits.CHECKED_DISTANCES), range(inner.ndim - 1)
        )
        left, right = anchors[..., :1] - distances[..., ::-1], anchors[..., -1:] + distances
        edges = jnp.concatenate([left, inner, right], -1)
        allowed = slope_limits.compute_correction_range(
            self.base, self.min_slope, self.max_slope, edges
        )
        count, part_count = inner.shape[-1] + 1, edges.shape[-1] - 1
        starts = np.r_[0, distances.size + np.arange(count - 1)]
        stops = np.r_[starts[1:], part_count]
        part_indices = np.minimum(
            starts[:, None] + np.arange(2 * distances.size), stops[:, None] - 1
        )
        return allowed.intersect(lambda limit: limit[..., part_indices])

    def fit(self, target: fitting.Target) -> list[np.ndarray]:
        base = fitting.as_target(self.base, "base")
        return super().fit(lambda points: target(points) - base(points))

    def compute_initial_params(self, like: Function | None = None) -> InitialParams:
        if like is None or like is self.base:
            return {self.trainable_names[0]: np.zeros(len(self.breakpoints) + 1)}
        return super().compute_initial_params(like)
