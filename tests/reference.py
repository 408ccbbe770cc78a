"""The definitions in float64 NumPy, written without any of the library's code."""

import numpy as np
from scipy.interpolate import BSpline

PARTITION_2 = np.array([-7.0, -3, -1, 0, 1, 3, 7])
FIGURE_4 = np.array([0.1, 0.25, 0.5, 1, 1, 0.5, 0.25, 0.1], np.float32)


def normal(shape, seed=0, scale=1.0, dtype=np.float32):
    return np.asarray(np.random.default_rng(seed).normal(0, scale, shape), dtype)


def piecewise(x, slopes, breakpoints=PARTITION_2, intercepts=None, *, axis=-1, cotangent=1.0):
    """The value, and the gradients for x, the slopes and the intercepts."""
    x, slopes, breakpoints = (np.asarray(a, np.float64) for a in (x, slopes, breakpoints))
    intercepts = np.zeros(slopes.shape[-1]) if intercepts is None else np.asarray(intercepts, float)
    cotangent = np.broadcast_to(np.asarray(cotangent, np.float64), x.shape)
    y, dx = np.zeros_like(x), np.zeros_like(x)
    dslopes, dintercepts = np.zeros_like(slopes), np.zeros_like(intercepts)
    per_channel = max(slopes.ndim, breakpoints.ndim, intercepts.ndim) == 2
    for channel in range(x.shape[axis] if per_channel else 1):
        where = (slice(None),) * (axis % x.ndim) + (channel,) if per_channel else ...
        k, b, c, dk, dc = (
            table[channel] if table.ndim == 2 else table
            for table in (slopes, breakpoints, intercepts, dslopes, dintercepts)
        )
        interval = np.searchsorted(b, x[where], side="right")
        y[where] = k[interval] * x[where] + c[interval]
        dx[where] = k[interval] * cotangent[where]
        dk += np.bincount(interval.ravel(), (cotangent[where] * x[where]).ravel(), k.size)
        dc += np.bincount(interval.ravel(), cotangent[where].ravel(), k.size)
    return y, dx, dslopes, dintercepts


def continuous_piecewise(x, slopes, breakpoints, anchor):
    """The continuous function with these slopes that passes through (anchor, anchor)."""
    edges = [-np.inf, *breakpoints, np.inf]
    return anchor + sum(
        slope * (np.clip(x, edges[i], edges[i + 1]) - np.clip(anchor, edges[i], edges[i + 1]))
        for i, slope in enumerate(slopes)
    )


def apl(x, weights, hinges):
    return np.maximum(x, 0) + sum(
        a * np.maximum(0, b - x) for a, b in zip(weights, hinges, strict=True)
    )


def pwlu(x, heights, outer, bounds):
    inside = np.interp(x, np.linspace(*bounds, len(heights)), heights)
    return (
        inside + outer[0] * np.minimum(x - bounds[0], 0) + outer[1] * np.maximum(x - bounds[1], 0)
    )


def rational(x, a, b):
    return np.polyval(a[::-1], x) / (1 + sum(np.abs(c * x ** (k + 1)) for k, c in enumerate(b)))


def finite_differences(function, argument, step=1e-6):
    """The gradient of a scalar NumPy function, by central differences."""
    argument = np.asarray(argument, np.float64)
    offsets = step * np.eye(argument.size).reshape(-1, *argument.shape)
    slopes = [(function(argument + d) - function(argument - d)) / (2 * step) for d in offsets]
    return np.reshape(slopes, argument.shape)


def assert_close(actual, expected, tolerance=1e-5):
    """Equal to within `tolerance` of the largest expected magnitude."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    size = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * size)


def build_spline_basis(x, knot_count, degree, bounds, order=0):
    """SciPy's basis, or its derivative, on a last axis; the outer coefficients repeat."""
    spacing, padding = (bounds[1] - bounds[0]) / (knot_count - 1), degree + 1
    knots = bounds[0] + spacing * np.arange(-degree - padding, knot_count + degree + padding)
    coefficients = np.pad(np.eye(knot_count + degree - 1), [(padding, padding), (0, 0)], "edge")
    x = np.clip(np.float64(x), knots[degree], knots[-degree - 2])
    return BSpline(knots, coefficients, degree)(x, order)
