"""The rational activation."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxacts._activations import fitting
from jaxacts._activations.base import Parameterization, Params
from jaxacts._implementation import is_reference_selected
from jaxacts._piecewise import apply_smooth_function
from jaxacts._validation import (
    Table,
    align_to_channel_axis,
    as_floating,
    as_table,
    broadcast_tables,
    match_sharding,
    normalize_axis,
    promote_to_float32,
)

_DEGREES = (5, 4)
_FIT_STEP_COUNT = 200


def rational(
    x: Table, numerator: Table, denominator: Table, *, axis: int = -1, grouped: bool = False
) -> Array:
    """Padé activation unit: `Σ a[k] x^k / (1 + Σ |b[k] x^(k + 1)|)`, which has no poles.

    Args:
        x: The input, of any shape.
        numerator: a, as `(m + 1,)` or `(channels, m + 1)`, from the constant term up.
        denominator: b, as `(n,)` or `(channels, n)`, from the linear term up.
        axis: The channel axis of x.
        grouped: The coefficients have a row per group of adjacent channels, instead of per channel.
            The group count must divide the channel count.

    Returns:
        An array of x's shape and floating dtype.

    Examples:
        >>> rational(jnp.array([-1.0, 1.0]), [0.0, 1.0], [1.0]).tolist()  # softsign
        [-0.5, 0.5]

    References:
        Molina, Schramowski and Kersting, Padé Activation Units, arXiv:1907.06732; version A of
        the authors' code. Groups: Yang and Wang, Kolmogorov-Arnold Transformer, arXiv:2409.10594.
    """
    return _rational(x, numerator, denominator, axis, grouped)


@partial(jax.jit, static_argnames=("axis", "grouped"))
def _rational(x: Table, numerator: Table, denominator: Table, axis: int, grouped: bool) -> Array:
    x = as_floating(x)
    a, b = broadcast_tables(
        numerator=as_table(numerator, "numerator"), denominator=as_table(denominator, "denominator")
    )
    if not a.shape[-1]:
        raise ValueError("numerator must have at least one coefficient, got 0.")
    a, b = match_sharding(a, b.sum(-1, keepdims=True)), match_sharding(b, a[..., :1])
    table = jnp.concatenate([a, jnp.abs(b)], -1).astype(promote_to_float32(x).dtype)
    if grouped and table.ndim == 2:
        table = _expand_groups(table, x.shape, axis)
    table = align_to_channel_axis(table, "numerator and denominator", x, axis)
    return apply_smooth_function(x, table, _RationalFunction(a.shape[-1])).astype(x.dtype)


def _expand_groups(table: Array, shape: tuple[int, ...], axis: int) -> Array:
    """Repeats each group's row of `table` for each of its channels."""
    (group_count, length), channel_count = table.shape, shape[normalize_axis(axis, shape)]
    if not group_count or channel_count % group_count:
        raise ValueError(
            f"groups={group_count} must divide the channel count, but x of shape {shape} has "
            f"{channel_count} channels along axis {axis}."
        )
    rows = jnp.broadcast_to(table[:, None], (group_count, channel_count // group_count, length))
    return rows.reshape(channel_count, length)


@dataclasses.dataclass(frozen=True)
class _RationalFunction:
    """A `SmoothFunction` of the numerator's coefficients and the denominator's magnitudes."""

    numerator_length: int

    def evaluate(self, x: Array, columns: list[Array]) -> Array:
        scaled = _Polynomials(x, columns, self.numerator_length, multiplier=1.0)
        return scaled.p / scaled.q * scaled.scale**scaled.degree

    def compute_slope(self, x: Array, columns: list[Array]) -> Array:
        scaled = _Polynomials(x, columns, self.numerator_length, multiplier=-1.0)
        dp = scaled.evaluate_derivative(scaled.a, scaled.unit)
        dq = scaled.evaluate_derivative(scaled.b, scaled.magnitude)
        dq = jnp.where(x < 0, -dq, dq)
        inverse = 1 / scaled.q
        return (dp - scaled.p * inverse * dq) * inverse * scaled.scale ** (scaled.degree - 1)

    def compute_partials(self, x: Array, columns: list[Array], factor: Array) -> list[Array]:
        scaled = _Polynomials(x, columns, self.numerator_length, multiplier=0.5)
        inverse = 1 / scaled.q
        a_factor = scaled.multiplier * factor * scaled.scale**scaled.degree * inverse
        b_factor = -a_factor * scaled.p * inverse
        a_monomials = scaled.compute_monomials(len(scaled.a), scaled.unit)
        b_monomials = scaled.compute_monomials(len(scaled.b), scaled.magnitude)[1:]
        return [a_factor * m for m in a_monomials] + [b_factor * m for m in b_monomials]


class _Polynomials:
    """The numerator and denominator at x, each divided by `scale ** degree`.

    The scale is near `max(|x|, 1)`; unscaled, x^5 would overflow float32 near 5e7. Each caller
    passes a different `multiplier` for both polynomials: XLA would store one that the forward and
    backward pass have in common, and recomputing it is faster.
    """

    def __init__(
        self, x: Array, columns: list[Array], numerator_length: int, multiplier: float
    ) -> None:
        max_value = jnp.finfo(x.dtype).max
        finite = jnp.where(x > max_value, max_value, x)
        finite = jnp.where(finite < -max_value, -max_value, finite)
        scale, self.reciprocal = _compute_scale(jax.lax.stop_gradient(jnp.abs(finite)))
        self.scale = jnp.where(jnp.abs(x) > max_value, jnp.abs(x), scale)
        self.unit = finite * self.reciprocal
        self.magnitude = jnp.abs(self.unit)
        columns = [multiplier * column for column in columns]
        self.multiplier = multiplier
        self.a, self.b = columns[:numerator_length], [multiplier, *columns[numerator_length:]]
        self.degree = len(self.a) - len(self.b)
        self.p = self.evaluate(self.a, self.unit)
        self.q = self.evaluate(self.b, self.magnitude)

    def evaluate(self, coefficients: Sequence[Any], variable: Array) -> Array:
        """`Σ coefficients[k] * variable^k * reciprocal^(degree - k)`, by Horner's rule."""
        total = jnp.zeros_like(variable) + (coefficients[-1] if coefficients else 0)
        for power, coefficient in enumerate(coefficients[-2::-1], 1):
            total = total * variable + coefficient * self.reciprocal**power
        return total

    def evaluate_derivative(self, coefficients: Sequence[Any], variable: Array) -> Array:
        return self.evaluate([k * c for k, c in enumerate(coefficients)][1:], variable)

    def compute_monomials(self, length: int, variable: Array) -> list[Array]:
        return [variable**k * self.reciprocal ** (length - 1 - k) for k in range(length)]


def _compute_scale(magnitude: Array) -> tuple[Array, Array]:
    """A value within a factor of 4 of `max(magnitude, 1)`, and its reciprocal, which is normal."""
    info = jnp.finfo(magnitude.dtype)
    if is_reference_selected():  # ONNX has no bitcast
        scale = jnp.clip(magnitude, 1, 1 / info.tiny)
        return scale, 1 / scale
    # A power of two needs no division, whose result XLA would store for the backward pass.
    one, step = (info.maxexp - 1) << info.nmant, 1 << info.nmant
    bits = jax.lax.bitcast_convert_type(magnitude, f"int{info.bits}")
    bits = jnp.clip(bits & -step, one, 2 * one - step)
    return tuple(jax.lax.bitcast_convert_type(b, info.dtype) for b in (bits, 2 * one - bits))  # type: ignore[return-value]


@dataclasses.dataclass(frozen=True)
class RationalParameterization(Parameterization):
    names = ("activation_numerator", "activation_denominator")

    groups: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.groups, int | np.integer) or self.groups < 1:
            raise ValueError(f"groups must be a positive integer, got {self.groups!r}.")

    def get_row_count(self, num_channels: int | None) -> int | None:
        if self.groups == 1:
            return num_channels
        if num_channels is not None:
            raise ValueError(
                f"groups={self.groups} shares parameters between channels, so it excludes "
                "per_channel=True and num_channels. Pass only one."
            )
        return self.groups

    def evaluate(self, x: Array, params: Params, **options: Any) -> Array:
        numerator, denominator = (params[name] for name in self.names)
        return rational(x, numerator, denominator, axis=options["axis"], grouped=self.groups > 1)

    def fit(self, target: fitting.Target) -> list[np.ndarray]:
        return _fit_coefficients(target, _DEGREES)


def _fit_coefficients(target: fitting.Target, degrees: tuple[int, int]) -> list[np.ndarray]:
    """Fits the numerator and denominator to `target` on [-3, 3], by Levenberg-Marquardt."""
    points = fitting.SMOOTH_FIT_POINTS
    values = target(points)
    powers = points[:, None] ** np.arange(degrees[0] + 1)
    magnitudes = np.abs(points[:, None]) ** np.arange(1, degrees[1] + 1)

    def linearize(parameters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        a, roots = np.split(parameters, [degrees[0] + 1])  # b = roots², which keeps it positive
        q = 1 + magnitudes @ roots**2
        fitted = powers @ a / q
        jacobian = np.c_[powers, -2 * fitted[:, None] * magnitudes * roots] / q[:, None]
        # L2 regularization: without it, the coefficients diverge on a nondifferentiable target.
        ridge = 1e-3 * np.eye(parameters.size)
        return np.r_[fitted - values, ridge @ parameters], np.r_[jacobian, ridge]

    roots = np.full(degrees[1], 0.5)
    basis = powers / (1 + magnitudes @ roots**2)[:, None]
    parameters = np.r_[fitting.remove_rounding_noise(values @ np.linalg.pinv(basis).T), roots]
    damping = 1e-2
    for _ in range(_FIT_STEP_COUNT):
        residuals, jacobian = linearize(parameters)
        curvature = jacobian.T @ jacobian + damping * np.eye(parameters.size)
        trial = parameters - np.linalg.solve(curvature, jacobian.T @ residuals)
        if (linearize(trial)[0] ** 2).sum() < (residuals**2).sum():
            parameters, damping = trial, damping / 3
        else:
            damping = min(damping * 3, 1e9)
    return [parameters[: degrees[0] + 1], parameters[degrees[0] + 1 :] ** 2]
