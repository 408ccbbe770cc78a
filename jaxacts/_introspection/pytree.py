"""The adapter for callable pytrees, such as Equinox modules; see `base.Adapter`."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
from jax import Array
from jax.tree_util import DictKey, GetAttrKey, KeyPath

from jaxacts._activations import mrelu
from jaxacts._activations.base import Parameterization
from jaxacts._introspection.base import (
    LayerDescription,
    LayerHook,
    ParamUpdates,
    Path,
    broadcast_like,
    format_path,
    jit_model,
)
from jaxacts._parameters import get_parameter_name
from jaxacts._pytree import ActivationPytree


def is_model(model: Any) -> bool:
    return callable(model) and any(map(_is_activation, jax.tree.leaves(model, _is_activation)))


def check_variables(variables: Any) -> None:
    if variables is not None:
        raise TypeError("A pytree model stores its parameters. Omit variables=.")


def instrument_model(
    model: Any, variables: Any, hook: LayerHook, kwargs: Mapping[str, Any]
) -> Callable[..., Any]:
    leaves, treedef = jax.tree.flatten(add_hooks(model, hook))

    def apply_model(arrays: Mapping[int, Array], *args: Any) -> Any:
        merged = [arrays.get(index, leaf) for index, leaf in enumerate(leaves)]
        return jax.tree.unflatten(treedef, merged)(*args, **kwargs)

    # Other leaves, such as functions and flags, stay static.
    arrays = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Array)}
    return partial(jit_model(apply_model), arrays)


def add_hooks(tree: Any, hook: LayerHook) -> Any:
    def add_hook(path: Path, layer: ActivationPytree) -> ActivationPytree:
        return dataclasses.replace(layer, _hook=partial(hook, path, layer))

    return _map_activations(add_hook, tree)


def describe_layer(layer: Any, path: Path, variables: Any) -> LayerDescription:
    if isinstance(layer.definition, Parameterization):
        return LayerDescription(layer.kind, layer.definition, layer.get_arrays())
    return LayerDescription(
        layer.kind, None, {}, ActivationPytree({}, layer.kind, layer.definition)
    )


def update_params(model: Any, variables: Any, updates: ParamUpdates) -> Any:
    def update_layer(path: Path, layer: ActivationPytree) -> ActivationPytree:
        values = updates.get(path, {})
        if mrelu.BREAKPOINTS in values:
            raise ValueError(
                f"Cannot calibrate {format_path(path) or layer.kind}: the breakpoints of a pytree "
                "are static, so a checkpoint would omit them. Set them in its activation string, "
                "as in 'mrelu:breakpoints=-1/0/1'."
            )

        def update_array(key_path: KeyPath, array: Array) -> Array:
            name = get_parameter_name(key_path)
            return broadcast_like(array, values[name]) if name in values else array

        return jax.tree.map_with_path(update_array, layer)  # type: ignore[no-any-return]

    return _map_activations(update_layer, model)


def find_static_breakpoints(tree: Any) -> Iterator[tuple[KeyPath, Any]]:
    for path, node in jax.tree.leaves_with_path(tree, _is_activation):
        if _is_activation(node) and isinstance(node.definition, mrelu.MReLUParameterization):
            slopes_path = (*path, GetAttrKey("parameters"), DictKey(mrelu.SLOPES))
            yield slopes_path, node.definition.breakpoints


def _is_activation(node: Any) -> bool:
    return isinstance(node, ActivationPytree)


def _map_activations(function: Callable[[Path, ActivationPytree], Any], tree: Any) -> Any:
    def visit(key_path: KeyPath, node: Any) -> Any:
        path = tuple(jax.tree_util.keystr((key,), simple=True) for key in key_path)
        return function(path, node) if _is_activation(node) else node

    return jax.tree.map_with_path(visit, tree, is_leaf=_is_activation)
