"""Activations as callable pytrees, which need no neural network library."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
from jax import Array

from jaxacts import _parameters, _registry
from jaxacts._activations.base import FixedDefinition, Parameterization
from jaxacts._activations.bipolar import BReLUDefinition
from jaxacts._profiling import enter_named_scope

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)  # Hashed by identity, so `jax.jit` accepts it.
class ActivationPytree:
    """A callable pytree whose leaves are its trainable parameters. See `create_activation`.

    Attributes:
        parameters: The arrays by name, with the names and shapes of the Flax layer's.
        kind: The class name of that layer, such as "MReLU".
        num_channels: The parameters' channel or group count; None if all channels share them.
    """

    parameters: dict[str, Array]
    kind: str = field(metadata=_STATIC)
    definition: FixedDefinition | Parameterization = field(metadata=_STATIC)
    bipolar: BReLUDefinition | None = field(default=None, metadata=_STATIC)
    num_channels: int | None = field(default=None, metadata=_STATIC)
    axis: int = field(default=-1, metadata=_STATIC)
    forward_mode: bool = field(default=False, metadata=_STATIC)
    # Maps (input, output) to the output to return. `calibration.observe` sets it on a copy.
    _hook: Callable[[Array, Array], Array] | None = field(
        default=None, repr=False, metadata=_STATIC
    )

    def __call__(
        self, x: Array, *, key: Array | None = None, deterministic: bool | None = None
    ) -> Array:
        """Applies the activation.

        Args:
            x: The input. The result has its shape and floating dtype.
            key: The random key of `rrelu`, which uses its mean slope without one.
            deterministic: If True, `rrelu` ignores `key`. If False, it requires `key`.
        """
        with enter_named_scope(self.kind):
            x = self.bipolar.flip_signs(x) if self.bipolar else x
            if isinstance(self.definition, Parameterization):
                hint = "Call stacked activations under jax.vmap or jax.lax.scan."
                _parameters.check_unstacked(self.parameters, self.num_channels, self.kind, hint)
                params = self.parameters | self.definition.get_constants()
                y = self.definition.apply(x, params, self.axis, self.forward_mode)
            else:
                y = self.definition.evaluate(x, key, deterministic)
            y = self.bipolar.flip_signs(y) if self.bipolar else y
        return y if self._hook is None else self._hook(x, y)


def create_activation(text: str, *, num_channels: int | None = None) -> ActivationPytree:
    """Creates an activation as a callable pytree, for plain JAX, Equinox or any other library.

    Its leaves are its trainable parameters, so a fixed activation has none. All options are static,
    including MReLU's breakpoints.

    Args:
        text: An activation string, as in `jaxacts.catalog`, such as `"bipolar_mrelu:partition=3"`.
        num_channels: Gives each of this many channels separate parameters, unless `text` has
            `per_channel=false` or `groups`. An activation without parameters ignores it.

    Returns:
        The activation, with the initial values of the Flax layer.

    Examples:
        >>> activation = create_activation("prelu")
        >>> activation([-2.0, 3.0]).tolist()
        [-0.5, 3.0]
        >>> gradient = jax.grad(lambda activation: activation(-2.0))(activation)
        >>> gradient.parameters["activation_negative_slope"].tolist()
        [-2.0]
    """
    if not isinstance(text, str):
        raise TypeError(f"text must be an activation string such as 'mrelu', got {text!r}.")
    return build_activation(*_registry.parse(text), num_channels)


def build_activation(
    name: str, options: Mapping[str, Any], num_channels: int | None
) -> ActivationPytree:
    """`create_activation` for parsed options, which may include functions."""
    entry, kwargs, bipolar_kwargs = _registry.resolve_activation(name, options, create_activation)
    bipolar = None if bipolar_kwargs is None else BReLUDefinition(**bipolar_kwargs)
    if issubclass(entry.definition_class, FixedDefinition):
        definition = entry.definition_class(*entry.args, **kwargs)
        return ActivationPytree({}, entry.layer_name, definition, bipolar)

    num_channels = _registry.resolve_num_channels(kwargs, num_channels)
    options = {key: kwargs.pop(key, value) for key, value in _registry.LEARNABLE_DEFAULTS.items()}
    parameterization = entry.definition_class(*entry.args, **kwargs)
    declarations = _parameters.declare_params(
        parameterization,
        num_channels,
        options["like"],
        options["slope_init"],
        options["param_dtype"],
    )
    return ActivationPytree(
        {name: declarations[name].initialize(None) for name in parameterization.trainable_names},
        entry.layer_name,
        parameterization,
        bipolar,
        parameterization.get_row_count(num_channels),
        options["axis"],
        options["forward_mode"],
    )
