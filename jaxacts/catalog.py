"""Activations by name, as `create_activation` and `--activation` take them.

An activation string is `[bipolar_]NAME[:option=value]...`, as in
`bipolar_mrelu:partition=3:per_channel=true`. A list is written `breakpoints=-1/0/1`. An option is a
keyword of the Linen layer, or a shorthand: `partition=N` for `PARTITIONS[N]`, `start=X` to
initialize every slope to X, or `like=NAME`. Every activation also takes `input_scale=X` and
`learn_scale=true`, which wrap it in `Scaled`.
"""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxacts import _introspection, _registry, linen
from jaxacts._activations.base import Function, Parameterization
from jaxacts._activations.wrappers import list_wrapped_layers
from jaxacts._pickling import PicklablePartial
from jaxacts._registry import parse

__all__ = ["NAMES", "function", "gain", "linen_factory", "nnx_layer", "parse"]

NAMES: tuple[str, ...] = tuple(_registry.ENTRIES)
"""Every activation name, without the prefix `bipolar_`."""


def linen_factory(name: str, **options: Any) -> Callable[..., nn.Module]:
    """Returns a function that creates a new Linen layer on each call, and takes Linen's `name=`.

    Args:
        name: One of `NAMES`, optionally with the prefix `bipolar_`.
        **options: The layer's keywords, or the shorthands `partition`, `start` and `like=NAME`.
    """
    entry, kwargs, bipolar_kwargs, scale_kwargs = _registry.resolve_activation(
        name, options, function
    )
    factory = PicklablePartial(getattr(linen, entry.layer_name), *entry.args, **kwargs)
    if scale_kwargs is not None:
        factory = PicklablePartial(_create_scaled_layer, factory, **scale_kwargs)
    if bipolar_kwargs is not None:
        factory = PicklablePartial(_create_bipolar_layer, factory, **bipolar_kwargs)
    # Tracing validates the options. `axis` and `axis_name` depend on the actual input.
    if not {"axis", "axis_name"} & options.keys():
        example = jax.ShapeDtypeStruct((2, 2 * kwargs.get("groups", 1)), jnp.float32)
        jax.eval_shape(PicklablePartial(_apply_initial_layer, factory(parent=None)), example)
    return factory


def nnx_layer(
    name: str, *, num_channels: int | None = None, rngs: Any = None, **options: Any
) -> Any:
    """Creates an NNX layer from `linen_factory`'s arguments. `per_channel` needs `num_channels`."""
    layers = _introspection.load_adapter("nnx").layers
    entry, kwargs, bipolar_kwargs, scale_kwargs = _registry.resolve_activation(
        name, options, function
    )

    def set_num_channels(kwargs: dict[str, Any]) -> dict[str, Any]:
        count = _registry.resolve_num_channels(options, num_channels)
        return {k: v for k, v in kwargs.items() if k != "per_channel"} | {"num_channels": count}

    if issubclass(entry.definition_class, Parameterization):
        kwargs = set_num_channels(kwargs)
    layer = getattr(layers, entry.layer_name)(*entry.args, **kwargs, rngs=rngs)
    if scale_kwargs is not None:
        layer = layers.Scaled(layer, **set_num_channels(scale_kwargs))
    return layer if bipolar_kwargs is None else layers.Bipolar(layer, **bipolar_kwargs)


def function(name: str, **options: Any) -> Function:
    """Returns the activation as a function of x, with its initial values and in evaluation mode."""
    factory = linen_factory(name, **options)
    if "groups" in options:  # All groups have the same initial values, so accept any channel count.
        factory = linen_factory(name, **options | {"groups": 1})
    return PicklablePartial(_apply_initial_layer, factory(parent=None))


def gain(name: str, **options: Any) -> float:
    """1 / √E[f(z)²] for a standard normal z: the weight scale that preserves the variance.

    Examples:
        >>> round(gain("relu"), 2)
        1.41
    """
    count = 4096
    quantiles = np.array([NormalDist().inv_cdf((i + 0.5) / count) for i in range(count)])
    with jax.core.eval_context():
        values = np.asarray(function(name, **options)(jnp.asarray(quantiles[:, None])), np.float64)
    if not values.any():
        raise ValueError(f"The gain of {name} is undefined: it is initialized to zero everywhere.")
    return math.sqrt(np.mean(quantiles**2) / np.mean(values**2))


def _create_bipolar_layer(factory: Callable[..., nn.Module], **options: Any) -> nn.Module:
    return linen.Bipolar(factory(parent=None), **options)


def _create_scaled_layer(factory: Callable[..., nn.Module], **options: Any) -> nn.Module:
    return linen.Scaled(factory(parent=None), **options)


def _apply_initial_layer(layer: nn.Module, x: jax.Array) -> jax.Array:
    has_fixed_mode = getattr(list_wrapped_layers(layer)[-1], "deterministic", None) is not None
    mode: dict[str, Any] = {} if has_fixed_mode else {"deterministic": True}
    return layer.init_with_output(jax.random.key(0), x, **mode)[0]
