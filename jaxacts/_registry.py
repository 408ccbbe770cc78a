"""The table of activation names, and the parsing of activation strings. It imports no Flax."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxacts._activations import (
    acon,
    apl,
    bipolar,
    bounded_relu,
    continuous_mrelu,
    elementary,
    grelu,
    mrelu,
    prelu,
    pwlu,
    rational,
    rrelu,
    spline,
    star_relu,
    xielu,
)
from jaxacts._activations.base import (
    ElementwiseDefinition,
    FixedDefinition,
    Function,
    Parameterization,
)
from jaxacts._activations.input_scale import InputScale
from jaxacts._activations.mrelu import PARTITIONS
from jaxacts._pickling import PicklablePartial
from jaxacts._suggestions import format_suggestion
from jaxacts._validation import make_hashable


class Entry(NamedTuple):
    layer_name: str  # The class in both `jaxacts.linen` and `jaxacts.nnx`.
    definition_class: type[FixedDefinition | Parameterization]
    args: tuple[Any, ...] = ()  # The positional arguments of all three classes.
    kwargs: Mapping[str, Any] = {}  # Defaults for keywords that the layers require.


def _create_elementwise_entry(fn: Function) -> Entry:
    return Entry("Elementwise", ElementwiseDefinition, (fn,))


ENTRIES: Mapping[str, Entry] = {
    "relu": _create_elementwise_entry(jax.nn.relu),
    "leaky_relu": _create_elementwise_entry(jax.nn.leaky_relu),
    "prelu": Entry("PReLU", prelu.PReLUParameterization),
    "rrelu": Entry("RReLU", rrelu.RReLUDefinition),
    "elu": _create_elementwise_entry(jax.nn.elu),
    "selu": _create_elementwise_entry(jax.nn.selu),
    "swish": _create_elementwise_entry(jax.nn.swish),
    "silu": _create_elementwise_entry(jax.nn.silu),
    "gelu": _create_elementwise_entry(jax.nn.gelu),
    "bounded_relu": Entry("BoundedReLU", bounded_relu.BoundedReLUDefinition),
    "grelu": Entry("GReLU", grelu.GReLUParameterization),
    "mrelu": Entry("MReLU", mrelu.MReLUParameterization),
    "brelu": Entry("BReLU", bipolar.BReLUDefinition),
    "continuous_mrelu": Entry("ContinuousMReLU", continuous_mrelu.ContinuousMReLUParameterization),
    "corrected": Entry(
        "Corrected", continuous_mrelu.CorrectedParameterization, kwargs={"base": jax.nn.gelu}
    ),
    "srelu": Entry("SReLU", grelu.SReLUParameterization),
    "apl": Entry("APL", apl.APLParameterization),
    "pwlu": Entry("PWLU", pwlu.PWLUParameterization),
    "rational": Entry("Rational", rational.RationalParameterization),
    "mish": _create_elementwise_entry(jax.nn.mish),
    "tanh": _create_elementwise_entry(jax.nn.tanh),
    "squared_relu": _create_elementwise_entry(star_relu.squared_relu),
    "star_relu": Entry("StarReLU", star_relu.StarReLUParameterization),
    "xielu": Entry("XIELU", xielu.XIELUParameterization),
    "acon": Entry("ACON", acon.ACONParameterization),
    "spline": Entry("Spline", spline.SplineParameterization),
    "sin": _create_elementwise_entry(jnp.sin),
    "gaussian": _create_elementwise_entry(elementary.gaussian),
    "abs": _create_elementwise_entry(jnp.abs),
    "identity": _create_elementwise_entry(jax.nn.identity),
    "snake": _create_elementwise_entry(elementary.snake),
}

# The options of every learnable activation, in addition to its parameterization's fields.
LEARNABLE_DEFAULTS: Mapping[str, Any] = {
    "per_channel": False,
    "axis": -1,
    "like": None,
    "slope_init": None,
    "param_dtype": jnp.float32,
    "forward_mode": False,
}
# The options of every activation, and those that a learnable scale adds. `Scaled` takes them.
_SCALE_DEFAULTS: Mapping[str, Any] = vars(InputScale())
_LEARNABLE_SCALE_KEYS = ("per_channel", "axis", "param_dtype")
BIPOLAR_PREFIX = "bipolar_"
ORIGINAL = "original"  # The activation of a model as it was written.
_SHORTHANDS = {"partition": "breakpoints", "start": "slope_init"}


class ResolvedActivation(NamedTuple):
    entry: Entry
    kwargs: dict[str, Any]  # The keywords of the Linen layer, with shorthands expanded.
    bipolar_kwargs: dict[str, Any] | None  # None unless the name has the prefix "bipolar_".
    scale_kwargs: dict[str, Any] | None  # None unless the input is scaled.


def parse(text: str) -> tuple[str, dict[str, Any]]:
    """Splits an activation string into its name and options, without validating either.

    Examples:
        >>> parse("mrelu:breakpoints=-1/0/1:per_channel=true:like=relu")
        ('mrelu', {'breakpoints': (-1, 0, 1), 'per_channel': True, 'like': 'relu'})
    """
    name, *settings = (part.strip() for part in text.split(":"))
    options: dict[str, Any] = {}
    for setting in settings:
        key, equals, value = (part.strip() for part in setting.partition("="))
        if not (key and equals and value):
            raise ValueError(f"In {text!r}, expected option=value, got {setting!r}.")
        if key in options:
            raise ValueError(f"In {text!r}, the option {key} is given twice.")
        values = tuple(map(_parse_literal, value.split("/")))
        options[key] = values if len(values) > 1 or key == "breakpoints" else values[0]
    return name, options


def get_option_defaults(entry: Entry) -> dict[str, Any]:
    """Returns the keywords of the entry's Linen layer, with their default values."""
    fields = dataclasses.fields(entry.definition_class)[len(entry.args) :]
    common = LEARNABLE_DEFAULTS if issubclass(entry.definition_class, Parameterization) else {}
    return {**common, **{field.name: field.default for field in fields}}


def is_bipolar(name: str) -> bool:
    return name == "brelu" or name.startswith(BIPOLAR_PREFIX)


def list_options(name: str, options: Mapping[str, Any]) -> list[str]:
    """Returns the keywords that `name` accepts together with `options`."""
    base_names = [name.removeprefix(BIPOLAR_PREFIX), *["brelu"] * is_bipolar(name)]
    keys = [k for base in base_names if base in ENTRIES for k in get_option_defaults(ENTRIES[base])]
    return [*keys, *_get_scale_defaults(options)]


def _get_scale_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    keys = _LEARNABLE_SCALE_KEYS if options.get("learn_scale") else ()
    return {**_SCALE_DEFAULTS, **{key: LEARNABLE_DEFAULTS[key] for key in keys}}


def resolve_activation(
    name: str,
    options: Mapping[str, Any],
    create_function: Callable[[str], Function],
    original: Function | None = None,
) -> ResolvedActivation:
    """Validates a name and its options.

    `create_function` converts the name in `like=NAME`. `original` is the function that `ORIGINAL`
    stands for, as the name or as an option's value.
    """
    options = {key: make_hashable(value) for key, value in options.items()}
    base_name, entries = name.removeprefix(BIPOLAR_PREFIX), dict(ENTRIES)
    if original is not None:
        entries[ORIGINAL] = _create_elementwise_entry(original)
        options = {key: original if value == ORIGINAL else value for key, value in options.items()}
    if base_name not in entries:
        raise ValueError(f"Unknown activation {name!r}. {format_suggestion(base_name, entries)}")
    entry, bipolar_kwargs = entries[base_name], None
    if base_name != name:
        if entry.definition_class is bipolar.BReLUDefinition:
            raise ValueError(f"Invalid activation {name!r}: {base_name} is already bipolar.")
        keys = get_option_defaults(ENTRIES["brelu"])
        bipolar_kwargs = {key: options[key] for key in keys if key in options}
    defaults = get_option_defaults(entry)
    valid_keys = [*defaults, *(short for short, long in _SHORTHANDS.items() if long in defaults)]
    scale_kwargs = {
        key: _validate_option(key, options[key], default, create_function)
        for key, default in _get_scale_defaults(options).items()
        if key in options
    }

    kwargs: dict[str, Any] = {}
    for key, value in options.items():
        if key not in valid_keys:
            if key in scale_kwargs or key in (bipolar_kwargs or ()):
                continue
            suggestion = format_suggestion(key, [*valid_keys, *_SCALE_DEFAULTS])
            raise ValueError(f"{name} has no option {key!r}. {suggestion}")
        keyword = _SHORTHANDS.get(key, key)
        if keyword in kwargs:
            raise ValueError(f"Two options of {name} both set {keyword}. Pass only one.")
        kwargs[keyword] = _validate_option(key, value, defaults[keyword], create_function)
    scale = InputScale(**{key: scale_kwargs.get(key, v) for key, v in _SCALE_DEFAULTS.items()})
    return ResolvedActivation(
        entry,
        {**entry.kwargs, **kwargs},
        bipolar_kwargs,
        None if scale == InputScale() else scale_kwargs,
    )


def resolve_num_channels(options: Mapping[str, Any], num_channels: int | None) -> int | None:
    """Returns `num_channels`, or None if `options` has `per_channel=False` or `groups`."""
    per_channel = options.get("per_channel", False if "groups" in options else None)
    if per_channel and num_channels is None:
        raise ValueError("per_channel=True requires num_channels, got num_channels=None.")
    return None if per_channel is False else make_hashable(num_channels)


def _initialize_constant(value: float, *args: Any, **kwargs: Any) -> jax.Array:
    return jax.nn.initializers.constant(value)(*args, **kwargs)


def _validate_option(
    key: str, value: Any, default: Any, create_function: Callable[[str], Function]
) -> Any:
    def require(condition: bool, expected: str) -> None:
        if not condition:
            raise ValueError(f"The option {key} must be {expected}, got {value!r}.")

    def is_number(value: Any) -> bool:
        return (
            isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)
        )

    if key == "partition":
        require(is_number(value) and value in PARTITIONS, f"one of {tuple(PARTITIONS)}")
        return PARTITIONS[value]
    if key == "start":
        require(is_number(value), "a number")
        return PicklablePartial(_initialize_constant, value)
    if key in ("like", "base") and isinstance(value, str):
        # A base is stored, so it must compare equal between two calls.
        if key == "base" and value in ENTRIES and ENTRIES[value].layer_name == "Elementwise":
            return ENTRIES[value].args[0]
        require(key == "like", "the name of a plain function, such as gelu")
        function = PicklablePartial(create_function(value))
        function.__name__ = value  # type: ignore[attr-defined]
        return function
    if key in ("like", "slope_init", "base"):
        require(value is None or callable(value), "a function")
    elif key == "param_dtype":
        value = getattr(jnp, value, value) if isinstance(value, str) else value
        require(value in (jnp.float16, jnp.bfloat16, jnp.float32, jnp.float64), "a floating dtype")
    elif isinstance(default, bool) or key == "deterministic":
        require(isinstance(value, bool), "true or false")
    elif isinstance(default, int):
        require(is_number(value) and isinstance(value, int), "an integer")
    elif isinstance(default, float):
        require(is_number(value), "a number")
    elif isinstance(default, tuple):
        require(np.asarray(value).dtype.kind in "if", "a list of numbers, such as -1/1")
    return value


def _parse_literal(text: str) -> Any:
    for parse_value in (int, float, json.loads):
        try:
            return parse_value(text.lower())
        except ValueError:
            continue
    return text
