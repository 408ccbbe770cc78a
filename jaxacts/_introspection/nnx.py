"""The adapter for Flax NNX models; see `base.Adapter`. It also edits models for `convert`."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax.tree_util import GetAttrKey, KeyPath

from jaxacts import nnx as layers
from jaxacts._activations import mrelu
from jaxacts._introspection.base import (
    LayerDescription,
    LayerHook,
    ParamUpdates,
    Path,
    StatelessTree,
    as_args,
    broadcast_like,
    jit_model,
)


def is_model(model: Any) -> bool:
    return isinstance(model, nnx.Module)


def check_variables(variables: Any) -> None:
    if variables is not None:
        raise TypeError("An NNX model stores its variables. Omit variables=.")


def instrument_model(
    model: Any, variables: Any, hook: LayerHook, kwargs: Mapping[str, Any]
) -> Callable[..., Any]:
    instrumented = nnx.clone(model)
    for (path, original), (_, duplicate) in zip(
        nnx.iter_graph(model), nnx.iter_graph(instrumented), strict=True
    ):
        if isinstance(original, layers.Activation):
            duplicate._hook = partial(hook, path, original)
    return partial(jit_model(lambda model, *args: model(*args, **kwargs), nnx.jit), instrumented)


def describe_layer(layer: Any, path: Path, variables: Any) -> LayerDescription:
    if isinstance(layer, layers.Learnable | layers.Scaled):
        return LayerDescription(type(layer).__name__, layer.parameterization, layer.parameters())
    return LayerDescription(type(layer).__name__, None, {}, layer)


def update_params(model: Any, variables: Any, updates: ParamUpdates) -> Any:
    updated = nnx.clone(model)
    for path, layer in nnx.iter_graph(updated):
        for name, value in updates.get(path, {}).items():
            param = getattr(layer, name)
            param.set_value(broadcast_like(param.get_value(), value))
    return updated


def find_static_breakpoints(tree: Any) -> Iterator[tuple[KeyPath, Any]]:
    for path, node in jax.tree.leaves_with_path(
        tree, lambda node: isinstance(node, layers.MReLU | nnx.Variable)
    ):
        if isinstance(node, layers.MReLU):
            yield (*path, GetAttrKey(mrelu.SLOPES)), node.parameterization.breakpoints
        elif isinstance(node, nnx.Variable) and node.has_metadata(mrelu.BREAKPOINTS):
            yield path, node.get_metadata(mrelu.BREAKPOINTS)


def replace_values(model: Any, substitute: Callable[[Path, Any], Any]) -> Any:
    """Returns a copy of `model` with `substitute(path, value)` for each attribute and item."""
    duplicate = nnx.clone(model)
    _map_in_place(duplicate, substitute)
    return duplicate


def split_state(tree: Any) -> StatelessTree:
    """Splits all the NNX objects in `tree` together, which keeps shared references."""

    def is_object(node: Any) -> bool:
        return isinstance(node, nnx.Pytree | nnx.Variable)

    # Keyed by path, so that the path of a weight does not depend on the other arguments.
    pairs, treedef = jax.tree.flatten_with_path(tree, is_object)
    keys = [jax.tree_util.keystr(path) for path, _ in pairs]
    leaves = {key: leaf for key, (_, leaf) in zip(keys, pairs, strict=True)}
    objects = {key: leaf for key, leaf in leaves.items() if is_object(leaf)}
    if not objects:
        return StatelessTree(tree)
    graphdef, state = nnx.split(objects)

    def merge(stateless: Any) -> tuple[Any, Callable[[], Any]]:
        other_leaves, state = stateless
        # The variables are new already. A copy would detach a reference from the caller's.
        copies = nnx.merge(graphdef, state, copy=False)
        initial = {path: jax.tree.leaves(value) for path, value in nnx.to_flat_state(state)}

        def get_updates() -> Any:
            return nnx.from_flat_state(
                (path, value)
                for path, value in nnx.to_flat_state(nnx.state(copies))
                if list(map(id, jax.tree.leaves(value))) != list(map(id, initial.get(path, ())))
            )

        merged = [copies[key] if key in copies else other_leaves[key] for key in keys]
        return jax.tree.unflatten(treedef, merged), get_updates

    other_leaves = {key: leaf for key, leaf in leaves.items() if key not in objects}
    return StatelessTree((other_leaves, state), merge, partial(nnx.update, objects))


def trace_forward_pass(model: Any, example: Any) -> None:
    nnx.eval_shape(lambda model: model(*as_args(example)), model)


def _map_in_place(model: Any, substitute: Callable[[Path, Any], Any]) -> None:
    """Replaces each value in `model` by `substitute(path, value)`.

    `nnx.recursive_map` cannot replace an item of a plain list, tuple or dictionary.
    """

    def visit(path: Path, value: Any) -> Any:
        if (new := substitute(path, value)) is not value:
            return new
        if isinstance(value, nnx.Pytree) and not isinstance(value, layers.Activation):
            if id(value) not in visited:
                visited.add(id(value))
                for key, child in visit_children(path, vars(value).items()).items():
                    # `nnx.data`, because an attribute that stored a function is static.
                    setattr(value, str(key), nnx.data(child))
        elif isinstance(value, list | tuple | dict):
            items = dict(value.items() if isinstance(value, dict) else enumerate(value))
            if changed := visit_children(path, items.items()):
                if isinstance(value, tuple):  # `_make` builds a named tuple
                    return getattr(value, "_make", type(value))((items | changed).values())
                value = copy.copy(value)
                for key, child in changed.items():
                    value[key] = child
        return value

    def visit_children(path: Path, children: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
        visits = ((key, child, visit((*path, key), child)) for key, child in children)
        return {key: new for key, child, new in visits if new is not child}

    visited: set[int] = set()
    visit((), model)
