"""Operations on parameter tables that several activations share.

A continuous piecewise linear activation computes slopes and intercepts from its parameters and
calls the kernel, so its breakpoints get their exact gradient through the intercepts.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxacts._validation import (
    Table,
    align_to_channel_axis,
    as_column,
    match_sharding,
    promote_to_float32,
)

# Largest table length that is sorted and summed over all pairs of entries, in quadratic memory. A
# sort is slow on a TPU, and `cumsum` can lower to a loop on a GPU.
_MAX_PAIRWISE_COUNT = 64


def align_operands(x: Array, axis: int, **parameters: Table) -> list[Array]:
    """Returns x and each scalar or per-channel parameter, broadcastable and in float32 or wider."""
    x = promote_to_float32(x)
    columns = [
        align_to_channel_axis(as_column(value, name), name, x, axis)[..., 0].astype(x.dtype)
        for name, value in parameters.items()
    ]
    return [match_sharding(x, *columns), *columns]


def insert_column(table: Array, index: int, value: float) -> Array:
    column = jnp.full_like(table[..., :1], value)
    return jnp.concatenate([table[..., :index], column, table[..., index:]], -1)


def sort_by_key(keys: Array, values: Array) -> tuple[Array, Array]:
    """Sorts both tables by `keys` along the last axis. The sort is stable."""
    count = keys.shape[-1]
    if count > _MAX_PAIRWISE_COUNT:
        sorted_keys, sorted_values = jax.lax.sort((keys, values), num_keys=1)
        return sorted_keys, sorted_values
    shape = (*keys.shape, count)
    row, column = (jax.lax.broadcasted_iota(jnp.int32, shape, len(shape) - i) for i in (2, 1))
    this, other = keys[..., :, None], keys[..., None, :]
    rank = ((other < this) | ((other == this) & (column < row))).sum(-1, dtype=jnp.int32)
    is_selected = rank[..., None, :] == row
    return tuple(jnp.where(is_selected, table[..., None, :], 0).sum(-1) for table in (keys, values))  # type: ignore[return-value]


def cumsum_from_anchor(steps: Array, on_right: Array) -> Array:
    """Returns the n + 1 cumulative sums of n `steps`, offset to be exactly 0 at an anchor index.

    `on_right` marks the steps to the right of the anchor.
    """
    count, axis = steps.shape[-1], steps.ndim - 1
    if count <= _MAX_PAIRWISE_COUNT:
        is_before = jnp.expand_dims(jnp.tri(count + 1, count, -1, steps.dtype), range(axis))
        signs = is_before - (~on_right[..., None, :]).astype(steps.dtype)
        return (signs * steps[..., None, :]).sum(-1)
    right = insert_column(jnp.where(on_right, steps, 0), 0, 0)
    left = insert_column(jnp.where(on_right, 0, steps), count, 0)
    return jax.lax.cumsum(right, axis) - jax.lax.cumsum(left, axis, reverse=True)


def compute_continuous_intercepts(slopes: Array, breakpoints: Array, on_right: Array) -> Array:
    """Returns the intercepts that make the function continuous; 0 for the anchor interval."""
    return cumsum_from_anchor((slopes[..., :-1] - slopes[..., 1:]) * breakpoints, on_right)
