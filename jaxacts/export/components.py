"""Splits an activation into `sign * (base(z) + pieces(z))`, where `z = sign * scale * x`."""

import dataclasses
from functools import partial
from typing import Any

import jax
import numpy as np

from jaxacts import _introspection
from jaxacts._activations.base import Function, Parameterization
from jaxacts._activations.bipolar import BReLUDefinition
from jaxacts._activations.input_scale import INPUT_SCALE, InputScale
from jaxacts._activations.wrappers import list_wrapped_layers, resolve_wrapper_axis
from jaxacts._pytree import ActivationPytree
from jaxacts._validation import is_layer


@dataclasses.dataclass
class Components:
    """The parts of an activation. Each array has a row per channel, or one row for all of them."""

    kind: str
    axis: int = -1
    base: Function | None = None
    parameterization: Parameterization | None = None
    arrays: dict[str, Any] = dataclasses.field(default_factory=dict)
    scales: np.ndarray = dataclasses.field(default_factory=lambda: np.ones(1))
    layout: str | None = None  # None unless it is bipolar.
    num_channels: int | None = None  # None unless it has parameters per channel.

    @property
    def degree(self) -> int:
        assert self.parameterization is not None
        return self.parameterization.get_piece_degree() or 0

    def compute_breakpoints(self) -> np.ndarray:
        """Returns the boundaries of the pieces, with shape `(rows, n)`."""
        assert self.parameterization is not None
        with jax.enable_x64(), jax.core.eval_context():
            breakpoints = np.float64(self.parameterization.compute_breakpoints(self.arrays))
        return np.atleast_2d(breakpoints)

    def evaluate_pieces(self, z: np.ndarray) -> np.ndarray:
        """Evaluates the pieces in float64. Axis 0 of `z` indexes the channels."""
        assert self.parameterization is not None
        evaluate = partial(self.parameterization.evaluate_pieces, axis=0, forward_mode=False)
        with jax.enable_x64(), jax.core.eval_context():
            return np.asarray(jax.jit(evaluate)(z, self.arrays))

    def add_parameterization(self, parameterization: Parameterization, arrays: Any) -> None:
        """Sets the scale or the pieces from a layer's parameterization and arrays."""
        names = (*parameterization.trainable_names, *parameterization.get_fixed_arrays())
        arrays = {name: np.float64(arrays[name]) for name in names}
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise ValueError(f"{name} of {self.kind} is not finite, so it cannot be exported.")
            self.num_channels = len(array) if array.ndim > 1 else self.num_channels
        if isinstance(parameterization, InputScale):
            scales = arrays.get(INPUT_SCALE, np.full(1, parameterization.input_scale))
            self.scales = self.scales * scales.ravel()
        elif parameterization.get_piece_degree() is None:
            raise ValueError(
                f"{self.kind} cannot be exported: it is not a piecewise polynomial plus a fixed "
                "function. Fit a spline to it, with like=."
            )
        else:
            self.parameterization, self.arrays = parameterization, arrays
            self.base = parameterization.get_base()

    def add_bipolar(self, layout: str) -> None:
        if self.layout is not None:
            raise ValueError(f"{self.kind} cannot be exported: it is bipolar twice.")
        self.layout = layout


def split_activation(activation: Any, variables: Any) -> Components:
    if isinstance(activation, ActivationPytree):
        _introspection.select_adapter(activation, variables)
        return _split_pytree(activation)
    if is_layer(activation):
        adapter: Any = _introspection.select_adapter(activation, variables)
        layers = filter(is_layer, list_wrapped_layers(activation))
        if all(isinstance(layer, adapter.layers.Activation) for layer in layers):
            try:
                return _split_layer(adapter, activation, variables)
            except KeyError as error:
                raise ValueError(
                    f"variables has no {error}. Pass this layer's own part of each collection, as "
                    "in variables={'params': params['Spline_0']}, and the layer's options."
                ) from error
    raise TypeError(
        "activation must be one ActivationPytree, such as a value of the dictionary from "
        f"replace_activations, or a jaxacts layer; got {type(activation).__name__}."
    )


def _split_pytree(activation: ActivationPytree) -> Components:
    if activation.stack_shape:
        raise ValueError(
            f"activation is a stack of shape {activation.stack_shape}. Select one layer, as in "
            "jax.tree.map(lambda array: array[0], activation)."
        )
    definition, components = (
        activation.definition,
        Components(activation.kind, activation.channel_axis),
    )
    if activation.scale:
        components.add_parameterization(activation.scale, activation.parameters)
    if isinstance(definition, Parameterization):
        components.add_parameterization(definition, activation.get_arrays())
    elif isinstance(definition, BReLUDefinition):
        components.base = jax.nn.relu
    else:
        components.base = partial(definition.evaluate, key=None, deterministic=True)
    if bipolar := activation.get_bipolar():
        components.add_bipolar(bipolar.layout)
    return components


def _split_layer(adapter: Any, activation: Any, variables: Any) -> Components:
    layers = list_wrapped_layers(activation)
    components, axes = Components(type(layers[-1]).__name__), set()
    for depth, layer in enumerate(layers):
        if not is_layer(layer):  # `Bipolar` can wrap a function.
            components.base = layer
            continue
        description = adapter.describe_layer(layer, ("layer",) * depth, variables)
        is_bipolar = isinstance(layer, adapter.layers.Bipolar | adapter.layers.BReLU)
        is_per_channel = bool(getattr(layer, "num_channels", getattr(layer, "per_channel", None)))
        if is_bipolar or is_per_channel:
            axes.add(resolve_wrapper_axis(layer))
        if is_bipolar:
            components.add_bipolar(layer.layout)
            components.base = jax.nn.relu  # That of BReLU. The layer inside Bipolar replaces it.
        elif description.parameterization is None:
            components.base = partial(description.function, deterministic=True)
        else:
            for name in description.parameterization.trainable_names:
                if (shape := np.shape(description.params[name]))[1 + is_per_channel :]:
                    raise ValueError(f"{name} is a stack of shape {shape}. Select one layer.")
            components.add_parameterization(description.parameterization, description.params)
    if len(axes) > 1:
        raise ValueError(f"activation must have one channel axis, got the axes {sorted(axes)}.")
    return dataclasses.replace(components, axis=axes.pop() if axes else -1)
