"""Tasks: the loss and the metric for each kind of target."""

from typing import Literal

from jaxacts.experiments.tasks.base import EvaluationMetrics, Task
from jaxacts.experiments.tasks.classification import Classification
from jaxacts.experiments.tasks.custom import CustomTargets, customize_task
from jaxacts.experiments.tasks.metric import Metric
from jaxacts.experiments.tasks.regression import Regression
from jaxacts.experiments.tasks.sequence import Sequence

TaskName = Literal["classification", "regression", "sequence", "custom"]

TASKS: dict[TaskName, Task] = {
    "classification": Classification(),
    "regression": Regression(),
    "sequence": Sequence(),
    "custom": CustomTargets(),
}

__all__ = ["TASKS", "EvaluationMetrics", "Metric", "Task", "TaskName", "customize_task"]
