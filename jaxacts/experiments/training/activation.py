"""An activation for the trainer: a factory of layers, and the options for its parameters."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Self

import flax.linen as nn
import jax

from jaxacts import catalog, linen, optim, penalties
from jaxacts._registry import BIPOLAR_PREFIX, ORIGINAL, list_options
from jaxacts._suggestions import find_closest
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.options import NON_NEGATIVE

type Factory = Callable[..., nn.Module]

# The trainer's numeric options, and the layers to which each applies.
_MULTIPLIERS: dict[str, Callable[[nn.Module], bool]] = {
    "lr_scale": lambda layer: isinstance(layer, linen.Learnable) or _has_learnable_scale(layer),
    "total_variation": lambda layer: isinstance(layer, linen.MReLU | linen.Spline),
    "jumps": lambda layer: type(layer) is linen.MReLU,  # Its subclasses are continuous.
    "roughness": lambda layer: isinstance(layer, linen.Spline),
}
CUSTOM_SCOPE = "custom_activation"


class CustomActivation(nn.Module):
    """Nests a user's layer under ``CUSTOM_SCOPE``, which identifies its parameters.

    It also keeps a layer such as ``nn.Dense`` from renumbering the model's own modules, which
    would change their initial weights.
    """

    custom_activation: nn.Module

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.custom_activation(*args, **kwargs)


def activation_mask(params: Any) -> Any:
    """``optim.activation_mask``, extended to every parameter of a custom activation."""
    scope = jax.tree_util.DictKey(CUSTOM_SCOPE)
    mask = optim.activation_mask(params)
    return jax.tree.map_with_path(lambda path, is_builtin: is_builtin or scope in path, mask)


@dataclasses.dataclass(frozen=True)
class Activation:
    """A parsed activation string, ``name:option=value:...``.

    Attributes:
        factory: Returns a new layer on each call.
        gain: The factor for the initial weights of a layer that follows it.
        calibrated: Whether to fit its breakpoints to the data before the first step.
        lr_scale: The learning rate of its parameters, as a multiple of the weights'.
        total_variation: The weight of ``penalties.total_variation`` in the objective.
        jumps: The weight of ``penalties.jumps``.
        roughness: The weight of ``penalties.roughness``.
        gated: Whether it gates a second projection in the built-in transformer.
        text: Its string for ``rewrite``, without the trainer's options; None if it is custom.
    """

    factory: Factory
    gain: float
    calibrated: bool = False
    lr_scale: float = 1.0
    total_variation: float = 0.0
    jumps: float = 0.0
    gated: bool = False
    text: str | None = None
    roughness: float = 0.0

    @classmethod
    def parse(cls, text: str, original: str | None = None) -> Self:
        """Parses a catalog name with options. ``original`` is the name that "original" stands for.

        >>> Activation.parse("mrelu:partition=3:lr_scale=0.1").lr_scale
        0.1
        """
        try:
            name, options = catalog.parse(text)
            given_name, is_original = name, name.removeprefix(BIPOLAR_PREFIX) == ORIGINAL
            if original is None and (is_original or ORIGINAL in options.values()):
                raise ValueError(
                    f"{text} needs an unedited or built-in model, which has an original activation."
                )
            name = name.replace(ORIGINAL, original) if original and is_original else name
            gated = options.pop("gated", False)
            if not isinstance(gated, bool):
                raise ValueError(f"gated must be true or false, got {gated!r}.")
            if options.get("axis") == 0 or "axis_name" in options:
                raise ValueError(
                    f"In {text}, omit axis=0 and axis_name: axis 0 is the batch, which the "
                    "trainer shards."
                )
            scale_options = {"learn_scale": options.get("learn_scale") is True}
            *_, layer = layers = _create_layers(catalog.linen_factory(name, **scale_options))
            multipliers = _pop_multipliers(name, layers, options)
            calibrated = options.get("calibrated") is True
            if isinstance(layer, linen.PWLU) and isinstance(options.get("calibrated"), bool):
                del options["calibrated"]  # Its bounds are always parameters.
            settings = [part for part in text.split(":") if part.split("=")[0].strip() in options]
            if isinstance(layer, linen.Learnable) and "forward_mode" not in options:
                settings.append("forward_mode=false")  # It saves memory in reverse mode.
            options = {k: original if value == ORIGINAL else value for k, value in options.items()}
            return cls(
                catalog.linen_factory(name, **options),
                catalog.gain(name, **options),
                calibrated,
                **multipliers,
                gated=gated,
                text=":".join([given_name, *settings]),
            )
        except ValueError as error:
            raise UserError(str(error)) from error

    @classmethod
    def from_factory(cls, factory: Factory, text: str = "custom") -> Self:
        """Wraps a factory of custom Linen layers, so that weight decay skips their parameters.

        The options in ``text`` are the trainer's, or else keywords of ``factory``.
        """
        try:
            name, options = catalog.parse(text)
            lr_scale = options.pop("lr_scale", 1.0)
            _validate_multiplier("lr_scale", lr_scale)
            keywords = {key: value for key, value in options.items() if key not in _MULTIPLIERS}
            create_layer = functools.partial(
                _create_custom_layer, functools.partial(factory, **keywords)
            )
            multipliers: Any = _pop_multipliers(name, _create_layers(create_layer), options)
        except TypeError as error:
            raise UserError(
                f"Cannot create the custom activation {text}: {error}. Its factory must create a "
                "Linen layer from keywords alone. For a plain function, pass "
                "functools.partial(jaxacts.linen.Elementwise, function)."
            ) from error
        except ValueError as error:
            raise UserError(str(error)) from error
        return cls(create_layer, 1.0, options.get("calibrated") is True, lr_scale, **multipliers)

    @property
    def layer(self) -> Any:
        """An unbound instance of the layer, without wrappers such as ``Bipolar``."""
        return _create_layers(self.factory)[-1]

    @property
    def is_learnable(self) -> bool:
        """Whether it has a jaxacts layer with parameters."""
        return any(map(_MULTIPLIERS["lr_scale"], _create_layers(self.factory)))

    @property
    def is_custom(self) -> bool:
        return isinstance(self.factory(parent=None), CustomActivation)

    def freeze(self) -> Self:
        """Returns this activation with its parameters fixed at their initial values."""
        return dataclasses.replace(self, lr_scale=0.0)

    def compute_penalty(self, params: Any) -> jax.Array | float:
        total: jax.Array | float = 0.0
        if self.total_variation:
            total += self.total_variation * penalties.total_variation(params)
        if self.jumps:
            total += self.jumps * penalties.jumps(params, self.layer.breakpoints)
        if self.roughness:
            total += self.roughness * penalties.roughness(params)
        return total


def parse_replacement(text: str) -> Activation | None:
    """Parses an activation for an unedited model. None is the model's own."""
    # Each site has its own original function. This one only validates the options.
    return None if text.strip() == ORIGINAL else Activation.parse(text, original="gelu")


def _create_custom_layer(factory: Factory, **module_options: Any) -> nn.Module:
    return CustomActivation(factory(parent=None), **module_options)


def _create_layers(factory: Factory) -> list[nn.Module]:
    """Returns jaxacts's wrappers, the outermost first, and then the layer inside them."""
    layer = factory(parent=None)
    layers = [layer.custom_activation if isinstance(layer, CustomActivation) else layer]
    while isinstance(layers[-1], linen.Bipolar | linen.Scaled):
        layers.append(layers[-1].layer)
    return layers


def _has_learnable_scale(layer: nn.Module) -> bool:
    return isinstance(layer, linen.Scaled) and layer.learn_scale


def _pop_multipliers(
    name: str, layers: list[nn.Module], options: dict[str, Any]
) -> dict[str, float]:
    multipliers = {}
    for option in list(options):
        closest = find_closest(option, [*_MULTIPLIERS, *list_options(name, options)], cutoff=0.8)
        if closest is None or closest not in _MULTIPLIERS:
            continue
        if option != closest:
            raise ValueError(f"{name} has no option {option!r}. Did you mean {closest!r}?")
        if not any(map(_MULTIPLIERS[option], layers)):
            raise ValueError(f"{name} has no parameters to which {option} applies.")
        multipliers[option] = options.pop(option)
        _validate_multiplier(option, multipliers[option])
    return multipliers


def _validate_multiplier(option: str, value: Any) -> None:
    if isinstance(value, bool) or not NON_NEGATIVE.is_valid(value):
        raise ValueError(f"{option} must be {NON_NEGATIVE.expected}, got {value!r}.")
