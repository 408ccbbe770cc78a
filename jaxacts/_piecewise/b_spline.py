"""Evaluates a B-spline on integer knots with its derivatives, and sums its coefficients' gradient.

On piece i, which is [i, i + 1), a spline of degree d is a polynomial in `t = position - i` that
depends on the window `table[..., i : i + d + 1]`. The first and last windows must be constant,
because positions outside the pieces are clamped. NaN is in the first piece.

A short table is read with selects, which fuse with adjacent operations on an accelerator and need
no atomic additions. A long one is read with a gather, whose cost does not depend on its length.
"""

import math
from collections.abc import Sequence
from functools import cache, partial, reduce
from types import ModuleType

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxacts._piecewise import intervals
from jaxacts._piecewise.intervals import Axes


def evaluate_by_selects(position: Array, table: Array, degree: int, order: int) -> list[Array]:
    """Returns the derivatives of orders 0 to `order`. It is the reference implementation."""
    window = intervals.get_columns(table)
    t, steps = _bisect(position, len(window) - degree)
    for stride, is_upper in steps:
        lower, upper = window[: stride + degree], window[stride:]
        window = [*map(partial(jnp.where, is_upper), upper, lower), *lower[len(upper) :]]
    monomials = _convert_to_monomials(window)
    return [_evaluate_polynomial(_differentiate(monomials, m), t) for m in range(order + 1)]


def evaluate_by_gather(
    implementation: ModuleType, position: Array, table: Array, degree: int, order: int
) -> list[Array]:
    """Returns the result of `evaluate_by_selects`."""
    count = table.shape[-1] - degree
    piece, t = _find_piece(position, count)
    monomials = _convert_to_monomials([table[..., j : j + count] for j in range(degree + 1)])
    indices = intervals.compute_row_offsets(monomials[0].shape) + piece
    # Each order has its own tables. XLA would materialize a gather that two of them share.
    return [
        _evaluate_polynomial(implementation.gather(_differentiate(monomials, m), indices), t)
        for m in range(order + 1)
    ]


def sum_by_selects(
    implementation: ModuleType,
    arrays: Sequence[Array],
    table: Array,
    degree: int,
    axes: Axes,
    shard_count: int,
) -> Array:
    """The transpose of `evaluate_by_selects`. `arrays` are the position and the cotangents."""

    def compute_terms(arrays: Sequence[Array], columns: list[Array]) -> list[Array]:
        position, *cotangents = arrays
        t, steps = _bisect(position, len(columns) - degree)
        moments = _compute_moments(t, cotangents, degree)
        terms = [_combine(row, moments) for row in _get_basis(degree)]
        for stride, is_upper in reversed(steps):
            zeros = [-0.0] * stride  # The additive identity, which a compiler can fold.
            terms = list(map(partial(jnp.where, is_upper), [*zeros, *terms], [*terms, *zeros]))
        return terms[: len(columns)]

    return implementation.sum_terms(compute_terms, arrays, table, axes, shard_count)


def sum_by_scatter(
    implementation: ModuleType,
    arrays: Sequence[Array],
    table: Array,
    degree: int,
    axes: Axes,
    shard_count: int,
) -> Array:
    """Returns the result of `sum_by_selects`, with one vector addition per element."""
    count = table.shape[-1] - degree

    def compute_updates(arrays: Sequence[Array]) -> tuple[Array, Array]:
        position, *cotangents = arrays
        piece, t = _find_piece(position, count)
        first, *others = (moment[..., None] for moment in _compute_moments(t, cotangents, degree))
        # Selects vectorize along the new axis, unlike a concatenation.
        power = lax.broadcasted_iota(np.int32, (*t.shape, degree + 1), t.ndim)
        for index, moment in enumerate(others, 1):
            first = jnp.where(power == index, moment, first)
        return piece, first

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
    position = jnp.where(position < 0, 0, position)
    return jnp.where(position > piece_count - 1, piece_count - 1, position)


def _find_piece(position: Array, piece_count: int) -> tuple[Array, Array]:
    """Returns each position's piece and its `t`."""
    position = _clamp(position, piece_count)
    piece = jnp.floor(position)
    return jnp.where(piece > 0, piece, 0).astype(np.int32), position - piece


def _bisect(position: Array, piece_count: int) -> tuple[Array, list[tuple[int, Array]]]:
    """Returns `t`, and each bit of the piece's index with its value, the highest first."""
    t, steps = _clamp(position, piece_count), []
    for bit in reversed(range((piece_count - 1).bit_length())):
        steps.append((1 << bit, t >= 1 << bit))
        t = jnp.where(steps[-1][1], t - (1 << bit), t)
    return t, steps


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


def _compute_moments(t: Array, cotangents: Sequence[Array], degree: int) -> list[Array]:
    """Returns the cotangent of each monomial's coefficient, given that of each derivative."""
    return [
        reduce(
            jnp.add, (math.perm(k, m) * t ** (k - m) * v for m, v in enumerate(cotangents[: k + 1]))
        )
        for k in range(degree + 1)
    ]
