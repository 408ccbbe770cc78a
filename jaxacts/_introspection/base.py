"""The interface of an adapter, and the helpers that adapters share."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath

from jaxacts._activations.base import Parameterization, Params

type Path = tuple[Any, ...]
type ParamUpdates = Mapping[Path, Mapping[str, Any]]
type LayerHook = Callable[[Path, Any, Array, Array], Array]
"""Takes a layer's path, the layer, its input and its output, and returns the output to use."""

# Part of jit's cache key, so that an intercepted `nn.jit` module shares no trace with a normal one.
# Creating it invalidates every jit cache, so it cannot be in a lazily imported adapter.
interception_id = jax.make_user_context()


class LayerDescription(NamedTuple):
    """A learnable layer has a `parameterization`; any other has a `function`."""

    kind: str
    parameterization: Parameterization | None
    params: Params
    function: Callable[..., Array] | None = None  # Takes `x` and `deterministic=`.


class StatelessTree(NamedTuple):
    """A pytree in which state has replaced the mutable objects.

    Attributes:
        merge: Maps a tree like `tree` to one with new objects, and a function that returns the
            state that has changed in them since.
        update: Writes such state to the original objects.
    """

    tree: Any
    merge: Callable[[Any], tuple[Any, Callable[[], Any]]] = lambda tree: (tree, lambda: None)
    update: Callable[[Any], None] = lambda state: None


class Adapter(Protocol):
    """The functions that each adapter module defines."""

    def is_model(self, model: Any) -> bool: ...

    def check_variables(self, variables: Any) -> None: ...

    def instrument_model(
        self, model: Any, variables: Any, hook: LayerHook, kwargs: Mapping[str, Any]
    ) -> Callable[..., Any]:
        """Returns a jitted forward pass that calls `hook` after each activation layer."""

    def describe_layer(self, layer: Any, path: Path, variables: Any) -> LayerDescription: ...

    def update_params(self, model: Any, variables: Any, updates: ParamUpdates) -> Any:
        """Returns a copy of whichever of `model` and `variables` stores the parameters."""

    def find_static_breakpoints(self, tree: Any) -> Iterator[tuple[KeyPath, Any]]:
        """Yields the key path of each MReLU's slopes, with its breakpoints that are not leaves."""


def format_path(path: Path) -> str:
    return "/".join(map(str, path))


def as_args(batch: Any) -> tuple[Any, ...]:
    """A tuple is the model's positional arguments; any other value is its only argument."""
    return batch if isinstance(batch, tuple) else (batch,)


def iterate_batches(batches: Iterable[Any]) -> Iterator[Any]:
    """Yields the batches lazily. Raises if `batches` is one array, or is empty."""
    if isinstance(batches, np.ndarray | Array):
        raise TypeError("batches must be an iterable of batches, such as [x], got one array.")
    is_empty = True
    for batch in batches:
        is_empty = False
        yield batch
    if is_empty:
        raise ValueError("batches is empty; expected at least one batch.")


def jit_model(function: Callable[..., Any], jit: Any = jax.jit) -> Callable[..., Any]:
    """Jits `function`, with its `bool`, `int` and `str` arguments, such as `train`, static."""
    get_jitted = cache(lambda static_argnums: jit(function, static_argnums=static_argnums))

    def call(*args: Any) -> Any:
        return get_jitted(tuple(i for i, a in enumerate(args) if isinstance(a, int | str)))(*args)

    return call


def broadcast_like(template: Any, value: Any) -> Array:
    """Returns `value` with the shape, dtype and sharding of `template`."""
    array = jnp.broadcast_to(jnp.asarray(value, template.dtype), template.shape)
    is_committed = getattr(template, "committed", False)
    return jax.device_put(array, template.sharding) if is_committed else array
