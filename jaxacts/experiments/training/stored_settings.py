"""Keeps saved runs and studies resumable when a default or the hardware changes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxacts.experiments.training.options import TrainingOptions


def _is_adamw_resnet(settings: Mapping[str, Any]) -> bool:
    return settings.get("model") == "resnet18" and settings.get("optimizer") == "adamw"


# One (option, previous default) for each change of a default, oldest first. Only append: a
# directory's `defaults_version` is the length that this table had when it was created.
# A previous default that depended on other options is a function of the stored settings:
#     ("learning_rate", lambda settings: 0.1 if settings["optimizer"] == "sgd" else 0.003),
DEFAULT_CHANGES: list[tuple[str, Any]] = [
    ("remat", True),
    ("weight_decay", lambda settings: 0.05 if _is_adamw_resnet(settings) else None),
]


def get_defaults_version() -> int:
    """Returns the ``defaults_version`` of a directory that is created now."""
    return len(DEFAULT_CHANGES)


class StoredSettings(NamedTuple):
    """The options in a run or study directory.

    Attributes:
        values: The stored options.
        defaults_version: Identifies the defaults that applied when the directory was created.
        auto_options: The values that ``--batch-size auto`` chose then, if it was given.
    """

    values: Mapping[str, Any]
    defaults_version: int
    auto_options: Mapping[str, Any]

    def fill_defaults(self, options_class: type[TrainingOptions]) -> dict[str, Any]:
        """Returns ``values``, with each missing option's default at ``defaults_version``."""
        defaults = dataclasses.asdict(options_class())
        return defaults | self._get_previous_defaults(defaults) | dict(self.values)

    def apply_to[T: TrainingOptions](self, options: T) -> T:
        """Returns ``options`` as the command that created the directory would have read them.

        An option that is at its default takes its previous default, if the directory has that
        value. ``batch_size="auto"`` takes ``auto_options``. Other options are unchanged, so that
        the caller detects and rejects a difference.
        """
        defaults = dataclasses.asdict(type(options)())
        replacements = {
            name: previous
            for name, previous in self._get_previous_defaults(defaults).items()
            if getattr(options, name) == defaults[name]
            and self.values.get(name, previous) == previous
        }
        if options.batch_size == "auto":
            replacements |= {
                name: value
                for name, value in self.auto_options.items()
                if getattr(options, name) in ("auto", None)
            }
        return dataclasses.replace(options, **replacements)

    def _get_previous_defaults(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        # Reversed, so that the earliest change applies to an option that changed more than once.
        return {
            name: previous(self.values) if callable(previous) else previous
            for name, previous in reversed(DEFAULT_CHANGES[self.defaults_version :])
            if name in defaults
        }
