"""Extracts the metric from what a user's training loop returns or yields."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.tasks import Metric

UNNAMED = "metric"
_NON_METRIC_KEYS = ("epoch", "step", "lr", "learning_rate", "time", "seconds")
_EVALUATION_PREFIXES = ("test", "val", "eval")


class InvalidResult(UserError):
    """An error in the call of ``compare_runs``, which every run would repeat."""


@dataclasses.dataclass
class MetricReader:
    """If ``metric`` is unnamed, the first dict supplies its name."""

    metric: Metric
    has_direction: bool

    def read(self, result: Any) -> float:
        if isinstance(result, Mapping):
            self.metric = dataclasses.replace(self.metric, name=self._select_key(result))
            result = result[self.metric.name]
        name = self.metric.name
        if not (self.has_direction or name == UNNAMED or _is_loss(name)):
            raise InvalidResult(f"The metric {name!r} requires higher_is_better=True or False.")
        return convert_scalar(result)

    def _select_key(self, values: Mapping[str, Any]) -> str:
        if self.metric.name in values:
            return self.metric.name
        names = [name for name in values if isinstance(name, str) and name not in _NON_METRIC_KEYS]
        names = (
            [name for name in names if name.startswith(_EVALUATION_PREFIXES)]
            or [name for name in names if not name.startswith("train")]
            or names
        )
        if len(names) > 1 and self.has_direction:
            names = [name for name in names if _is_loss(name) != self.metric.higher_is_better]
        if self.metric.name != UNNAMED or len(names) != 1:
            raise InvalidResult(
                f"train_fn gave the keys {list(values)}, but not {self.metric.name!r}. Pass the "
                "key to compare as metric=."
            )
        return names[0]


def convert_scalar(value: Any) -> float:
    if not hasattr(value, "__float__") or np.ndim(value):
        raise InvalidResult(
            "train_fn must return a number, or yield a dict of numbers per epoch; got "
            f"{type(value).__name__}{list(value.shape) if hasattr(value, 'shape') else ''}."
        )
    return float(value)


def _is_loss(name: str) -> bool:
    return "loss" in name.lower()
