"""The adapter for functions from `rewrite`, whose variables are their activations."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from jax.tree_util import KeyPath

from jaxacts._introspection import pytree
from jaxacts._introspection.base import LayerDescription, LayerHook, ParamUpdates, Path, jit_model


class RewrittenFunction:
    """The function that `rewrite.replace_activations` returns.

    Attributes:
        initial_activations: The activations that were returned with it.
        sites: The replaced sites, by name.
        exclusions: A listing of the clamps, losses and activations that stay unchanged, and why.
    """

    initial_activations: Mapping[str, Any]
    sites: Mapping[str, Any]
    exclusions: str

    def __call__(self, activations: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the original function, with `activations` at its sites."""
        raise NotImplementedError


def is_model(model: Any) -> bool:
    return isinstance(model, RewrittenFunction)


def check_variables(variables: Any) -> None:
    if not isinstance(variables, Mapping):
        raise TypeError("A rewritten function needs its activations: pass variables=activations.")


def instrument_model(
    model: Any, variables: Any, hook: LayerHook, kwargs: Mapping[str, Any]
) -> Callable[..., Any]:
    return jit_model(partial(model, pytree.add_hooks(variables, hook), **kwargs))


def describe_layer(layer: Any, path: Path, variables: Any) -> LayerDescription:
    return pytree.describe_layer(layer, path, variables)


def update_params(model: Any, variables: Any, updates: ParamUpdates) -> Any:
    return pytree.update_params(variables, None, updates)


def find_static_breakpoints(tree: Any) -> Iterator[tuple[KeyPath, Any]]:
    return iter(())  # The pytree adapter finds them.
