"""The portable implementation, for any platform, mesh and symbolic shape.

An implementation is a module in `registration.IMPLEMENTATIONS` that defines or imports `scale` and
`sum_by_interval`, for short tables; `gather` and `scatter`, for long ones; `prefers_indexing`; and
`sum_terms`. `x`, `u` and `v` have one shape, and their dtypes may be narrower than the tables'
dtype, in which all arithmetic is done. `shard_count` is the number of devices over which XLA may
partition them after lowering.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jaxacts._piecewise import intervals
from jaxacts._piecewise.intervals import Axes, Role
from jaxacts._validation import promote_to_float32

# Maps arrays and the columns of a table, elementwise, to the terms of several sums.
type TermsFunction = Callable[[Sequence[Array], list[Array]], list[Array]]
# Maps arrays, elementwise, to table indices and the updates to add there, which have a last axis.
type UpdatesFunction = Callable[[Sequence[Array]], tuple[Array, Array]]

# A scatter adds sequentially, so its rounding error grows with the number of terms in an entry.
MAX_SCATTER_TERM_COUNT = 1 << 14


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
    """Returns `u * table[interval of x]` in `dtype`."""
    return scale_by_comparison(x, breakpoints, u, table, role=role, dtype=dtype)


def sum_by_interval(
    x: Array, breakpoints: Array, u: Array, v: Array, *, axes: Axes, role: Role, shard_count: int
) -> Array:
    """Returns the table of `Σ u * v` over `axes` for each interval of `x`.

    `breakpoints` is constant along `axes`, which have size 1 in the result.
    """
    return sum_terms(split_products, [x, u, v], breakpoints, axes, shard_count)


def sum_terms(
    compute_terms: TermsFunction,
    arrays: Sequence[Array],
    table: Array,
    axes: Axes,
    shard_count: int,
) -> Array:
    """Returns each term's sum over `axes`, stacked on a last axis.

    `table` is constant along `axes`, which have size 1 in the result.
    """
    terms = compute_terms(arrays, intervals.get_columns(table))
    return jnp.stack([term.sum(axes, keepdims=True) for term in terms], -1)


def split_products(arrays: Sequence[Array], breakpoints: list[Array]) -> list[Array]:
    """Maps `[x, u, v]` to one array per interval: `u * v` where `x` is in it, else zero."""
    x, u, v = map(promote_to_float32, arrays)
    products = remainder = u * v
    terms = []
    for breakpoint in breakpoints:
        is_below = x < breakpoint
        # -0.0 is the additive identity, so a compiler can fold this select into a masked addition.
        terms.append(jnp.where(is_below, remainder, -0.0))
        remainder = jnp.where(is_below, 0, products)
    return [*terms, remainder]


def scale_by_comparison(
    x: Array,
    breakpoints: Array,
    u: Array,
    table: Array,
    *,
    role: Role,
    dtype: DTypeLike,
    get_columns: Callable[[Array], list[Array]] = intervals.get_columns,
) -> Array:
    """Computes `scale` with comparisons and selects only. It is the reference implementation."""
    x, columns = x.astype(table.dtype), get_columns(table)
    entries = intervals.select_entries(lambda b: x < b, get_columns(breakpoints), columns)
    return multiply_entries(entries, u, columns if role == "input" else None).astype(dtype)


def multiply_entries(entries: Array, u: Array, columns: list[Array] | None) -> Array:
    """Returns `entries * u`. If `columns` is given, `u` must be `x`, and `0 * ±inf` is 0."""
    u = u.astype(entries.dtype)
    if columns:
        # ±inf can only select `columns[0]` or `columns[-1]`. If that entry is 0, clamp `u` to
        # `finfo.max` in magnitude so that the product is 0, not NaN. This is cheaper than masking
        # the result.
        max_value = jnp.finfo(entries.dtype).max
        lower = jnp.where(columns[0] == 0, -max_value, -jnp.inf)
        upper = jnp.where(columns[-1] == 0, max_value, jnp.inf)
        u = jnp.where(u < lower, lower, u)
        u = jnp.where(u > upper, upper, u)
    return entries * u


def prefers_indexing(length: int, size: int) -> bool:
    """Whether `size` elements use `gather` and `scatter` for a table on uniform knots."""
    return length > intervals.MAX_COMPARED_INTERVAL_COUNT


def gather(tables: Sequence[Array], indices: Array) -> list[Array]:
    """Returns the entries of each flattened table at `indices`."""
    return [intervals.gather_entries(table, indices) for table in tables]


def scatter(
    compute_updates: UpdatesFunction,
    arrays: Sequence[Array],
    length: int,
    axes: Axes,
    shard_count: int,
    *,
    interleave: bool = False,
) -> Array:
    """Sums the updates over `axes` by index, into shape `(*unreduced shape, length, update size)`.

    It adds into several copies of the table. By default, adjacent elements update the same copy,
    for cache locality on a CPU. If `interleave` is true they update different copies, which reduces
    atomic contention on a GPU.
    """
    indices, updates = compute_updates(arrays)
    add_updates = partial(_add_updates, length=length, axes=axes, interleave=interleave)
    batch_size = indices.shape[0] if 0 in axes else None
    if shard_count == 1 or not isinstance(batch_size, int) or batch_size % shard_count:
        return add_updates(indices, updates)
    # Each shard of axis 0, usually the batch, adds its own copies before the all-reduce.
    shards = (
        array.reshape(shard_count, batch_size // shard_count, *array.shape[1:])
        for array in (indices, updates)
    )
    return jax.vmap(add_updates)(*shards).sum(0)


def _add_updates(
    indices: Array, updates: Array, length: int, axes: Axes, interleave: bool
) -> Array:
    kept_shape = [1 if axis in axes else size for axis, size in enumerate(indices.shape)]
    summed_shape = [size if axis in axes else 1 for axis, size in enumerate(indices.shape)]
    table_shape = (*kept_shape, length)
    table_size = math.prod(table_shape)
    copy_count = math.prod(summed_shape) // MAX_SCATTER_TERM_COUNT + 1
    term_index = intervals.compute_row_offsets((*summed_shape, 1))
    copy_index = term_index // (1 if interleave else MAX_SCATTER_TERM_COUNT) % copy_count
    indices += copy_index * table_size + intervals.compute_row_offsets(table_shape)
    bins = jnp.zeros((copy_count * table_size, updates.shape[-1]), updates.dtype)
    bins = bins.at[indices].add(updates, mode="promise_in_bounds", wrap_negative_indices=False)
    return bins.reshape(copy_count, *table_shape, updates.shape[-1]).sum(0)


def sum_by_scatter(
    scatter_fn: Callable[..., Array],
    arrays: Sequence[Array],
    breakpoints: Array,
    axes: Axes,
    shard_count: int,
    uniform: bool = False,
) -> Array:
    """Computes `sum_by_interval` of `[x, u, v]` with an implementation's `scatter`."""

    def compute_updates(arrays: Sequence[Array]) -> tuple[Array, Array]:
        x, u, v = map(promote_to_float32, arrays)
        return intervals.find_indices(x, breakpoints, uniform), (u * v)[..., None]

    return scatter_fn(compute_updates, arrays, breakpoints.shape[-1] + 1, axes, shard_count)[..., 0]
