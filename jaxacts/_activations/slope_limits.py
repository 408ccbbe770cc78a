"""Keeps the slope of `base(x) + correction(x)` between `min_slope` and `max_slope`."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxacts._activations import fitting
from jaxacts._activations.base import Function
from jaxacts._validation import make_hashable

# A base is checked from -2¹⁴ to 2¹⁴, most densely near 0.
CHECKED_DISTANCES = 2.0 ** np.arange(15)
_CHECKED_POINTS = np.float32(
    np.sinh(np.linspace(-1, 1, 20_001) * np.arcsinh(CHECKED_DISTANCES[-1]))
)
_TOLERANCE = 1e-6
_SAMPLE_COUNT = 64
# The samples exclude this fraction of each end of an interval, where the base may have a kink.
_INSET = 1e-6
_MAX_SAMPLED_WIDTH = 8  # In a wider interval, the samples could miss a feature of the base.


@dataclasses.dataclass(frozen=True)
class SlopeRange:
    """The slopes that a correction may have. None is unlimited; an array has one per slope."""

    lower: Array | float | None
    upper: Array | float | None

    def intersect(self, group: Callable[[Array], Array]) -> "SlopeRange":
        """Returns the ranges that several intervals allow. `group` puts them on a new last axis."""
        lower, upper = jax.tree.map(group, (self.lower, self.upper))
        return SlopeRange(
            None if lower is None else lower.max(-1), None if upper is None else upper.min(-1)
        )

    def clip(self, slopes: Array) -> Array:
        return jnp.clip(slopes, *self._align_limits(slopes))

    def reflect(self, slopes: Array) -> Array:
        """Reflects `slopes` at the limits until they are in range.

        The derivative is ±1 everywhere. Clipping would stop a parameter that crosses a limit, and a
        sigmoid could not start on one.
        """
        lower, upper = self._align_limits(slopes)
        if upper is None:
            return (
                slopes if lower is None else jnp.where(slopes < lower, 2 * lower - slopes, slopes)
            )
        if lower is None:
            return jnp.where(slopes > upper, 2 * upper - slopes, slopes)
        width = upper - lower
        phase = (slopes - lower) % jnp.where(width > 0, 2 * width, 1)
        reflected = jnp.where(phase < width, lower + phase, upper - (phase - width))
        reflected = jnp.where((slopes >= lower) & (slopes <= upper), slopes, reflected)
        return jnp.where(width > 0, reflected, lower + 0 * slopes)

    def _align_limits(self, slopes: Array) -> tuple[Array | None, Array | None]:
        def align(limit: Array | float) -> Array:
            return jax.lax.broadcast_to_rank(jnp.asarray(limit, slopes.dtype), slopes.ndim)

        return jax.tree.map(align, (self.lower, self.upper))  # type: ignore[no-any-return]


def validate_limits(
    min_slope: float | None, max_slope: float | None
) -> tuple[float | None, float | None]:
    """Returns both limits as floats or None."""
    lower, upper = _as_limit("min_slope", min_slope), _as_limit("max_slope", max_slope)
    if lower is not None and upper is not None and lower >= upper:
        raise ValueError(
            f"min_slope must be less than max_slope, got min_slope={lower} and max_slope={upper}."
        )
    return lower, upper


def check_base(base: Function | None, min_slope: float | None, max_slope: float | None) -> None:
    """Raises if `base`, which is the function with a zero correction, violates a limit."""
    if min_slope is None and max_slope is None:
        return
    smallest, largest, *_ = _measure_base(base)
    if min_slope is not None and not smallest >= min_slope - _TOLERANCE:
        violated = f"min_slope={min_slope}"
    elif max_slope is not None and not largest <= max_slope + _TOLERANCE:
        violated = f"max_slope={max_slope}"
    else:
        return
    raise ValueError(
        f"{violated} applies to the whole function, but the slope of base="
        f"{base and fitting.get_function_name(base)} ranges from {smallest:.4g} to "
        f"{largest:.4g}. Choose a base within the limits, such as identity."
    )


def compute_correction_range(
    base: Function | None, min_slope: float | None, max_slope: float | None, edges: Array
) -> SlopeRange:
    """Returns the range of a correction's slope on each interval between consecutive `edges`.

    It includes 0, because `check_base` has accepted `base`.
    """
    fractions = jnp.linspace(_INSET, 1 - _INSET, _SAMPLE_COUNT, dtype=edges.dtype)
    x = edges[..., :-1, None] + jnp.diff(edges)[..., None] * jnp.expand_dims(
        fractions, range(edges.ndim)
    )
    slopes = jnp.zeros_like(x) if base is None else _compute_slopes(base, x)
    # The differences bound how far the base's slope exceeds the samples, between and beside them.
    first, second = (jnp.abs(jnp.diff(slopes, order)).max(-1) for order in (1, 2))
    margin = 2 * _INSET * _SAMPLE_COUNT * first + second / 4
    overall = _measure_base(base)
    is_curved = (edges[..., 1:] > overall.curve_start) & (edges[..., :-1] < overall.curve_end)
    is_coarse = is_curved & (jnp.diff(edges) > _MAX_SAMPLED_WIDTH)
    smallest = jnp.where(is_coarse, overall.smallest_slope, slopes.min(-1) - margin)
    largest = jnp.where(is_coarse, overall.largest_slope, slopes.max(-1) + margin)
    return SlopeRange(
        None if min_slope is None else jnp.minimum(min_slope - smallest, 0),
        None if max_slope is None else jnp.maximum(max_slope - largest, 0),
    )


def _as_limit(name: str, value: float | None) -> float | None:
    value = make_hashable(value)
    if value is None:
        return None
    if isinstance(value, bool) or not (isinstance(value, numbers.Real) and math.isfinite(value)):
        raise ValueError(f"{name} must be a finite number or None, got {value!r}.")
    return float(value)


def _compute_slopes(function: Function, x: Array) -> Array:
    return jax.grad(lambda x: function(x).sum())(x)


class _BaseMeasurement(NamedTuple):
    """The base's slope is constant left of `curve_start` and right of `curve_end`."""

    smallest_slope: float = 0.0
    largest_slope: float = 0.0
    curve_start: float = math.inf
    curve_end: float = -math.inf


@lru_cache(maxsize=256)
def _measure_base(base: Function | None) -> _BaseMeasurement:
    if base is None:
        return _BaseMeasurement()
    x = _CHECKED_POINTS.astype(np.float64)
    y = fitting.as_target(base, "base")(x)
    with jax.core.eval_context():
        slopes = np.asarray(jax.jit(_compute_slopes, static_argnums=0)(base, _CHECKED_POINTS))
    # Difference quotients, less their rounding error, show a jump.
    noise = 8 * np.finfo(np.float32).eps * (1 + np.abs(y[1:]))
    smallest, largest = (np.diff(y) + noise) / np.diff(x), (np.diff(y) - noise) / np.diff(x)
    return _BaseMeasurement(
        float(np.r_[slopes, smallest].min()),
        float(np.r_[slopes, largest].max()),
        float(x[:-1][abs(slopes[1:] - slopes[0]) > _TOLERANCE].min(initial=np.inf)),
        float(x[1:][abs(slopes[:-1] - slopes[-1]) > _TOLERANCE].max(initial=-np.inf)),
    )
