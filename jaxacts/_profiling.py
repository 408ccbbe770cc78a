"""Names that identify the activations in a JAX profile."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, cast

import jax


def enter_named_scope(layer_name: str) -> AbstractContextManager[Any]:
    return jax.named_scope(f"jaxacts.{layer_name}")


def add_named_scope[Method: Callable[..., Any]](method: Method) -> Method:
    """Runs a layer's method in the scope `jaxacts.CLASS_NAME`."""

    @functools.wraps(method)
    def call_in_scope(layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        with enter_named_scope(type(layer).__name__):
            return method(layer, *args, **kwargs)

    return cast(Method, call_in_scope)
