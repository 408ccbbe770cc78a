"""Calls users' functions according to the parameters that they name."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def has_parameter(function: Callable[..., Any], name: str) -> bool:
    if isinstance(function, functools.partial):
        return has_parameter(function.func, name)
    if isinstance(function, type):  # NNX's metaclass hides the signature.
        return has_parameter(function.__init__, name)  # type: ignore[misc]
    try:
        return name in inspect.signature(function).parameters
    except ValueError:  # Some built-in functions have no signature.
        return False


def get_first_parameter(function: Callable[..., Any]) -> str | None:
    return next(iter(inspect.signature(function).parameters), None)


def call_with_optional[T](function: Callable[..., T], *args: Any, **optional: Any) -> T:
    """Calls ``function`` with ``args``, and with each keyword for which it has a parameter."""
    return function(*args, **{k: v for k, v in optional.items() if has_parameter(function, k)})
