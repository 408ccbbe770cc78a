"""Bipolar activations: f(x) in half of the channels, and -f(-x) in the others."""

import dataclasses
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxacts._activations.base import FixedDefinition
from jaxacts._pickling import PicklablePartial
from jaxacts._validation import (
    Table,
    as_floating,
    is_layer,
    make_hashable,
    normalize_axis,
    promote_to_float32,
)

Layout = Literal["alternate", "halves"]


def brelu(
    x: Table, *, axis: int = -1, layout: Layout = "alternate", axis_name: Hashable | None = None
) -> Array:
    """Bipolar ReLU: `max(x, 0)` in even channels and `min(x, 0)` in odd ones.

    Args:
        x: The input, with at least one axis. The result has its floating dtype.
        axis: The channel axis of x.
        layout: "alternate" flips the odd channels, "halves" the first `n // 2`.
        axis_name: Inside `shard_map`, the mesh axis or axes over which the channels are split.

    Returns:
        An array of x's shape.

    Examples:
        >>> brelu(jnp.array([1.0, -2.0, 3.0, -4.0])).tolist()
        [1.0, -2.0, 3.0, -4.0]

    References:
        Eidnes and Nøkland, Shifting Mean Activation Towards Zero with Bipolar Activation
        Functions, arXiv:1709.04054.
    """
    return _brelu(x, axis, layout, make_hashable(axis_name))


def bipolar(
    fn: Callable[..., Array],
    *,
    axis: int = -1,
    layout: Layout = "alternate",
    axis_name: Hashable | None = None,
) -> Callable[..., Array]:
    """Makes a function bipolar: `fn(x)` in even channels and `-fn(-x)` in odd ones.

    Args:
        fn: An elementwise function of its first argument; other arguments are forwarded.
        axis: The channel axis of x.
        layout: "alternate" flips the odd channels, "halves" the first `n // 2`.
        axis_name: Inside `shard_map`, the mesh axis or axes over which the channels are split.

    Returns:
        A function with the arguments of `fn`.

    Examples:
        >>> bipolar(jax.nn.relu6)(jnp.array([8.0, -8.0])).tolist()
        [6.0, -6.0]
    """
    if is_layer(fn):
        raise TypeError(
            f"fn must be a plain function, got the layer {type(fn).__name__}, whose parameters "
            "Flax would not find. Use jaxacts.linen.Bipolar(layer) or "
            "jaxacts.nnx.Bipolar(layer)."
        )
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}.")
    check_layout(layout)
    return PicklablePartial(
        _apply_bipolar, fn, make_hashable(axis), layout, make_hashable(axis_name)
    )


def _apply_bipolar(
    fn: Callable[..., Array],
    axis: int,
    layout: Layout,
    axis_name: Hashable | None,
    x: Table,
    /,
    *args: Any,
    **kwargs: Any,
) -> Array:
    y = fn(flip_signs(x, axis, layout, axis_name), *args, **kwargs)
    return flip_signs(y, axis, layout, axis_name)


def check_layout(layout: str) -> None:
    if layout not in get_args(Layout):
        raise ValueError(f"layout must be one of {get_args(Layout)}, got {layout!r}.")


@partial(jax.jit, static_argnums=(1, 2, 3))
def flip_signs(x: Table, axis: int, layout: Layout, axis_name: Hashable | None) -> Array:
    """Negates the flipped channels of `x`."""
    x = as_floating(x)
    return jnp.where(_compute_flip_mask(x.shape, axis, layout, axis_name), -x, x)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _brelu(x: Table, axis: int, layout: Layout, axis_name: Hashable | None) -> Array:
    # One select; `bipolar(relu)` has three, each of which is rounded in bfloat16.
    x = as_floating(x)
    sign = jnp.where(_compute_flip_mask(x.shape, axis, layout, axis_name), -1.0, 1.0)
    return jnp.where(sign * promote_to_float32(x) <= 0, 0, x)


def _compute_flip_mask(
    shape: tuple[int, ...], axis: int, layout: Layout, axis_name: Hashable | None
) -> Array:
    """Returns a mask of the flipped channels that broadcasts against `shape`."""
    check_layout(layout)
    axis = normalize_axis(axis, shape)
    count = shape[axis]
    mask_shape = [count if other == axis else 1 for other in range(len(shape))]
    channel = lax.broadcasted_iota(jnp.int32, mask_shape, axis)
    if axis_name is not None:
        channel += lax.axis_index(axis_name) * count
        count *= lax.axis_size(axis_name)
    return channel & 1 == 1 if layout == "alternate" else channel < count // 2


@dataclasses.dataclass(frozen=True)
class BReLUDefinition(FixedDefinition):
    """Its fields are also the options of every other bipolar activation."""

    axis: int = -1
    layout: Layout = "alternate"
    axis_name: Hashable | None = None

    def __post_init__(self) -> None:
        check_layout(self.layout)

    def evaluate(self, x: Array, key: Array | None, deterministic: bool | None) -> Array:
        return _brelu(x, self.axis, self.layout, self.axis_name)

    def flip_signs(self, x: Array) -> Array:
        return flip_signs(x, self.axis, self.layout, self.axis_name)
