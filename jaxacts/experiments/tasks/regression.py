"""Regression: real targets of any shape, scored by the mean squared error."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.tasks.base import Task, get_output_shape
from jaxacts.experiments.tasks.metric import Metric


class Regression(Task):
    metric = Metric("mean squared error", "loss", higher_is_better=False)

    def convert_targets(self, targets: Any, source: str) -> np.ndarray:
        array = np.asarray(targets)
        if not np.can_cast(array.dtype, np.float32, "same_kind"):
            raise UserError(f"{source} must contain real numbers, not {array.dtype}.")
        with np.errstate(over="ignore"):
            array = array.astype(np.float32, copy=False)
        if not np.isfinite([array.min(initial=0), array.max(initial=0)]).all():
            raise UserError(f"{source} contains NaN, or values that are infinite in float32.")
        return array

    def validate_shapes(self, outputs: Any, inputs: Any, targets: Any) -> None:
        shape = get_output_shape(outputs, "predictions")
        # Broadcasting would silently compare every prediction with several targets.
        if shape not in (targets.shape, (*targets.shape, 1)) and (*shape, 1) != targets.shape:
            raise UserError(
                f"The model's predictions have shape {shape}, but the targets have shape "
                f"{targets.shape}. Expected equal shapes, apart from a last axis of length 1."
            )

    def compute_losses(self, outputs: Any, targets: Any, smoothing: float) -> jax.Array:
        return jnp.square(outputs.astype(jnp.float32).reshape(targets.shape) - targets)
