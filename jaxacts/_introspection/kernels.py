"""The interface of the adapters that find and intercept layers with a kernel, and RNN cells."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array

from jaxacts import _introspection
from jaxacts._introspection.base import Path

KERNEL = "kernel"
ELEMENT_INDICES = "element_indices"

type LayerKind = Literal["linear", "cell", "tanh_cell", "gated_cell"]


class KernelView(NamedTuple):
    """A kernel as its layer receives it: under `scan` or `vmap`, a slice of the stored array."""

    path: Path  # A key of `find_kernels`.
    shape: tuple[int, ...]
    element_indices: Array | None  # The same slice of the array that `apply_model` received.


class LayerCall(NamedTuple):
    path: Path
    kind: LayerKind
    run: Callable[[], Any]
    get_kernel: Callable[[], KernelView]  # Only for a "linear" layer, after `run`.


type CallHook = Callable[[LayerCall], Any]
"""Runs a layer, and returns the output to use."""


class KernelAdapter(Protocol):
    """The functions that `linen_kernels` and `nnx_kernels` define."""

    def find_kernels(self, model: Any, variables: Any) -> dict[Path, Array]:
        """Returns each kernel once, by the path of its layer."""

    def apply_model(
        self,
        model: Any,
        variables: Any,
        kernels: Mapping[Path, Array],
        element_indices: Mapping[Path, Array],
        hook: CallHook,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> None:
        """Runs a copy of the model with `kernels`, and with `hook` around each layer.

        Each of `element_indices` is stored as a parameter beside its kernel, so that a lifted
        transformation slices both in the same way.
        """


def select_kernel_adapter(model: Any) -> KernelAdapter:
    for adapter in _introspection.get_active_adapters():
        name = adapter.__name__.rpartition(".")[2]  # type: ignore[attr-defined]
        if name in ("linen", "nnx") and adapter.is_model(model):
            return _introspection.load_adapter(f"{name}_kernels")
    raise TypeError(f"model must be a Linen or NNX module, got {type(model).__name__}.")


def classify_cell(cell: Any, simple_type: type, gated_types: tuple[type, ...]) -> LayerKind:
    if isinstance(cell, gated_types):
        return "gated_cell"
    is_tanh = getattr(cell, "activation_fn", None) is jnp.tanh
    return "tanh_cell" if is_tanh and isinstance(cell, simple_type) else "cell"
