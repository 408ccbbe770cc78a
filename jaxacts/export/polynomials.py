"""Recovers the polynomial on each interval of an activation from its values, for every family."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from scipy.interpolate import PPoly

from jaxacts._activations.bipolar import flip_signs
from jaxacts.export.components import split_activation

_RELATIVE_NOISE = 1e-12


def to_ppoly(
    activation: Any, *, variables: Any = None, num_channels: int | None = None
) -> PPoly | list[PPoly]:
    """Returns the piecewise part of an activation as SciPy polynomials of its input.

    The activation is that part plus its base, if it has one: for `"spline:base=tanh"`, it is
    `tanh(x) + ppoly(x)`. An input scale and a bipolar sign are included in the polynomials, and
    also apply to the base.

    Args:
        activation: An `ActivationPytree`, or a layer from `jaxacts.linen` or `jaxacts.nnx`.
        variables: The variables of a Linen layer, as its `apply` takes them.
        num_channels: The channel count, which a bipolar activation with shared parameters needs.

    Returns:
        One polynomial if all channels share the function and `num_channels` is None, and otherwise
        a list with one per channel. Each extrapolates its outer pieces.

    Raises:
        ValueError: The activation has no piecewise polynomial part, as with `tanh` or `rational`.

    Examples:
        >>> import jaxacts
        >>> to_ppoly(jaxacts.create_activation("prelu"))([-2.0, 3.0]).round(6).tolist()
        [-0.5, 3.0]
    """
    components = split_activation(activation, variables)
    if components.parameterization is None:
        raise ValueError(
            f"{components.kind} is a fixed function, with no learned pieces. Use format_source."
        )
    count = components.num_channels if num_channels is None else num_channels
    if components.num_channels not in (None, count) or (count is not None and count < 1):
        expected = components.num_channels or "a positive integer"
        raise ValueError(f"num_channels must be {expected}, got {num_channels}.")
    signs = np.ones(count or 1)
    if components.layout is not None:
        if count is None:
            raise ValueError("The channels of a bipolar activation differ. Pass num_channels.")
        with jax.core.eval_context():
            signs = np.float64(flip_signs(signs, 0, components.layout, None))
    factors = (signs * components.scales)[:, None]
    # With a scale of 0 the function is constant, so its breakpoints are arbitrary.
    breakpoints = components.compute_breakpoints() / np.where(factors, factors, 1)
    # A value on a breakpoint, in either precision, is right of it; if x is negated, left of it.
    rounded = np.float64(np.float32(breakpoints))
    mirrored = np.nextafter(np.maximum(breakpoints, rounded), np.inf)
    edges = extend_edges(np.sort(np.where(factors < 0, mirrored, np.minimum(breakpoints, rounded))))

    def evaluate(x: np.ndarray) -> np.ndarray:
        return signs[:, None] * components.evaluate_pieces(factors * x)  # type: ignore[no-any-return]

    coefficients = interpolate_pieces(evaluate, edges, edges[:, :-1], components.degree)
    polynomials = [
        PPoly(rows[np.diff(knots) > 0].T, np.unique(knots))
        for rows, knots in zip(coefficients, edges, strict=True)
    ]
    return polynomials if count else polynomials[0]


def extend_edges(breakpoints: np.ndarray) -> np.ndarray:
    """Returns the edges of all intervals, with a finite outer edge on each side."""
    ends = breakpoints if breakpoints.size else np.zeros((len(breakpoints), 1))
    first, last = ends[:, :1], ends[:, -1:]
    return np.c_[first - np.maximum(abs(first), 1), breakpoints, last + np.maximum(abs(last), 1)]  # type: ignore[no-any-return]


def interpolate_pieces(
    evaluate: Callable[[np.ndarray], np.ndarray],
    edges: np.ndarray,
    origins: np.ndarray,
    degree: int,
) -> np.ndarray:
    """Returns each interval's coefficients of the powers of `x - origin`, the highest first.

    Args:
        evaluate: Maps float64 points of shape `(rows, n)` to the function's values.
        edges: Shape `(rows, intervals + 1)`.
        origins: Shape `(rows, intervals)`.
        degree: The highest power.
    """
    widths = np.diff(edges)[..., None]
    widths = np.where(widths > 0, widths, 1)  # An empty interval has any polynomial.
    points = edges[:, :-1, None] + widths * np.linspace(0, 1, degree + 3)[1:-1]
    values = evaluate(points.reshape(len(points), -1)).reshape(points.shape)
    powers = np.arange(degree, -1, -1)
    matrix = ((points - origins[..., None]) / widths)[..., None] ** powers
    coefficients = np.linalg.solve(matrix, (values - values[..., :1])[..., None])[..., 0]
    coefficients[..., -1] += values[..., 0]
    is_noise = abs(coefficients) < _RELATIVE_NOISE * abs(values).max(-1, keepdims=True)
    return np.where(is_noise, 0, coefficients) / widths**powers  # type: ignore[no-any-return]
