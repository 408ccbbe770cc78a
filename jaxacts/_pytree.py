"""Activations as callable pytrees, which need no neural network library."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import jax
import numpy as np
from jax import Array

from jaxacts import _parameters, _registry
from jaxacts._activations.base import FixedDefinition, Function, Parameterization
from jaxacts._activations.bipolar import BReLUDefinition
from jaxacts._activations.input_scale import INPUT_SCALE, InputScale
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
    scale: InputScale | None = field(default=None, metadata=_STATIC)

    @property
    def stack_shape(self) -> tuple[int, ...]:
        """The leading axes that `vmap` or `scan` over layers has added to the parameters."""
        # A learnable scale is shared if the other parameters are per group.
        arrays = list((self.get_arrays() or self.parameters).values())
        return np.shape(arrays[0])[: -1 if self.num_channels is None else -2] if arrays else ()

    @property
    def channel_axis(self) -> int:
        return (self.get_bipolar() or self).axis

    def get_bipolar(self) -> BReLUDefinition | None:
        """Returns the options of the sign flip, if there is one."""
        return self.definition if isinstance(self.definition, BReLUDefinition) else self.bipolar

    def with_axis(self, axis: int) -> Self:
        """Returns this activation for an input whose channels are along `axis`, on one device."""
        definitions = {
            name: replace(value, axis=axis, axis_name=None)
            for name in ("bipolar", "definition")
            if isinstance(value := getattr(self, name), BReLUDefinition)
        }
        return replace(self, axis=axis, **definitions)  # type: ignore[arg-type]

    def get_arrays(self) -> dict[str, Any]:
        """Returns the arrays that `definition` reads, by name."""
        if not isinstance(self.definition, Parameterization):
            return {}
        parameters = {name: v for name, v in self.parameters.items() if name != INPUT_SCALE}
        return parameters | self.definition.get_constants()

    def __call__(
        self, x: Array, *, key: Array | None = None, deterministic: bool | None = None
    ) -> Array:
        """Applies the activation.

        Args:
            x: The input. The result has its shape and floating dtype.
            key: The random key of `rrelu`, which uses its mean slope without one.
            deterministic: If True, `rrelu` ignores `key`. If False, it requires `key`.
        """
        if self.parameters:
            hint = "Call stacked activations under jax.vmap or jax.lax.scan."
            params = self.get_arrays() or self.parameters
            _parameters.check_unstacked(params, self.num_channels, self.kind, hint)
        with enter_named_scope(self.kind):
            x = self.bipolar.flip_signs(x) if self.bipolar else x
            if self.scale:
                x = self.scale.apply(x, self.parameters, self.axis, self.forward_mode)
            if isinstance(self.definition, Parameterization):
                y = self.definition.apply(x, self.get_arrays(), self.axis, self.forward_mode)
            else:
                y = self.definition.evaluate(x, key, deterministic)
            y = self.bipolar.flip_signs(y) if self.bipolar else y
        return y if self._hook is None else self._hook(x, y)


@dataclass(frozen=True, eq=False)
class StatefulActivationPytree(ActivationPytree):
    """An activation with further leaves, which `calibrate` sets and which have no gradient."""

    state: dict[str, Array] = field(default_factory=dict)

    def get_arrays(self) -> dict[str, Any]:
        return super().get_arrays() | self.state


# With the state first, a loader that matches leaves by position rejects a stateless template.
jax.tree_util.register_dataclass(
    StatefulActivationPytree,
    ["state", "parameters"],
    [item.name for item in fields(ActivationPytree) if item.metadata == _STATIC],
)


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
    name: str,
    options: Mapping[str, Any],
    num_channels: int | None,
    original: Function | None = None,
) -> ActivationPytree:
    """`create_activation` for parsed options, which may include functions."""
    entry, kwargs, bipolar_kwargs, scale_kwargs = _registry.resolve_activation(
        name, options, create_activation, original
    )
    bipolar = None if bipolar_kwargs is None else BReLUDefinition(**bipolar_kwargs)
    given = {**(scale_kwargs or {}), **kwargs}
    common = {key: given.get(key, value) for key, value in _registry.LEARNABLE_DEFAULTS.items()}
    num_channels = _registry.resolve_num_channels(given, num_channels)

    def initialize_params(parameterization: Parameterization, **options: Any) -> dict[str, Array]:
        declarations = _parameters.declare_params(
            parameterization, num_channels, param_dtype=common["param_dtype"], **options
        )
        return {key: declarations[key].initialize(None) for key in parameterization.trainable_names}

    scale, params = None, {}
    if scale_kwargs is not None:
        scale = InputScale(given.get("input_scale", 1.0), given.get("learn_scale", False))
        params = initialize_params(scale)
    attributes: dict[str, Any] = {"kind": entry.layer_name, "bipolar": bipolar, "scale": scale}
    if issubclass(entry.definition_class, FixedDefinition):
        definition = entry.definition_class(*entry.args, **kwargs)
        attributes |= {"num_channels": num_channels, "axis": common["axis"]} if params else {}
        return ActivationPytree(params, definition=definition, **attributes)

    parameterization = entry.definition_class(
        *entry.args, **{key: value for key, value in kwargs.items() if key not in common}
    )
    if scale:
        scale.check_slope_limits(parameterization)
    params |= initialize_params(
        parameterization, like=common["like"], slope_init=common["slope_init"]
    )
    attributes |= {key: common[key] for key in ("axis", "forward_mode")}
    attributes |= {"definition": parameterization}
    attributes |= {"num_channels": parameterization.get_row_count(num_channels)}
    if state := _parameters.create_state(parameterization):
        return StatefulActivationPytree(params, state=state, **attributes)
    return ActivationPytree(params, **attributes)
