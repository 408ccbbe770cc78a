"""Validation and command-line spelling of options.

An option is one dataclass field. Its annotation holds its choices, as a ``Literal``, or its
``Constraint``, and the string after it is its help text.
"""

import dataclasses
import math
import numbers
import typing
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal

from jaxacts._suggestions import format_suggestion
from jaxacts.experiments.errors import UserError

MAX_SEED = 2**32 - 1


@dataclasses.dataclass(frozen=True)
class Constraint:
    """A predicate on an option's value, and the phrase that completes "must be"."""

    is_valid: Callable[[Any], bool]
    expected: str

    def validate(self, name: str, value: Any) -> None:
        if not self.is_valid(value):
            raise UserError(f"{format_flag(name)} must be {self.expected}, got {value!r}.")


def require_integer(minimum: int, maximum: float = math.inf) -> Constraint:
    return Constraint(
        lambda x: (
            isinstance(x, numbers.Integral) and x is not True and minimum <= int(x) <= maximum
        ),
        f"an integer from {minimum} to {maximum}"
        if maximum < math.inf
        else f"an integer, {minimum} or more",
    )


def require_number(is_valid: Callable[[float], bool], expected: str) -> Constraint:
    return Constraint(
        lambda x: isinstance(x, numbers.Real) and math.isfinite(x) and is_valid(float(x)),
        f"a finite number {expected}",
    )


POSITIVE = require_number(lambda value: value > 0, "above 0")
NON_NEGATIVE = require_number(lambda value: value >= 0, "of 0 or more")


def validate_options(options: Any) -> None:
    """Raises ``UserError`` if a field of the dataclass ``options`` violates its annotation."""
    for name, annotation in typing.get_type_hints(type(options), include_extras=True).items():
        value, origin = getattr(options, name), typing.get_origin(annotation)
        if origin is Literal and value not in (choices := typing.get_args(annotation)):
            suggestion = format_suggestion(str(value), choices)
            raise UserError(f"Invalid {format_flag(name)} {value!r}. {suggestion}")
        if origin is Annotated:
            value_type, *metadata = typing.get_args(annotation)
            if value is None and type(None) in typing.get_args(value_type):
                continue
            for constraint in metadata:
                if isinstance(constraint, Constraint):
                    constraint.validate(name, value)


def format_flag(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def format_arguments(fields: Mapping[str, Any]) -> list[str]:
    """Returns the command-line arguments that set ``fields``, omitting those that are None.

    >>> format_arguments({"batch_size": 8, "remat": False, "image_size": None})
    ['--batch-size', '8', '--no-remat']
    """
    arguments = []
    for name, value in fields.items():
        flag = format_flag(f"no_{name}" if value is False else name)
        if isinstance(value, bool):
            arguments.append(flag)
        elif value is not None:
            text = ",".join(map(str, value)) if isinstance(value, tuple | list) else str(value)
            arguments += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return arguments


def describe_differences(saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Returns a phrase for each option whose value differs between the two mappings."""
    return [
        f"{format_flag(name)} was {saved.get(name)}, and is now {current.get(name)}"
        for name in {**saved, **current}
        if saved.get(name) != current.get(name)
    ]
