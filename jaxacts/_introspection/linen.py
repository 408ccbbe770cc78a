"""The adapter for Flax Linen models; see `base.Adapter`."""

import itertools
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, reduce
from operator import getitem
from typing import Any

import flax.linen as nn
import jax
from flax import traverse_util
from jax.tree_util import KeyPath

from jaxacts import linen as layers
from jaxacts._introspection.base import (
    LayerDescription,
    LayerHook,
    ParamUpdates,
    Path,
    broadcast_like,
    interception_id,
    jit_model,
)

_CALL_COUNT_FLAG = "jaxacts_call_count"
_interception_ids = itertools.count()


def is_model(model: Any) -> bool:
    return isinstance(model, nn.Module)


def check_variables(variables: Any) -> None:
    if not isinstance(variables, Mapping):
        raise TypeError(
            "A Linen model requires variables=, the mapping that model.apply takes, "
            f"got {type(variables).__name__}."
        )
    if variables and "params" not in variables:
        raise TypeError(f'Expected variables as {{"params": ...}}, got the keys {list(variables)}.')


@contextmanager
def intercept_layers(hook: LayerHook) -> Iterator[None]:
    """Calls `hook` after each activation layer of any model that runs in this context."""
    # `nn.jit` shares one trace among equal modules, which would skip `hook` for all but the first.
    # Its cache key includes the scope's flags, so one flag is this mutable count.
    call_count = [0]

    def intercept_call(call: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer = context.module
        call_count[0] += 1
        if layer.scope is not None and not layer.scope.has_flag(_CALL_COUNT_FLAG):
            for scope in nn.transforms.get_module_scopes(layer)[0]:  # Child scopes inherit flags.
                scope.flags = scope.flags.copy({_CALL_COUNT_FLAG: call_count})
        output = call(*args, **kwargs)
        if isinstance(layer, layers.Activation) and context.method_name == "__call__":
            return hook(layer.path, layer, args[0] if args else kwargs["x"], output)
        return output

    with nn.intercept_methods(intercept_call), interception_id(next(_interception_ids)):
        yield


def instrument_model(
    model: Any, variables: Any, hook: LayerHook, kwargs: Mapping[str, Any]
) -> Callable[..., Any]:
    def apply_model(variables: Any, *args: Any) -> Any:
        with intercept_layers(hook):
            return model.apply(variables, *args, **kwargs)

    return partial(jit_model(apply_model), variables)


def describe_layer(layer: Any, path: Path, variables: Any) -> LayerDescription:
    kind = type(layer).__name__
    if isinstance(layer, layers.Learnable | layers.Scaled):
        definition = layer.parameterization
        names = {
            "params": definition.trainable_names,
            layers.STATE_COLLECTION: definition.get_state(),
        }
        arrays = [reduce(getitem, (name, *path), variables) for name in names if names[name]]
        return LayerDescription(kind, definition, nn.meta.unbox(dict(ChainMap(*arrays))))
    # Linen rejects `deterministic` in the call if the constructor has set it.
    overrides: dict[str, Any] = {"deterministic": None} if hasattr(layer, "deterministic") else {}
    return LayerDescription(
        kind, None, {}, partial(layer.clone(parent=None, **overrides).apply, {})
    )


def update_params(model: Any, variables: Any, updates: ParamUpdates) -> Any:
    flat_variables = traverse_util.flatten_dict(variables, keep_empty_nodes=True)
    for path, values in updates.items():
        for name, value in values.items():
            key = (layers.STATE_COLLECTION, *path, name)
            key = key if key in flat_variables else ("params", *path, name)
            # The tree map preserves partitioning metadata.
            flat_variables[key] = jax.tree.map(
                partial(broadcast_like, value=value), flat_variables[key]
            )
    return type(variables)(traverse_util.unflatten_dict(flat_variables))


def find_static_breakpoints(tree: Any) -> Iterator[tuple[KeyPath, Any]]:
    return iter(())  # Linen variables have no reference to their modules.
