"""Maps values to intervals, by comparison, by binary search or by arithmetic.

A table has rank `x.ndim + 1`. Its last axis indexes intervals; the others broadcast against `x`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

type Axes = tuple[int, ...]
# The role of the factor `u`: `x` itself, the cotangent of a backward pass, or any other array.
type Role = Literal["input", "cotangent", "other"]

# Up to this count, comparisons are faster than a binary search, whose loads do not vectorize.
MAX_COMPARED_INTERVAL_COUNT = 64
_MAX_BITCAST_INDEX = 1 << 22


def search_indices(x: Array, breakpoints: Array) -> Array:
    """Returns each element's interval index. This defines the intervals; NaN is in the last."""
    if breakpoints.ndim == 1:
        # The barrier prevents seconds of constant folding of the first step at the shape of `x`.
        keys = jax.lax.optimization_barrier(_to_sortable_integers(breakpoints))
        values = _to_sortable_integers(x)
        return jnp.searchsorted(keys, values, side="right", method="scan_unrolled")
    varying_axes = [axis for axis, size in enumerate(breakpoints.shape[:-1]) if size != 1]
    if not varying_axes:
        return search_indices(x, breakpoints.reshape(-1))
    return jax.vmap(search_indices, in_axes=varying_axes[0], out_axes=varying_axes[0])(
        x, breakpoints
    )


def find_indices(x: Array, breakpoints: Array, uniform: bool) -> Array:
    """Returns the result of `search_indices`. `uniform` breakpoints are equidistant."""
    if uniform:
        # Comparing with the nearest breakpoint makes the result independent of rounding errors.
        first, last, count = breakpoints[..., 0], breakpoints[..., -1], breakpoints.shape[-1] - 1
        position = (x - first) * (count / (last - first))
        position = jnp.where(position < count, position, count)
        nearest = round_to_index(jnp.where(position > 0, position, 0), count)
        breakpoint = gather_entries(breakpoints, compute_row_offsets(breakpoints.shape) + nearest)
        return jnp.where(x < breakpoint, nearest, nearest + 1)
    if breakpoints.shape[-1] >= MAX_COMPARED_INTERVAL_COUNT:
        return search_indices(x, breakpoints)
    counts = (jnp.where(x < b, 0, 1).astype(jnp.int32) for b in get_columns(breakpoints))
    return sum(counts, jnp.zeros_like(x, jnp.int32))


def round_to_index(values: Array, limit: int) -> Array:
    """Rounds `values`, which are from 0 to `limit`, to int32. NaN gives any non-negative index."""
    if limit >= _MAX_BITCAST_INDEX:
        return jnp.rint(values).astype(jnp.int32)
    # The sum's mantissa is the index. A conversion saturates, which a CPU does not vectorize.
    bits = jax.lax.bitcast_convert_type(values.astype(jnp.float32) + 2.0**23, jnp.int32)
    return bits & (_MAX_BITCAST_INDEX - 1)


def _to_sortable_integers(values: Array) -> Array:
    """Maps floats to integers of the same order, which compare faster. -0.0 is 0; NaN is last."""
    magnitudes = jax.lax.bitcast_convert_type(jnp.abs(values), f"int{8 * values.dtype.itemsize}")
    return jnp.where(values < 0, -magnitudes, magnitudes)


def select_entries(
    is_below: Callable[[Array], Array], breakpoints: Sequence[Array], entries: Sequence[Array]
) -> Array:
    """Returns each element's table entry, using selects that XLA can fuse with adjacent operations.

    `is_below(b)` is `x < b`. The selects form a balanced tree, for instruction-level parallelism.
    """
    if not breakpoints:
        return entries[0]
    midpoint = len(entries) // 2
    lower = select_entries(is_below, breakpoints[: midpoint - 1], entries[:midpoint])
    upper = select_entries(is_below, breakpoints[midpoint:], entries[midpoint:])
    return jnp.where(is_below(breakpoints[midpoint - 1]), lower, upper)


def gather_entries(table: Array, indices: Array) -> Array:
    """Returns the entries of the flattened `table` at `indices`, which must be in bounds."""
    return table.reshape(-1).at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def compute_row_offsets(table_shape: tuple[int, ...]) -> Array:
    """Returns the index of each row's first entry in the flattened table."""
    *row_shape, stride = table_shape
    iota = partial(jax.lax.broadcasted_iota, jnp.int32, row_shape)
    offsets = jnp.zeros(row_shape, jnp.int32)
    for axis in reversed(range(len(row_shape))):
        offsets += iota(axis) * stride
        stride *= row_shape[axis]
    return offsets


def get_columns(table: Array) -> list[Array]:
    """Returns `table[..., i]` for each interval `i`."""
    return [table[..., index] for index in range(table.shape[-1])]


def find_shared_axes(*table_shapes: tuple[int, ...]) -> Axes:
    """Returns the axes of `x` that have size 1 in all of `table_shapes`."""
    sizes_by_axis = list(zip(*table_shapes, strict=True))[:-1]
    return tuple(axis for axis, sizes in enumerate(sizes_by_axis) if set(sizes) == {1})
