"""The kernel adapter for Flax NNX models; see `kernels.KernelAdapter`."""

from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

from flax import nnx
from jax import Array

from jaxacts._introspection.base import Path
from jaxacts._introspection.kernels import (
    ELEMENT_INDICES,
    CallHook,
    KernelView,
    LayerCall,
    LayerKind,
    classify_cell,
)

_LINEAR_TYPES = (nnx.Linear, nnx.LinearGeneral, nnx.Einsum, nnx.Conv, nnx.ConvTranspose)
_GATED_TYPES = (nnx.LSTMCell, nnx.OptimizedLSTMCell, nnx.GRUCell)


def find_kernels(model: Any, variables: Any) -> dict[Path, Array]:
    return {path: layer.kernel.get_value() for _, layer, path in _find_linear_layers(model)}


def apply_model(
    model: Any,
    variables: Any,
    kernels: Mapping[Path, Array],
    element_indices: Mapping[Path, Array],
    hook: CallHook,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> None:
    def install_hook(layer: Any, path: Path, kind: LayerKind, kernel_path: Path = ()) -> None:
        layer._call_hook = lambda layer, run: hook(
            LayerCall(path, kind, run, partial(_get_kernel, layer, kernel_path))
        )
        # NNX has no method interceptor.
        object.__setattr__(layer, "__class__", _create_hooked_class(layer.__class__))

    model = nnx.clone(model)
    for path, layer, kernel_path in list(_find_linear_layers(model)):
        layer.kernel.set_value(kernels[kernel_path])
        if kernel_path in element_indices:
            setattr(layer, ELEMENT_INDICES, nnx.Param(element_indices[kernel_path]))
        install_hook(layer, path, "linear", kernel_path)
    for path, layer in list(nnx.iter_graph(model)):
        if isinstance(layer, nnx.RNNCellBase):
            install_hook(layer, path, classify_cell(layer, nnx.SimpleCell, _GATED_TYPES))
    model(*args, **kwargs)


def _find_linear_layers(model: Any) -> Iterator[tuple[Path, Any, Path]]:
    """Yields each layer's path, the layer, and the path of the first layer with the same kernel."""
    kernel_paths: dict[int, Path] = {}
    for path, layer in nnx.iter_graph(model):
        if isinstance(layer, _LINEAR_TYPES):
            yield path, layer, kernel_paths.setdefault(id(layer.kernel), path)


@cache
def _create_hooked_class(base: Any) -> type:
    def call_layer(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self._call_hook(self, partial(base.__call__, self, *args, **kwargs))

    return type(base.__name__, (base,), {"__call__": call_layer})


def _get_kernel(layer: Any, path: Path) -> KernelView:
    indices = getattr(layer, ELEMENT_INDICES, None)
    return KernelView(path, layer.kernel.shape, None if indices is None else indices.get_value())
