"""What the trainer needs of a task, with defaults for a loss that is a mean over elements."""

import abc
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.tasks.metric import Metric

LOSS_MASK_KEY = "loss_mask"
# The entries of the inputs that can mark the targets that count, by priority.
MASK_KEYS = (LOSS_MASK_KEY, "mask", "attention_mask")


class EvaluationMetrics(NamedTuple):
    loss: float
    metric: float


class Task(abc.ABC):
    """A loss and a metric. All arrays in its arguments have a leading batch axis.

    Attributes:
        metric: Describes the second value of ``EvaluationMetrics``.
        has_classes: Whether each example has one class, by which samples are stratified.
        has_token_inputs: Whether integer inputs are never images.
        supports_smoothing: Whether ``compute_losses`` uses ``smoothing``.
        is_per_example: Whether an example's measurements are independent of its batch.
    """

    metric: Metric
    has_classes = False
    has_token_inputs = False
    supports_smoothing = False
    is_per_example = True

    @abc.abstractmethod
    def convert_targets(self, targets: Any, source: str) -> Any:
        """Returns validated NumPy arrays. ``source`` names them in errors."""

    @abc.abstractmethod
    def validate_shapes(self, outputs: Any, inputs: Any, targets: Any) -> None:
        """Raises ``UserError`` unless the abstract ``outputs`` suit a batch."""

    def validate_targets(self, outputs: Any, inputs: Any, targets: Any) -> None:  # noqa: B027
        """Raises ``UserError`` if the abstract ``outputs`` cannot express one of the targets."""

    def compute_losses(self, outputs: Any, targets: Any, smoothing: float) -> jax.Array:
        """Returns a loss for each element of ``targets``."""
        raise NotImplementedError

    def compute_scores(self, outputs: Any, targets: Any) -> jax.Array:
        """Returns the values whose mean is the metric."""
        return self.compute_losses(outputs, targets, 0.0)

    def get_mask(self, inputs: Any, targets: Any) -> Any:
        """Returns whether each element of ``targets`` counts, or None if all do."""
        for name in MASK_KEYS if isinstance(inputs, Mapping) else ():
            if name in inputs and (mask := align_mask(inputs[name], targets)) is not None:
                return mask
        return None

    def compute_loss(
        self, outputs: Any, inputs: Any, targets: Any, smoothing: float = 0.0
    ) -> jax.Array:
        """Returns the scalar loss of a batch."""
        losses = self.compute_losses(outputs, targets, smoothing)
        if (mask := self.get_mask(inputs, targets)) is None:
            return losses.mean()
        return losses.sum(where=mask) / jnp.maximum(mask.sum(), 1)

    def measure_batch(self, outputs: Any, inputs: Any, targets: Any) -> Any:
        """Returns arrays with a row per example, which ``reduce_measurements`` gets for a split."""
        losses, mask = self.compute_losses(outputs, targets, 0.0), self.get_mask(inputs, targets)
        values = losses, self.compute_scores(outputs, targets), jnp.ones(losses.shape)
        return [x.sum(tuple(range(1, x.ndim)), jnp.float32, where=mask) for x in values]

    def reduce_measurements(self, measurements: Any) -> EvaluationMetrics:
        loss, score, count = (float(x.sum(dtype=np.float64)) for x in measurements)
        if not count:
            raise UserError("Every target of the evaluated split is masked; expected at least one.")
        return EvaluationMetrics(loss / count, score / count)


def align_mask(mask: Any, targets: Any) -> Any:
    """Broadcasts ``mask`` to ``targets``; None unless it has their batch and position axes."""
    if not hasattr(mask, "shape") or not hasattr(targets, "shape"):
        return None
    if mask.ndim > 2 and set(mask.shape[1:-1]) == {1}:  # As attention layers take it.
        mask = mask.reshape(len(mask), -1)
    if mask.ndim < 2 or mask.shape != targets.shape[: mask.ndim]:
        return None
    mask = mask.reshape(mask.shape + (1,) * (targets.ndim - mask.ndim)) != 0
    return mask.__array_namespace__().broadcast_to(mask, targets.shape)


def get_output_shape(outputs: Any, noun: str) -> tuple[int, ...]:
    """Raises ``UserError`` unless ``outputs`` is one array."""
    if not isinstance(outputs, jax.ShapeDtypeStruct):
        raise UserError(
            f"The model must return one array of {noun}, got {type(outputs).__name__}. Return the "
            f"{noun} alone, and add an auxiliary loss with self.sow('losses', name, value); or "
            "pass loss_fn."
        )
    return outputs.shape
