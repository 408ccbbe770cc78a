"""The NVIDIA GPU implementation, tuned for the fusion decisions of XLA's GPU compiler.

It uses only standard XLA operations, so a compiler change can affect its speed but not its results.
`make traffic` reports the compiled kernels' memory traffic, and needs no GPU.

XLA materializes a mask that two kernels use. So y, dx, the slope gradient and the intercept
gradient each express `x < b` differently, to prevent common subexpression elimination.

Per-channel tables with channels last need a second pass over `x` and the cotangent. A single-pass
Pallas kernel would move fewer bytes in isolation, but more after batch normalization, because XLA
cannot fuse adjacent operations into it.
"""

import math
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxacts._piecewise import generic, intervals, layout
from jaxacts._piecewise.generic import TermsFunction
from jaxacts._piecewise.intervals import Axes, Role
from jaxacts._validation import promote_to_float32

gather = generic.gather
scatter = partial(generic.scatter, interleave=True)

_MIN_ROW_LENGTH = 32  # one warp
_MIN_SHARDED_ROW_LENGTH = 1 << 10
_MAX_SUMS_PER_KERNEL = 32  # above this, XLA materializes the terms of each sum
# Each thread sums over the first and last axis of a strip shape. The unreduced middle axis prevents
# XLA from emitting a column reduction, whose shared memory fits only two sums.
_STRIP_SHAPES = ((16, 2, 8), (8, 2, 8), (8, 2, 4), (4, 2, 4), (4, 2, 2), (2, 2, 2))
_MIN_THREAD_COUNT = 1 << 15
_MAX_COMPARED_UNIFORM_LENGTH = 22
# From this size, `scatter` has a copy of the table for each thread of a warp.
_MIN_SCATTERED_SIZE = _MIN_ROW_LENGTH * generic.MAX_SCATTER_TERM_COUNT


def scale(
    x: Array,
    breakpoints: Array,
    u: Array,
    table: Array,
    *,
    role: Role,
    dtype: DTypeLike,
    shard_count: int,
) -> Array:
    """See `generic.scale`."""
    x, breakpoints = _match_dtypes(x, breakpoints)
    is_below = (lambda b: lax.gt(b, x)) if role == "cotangent" else partial(lax.lt, x)
    columns = intervals.get_columns(table)
    entries = intervals.select_entries(is_below, intervals.get_columns(breakpoints), columns)
    product = generic.multiply_entries(entries, u, columns if role == "input" else None)
    if role != "cotangent":
        return product.astype(dtype)
    shared_axes = intervals.find_shared_axes(breakpoints.shape, table.shape)
    if _uses_row_reduction(x.shape, shared_axes, shard_count):
        # The barrier makes dx fuse with the row sums, which read `x` and `u`, not its consumers.
        return lax.optimization_barrier(product.astype(dtype))
    return _convert_explicitly(product, dtype)


def sum_by_interval(
    x: Array, breakpoints: Array, u: Array, v: Array, *, axes: Axes, role: Role, shard_count: int
) -> Array:
    """See `generic.sum_by_interval`."""
    is_row_reduction = _uses_row_reduction(x.shape, axes, shard_count)
    promote = (
        promote_to_float32
        if is_row_reduction
        else partial(_convert_explicitly, dtype=breakpoints.dtype)
    )
    x, breakpoints = _match_dtypes(x, breakpoints)

    def split_products(arrays: Sequence[Array], negated_breakpoints: list[Array]) -> list[Array]:
        x, u, v = arrays
        products = promote(u) * promote(v)
        is_below = [
            lax.gt(-x, b) if role == "input" else lax.lt(b, -x) for b in negated_breakpoints
        ]
        bounds = [jnp.zeros_like(x, bool), *is_below, jnp.ones_like(x, bool)]
        return [jnp.where(upper & ~lower, products, -0.0) for lower, upper in pairwise(bounds)]

    # Two sums fit in a column reduction, which XLA can fuse with dx.
    sum_fn = sum_terms if is_row_reduction or breakpoints.shape[-1] > 1 else generic.sum_terms
    return sum_fn(split_products, [x, u, v], -breakpoints, axes, shard_count)


def sum_terms(
    compute_terms: TermsFunction,
    arrays: Sequence[Array],
    table: Array,
    axes: Axes,
    shard_count: int,
) -> Array:
    """See `generic.sum_terms`."""
    shape = arrays[0].shape
    leading_axes, trailing_axes = _group_summed_axes(shape, axes)
    if not _uses_row_reduction(shape, axes, shard_count):
        sum_strips = partial(_sum_strips, compute_terms, shard_count=shard_count)
        sums = layout.reduce_rows(sum_strips, arrays, table, leading_axes, shard_count)
    elif shard_count == 1:
        # XLA can write dx in the same kernel.
        terms = compute_terms(arrays, intervals.get_columns(table))
        sums = jnp.expand_dims(
            jnp.stack(_sum_variadic(terms, trailing_axes)), [axis + 1 for axis in trailing_axes]
        )
    else:
        return _sum_sharded_rows(compute_terms, arrays, table, axes, shard_count)
    sums = sums.sum([axis + 1 for axis in axes], keepdims=True)
    if sums.size == len(sums):
        return jnp.moveaxis(sums, 0, -1)
    # With `moveaxis`, XLA would transpose the reduction's operand. Flattening the table also
    # prevents that, but causes an all-gather if the channel axis is sharded.
    indices = lax.optimization_barrier(list(np.arange(len(sums), dtype=np.int32)))
    return jnp.stack([lax.dynamic_index_in_dim(sums, i, keepdims=False) for i in indices], -1)


def prefers_indexing(length: int, size: int) -> bool:
    """See `generic.prefers_indexing`."""
    is_uncontended = size >= _MIN_SCATTERED_SIZE and length > _MAX_COMPARED_UNIFORM_LENGTH
    return is_uncontended or generic.prefers_indexing(length, size)


def _group_summed_axes(shape: tuple[int, ...], axes: Axes) -> tuple[Axes, Axes]:
    """Returns the summed axes before the last unreduced axis, and all axes after it."""
    unreduced_axes = [axis for axis, size in enumerate(shape) if axis not in axes and size > 1]
    stop = max(unreduced_axes, default=-1) + 1
    return tuple(axis for axis in axes if axis < stop), tuple(range(stop, len(shape)))


def _uses_row_reduction(shape: tuple[int, ...], axes: Axes, shard_count: int) -> bool:
    leading_axes, trailing_axes = _group_summed_axes(shape, axes)
    row_length = math.prod(shape[axis] for axis in trailing_axes)
    return row_length >= min(_MIN_ROW_LENGTH, layout.count_rows(shape, leading_axes, shard_count))


def _sum_sharded_rows(
    compute_terms: TermsFunction,
    arrays: Sequence[Array],
    table: Array,
    axes: Axes,
    shard_count: int,
) -> Array:
    """Computes `sum_terms` as a row reduction when `shard_count > 1`.

    Over a sharded axis, XLA all-gathers the results of a variadic reduction, and all-reduces a
    single-operand sum. So the variadic reduction is used only if its results are small, and the
    shards of axis 0, usually the batch, are added by a single-operand sum. The fallback moves the
    same number of bytes in more kernels.
    """
    shape = arrays[0].shape
    major_size, minor_size = layout.split_axis(shape[0], shard_count) if shape else (1, 1)
    is_shared = 0 < len(axes) == len(shape)
    if not is_shared or minor_size * math.prod(shape[1:]) < _MIN_SHARDED_ROW_LENGTH * shard_count:
        return generic.sum_terms(compute_terms, arrays, table, axes, shard_count)
    terms = compute_terms(arrays, intervals.get_columns(table))
    terms = [term.reshape(major_size, minor_size, *shape[1:]) for term in terms]
    sums = jnp.stack(_sum_variadic(terms, range(1, len(shape) + 1))).sum(1)
    return jnp.expand_dims(sums, axes)


def _sum_strips(
    compute_terms: TermsFunction, arrays: list[Array], table: Array, axis: int, *, shard_count: int
) -> Array:
    """Sums over `axis`, with adjacent threads on adjacent channels. It is a separate pass."""
    shape, size = arrays[0].shape, arrays[0].size // shard_count
    row_count, columns = shape[axis], intervals.get_columns(table)
    for strip_shape in _STRIP_SHAPES:
        term_count = strip_shape[0] * strip_shape[2]
        if row_count >= math.prod(strip_shape) and size >= _MIN_THREAD_COUNT * term_count:
            break
    else:
        return jnp.stack([term.sum(axis) for term in compute_terms(arrays, columns)])
    stop = row_count - row_count % math.prod(strip_shape)
    split_shape = (*shape[:axis], *strip_shape, -1, *shape[axis + 1 :])
    strips = [lax.slice_in_dim(array, 0, stop, axis=axis).reshape(split_shape) for array in arrays]
    terms = compute_terms(strips, [jnp.expand_dims(c, range(axis, axis + 3)) for c in columns])
    # The barrier prevents XLA from merging this reduction with the next one.
    partial_sums = lax.optimization_barrier(_sum_variadic(terms, (axis, axis + 2)))
    sums = jnp.stack(partial_sums).sum((axis + 1, axis + 2))
    remainder = [lax.slice_in_dim(array, stop, None, axis=axis) for array in arrays]
    return sums + jnp.stack(compute_terms(remainder, columns)).sum(axis + 1)


def _sum_variadic(terms: list[Array], axes: Sequence[int]) -> list[Array]:
    """Sums each of `terms` over `axes`, with variadic reductions of one kernel each."""
    sums: list[Array] = []
    for start in range(0, len(terms), _MAX_SUMS_PER_KERNEL):
        group = terms[start : start + _MAX_SUMS_PER_KERNEL]
        zeros = [np.zeros((), term.dtype) for term in group]
        sums += lax.reduce(group, zeros, lambda a, b: list(map(lax.add, a, b)), axes)
    return sums


def _match_dtypes(x: Array, breakpoints: Array) -> tuple[Array, Array]:
    """Casts `x` and `breakpoints` to one dtype, preserving the result of every `x < breakpoint`.

    A bfloat16 `x` is not promoted: XLA would elide its rounding and may materialize it in float32.
    """
    if x.dtype != jnp.bfloat16:
        return x.astype(breakpoints.dtype), breakpoints
    # Round toward +inf with integer operations: XLA may elide a round trip through bfloat16.
    bits = lax.bitcast_convert_type(breakpoints, np.uint32)
    rounded = jnp.where(breakpoints > 0, bits + np.uint32(0xFFFF), bits) >> np.uint32(16)
    return x, lax.bitcast_convert_type(rounded.astype(np.uint16), jnp.bfloat16)


def _convert_explicitly(array: Array, dtype: DTypeLike) -> Array:
    """Casts `array` to `dtype` in a way that XLA does not cancel against the inverse cast.

    Cancellation would materialize a float32 array. The negations prevent it and are free on a GPU;
    `reduce_precision` and a bitcast do not prevent it.
    """
    return array if array.dtype == dtype else -(-array).astype(dtype)
