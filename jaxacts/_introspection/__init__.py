"""Finds and instruments the activations in a user's model, with one adapter per kind of model."""

import importlib
import sys
from typing import Any

from jaxacts._introspection.base import Adapter, StatelessTree

# Each adapter's module, and the framework that it imports. The first that accepts a model is used.
_FRAMEWORKS = {"linen": "flax.linen", "nnx": "flax.nnx", "rewritten": "jax", "pytree": "jax"}


def load_adapter(name: str) -> Any:
    """Imports an adapter on first use, so that no framework is imported for another's users."""
    return importlib.import_module(f"{__name__}.{name}")


def get_active_adapters() -> list[Adapter]:
    """Returns the adapters of the imported frameworks. No object can belong to another one."""
    return [load_adapter(name) for name, module in _FRAMEWORKS.items() if module in sys.modules]


def split_state(tree: Any) -> StatelessTree:
    """Separates the mutable objects in `tree`, which only NNX has, from their state."""
    if _FRAMEWORKS["nnx"] in sys.modules:
        return load_adapter("nnx").split_state(tree)  # type: ignore[no-any-return]
    return StatelessTree(tree)


def select_adapter(model: Any, variables: Any) -> Adapter:
    """Returns the adapter of `model`, and validates `variables` for it."""
    for adapter in get_active_adapters():
        if adapter.is_model(model):
            adapter.check_variables(variables)
            return adapter
    raise TypeError(
        "model must be a Linen or NNX module, a rewritten function, or a callable pytree that "
        f"contains a result of create_activation, such as "
        f"jax.tree_util.Partial(function, params); got {type(model).__name__}."
    )
