"""The kernel adapter for Flax Linen models; see `kernels.KernelAdapter`."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import flax.linen as nn
import jax
from flax import traverse_util
from jax import Array

from jaxacts._introspection.base import Path
from jaxacts._introspection.kernels import (
    ELEMENT_INDICES,
    KERNEL,
    CallHook,
    KernelView,
    LayerCall,
    classify_cell,
)
from jaxacts._introspection.linen import intercept_layers

_LINEAR_TYPES = (nn.Dense, nn.DenseGeneral, nn.Einsum, nn.Conv, nn.ConvLocal, nn.ConvTranspose)
_GATED_TYPES = (nn.LSTMCell, nn.OptimizedLSTMCell, nn.ConvLSTMCell, nn.GRUCell, nn.MGUCell)


def find_kernels(model: Any, variables: Any) -> dict[Path, Array]:
    params = traverse_util.flatten_dict(variables.get("params", {}))
    return {key[:-1]: nn.meta.unbox(value) for key, value in params.items() if key[-1] == KERNEL}


def apply_model(
    model: Any,
    variables: Any,
    kernels: Mapping[Path, Array],
    element_indices: Mapping[Path, Array],
    hook: CallHook,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
) -> None:
    def intercept_call(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        layer, run = context.module, partial(method, *args, **kwargs)
        if context.method_name != "__call__":
            return run()
        get_kernel = partial(_get_kernel, layer)
        if isinstance(layer, _LINEAR_TYPES):
            return hook(LayerCall(layer.path, "linear", run, get_kernel))
        if isinstance(layer, nn.RNNCellBase):
            kind = classify_cell(layer, nn.SimpleCell, _GATED_TYPES)
            return hook(LayerCall(layer.path, kind, run, get_kernel))
        return run()

    flat_variables = traverse_util.flatten_dict(variables, keep_empty_nodes=True)
    for path, kernel in kernels.items():
        key = ("params", *path, KERNEL)
        # The tree structure includes partitioning metadata.
        flat_variables[key] = jax.tree.unflatten(jax.tree.structure(flat_variables[key]), [kernel])
    for path, indices in element_indices.items():
        flat_variables["params", *path, ELEMENT_INDICES] = indices
    # `intercept_layers` keeps `nn.jit` modules from sharing a trace, which would skip `hook`.
    with intercept_layers(lambda path, layer, x, y: y), nn.intercept_methods(intercept_call):
        model.apply(traverse_util.unflatten_dict(flat_variables), *args, **kwargs)


def _get_kernel(layer: nn.Module) -> KernelView:
    (kernel,) = jax.tree.leaves(layer.get_variable("params", KERNEL))
    return KernelView(layer.path, kernel.shape, layer.get_variable("params", ELEMENT_INDICES))
