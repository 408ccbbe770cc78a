"""Validation and normalization of the arguments of activations."""

import operator
import sys
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

type Table = ArrayLike | Sequence[Any]


def as_floating(value: Any, name: str = "x") -> Array:
    """Converts `value` to a floating array. Promotes integers, and rejects complex numbers."""
    array = jnp.asarray(value)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return array
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, got dtype {array.dtype}.")
    return array.astype(np.float64 if array.dtype.itemsize == 8 else np.float32)


def promote_to_float32(array: Array) -> Array:
    """Casts a floating array to float32, unless it is float64."""
    return array if array.dtype == np.float64 else array.astype(np.float32)


def normalize_axis(axis: int, shape: tuple[int, ...]) -> int:
    """Returns `axis` as a non-negative index into `shape`."""
    if not shape:
        raise ValueError(f"x is a scalar, so it has no channels along axis={axis}.")
    if not -len(shape) <= operator.index(axis) < len(shape):
        raise ValueError(
            f"axis={axis} is out of range for x of shape {shape}: "
            f"expected {-len(shape)} to {len(shape) - 1}."
        )
    return axis % len(shape)


def as_table(value: Any, name: str, length: int | None = None) -> Array:
    """Converts `value` to shape `(length,)` or `(channels, length)`, in float32 or wider."""
    table = promote_to_float32(as_floating(value, name))
    if table.ndim not in (1, 2) or length not in (None, table.shape[-1]):
        n = "n" if length is None else length
        raise ValueError(f"{name} must have shape ({n},) or (channels, {n}), got {table.shape}.")
    return table


def as_column(value: Any, name: str) -> Array:
    """Converts a scalar, or one value per channel, to a table of length 1."""
    if jnp.asarray(value).ndim > 1:
        raise ValueError(
            f"{name} must be a scalar or have shape (channels,), got {jnp.asarray(value).shape}."
        )
    return promote_to_float32(as_floating(value, name))[..., None]


def broadcast_tables(**tables: Array) -> list[Array]:
    """Casts `tables` to their common dtype, and broadcasts all to `(channels, n)` if any is 2-D."""
    channels = {name: table.shape[0] for name, table in tables.items() if table.ndim == 2}
    if len(set(channels.values())) > 1:
        raise ValueError(f"Expected equal channel counts, got {channels}.")
    rows = tuple(channels.values())[:1]
    dtype = np.result_type(*(table.dtype for table in tables.values()))
    return [jnp.broadcast_to(t, (*rows, t.shape[-1])).astype(dtype) for t in tables.values()]


def align_to_channel_axis(table: Array, name: str, x: Array, axis: int) -> Array:
    """Reshapes `table` so that each `table[..., i]` broadcasts against `x`."""
    if table.ndim == 1:
        if x.ndim or axis not in (0, -1):
            normalize_axis(axis, x.shape)
        return jnp.expand_dims(table, range(x.ndim))
    axis = normalize_axis(axis, x.shape)
    if table.shape[0] != x.shape[axis]:
        raise ValueError(
            f"{name} has {table.shape[0]} channels, but x of shape {x.shape} has "
            f"{x.shape[axis]} along axis {axis}."
        )
    return jnp.expand_dims(table, [other for other in range(x.ndim) if other != axis])


def match_sharding(array: Array, *others: Array) -> Array:
    """`array`, broadcast to the shape and explicit sharding of its sum with `others`.

    Arithmetic combines its operands' shardings, but `where` and `concatenate` need equal ones.
    """
    for other in others:
        array -= jnp.zeros_like(other, array.dtype)  # subtraction keeps the sign of a zero
    return array


def check_increasing(breakpoints: Any, name: str = "breakpoints") -> bool:
    """Rejects breakpoints that decrease or are not finite.

    Returns False if their values are unknown, as under `jit`; `propagate_invalid` covers that case.
    """
    if isinstance(breakpoints, jax.core.Tracer) or not getattr(
        breakpoints, "is_fully_addressable", True
    ):
        return False
    try:
        values = np.asarray(breakpoints)
    except jax.errors.TracerArrayConversionError:  # a tuple that was passed through jit
        return False
    values = np.atleast_1d(values.real.astype(np.float64))
    if not np.isfinite(values).all():
        raise ValueError(f"{name} must be finite, got {values.tolist()}.")
    if (values[..., 1:] < values[..., :-1]).any():
        raise ValueError(f"{name} must be in increasing order, got {values.tolist()}.")
    return True


def propagate_invalid(table: Array, breakpoints: Array, *, require_sorted: bool = True) -> Array:
    """`table`, with NaN in each row whose `breakpoints` are not finite or not sorted.

    It reads only the tables, so its cost does not depend on x. Multiplication, unlike a select,
    makes the gradients NaN too.
    """
    is_valid = (jnp.abs(breakpoints) <= jnp.finfo(breakpoints.dtype).max).all(-1, keepdims=True)
    if require_sorted:
        is_valid &= (breakpoints[..., 1:] >= breakpoints[..., :-1]).all(-1, keepdims=True)
    # 0 / 0 only where invalid: a NaN literal would trigger `jax_debug_nans` on valid input.
    factor = is_valid.astype(table.dtype) / is_valid.astype(table.dtype)
    rank = max(table.ndim, factor.ndim)
    return jax.lax.broadcast_to_rank(table, rank) * jax.lax.broadcast_to_rank(factor, rank)


def make_hashable(option: Any) -> Any:
    """An option with its arrays and mutable sequences converted to tuples and Python scalars."""
    if isinstance(option, np.ndarray | Array) and not isinstance(option, jax.core.Tracer):
        return make_hashable(option.tolist())
    if not isinstance(option, Sequence) or isinstance(option, str | bytes | range):
        return option
    items = tuple(map(make_hashable, option))
    return option if isinstance(option, tuple) and all(map(operator.is_, items, option)) else items


def is_layer(value: object) -> bool:
    """Whether `value` is a Flax module. A framework that is not loaded has no instances."""
    loaded = filter(None, map(sys.modules.get, ("flax.linen", "flax.nnx")))
    return any(isinstance(value, framework.Module) for framework in loaded)


def check_plain_function(value: object, name: str) -> None:
    """Accepts None, and a function that is not a layer."""
    if is_layer(value):
        raise TypeError(f"{name} must be a plain function, got the layer {type(value).__name__}.")
    if not (value is None or callable(value)):
        raise TypeError(f"{name} must be a function, got {value!r}.")


def validate_integer(value: Any, name: str, minimum: int, maximum: int) -> int:
    value = make_hashable(value)
    if isinstance(value, bool) or not (
        isinstance(value, Integral) and minimum <= int(value) <= maximum
    ):
        raise ValueError(f"{name} must be an integer from {minimum} to {maximum:,}, got {value!r}.")
    return int(value)


def validate_positive(value: Any, name: str) -> float:
    value = make_hashable(value)
    if isinstance(value, bool) or not (isinstance(value, Real) and 0 < float(value) < np.inf):
        raise ValueError(f"{name} must be a positive number, got {value!r}.")
    return float(value)
