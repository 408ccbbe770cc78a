"""Reshapes `x` for a reduction without cross-device communication.

On an automatic mesh, XLA chooses the sharding after lowering. `custom_partitioning` exposes it, but
always misses the compilation cache. So these reshapes are device-local under every sharding.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jaxacts._piecewise.intervals import Axes


def split_axis(size: int, shard_count: int) -> tuple[int, int]:
    """Factors `size` into `(major, minor)`, such that only the major factor can be sharded."""
    return (size, 1) if size % shard_count else (shard_count, size // shard_count)


def count_rows(shape: Sequence[int], row_axes: Axes, shard_count: int) -> int:
    """Returns the length of the row axis in `reduce_rows`."""
    return math.prod(split_axis(shape[axis], shard_count)[1] for axis in row_axes)


def reduce_rows(
    reduce_fn: Callable[[list[Array], Array, int], Array],
    arrays: Sequence[Array],
    table: Array,
    row_axes: Axes,
    shard_count: int,
) -> Array:
    """Sums over `row_axes`, which it merges into one axis that no mesh partitions.

    Args:
        reduce_fn: Maps the reshaped arrays, the table and the index of the row axis to the sums,
            with the terms as their first axis and the row axis removed.
        arrays: Arrays of shape `x.shape`.
        table: A table that is constant along `row_axes`.
        row_axes: Axes of x, in increasing order.
        shard_count: The number of devices over which XLA may partition x.

    Returns:
        An array of shape `(terms, *x.shape)`, with size 1 along `row_axes`.
    """
    merged = [_merge_rows(array, row_axes, shard_count) for array in arrays]
    sums = reduce_fn(merged, _merge_rows(table, row_axes, 1), row_axes[-1] + 1)
    return jnp.expand_dims(sums.sum(range(1, len(row_axes) + 1)), [a + 1 for a in row_axes])


def _merge_rows(array: Array, row_axes: Axes, shard_count: int) -> Array:
    """Reshapes to `(*major factors, *leading axes, merged minor factors, *trailing axes)`."""
    stop = row_axes[-1] + 1
    split_shape: list[int] = []
    major_axes, leading_axes, minor_axes = [], [], []
    for axis, size in enumerate(array.shape[:stop]):
        if axis in row_axes:
            major_axes.append(len(split_shape))
            minor_axes.append(len(split_shape) + 1)
            split_shape += split_axis(size, shard_count)
        else:
            leading_axes.append(len(split_shape))
            split_shape.append(size)
    trailing_shape = array.shape[stop:]
    array = array.reshape(*split_shape, *trailing_shape)
    array = array.transpose(
        *major_axes, *leading_axes, *minor_axes, *range(len(split_shape), array.ndim)
    )
    return lax.collapse(array, stop, len(split_shape))
