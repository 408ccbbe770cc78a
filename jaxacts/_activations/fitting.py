"""Least-squares fits in NumPy, for the initial values of parameters."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

type Target = Callable[[np.ndarray], np.ndarray]
"""Maps points of shape (P,) to values of shape (..., P); leading axes are fitted separately."""

SMOOTH_FIT_POINTS = np.linspace(-3, 3, 601)  # For activations without breakpoints.
_POINTS_PER_INTERVAL = 256
_MIN_NONLINEAR_FRACTION = 0.1


def leaky_relu(points: np.ndarray) -> np.ndarray:
    """The default initialization: leaky ReLU with slope 0.25."""
    return np.where(points < 0, 0.25 * points, points)


def get_function_name(function: object) -> str:
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def as_target(like: Callable[[jax.Array], jax.Array], name: str = "like") -> Target:
    """Converts an activation function to a `Target` that runs eagerly, even under `jit`."""
    if not callable(like):
        raise TypeError(f"{name} must be a function such as jax.nn.relu, got {like!r}.")

    def evaluate_target(points: np.ndarray) -> np.ndarray:
        # A second call with two channels detects a function that is bipolar or mixes channels.
        with jax.core.eval_context():
            values, pairs = (
                np.asarray(like(jnp.asarray(np.tile(points[:, None], channels))), np.float64)
                for channels in (1, 2)
            )
        is_elementwise = values.shape == (points.size, 1) and np.allclose(pairs, values, 1e-4, 1e-5)
        if not (is_elementwise and np.isfinite(values).all()):
            raise ValueError(
                f"{name} must be elementwise and finite from {points.min():.3g} to "
                f"{points.max():.3g}, got {like!r}. "
                "For a bipolar activation, wrap the layer in Bipolar."
            )
        return values[:, 0]

    return evaluate_target


def sample_points(breakpoints: np.ndarray) -> np.ndarray:
    """Returns equally many points in every interval, with shape `(intervals, points)`.

    An outer interval is given the width of the adjacent one, and at least 1.
    """
    inner = breakpoints if breakpoints.size else np.zeros(1)
    widths = np.diff(inner) if inner.size > 1 else np.ones(1)
    edges = np.r_[inner[0] - max(widths[0], 1), breakpoints, inner[-1] + max(widths[-1], 1)]
    fractions = (np.arange(_POINTS_PER_INTERVAL) + 0.5) / _POINTS_PER_INTERVAL
    points = edges[:-1, None] + np.diff(edges)[:, None] * fractions
    # The target is evaluated in float32. Rounding the points too makes a linear fit exact.
    return points.astype(np.float32).astype(np.float64)


def select_check_points(breakpoints: np.ndarray) -> np.ndarray:
    """Returns at most a few thousand of the points on which an activation is fitted."""
    points = sample_points(breakpoints).ravel() if breakpoints.size else SMOOTH_FIT_POINTS
    return np.float64(np.float32(points[:: points.size // 2048 + 1]))


def is_degenerate(points: np.ndarray, expected: np.ndarray, actual: np.ndarray) -> bool:
    """Whether the fit `actual` has almost none of the nonlinear part of its target `expected`."""
    if not np.isfinite(actual).all():
        return True
    target, fit = (
        y - np.polynomial.Polynomial.fit(points, y, 1)(points) for y in (expected, actual)
    )
    is_nonlinear = np.abs(target).max() > 1e-3 * np.abs(expected).max()
    return bool(is_nonlinear and fit @ target < _MIN_NONLINEAR_FRACTION * (target @ target))


def fit_slopes_through_origin(target: Target, breakpoints: np.ndarray) -> np.ndarray:
    """Returns the least-squares slope of a line through the origin, for each interval."""
    points = sample_points(breakpoints)
    values = target(points.ravel())
    values = values.reshape(*values.shape[:-1], *points.shape)
    return (values * points).sum(-1) / np.maximum((points**2).sum(-1), np.finfo(float).tiny)


class Spline(NamedTuple):
    """A continuous piecewise linear function, extended linearly beyond its outer knots."""

    knots: np.ndarray
    heights: np.ndarray

    @property
    def slopes(self) -> np.ndarray:
        return remove_rounding_noise(np.diff(self.heights) / np.diff(self.knots))

    @property
    def inner_heights(self) -> np.ndarray:
        return remove_rounding_noise(self.heights[..., 1:-1])

    def get_slope_changes(self, breakpoints: np.ndarray) -> np.ndarray:
        """The change of slope at each of the fitted breakpoints; divided among equal ones."""
        indices = np.cumsum(_mark_distinct(breakpoints)) - 1
        return remove_rounding_noise(np.diff(self.slopes) / np.bincount(indices))[..., indices]

    def get_interval_slopes(self, breakpoints: np.ndarray) -> np.ndarray:
        """The slope on each interval of the fitted breakpoints; 0 on an empty interval."""
        is_nonempty = np.r_[_mark_distinct(breakpoints), True]
        return np.where(is_nonempty, self.slopes[..., np.cumsum(is_nonempty) - 1], 0)


def fit_spline(target: Target, breakpoints: np.ndarray, fixed: Mapping[float, float]) -> Spline:
    """The least-squares spline with these breakpoints that passes through the `fixed` points.

    In terms of the heights at the knots the problem is sparse, so the cost is linear.
    """
    from scipy import sparse  # Deferred: it would slow down `import jaxacts`.

    inner = breakpoints[_mark_distinct(breakpoints)]
    first, last = inner[[0, -1]] if inner.size else (0, 0)
    knots = np.r_[first - 1, inner, last + 1]

    def build_basis(points: np.ndarray) -> sparse.csr_array:
        left = np.searchsorted(inner, points, side="right")
        fraction = (points - knots[left]) / np.diff(knots)[left]
        entries = np.c_[1 - fraction, fraction].ravel(), np.c_[left, left + 1].ravel()
        row_starts = 2 * np.arange(points.size + 1)
        return sparse.csr_array((*entries, row_starts), (points.size, knots.size))

    points = sample_points(breakpoints).ravel()
    basis, constraints = build_basis(points), build_basis(np.array([*fixed], float))
    values = target(points)
    columns = values.reshape(-1, points.size).T
    # The normal equations, with a Lagrange multiplier for each fixed point.
    matrix = sparse.block_array(
        [[basis.T @ basis, constraints.T], [constraints, None]], format="csc"
    )
    fixed_values = np.outer([*fixed.values()], np.ones(columns.shape[1]))
    solution = sparse.linalg.splu(matrix).solve(np.r_[basis.T @ columns, fixed_values])
    return Spline(knots, solution[: knots.size].T.reshape(*values.shape[:-1], -1))


def _mark_distinct(breakpoints: np.ndarray) -> np.ndarray:
    """Whether each breakpoint exceeds the previous one, in float32."""
    return np.diff(breakpoints.astype(np.float32), prepend=-np.inf) > 0


def remove_rounding_noise(values: np.ndarray) -> np.ndarray:
    return np.where(np.abs(values) < 1e-8, 0, values)
