"""The metrics of one epoch, and their stored format."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self


@dataclasses.dataclass(frozen=True)
class EpochMetrics:
    """One epoch's metrics.

    Attributes:
        epoch: Counts from 1.
        test_metric: The task's metric. ``test_accuracy`` is this value, if it is an accuracy.
        images_per_second: The examples per second in the train steps alone.
        metric_key: The ``key`` of the task's ``Metric``.
    """

    epoch: int
    train_loss: float
    test_loss: float
    test_metric: float
    images_per_second: float
    metric_key: str = "accuracy"

    @property
    def test_accuracy(self) -> float | None:
        return self.to_dict().get("test_accuracy")

    def to_dict(self) -> dict[str, Any]:
        """Returns the row of ``metrics.jsonl``, in which the metric has its own name."""
        return {
            "epoch": self.epoch,
            "train_loss": self.train_loss,
            "test_loss": self.test_loss,
            f"test_{self.metric_key}": self.test_metric,
            "images_per_second": self.images_per_second,
        }

    @classmethod
    def from_dict(cls, row: Mapping[str, Any]) -> Self:
        names = (name for name in row if name.startswith("test_") and name != "test_loss")
        name = next(names, "test_loss")
        values = (
            row[key] for key in ("epoch", "train_loss", "test_loss", name, "images_per_second")
        )
        return cls(*values, metric_key=name.removeprefix("test_"))  # type: ignore[misc]
