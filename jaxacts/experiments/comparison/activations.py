"""Parses the activations of a comparison, and adds their frozen controls."""

from collections.abc import Callable, Mapping

from jaxacts import linen
from jaxacts.experiments.comparison.options import ComparisonConfig
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.studies.results import canonicalize_activation, get_control_name
from jaxacts.experiments.training.activation import Activation, Factory


def parse_activations(
    comparison: ComparisonConfig,
    custom: Mapping[str, Factory],
    parse_builtin: Callable[[str], Activation | None],
) -> dict[str, Activation | None]:
    """Returns the activations by their stored names. None is an unedited model's own."""

    def parse(text: str) -> tuple[str, Activation | None]:
        # A custom name can contain any text, colons too.
        names = [name for name in custom if text == name or text.startswith(f"{name}:")]
        if not names:
            return canonicalize_activation(text), parse_builtin(text)
        name = max(names, key=len)
        options = text.removeprefix(name)
        activation = Activation.from_factory(custom[name], name.replace(":", " ") + options)
        return name + canonicalize_activation(options), activation

    activations: dict[str, Activation | None] = {}
    for text in comparison.activations:
        check_name(text)
        name, activation = parse(text)
        if name in activations:
            raise UserError(f"{name} is duplicated in activations.")
        activations[name] = activation
    for name, activation in list(activations.items()) if comparison.frozen_control else ():
        if activation and activation.lr_scale and _is_learnable(activation):
            activations.setdefault(get_control_name(name), activation.freeze())
    return activations


def check_name(name: str) -> None:
    if not (isinstance(name, str) and name.strip() and name.strip().isprintable()):
        raise UserError(f"An activation's name must be one line of text, got {name!r}.")


def _is_learnable(activation: Activation) -> bool:
    """A layer that is not from jaxacts may have parameters, depending on its input."""
    return activation.is_learnable or not isinstance(activation.layer, linen.Activation)
