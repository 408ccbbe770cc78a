"""The CPU implementation, tuned for the fusion and vectorization of XLA's CPU compiler.

It uses only standard XLA operations, so a compiler change can affect its speed but not its results.

That compiler emits no loop that both writes an array and reduces, so the sums read `x` and the
cotangent a second time: seven array transfers, against five for ReLU. These alternatives are
slower: a loop over cache-sized chunks that computes dx and the sums (2×), unrolled tiles compared
with each interval's bounds (2×), and a reduction with ordinary additions, which LLVM may not
reassociate or vectorize (7×). Integer sums vectorize, but need an extra pass to compute their
scale, and lose small terms and infinities.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import groupby

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jaxacts._piecewise import generic, intervals, layout
from jaxacts._piecewise.generic import TermsFunction, UpdatesFunction
from jaxacts._piecewise.intervals import Axes, Role
from jaxacts._validation import promote_to_float32

_MAX_COMPARED_UNIFORM_LENGTH = 22
# Largest `x.size` per interval for which a scatter costs less than a reduction's fixed overhead.
_MAX_SCATTERED_SIZE_PER_INTERVAL = 512
# Below this `x.size` or row count, transposing a table costs more than its strided loads.
_MIN_TRANSPOSED_SIZE = 1 << 12
_MIN_TRANSPOSED_ROW_COUNT = 4
_BLOCK_SIZE = 1 << 14  # max terms in one running sum, which bounds its rounding error
_VECTOR_LENGTH = 8
_MIN_SHARDED_ROW_LENGTH = 64
_MERGED_ROW_COUNT = 64
_MAX_STRIDED_CHANNEL_COUNT = 32  # above this, strips are faster than strided loads
_STRIP_COUNT = 16  # a higher count needs less scratch memory, but exceeds the prefetch streams
_MAX_STRIP_INTERVAL_COUNT = 24  # each strip unrolls every interval, which increases compile time
_SCATTER_CHUNK_SIZE = 1 << 17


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
    scale_fn = partial(generic.scale_by_comparison, role=role, dtype=dtype)
    shared_axes = intervals.find_shared_axes(breakpoints.shape, table.shape)
    row_count = math.prod(x.shape[axis] for axis in shared_axes)
    if x.size < _MIN_TRANSPOSED_SIZE or row_count < _MIN_TRANSPOSED_ROW_COUNT:
        return scale_fn(x, breakpoints, u, table)
    scale_fn = partial(scale_fn, get_columns=_get_contiguous_columns)
    first_channel_axis = min(set(range(x.ndim)) - set(shared_axes), default=0)
    if first_channel_axis and shard_count == 1 and x.shape[-1] < _VECTOR_LENGTH:
        return _scale_merged_rows(scale_fn, [x, breakpoints, u, table], first_channel_axis)
    return scale_fn(x, breakpoints, u, table)


def _scale_merged_rows(scale_fn: Callable[..., Array], operands: list[Array], axis: int) -> Array:
    """Applies `scale_fn` to merged rows and tiled tables, for a last axis shorter than a vector.

    `operands` are `[x, breakpoints, u, table]`. The tables are constant along the axes before
    `axis`.
    """
    x, breakpoints, u, table = (lax.collapse(operand, 0, axis) for operand in operands)
    row_count, *row_shape = x.shape
    merge_count = _MERGED_ROW_COUNT if math.prod(row_shape) < _MERGED_ROW_COUNT else 1
    stop, width = row_count - row_count % merge_count, merge_count * math.prod(row_shape)

    def tile_table(table: Array) -> Array:
        length = table.shape[-1]
        if table.size == length:
            return table.reshape(1, 1, length)
        return jnp.broadcast_to(table, (merge_count, *row_shape, length)).reshape(1, width, length)

    head = scale_fn(
        x[:stop].reshape(-1, width),
        tile_table(breakpoints),
        u[:stop].reshape(-1, width),
        tile_table(table),
    )
    # Without the barrier, XLA would loop over the original shape.
    head = lax.optimization_barrier(head).reshape(stop, *row_shape)
    tail = scale_fn(x[stop:], breakpoints, u[stop:], table)
    return jnp.concatenate([head, tail]).reshape(operands[0].shape)


def sum_by_interval(
    x: Array, breakpoints: Array, u: Array, v: Array, *, axes: Axes, role: Role, shard_count: int
) -> Array:
    """See `generic.sum_by_interval`."""
    interval_count = breakpoints.shape[-1] + 1
    if shard_count == 1 and x.size <= _MAX_SCATTERED_SIZE_PER_INTERVAL * interval_count:
        return generic.sum_by_scatter(scatter, [x, u, v], breakpoints, axes, shard_count)
    if shard_count == 1 and math.prod(x.shape[axis] for axis in axes) <= _STRIP_COUNT:
        rows = [[x, u, v]]
        for axis in axes:
            indices = range(x.shape[axis])
            rows = [[_slice_axis(a, i, i + 1, axis) for a in row] for row in rows for i in indices]
        return reduce(jnp.add, (_stack_split_products(row, breakpoints) for row in rows))
    allow_strips = interval_count <= _MAX_STRIP_INTERVAL_COUNT
    return sum_terms(
        generic.split_products, [x, u, v], breakpoints, axes, shard_count, allow_strips
    )


def sum_terms(
    compute_terms: TermsFunction,
    arrays: Sequence[Array],
    table: Array,
    axes: Axes,
    shard_count: int,
    allow_strips: bool = False,
) -> Array:
    """See `generic.sum_terms`.

    Set `allow_strips` only if `compute_terms` is cheap: its code is duplicated for each strip.
    """
    shape = arrays[0].shape
    axes = tuple(axis for axis, size in enumerate(shape) if axis in axes or size == 1)
    groups = groupby(range(len(shape)), axes.__contains__)
    axis_groups = [tuple(group) for is_summed, group in groups if is_summed]
    if not axis_groups:
        return generic.sum_terms(compute_terms, arrays, table, axes, shard_count)

    def count_elements(group: Axes) -> int:
        return math.prod(shape[axis] for axis in group)

    # Each row ends with one horizontal vector reduction per sum, so more sums need longer rows.
    min_row_length = 2 * max(_VECTOR_LENGTH, table.shape[-1])
    is_last_summed = axis_groups[-1][-1] == len(shape) - 1
    is_last_long = is_last_summed and count_elements(axis_groups[-1]) >= 2 * _VECTOR_LENGTH
    group = axis_groups[-1] if is_last_long else max(axis_groups, key=count_elements)
    row_axes = group
    # Axis 0 is usually the sharded one, and only a single-operand sum over it is an all-reduce.
    while count_elements(row_axes) > _BLOCK_SIZE or (shard_count > 1 and 0 in row_axes):
        row_axes = row_axes[1:]
    # If `row_axes` are sharded too, XLA all-gathers their partial sums, which must be small.
    are_sums_small = (
        shard_count == 1 or count_elements(row_axes) >= _MIN_SHARDED_ROW_LENGTH * shard_count
    )
    if is_last_summed and min_row_length <= shape[-1] <= _BLOCK_SIZE and are_sums_small:
        # Merging axes would stop vectorization wherever XLA fuses a per-channel producer of x.
        sums = _compute_running_sums(compute_terms, arrays, table, row_axes)
        sums = jnp.expand_dims(sums, [axis + 1 for axis in row_axes])
    elif shard_count > 1 and layout.count_rows(shape, group, shard_count) < _VECTOR_LENGTH:
        return generic.sum_terms(compute_terms, arrays, table, axes, shard_count)
    else:
        channel_count = math.prod(shape[group[-1] + 1 :])
        use_strips = allow_strips and channel_count > _MAX_STRIDED_CHANNEL_COUNT
        sum_rows = partial(_sum_strips if use_strips else _sum_blocks, compute_terms)
        sums = layout.reduce_rows(sum_rows, arrays, table, group, shard_count)
    return jnp.moveaxis(sums, 0, -1).sum(axes, keepdims=True)


def prefers_indexing(length: int, size: int) -> bool:
    """See `generic.prefers_indexing`."""
    return (
        length > _MAX_COMPARED_UNIFORM_LENGTH or size <= _MAX_SCATTERED_SIZE_PER_INTERVAL * length
    )


def gather(tables: Sequence[Array], indices: Array) -> list[Array]:
    """See `generic.gather`. Its loads do not vectorize, so they are kept free of other work."""
    rows = jnp.stack([table.reshape(-1) for table in tables], -1)
    row_count, width = (1 << (size - 1).bit_length() for size in rows.shape)
    rows = jnp.pad(rows, [(0, row_count - len(rows)), (0, width - len(tables))])
    # Without the barriers, XLA would compute each entry and each index in the scalar loop. The mask
    # proves that an index is in bounds.
    entries = lax.optimization_barrier(rows.reshape(-1))
    offsets = (lax.optimization_barrier(indices) & (row_count - 1)) * width
    return [intervals.gather_entries(entries, offsets + k) for k in range(len(tables))]


def scatter(
    compute_updates: UpdatesFunction,
    arrays: Sequence[Array],
    length: int,
    axes: Axes,
    shard_count: int,
) -> Array:
    """See `generic.scatter`.

    XLA runs a scatter on one thread, and materializes its updates. So a large input is processed in
    a loop over chunks that fit in the cache, with two independent scatters in each iteration.
    """
    shape, size = arrays[0].shape, arrays[0].size
    scatter_fn = partial(
        generic.scatter, compute_updates, length=length, axes=axes, shard_count=shard_count
    )
    # Each chunk fills a table, which must be small in comparison.
    table_size = length * size // math.prod(shape[axis] for axis in axes)
    chunk_size = max(_SCATTER_CHUNK_SIZE, 4 * table_size)
    if shard_count > 1 or size < 2 * chunk_size:
        return scatter_fn(arrays)
    axis = max(axes, key=shape.__getitem__)
    height = max(1, shape[axis] * chunk_size // size)
    trip_count = shape[axis] // (2 * height)

    def scatter_rows(start: Array | int, row_count: int) -> Array:
        return scatter_fn([lax.dynamic_slice_in_dim(a, start, row_count, axis) for a in arrays])

    def add_chunks(index: Array, total: Array) -> Array:
        return total + sum(scatter_rows((2 * index + i) * height, height) for i in range(2))

    stop = 2 * height * trip_count
    return lax.fori_loop(0, trip_count, add_chunks, scatter_rows(stop, shape[axis] - stop))


def _sum_blocks(
    compute_terms: TermsFunction, arrays: list[Array], table: Array, axis: int
) -> Array:
    """Sums over `axis` in blocks of rows, vectorized along `axis` with strided loads."""
    shape = arrays[0].shape
    # The block is read once per channel, so it must fit in the cache.
    height = max(_BLOCK_SIZE // 4 // math.prod(shape[axis + 1 :]) // 16 * 16, 128)
    stop = shape[axis] - shape[axis] % height
    remainder = [_slice_axis(array, stop, shape[axis], axis) for array in arrays]
    block_shape = (*shape[:axis], stop // height, height, *shape[axis + 1 :])
    blocks = [_slice_axis(array, 0, stop, axis).reshape(block_shape) for array in arrays]
    sums = _compute_running_sums(compute_terms, blocks, jnp.expand_dims(table, axis), [axis + 1])
    return sums.sum(axis + 1) + _compute_running_sums(compute_terms, remainder, table, [axis])


def _sum_strips(
    compute_terms: TermsFunction, arrays: list[Array], table: Array, axis: int
) -> Array:
    """Sums over `axis` by adding strips of rows elementwise, vectorized across the channels."""
    row_count = arrays[0].shape[axis]
    # An odd `height` avoids cache conflict misses between the strips.
    height = math.ceil(row_count / _STRIP_COUNT) | 1
    columns = _get_contiguous_columns(table)

    def compute_strip(start: int) -> list[Array]:
        # The last strip is shifted back into bounds, and its `overlap` duplicate rows are masked.
        overlap = max(start + height - row_count, 0)
        strip = [_slice_axis(a, start - overlap, start - overlap + height, axis) for a in arrays]
        is_unique = lax.broadcasted_iota(np.int32, strip[0].shape, axis) >= overlap
        return [jnp.where(is_unique, t, 0) if overlap else t for t in compute_terms(strip, columns)]

    strips = map(compute_strip, range(0, row_count, height))
    partial_sums = _materialize_arrays(
        [reduce(jnp.add, terms) for terms in zip(*strips, strict=True)]
    )
    return jnp.stack([partial_sum.sum(axis) for partial_sum in partial_sums])


def _stack_split_products(arrays: Sequence[Array], breakpoints: Array) -> Array:
    """Returns `generic.split_products` stacked on a last axis, vectorized across the intervals."""
    x, u, v = (promote_to_float32(array)[..., None] for array in arrays)
    no_padding = [(0, 0)] * (breakpoints.ndim - 1)
    lower = jnp.pad(breakpoints, [*no_padding, (1, 0)], constant_values=-np.inf)
    upper = jnp.pad(breakpoints, [*no_padding, (0, 1)])
    is_last = lax.broadcasted_iota(np.int32, upper.shape, upper.ndim - 1) == upper.shape[-1] - 1
    return jnp.where(~(x < lower) & ((x < upper) | is_last), u * v, 0)


def _compute_running_sums(
    compute_terms: TermsFunction, arrays: Sequence[Array], table: Array, axes: Sequence[int]
) -> Array:
    """Sums every term over `axes` in one pass. Axis 0 of the result indexes the terms."""
    terms = compute_terms(arrays, _get_contiguous_columns(table))
    zeros = [np.zeros((), terms[0].dtype)] * len(terms)
    return jnp.stack(lax.reduce(terms, zeros, _add_reassociable, axes))


def _add_reassociable(totals: Sequence[Array], terms: Sequence[Array]) -> list[Array]:
    """Returns `total + term` for each pair, as additions that LLVM may reassociate and vectorize.

    XLA allows reassociation only in a reducer that consists of one addition, so each addition is a
    nested reduction of `(total, -0.0)` with `term` as its initial value. With the operands swapped,
    LLVM merges this select with the one that produces `term`, and does not vectorize short tables.
    """
    is_first = lax.iota(np.int32, 2) == 0
    return [
        lax.reduce(jnp.where(is_first, total, -0.0), term, lax.add, (0,))
        for total, term in zip(totals, terms, strict=True)
    ]


def _get_contiguous_columns(table: Array) -> list[Array]:
    """Returns `table[..., i]` for each interval `i`, each in contiguous memory.

    Without the barrier, XLA fuses the transpose and the producer of `table` into the loop over `x`.
    """
    if table.size == table.shape[-1]:
        return intervals.get_columns(table)  # scalars, which LLVM hoists out of the loop
    transposed = jnp.moveaxis(table, -1, 0)
    return list(lax.optimization_barrier(transposed.reshape(-1)).reshape(transposed.shape))


def _materialize_arrays(arrays: list[Array]) -> list[Array]:
    """Returns `arrays` unchanged, forcing XLA to compute them in one loop and write them to memory.

    A variadic reduction is the only multi-output loop that XLA emits for a CPU.
    """
    duplicated = [lax.broadcast(array, (2,)) for array in arrays]
    initial_values = [np.array(-np.inf, array.dtype) for array in arrays]
    return lax.reduce(duplicated, initial_values, lambda a, b: list(map(lax.max, a, b)), (0,))


def _slice_axis(array: Array, start: int, stop: int, axis: int) -> Array:
    # Slice bfloat16 as uint16: otherwise XLA may materialize all of `array` in float32.
    bits = lax.bitcast_convert_type(array, np.uint16) if array.dtype == jnp.bfloat16 else array
    return lax.bitcast_convert_type(lax.slice_in_dim(bits, start, stop, axis=axis), array.dtype)
