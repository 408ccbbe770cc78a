"""Pickle support for objects that hold functions such as `jax.nn.relu`.

Pickle stores a plain function by name. It cannot store one that `jax.jit` or `jax.custom_jvp`
decorates, because the name refers to the wrapper. The classes here store the wrapper by name.
"""

import dataclasses
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable
from typing import Any, Self

import jax

_JIT_TYPE = type(jax.jit(abs))


class PickleMixin:
    """Pickles and deep-copies the importable functions among an object's attributes by name."""

    def __getstate__(self) -> dict[str, Any]:
        state: Any = super().__getstate__()
        return {name: _make_picklable(value) for name, value in state.items()}

    def __copy__(self) -> Self:
        # The default would keep the placeholders of `__getstate__`.
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate


class PicklablePartial(functools.partial[Any]):
    """A `functools.partial` that pickles importable functions by name; it replaces a closure."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _reduce_partial(self).__reduce__()

    def __copy__(self) -> Self:
        return self


def is_same_function(first: Any, second: Any) -> bool:
    """Whether both are the same function in the same JAX wrappers, as after `copy.deepcopy`."""
    return first is second or (
        type(first) is type(second)
        and is_jax_wrapper(first)
        and is_same_function(get_wrapped_function(first), get_wrapped_function(second))
    )


def is_jax_wrapper(value: Any) -> bool:
    """Whether `value` is a result of `jax.jit`, `jax.custom_jvp` or `jax.custom_vjp`."""
    return isinstance(value, (_JIT_TYPE, jax.custom_jvp, jax.custom_vjp))


def get_wrapped_function(wrapper: Any) -> Any:
    # A copy of a jitted function has no `__wrapped__`.
    return wrapper.__getstate__()["fun"] if type(wrapper) is _JIT_TYPE else wrapper.fun  # type: ignore[index]


@dataclasses.dataclass
class _DeferredCall:
    """A placeholder that unpickles as `function(*args)`."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.args


def _make_picklable(value: Any) -> Any:
    if type(value) is functools.partial:
        return _reduce_partial(value)
    if not is_jax_wrapper(value):
        return value
    function = value
    while is_jax_wrapper(function):
        function = get_wrapped_function(function)
    name = getattr(function, "__qualname__", "")
    module = getattr(function, "__module__", "")
    if is_same_function(value, inspect.getattr_static(sys.modules.get(module), name, None)):
        return _DeferredCall(pkgutil.resolve_name, (f"{module}:{name}",))
    return value


def _reduce_partial(function: functools.partial[Any]) -> _DeferredCall:
    args = tuple(map(_make_picklable, (function.func, *function.args)))
    keywords = {name: _make_picklable(value) for name, value in function.keywords.items()}
    return _DeferredCall(_build_partial, (type(function), args, keywords))


def _build_partial(cls: type, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return cls(*args, **keywords)
