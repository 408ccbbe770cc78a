"""The saved result of one run: all that a report needs, in a few kilobytes."""

import dataclasses
import hashlib
import math
import re
import typing
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from jaxacts.experiments.console import format_count
from jaxacts.experiments.studies.config import StudyConfig

SplitName = Literal["test", "validation"]

METRIC_DIGITS = 7
"""The number of significant digits with which ``RunResult.metric`` is stored."""


class Hyperparameters(NamedTuple):
    """A point of a tuning grid. For a value that is None, the study's settings apply."""

    learning_rate: float | None
    weight_decay: float | None = None

    def describe(self) -> str:
        """Returns the values that are set.

        >>> Hyperparameters(0.01, 0.1).describe()
        'learning rate 0.01, weight decay 0.1'
        """
        return ", ".join(
            f"{name.replace('_', ' ')} {value:g}"
            for name, value in self._asdict().items()
            if value is not None
        )


class RunKey(NamedTuple):
    """Identifies a run within its study."""

    activation: str
    learning_rate: float | None
    seed: int
    split: SplitName
    weight_decay: float | None = None

    @property
    def hyperparameters(self) -> Hyperparameters:
        return Hyperparameters(self.learning_rate, self.weight_decay)

    @property
    def name(self) -> str:
        """A name that is valid on any file system."""
        values = {"lr": self.learning_rate, "wd": self.weight_decay, "seed": self.seed}
        parts = [f"{prefix}{value}" for prefix, value in values.items() if value is not None]
        return "-".join([make_slug(self.activation), *parts, self.split])

    @property
    def file_name(self) -> str:
        return f"{self.name}.json"


@dataclasses.dataclass(frozen=True)
class LayerProfile:
    """A trained activation layer.

    Attributes:
        name: Its path in the model.
        limits: The range that holds 99.8% of its inputs.
        histogram: Its inputs in equal bins over that range, in thousandths of the largest count.
        curve: Its values at equal steps over that range, averaged over channels.
        output_mean: The mean of its outputs.
        initial_curve: Its values before training, at the same points as ``curve``.
    """

    name: str
    limits: list[float]
    histogram: list[int]
    curve: list[float]
    output_mean: float
    initial_curve: list[float] | None = None


@dataclasses.dataclass(frozen=True)
class RunResult:
    """One finished, diverged or failed run.

    A custom loop may report any number of epochs, no losses and no parameter counts.

    Attributes:
        split: The split on which ``loss`` and ``metric`` were measured.
        train_loss: One value per epoch, as are ``loss`` and ``metric``.
        diverged_in: The epoch in which the loss became non-finite or the run failed, if any.
        step_seconds: The step time of the fastest epoch, excluding compilation. For a custom loop
            it is that epoch's duration, or None if the loop reported a single value.
        seconds: The duration of the run, including compilation.
        weights: The number of parameters outside the activations.
        activation_parameters: The number inside them.
        environment: The versions and hardware.
        layers: Saved for the first seed that finishes; empty for the others.
        extras: Further measurements of a preset.
        weight_decay: None if the study's setting applied.
        error: The cause of a custom loop's failure, in one line.
    """

    activation: str
    learning_rate: float | None
    seed: int
    split: SplitName
    train_loss: list[float]
    loss: list[float]
    metric: list[float]
    diverged_in: int | None
    step_seconds: float | None
    seconds: float
    weights: int | None
    activation_parameters: int | None
    environment: dict[str, Any]
    layers: list[LayerProfile] = dataclasses.field(default_factory=list)
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)
    weight_decay: float | None = None
    error: str | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any], config: StudyConfig) -> Self:
        layers = [LayerProfile(**layer) for layer in fields.pop("layers")]
        run = cls(**fields, layers=layers)
        if not config.has_custom_loop:
            epochs = config.settings["epochs"] if run.diverged_in is None else run.diverged_in - 1
            if any(len(curve) != epochs for curve in (run.train_loss, run.loss, run.metric)):
                raise ValueError(f"its curves do not have {epochs} epochs")
        if not (run.metric or run.diverged) or not all(map(math.isfinite, run.metric)):
            raise ValueError(f"{config.metric.name} must be finite numbers, got {run.metric}")
        if config.metric.is_fraction and not all(0 <= value <= 1 for value in run.metric):
            raise ValueError(f"{config.metric.name} must be from 0 to 1, got {run.metric}")
        has_valid_rate = run.learning_rate is None or run.learning_rate > 0
        if not (isinstance(run.seed, int) and has_valid_rate and (run.weight_decay or 0) >= 0):
            raise ValueError(f"invalid seed, learning_rate or weight_decay in {run.key}")
        if run.split not in typing.get_args(SplitName) or not run.activation.isprintable():
            raise ValueError(f"invalid split or activation in {run.key}")
        return run

    @property
    def key(self) -> RunKey:
        return RunKey(self.activation, self.learning_rate, self.seed, self.split, self.weight_decay)

    @property
    def diverged(self) -> bool:
        return self.diverged_in is not None

    @property
    def status(self) -> Literal["finished", "diverged", "failed"]:
        return "failed" if self.error else "diverged" if self.diverged else "finished"

    @property
    def hardware(self) -> str:
        hardware = self.environment["hardware"]
        is_cpu = hardware["backend"] == "cpu"
        cores = f", {format_count(hardware['cpu_cores'], 'core')}" if is_cpu else ""
        return f"{hardware['devices']} × {hardware['device']} ({hardware['system']}{cores})"


def round_significant(values: ArrayLike, digits: int = 4) -> Any:
    """Returns ``values`` as Python floats or nested lists, with ``digits`` significant digits."""
    array = np.asarray(values, np.float64)
    return np.reshape([float(f"{x:.{digits}g}") for x in array.flat], array.shape).tolist()


def make_slug(name: str) -> str:
    """Returns a file name that is valid on any file system, and distinct for distinct names."""
    if re.fullmatch(r"[a-z0-9_]{1,48}", name):
        return name
    readable = re.sub(r"[^a-z0-9_]+", "-", name.lower())[:48].strip("-")
    return f"{readable}-{hashlib.sha256(name.encode()).hexdigest()[:8]}".lstrip("-")


def canonicalize_activation(activation: str) -> str:
    """Returns an activation string without whitespace, and with its options sorted."""
    name, *options = "".join(activation.split()).split(":")
    return ":".join([name, *sorted(options)])


def is_frozen(activation: str) -> bool:
    """Returns whether an activation string has an ``lr_scale`` of 0, in any spelling."""
    pattern = r":lr_scale=[+-]?[0.]+(e[+-]?\d+)?(:|$)"
    return re.search(pattern, canonicalize_activation(activation)) is not None


def get_control_name(activation: str) -> str:
    """Returns the name of ``activation`` with its parameters frozen.

    >>> get_control_name("mrelu:partition=3:lr_scale=0.1")
    'mrelu:lr_scale=0:partition=3'
    """
    name, *options = activation.split(":")
    kept = [option for option in options if option.partition("=")[0].strip() != "lr_scale"]
    return canonicalize_activation(":".join([name, *kept, "lr_scale=0"]))
