"""Continuous MReLU, alone and as a learned correction to a base function."""

import dataclasses
from functools import partial
from typing import Any, ClassVar

import jax
import numpy as np
from jax import Array

from jaxacts._activations import fitting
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
)

CONTINUOUS_SLOPES = "activation_joined_slopes"


def continuous_mrelu(
    x: Table,
    slopes: Table,
    breakpoints: Table = PARTITIONS[2],
    *,
    axis: int = -1,
    forward_mode: bool = False,
) -> Array:
    """The continuous piecewise linear function with MReLU's slopes and f(0) = 0.

    Args:
        x: The input, of any shape.
        slopes: `(n,)` or `(channels, n)`.
        breakpoints: `(n - 1,)` or `(channels, n - 1)`, in increasing order.
        axis: The channel axis of x.
        forward_mode: As in `mrelu`.

    Returns:
        An array of x's shape and floating dtype.

    Examples:
        >>> continuous_mrelu([-1.0, 0.5, 3.0], [0.0, 1.0, 0.5], [0.0, 1.0]).tolist()
        [0.0, 0.5, 2.0]
    """
    slopes, breakpoints = validate_breakpoints(slopes, breakpoints)
    return _continuous_mrelu(x, slopes, breakpoints, axis, forward_mode)


@partial(jax.jit, static_argnames=("axis", "forward_mode"))
def _continuous_mrelu(
    x: Table, slopes: Table, breakpoints: Table, axis: int, forward_mode: bool
) -> Array:
    breakpoints = as_table(breakpoints, "breakpoints")
    count = breakpoints.shape[-1]
    slopes = as_table(slopes, f"slopes (for {count} breakpoints)", count + 1)
    slopes, knots = broadcast_tables(slopes=slopes, breakpoints=breakpoints)
    intercepts = compute_continuous_intercepts(slopes, knots, knots > 0)
    return apply_piecewise_linear(x, slopes, intercepts, breakpoints, axis, forward_mode)


@dataclasses.dataclass(frozen=True)
class ContinuousMReLUParameterization(MReLUParameterization):
    names = (CONTINUOUS_SLOPES,)

    # It has no jumps. A `ClassVar` removes an inherited field from the constructor.
    jump_half_width: ClassVar[None] = None  # type: ignore[misc]
    jump_relative_half_width: ClassVar[None] = None  # type: ignore[misc]

    def evaluate(self, x: Array, params: Params, **options: Any) -> Array:
        slopes = params[self.trainable_names[0]]
        return continuous_mrelu(x, slopes, self.compute_breakpoints(params), **options)

    def fit(self, target: fitting.Target) -> list[np.ndarray]:
        breakpoints = np.array(self.breakpoints)
        return [fitting.fit_spline(target, breakpoints, {0: 0}).get_interval_slopes(breakpoints)]


@dataclasses.dataclass(frozen=True)
class CorrectedParameterization(PickleMixin, ContinuousMReLUParameterization):
    """`base(x)` plus a continuous MReLU that is initialized to zero."""

    base: Function = jax.nn.gelu

    def evaluate(self, x: Array, params: Params, **options: Any) -> Array:
        return self.base(as_floating(x)) + super().evaluate(x, params, **options)

    def fit(self, target: fitting.Target) -> list[np.ndarray]:
        return super().fit(lambda points: target(points) - fitting.as_target(self.base)(points))

    def compute_initial_params(self, like: Function | None = None) -> InitialParams:
        if like is None or like is self.base:
            return {self.trainable_names[0]: np.zeros(len(self.breakpoints) + 1)}
        return super().compute_initial_params(like)
