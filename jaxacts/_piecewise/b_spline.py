"""Evaluates a B-spline on integer knots with its derivatives, and sums its coefficients' gradient.

On piece i, which is [i, i + 1), a spline of degree d is a polynomial in `t = position - i` that
depends on the window `table[..., i : i + d + 1]`. The first and last windows must be constant,
because positions outside the pieces are clamped.

The portable implementation uses selects and masked sums, whose cost grows with the table's length.
The other one computes each position's index, for a gather and a scatter.
"""

import math
from collections.abc import Sequence
from functools import cache, reduce
from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxacts._piecewise import intervals
from jaxacts._piecewise.intervals import Axes


def evaluate_by_selects(position: Array, table: Array, degree: int, order: int) -> Array:
    """Returns the derivative of this `order`. It is the reference implementation."""
    window, t = intervals.get_columns(table), _clamp(position, table.shape[-1] - degree)
    for bit in reversed(range((len(window) - degree - 1).bit_length())):
        is_upper, lower, upper = t >= 1 << bit, window[: (1 << bit) + degree], window[1 << bit :]
        window = [jnp.where(is_upper, *pair) for pair in zip(upper, lower, strict=False)]
        window += lower[len(upper) :]
        t = jnp.where(is_upper, t - (1 << bit), t)
    return _evaluate_polynomial(_differentiate(_convert_to_monomials(window), order), t)


def evaluate_by_gather(
    implementation: ModuleType, position: Array, table: Array, degree: int, order: int
) -> Array:
    """Returns the result of `evaluate_by_selects`."""
    count = table.shape[-1] - degree
    piece, t = _find_piece(position, count)
    monomials = _convert_to_monomials([table[..., j : j + count] for j in range(degree + 1)])
    indices = intervals.compute_row_offsets(monomials[0].shape) + piece
    return _evaluate_polynomial(implementation.gather(_differentiate(monomials, order), indices), t)


def sum_by_basis(
    implementation: ModuleType,
    arrays: Sequence[Array],
    length: int,
    degree: int,
    axes: Axes,
    shard_count: int,
) -> Array:
    """The transpose of `evaluate_by_selects`. `arrays` are the position and the cotangents.

    Each sum evaluates its own basis function. On a GPU, XLA would materialize the weights of a
    window, because it counts their cost once for every sum that selects one.
    """

    def compute_terms(arrays: Sequence[Array], columns: list[Array]) -> list[Array]:
        position, *cotangents = arrays
        position = _clamp(position, length - degree)
        offsets = (position - (j - (degree - 1) / 2) for j in range(length))
        return [
            reduce(jnp.add, (v * _evaluate_basis(u, degree, m) for m, v in enumerate(cotangents)))
            for u in offsets
        ]

    table = jnp.zeros((1,) * arrays[0].ndim + (length,), arrays[0].dtype)
    return implementation.sum_terms(compute_terms, arrays, table, axes, shard_count)


def _evaluate_basis(offset: Array, degree: int, order: int) -> Array:
    """Returns a derivative of the basis function that is centered at 0, from truncated powers."""
    distance, power, total = jnp.abs(offset), degree - order, jnp.zeros_like(offset)
    for index in range(degree // 2 + 1 if power >= 0 else 0):
        gap = (degree + 1) / 2 - index - distance
        # Only the highest derivative has jumps. A knot belongs to the piece on its right.
        term = jnp.maximum(gap, 0) ** power if power else (gap > 0) | ((gap == 0) & (offset < 0))
        weight = (-1) ** index * math.comb(degree + 1, index) / math.factorial(power)
        total += weight * term.astype(offset.dtype)
    return jnp.where(offset < 0, total, -total) if order % 2 else total


def sum_by_scatter(
    implementation: ModuleType,
    arrays: Sequence[Array],
    length: int,
    degree: int,
    axes: Axes,
    shard_count: int,
) -> Array:
    """Returns the result of `sum_by_basis`, with one vector addition per element."""
    count = length - degree

    def compute_updates(arrays: Sequence[Array]) -> tuple[Array, Array]:
        position, *cotangents = arrays
        piece, t = _find_piece(position, count)
        # Each derivative of the vector of powers of t is a polynomial with vector coefficients. It
        # vectorizes along the new axis, unlike a concatenation or selects.
        units = list(np.eye(degree + 1, dtype=t.dtype).reshape(degree + 1, *[1] * t.ndim, -1))
        terms = (
            v[..., None] * _evaluate_polynomial(_differentiate(units, order), t[..., None])
            for order, v in enumerate(cotangents)
        )
        return piece, reduce(jnp.add, terms)

    moments = implementation.scatter(compute_updates, arrays, count, axes, shard_count)
    columns, no_padding = intervals.get_columns(moments), [(0, 0)] * (moments.ndim - 2)
    return reduce(
        jnp.add,
        (
            jnp.pad(_combine(row, columns), [*no_padding, (j, degree - j)])
            for j, row in enumerate(_get_basis(degree))
        ),
    )


def _clamp(position: Array, piece_count: int) -> Array:
    # With selects, XLA would materialize their masks on a GPU. `jet` needs limits of full shape.
    return jnp.clip(position, jnp.zeros_like(position), jnp.full_like(position, piece_count - 1))


def _find_piece(position: Array, piece_count: int) -> tuple[Array, Array]:
    """Returns each position's piece and its `t`."""
    position = _clamp(position, piece_count)
    piece = jnp.floor(position)
    return intervals.round_to_index(piece, piece_count), position - piece


@cache
def _get_basis(degree: int) -> list[list[float]]:
    """Returns the coefficient of `t ** k` in the weight of a window's entry j, at `[j][k]`."""

    def compute_entry(j: int, k: int) -> float:
        total = sum(
            (-1) ** (s - j) * math.comb(degree + 1, s - j) * (degree - s) ** (degree - k)
            for s in range(j, degree + 1)
        )
        return math.comb(degree, k) * total / math.factorial(degree)

    return [[compute_entry(j, k) for k in range(degree + 1)] for j in range(degree + 1)]


def _combine(weights: Sequence[float], arrays: Sequence[Array]) -> Array:
    return reduce(jnp.add, (w * array for w, array in zip(weights, arrays, strict=True) if w))


def _convert_to_monomials(window: list[Array]) -> list[Array]:
    """Returns the coefficients of `t ** k`. Differences make them exactly 0 for a constant."""
    monomials: list[Array] = []
    while window:
        factor = 1 / math.factorial(len(monomials))
        monomials.append(_combine([factor * row[0] for row in _get_basis(len(window) - 1)], window))
        window = list(map(jnp.subtract, window[1:], window))
    return monomials


def _differentiate(monomials: list[Array], order: int) -> list[Array]:
    derivative = [math.perm(k, order) * value for k, value in enumerate(monomials) if k >= order]
    return derivative or [jnp.zeros_like(monomials[0])]


def _evaluate_polynomial(monomials: list[Array], t: Array) -> Array:
    return reduce(lambda total, value: total * t + value, reversed(monomials))
