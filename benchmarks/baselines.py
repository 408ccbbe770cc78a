"""Baseline implementations of MReLU in plain JAX, without this library."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array


def get_channel_shape(rank: int, axis: int) -> list[int]:
    return [-1 if index == axis % rank else 1 for index in range(rank)]


def apply_searchsorted(
    x: Array, slopes: Array, breakpoints: Sequence[float], axis: int, method: str
) -> Array:
    x_float32 = x.astype(np.float32)
    interval_index = jnp.searchsorted(
        np.float32(breakpoints), x_float32, side="right", method=method
    )
    if slopes.ndim == 1:
        return (slopes[interval_index] * x_float32).astype(x.dtype)
    channel_index = jnp.arange(len(slopes)).reshape(get_channel_shape(x.ndim, axis))
    return (slopes[channel_index, interval_index] * x_float32).astype(x.dtype)


def select_slopes(where: Any, x: Any, slopes: Any, breakpoints: Sequence[float], axis: int) -> Any:
    """Selects each element's slope with a chain of `where`, which is JAX's or PyTorch's."""
    shape = get_channel_shape(x.ndim, axis)
    slope = slopes[..., 0].reshape(shape)
    for index, breakpoint in enumerate(breakpoints, 1):
        slope = where(x >= breakpoint, slopes[..., index].reshape(shape), slope)
    return slope


def apply_where_chain(x: Array, slopes: Array, breakpoints: Sequence[float], axis: int) -> Array:
    x_float32 = x.astype(np.float32)
    return (select_slopes(jnp.where, x_float32, slopes, breakpoints, axis) * x_float32).astype(
        x.dtype
    )


IMPLEMENTATIONS: dict[str, Callable[..., Array]] = {
    "compare_all": partial(apply_searchsorted, method="compare_all"),
    "where": apply_where_chain,
    "searchsorted": partial(apply_searchsorted, method="scan"),
}


class Layer(nn.Module):
    """A Linen layer that applies `function(x, slopes)`, with the slopes as its parameter."""

    function: Callable[[Array, Array], Array]
    initial_slopes: Any
    channel_axis: int | None = None

    @nn.compact
    def __call__(self, x: Array, deterministic: bool | None = None) -> Array:
        repeats = 1 if self.channel_axis is None else (x.shape[self.channel_axis], 1)
        slopes = self.param(
            "activation_slopes", lambda _: jnp.tile(jnp.array(self.initial_slopes), repeats)
        )
        return self.function(x, slopes)
