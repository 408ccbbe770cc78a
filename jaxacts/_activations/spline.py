"""A base function plus a B-spline on uniform knots."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxacts._activations import fitting, slope_limits
from jaxacts._activations.base import (
    MAX_INTERVAL_COUNT,
    Function,
    InitialParams,
    Parameterization,
    Params,
    get_calibrated_name,
)
from jaxacts._activations.slope_limits import SlopeRange
from jaxacts._activations.tables import cumsum_from_anchor
from jaxacts._pickling import PickleMixin
from jaxacts._piecewise import apply_b_spline
from jaxacts._validation import (
    Table,
    align_to_channel_axis,
    as_floating,
    as_table,
    broadcast_tables,
    check_increasing,
    check_plain_function,
    promote_to_float32,
    validate_integer,
    validate_positive,
)

DEFAULT_KNOT_COUNT = 49
DEFAULT_BOUNDS = (-2.0, 2.0)
DEFAULT_DEGREE = 3
MAX_DEGREE = 5

COEFFICIENTS = "activation_coefficients"
BOUNDS = "activation_spline_bounds"
_POINTS_PER_INTERVAL = 16
_MAX_BOUND = 1e30


def spline(
    x: Table,
    coefficients: Table,
    bounds: Table = DEFAULT_BOUNDS,
    *,
    base: Function | None = jax.nn.gelu,
    degree: int = DEFAULT_DEGREE,
    min_slope: float | None = None,
    max_slope: float | None = None,
    axis: int = -1,
) -> Array:
    """`base(x)` plus a B-spline on uniform knots, with `degree - 1` continuous derivatives.

    Beyond the bounds, the knots continue and the first and last coefficient repeat. The B-spline is
    thus as smooth there, and constant from `degree - 1` intervals on. Derivatives of any order work
    in both modes.

    Args:
        x: The input, of any shape.
        coefficients: `(knots + degree - 1,)` or `(channels, knots + degree - 1)`, for at least 2
            knots. They are those of `scipy.interpolate.BSpline`.
        bounds: The first and last knot: `(2,)` or `(channels, 2)`.
        base: An elementwise function, or None for the B-spline alone.
        degree: From 1 to 5.
        min_slope: A lower limit on the slope of the whole function, for any coefficients.
        max_slope: An upper limit. `base` must satisfy both.
        axis: The channel axis of x.

    Returns:
        An array of x's shape and floating dtype.

    Examples:
        >>> spline([-3.0, 0.5], [1.0, 0.0, 2.0], [-1.0, 1.0], base=jnp.abs, degree=1).tolist()
        [4.0, 1.5]
    """
    _check_bounds(bounds)
    options = _validate_options(base, degree, min_slope, max_slope)
    return _spline(x, coefficients, bounds, options, axis, include_base=True)


@dataclasses.dataclass(frozen=True)
class _Options:
    base: Function | None
    degree: int
    min_slope: float | None
    max_slope: float | None

    @property
    def has_slope_limits(self) -> bool:
        return self.min_slope is not None or self.max_slope is not None


def _validate_options(
    base: Function | None, degree: int, min_slope: float | None, max_slope: float | None
) -> _Options:
    check_plain_function(base, "base")
    limits = slope_limits.validate_limits(min_slope, max_slope)
    slope_limits.check_base(base, *limits)
    return _Options(base, validate_integer(degree, "degree", 1, MAX_DEGREE), *limits)


def _check_bounds(bounds: Table) -> None:
    if check_increasing(bounds, "bounds"):
        values = np.asarray(bounds, np.float64)
        is_pair = values.shape[-1:] == (2,) and np.abs(values).max(initial=0) < _MAX_BOUND
        if not is_pair or (np.diff(np.float32(values)) == 0).any():
            raise ValueError(
                f"bounds must be two different numbers within ±{_MAX_BOUND:g}, "
                f"got {values.tolist()}."
            )


@partial(jax.jit, static_argnames=("options", "axis", "include_base"))
def _spline(
    x: Table, coefficients: Table, bounds: Table, options: _Options, axis: int, include_base: bool
) -> Array:
    x, degree = as_floating(x), options.degree
    z = promote_to_float32(x)
    table = as_table(coefficients, "coefficients").astype(z.dtype)
    if table.shape[-1] <= degree:
        raise ValueError(
            f"coefficients must have at least {degree + 1} entries for degree={degree}, got shape "
            f"{table.shape}."
        )
    bounds = as_table(bounds, "bounds", 2).astype(z.dtype)
    offset = None
    if options.has_slope_limits:
        # The offset is added last, so that its rounding cannot change a slope.
        offset, table = _limit_slopes(table, bounds, options, SlopeRange.reflect)
    lower, upper = jnp.unstack(align_to_channel_axis(bounds, "bounds", x, axis), axis=-1)
    # Traced bounds that are not increasing or not finite give NaN.
    is_valid = ((lower < upper) & jnp.isfinite(upper - lower)).astype(z.dtype)
    scale = (table.shape[-1] - degree) / (upper - lower) * (is_valid / is_valid)
    table = align_to_channel_axis(table, "coefficients", x, axis)
    padded = jnp.concatenate([table[..., :1]] * degree + [table] + [table[..., -1:]] * degree, -1)
    y = apply_b_spline((z - lower) * scale + degree, padded, degree)
    if offset is not None:
        y += align_to_channel_axis(offset, "coefficients", x, axis)[..., 0]
    if include_base and options.base is not None:
        y += options.base(x).astype(z.dtype)
    return y.astype(x.dtype)


def _compute_knots(bounds: Array, coefficient_count: int, degree: int) -> Array:
    """Returns the knots between which the B-spline is not constant, along the last axis."""
    lower, upper = bounds[..., :1], bounds[..., 1:]
    fractions = jnp.arange(1 - degree, coefficient_count, dtype=bounds.dtype)
    fractions = jnp.expand_dims(fractions / (coefficient_count - degree), range(bounds.ndim - 1))
    return lower + (upper - lower) * fractions


def _limit_slopes(
    table: Array, bounds: Array, options: _Options, project: Callable[[SlopeRange, Array], Array]
) -> tuple[Array, Array]:
    """Returns the middle coefficient, and the coefficients relative to it with slopes in range.

    The B-spline's slope at x is a weighted mean of the differences of adjacent coefficients. So
    each difference must be in the range of all `degree` intervals on which it has a weight.
    """
    count, degree = table.shape[-1], options.degree
    knots = _compute_knots(bounds, count, degree)
    allowed = slope_limits.compute_correction_range(
        options.base, options.min_slope, options.max_slope, knots
    )
    allowed = allowed.intersect(
        lambda limit: jnp.stack([limit[..., j : j + count - 1] for j in range(degree)], -1)
    )
    table, bounds = broadcast_tables(coefficients=table, bounds=bounds)
    spacing = jnp.diff(bounds) / (count - degree)
    steps = project(allowed, jnp.diff(table) / spacing) * spacing
    middle = count // 2
    on_right = jax.lax.broadcasted_iota(jnp.int32, steps.shape, steps.ndim - 1) >= middle
    return table[..., middle : middle + 1], cumsum_from_anchor(steps, on_right)


@dataclasses.dataclass(frozen=True)
class SplineParameterization(PickleMixin, Parameterization):
    names = (COEFFICIENTS,)

    base: Function | None = jax.nn.gelu
    knots: int = DEFAULT_KNOT_COUNT
    bounds: Any = DEFAULT_BOUNDS
    degree: int = DEFAULT_DEGREE
    calibrated: bool = False
    min_slope: float | None = None
    max_slope: float | None = None
    coefficient_scale: float = 1.0

    def __post_init__(self) -> None:
        bounds = np.asarray(self.bounds)
        if bounds.shape != (2,) or bounds.dtype.kind not in "iuf":
            raise ValueError(f"bounds must be a pair of numbers, got {self.bounds!r}.")
        _check_bounds(bounds)
        values = vars(self._options) | {
            "knots": validate_integer(self.knots, "knots", 2, MAX_INTERVAL_COUNT + 1),
            "bounds": tuple(bounds.astype(np.float64).tolist()),
            "coefficient_scale": validate_positive(self.coefficient_scale, "coefficient_scale"),
        }
        for name, value in values.items():
            object.__setattr__(self, name, value)

    @property
    def _options(self) -> _Options:
        return _validate_options(self.base, self.degree, self.min_slope, self.max_slope)

    @property
    def _coefficient_count(self) -> int:
        return self.knots + self.degree - 1

    @classmethod
    def get_stored_names(cls) -> tuple[str, ...]:
        return COEFFICIENTS, get_calibrated_name(COEFFICIENTS), BOUNDS

    @property
    def trainable_names(self) -> tuple[str, ...]:
        return (get_calibrated_name(COEFFICIENTS),) if self.calibrated else self.names

    def get_piece_degree(self) -> int:
        return self.degree

    def get_base(self) -> Function | None:
        return self.base

    def evaluate(self, x: Array, params: Params, **options: Any) -> Array:
        return self._evaluate(x, params, options["axis"], include_base=True)

    def evaluate_pieces(self, x: Array, params: Params, **options: Any) -> Array:
        return self._evaluate(x, params, options["axis"], include_base=False)

    def _evaluate(self, x: Array, params: Params, axis: int, *, include_base: bool) -> Array:
        coefficients = self.coefficient_scale * promote_to_float32(params[self.trainable_names[0]])
        if coefficients.shape[-1] != self._coefficient_count:
            raise ValueError(
                f"knots={self.knots} and degree={self.degree} need {self._coefficient_count} "
                f"coefficients, got shape {coefficients.shape}."
            )
        return _spline(x, coefficients, self._get_bounds(params), self._options, axis, include_base)

    def _get_bounds(self, params: Params) -> Any:
        return jax.lax.stop_gradient(params[BOUNDS]) if self.calibrated else self.bounds

    def compute_default_params(self) -> list[np.ndarray]:
        return [np.zeros(self._coefficient_count)]

    def fit(self, target: fitting.Target) -> list[np.ndarray]:
        from scipy import interpolate  # Deferred: it would slow down `import jaxacts`.

        lower, upper = self.bounds
        points = np.linspace(lower, upper, _POINTS_PER_INTERVAL * (self.knots - 1) + 1)
        values = target(points)
        if self.base is not None:
            values = values - fitting.as_target(self.base, "base")(points)
        indices = np.arange(-self.degree, self.knots + self.degree)
        knots = lower + (upper - lower) * indices / (self.knots - 1)
        knots[[self.degree, -1 - self.degree]] = self.bounds
        fitted = interpolate.make_lsq_spline(points, values, knots, self.degree, axis=-1)
        coefficients = np.moveaxis(fitted.c, 0, -1)
        if self._options.has_slope_limits:
            with jax.core.eval_context():
                table = jnp.float32(coefficients.reshape(-1, self._coefficient_count))
                parts = _limit_slopes(
                    table, jnp.float32(self.bounds), self._options, SlopeRange.clip
                )
            coefficients = np.add(*map(np.asarray, parts)).reshape(coefficients.shape)
        return [coefficients / self.coefficient_scale]

    def compute_breakpoints(self, params: Params) -> Array:
        bounds = promote_to_float32(jnp.asarray(self._get_bounds(params)))
        return _compute_knots(bounds, self._coefficient_count, self.degree)

    def get_state(self) -> InitialParams:
        return {BOUNDS: np.array(self.bounds)} if self.calibrated else {}
