"""What tasks with logits and integer targets share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.tasks.base import Task, get_output_shape


class CrossEntropyTask(Task):
    """``outputs`` has the shape of ``targets``, plus a last axis of logits.

    Attributes:
        target_noun: The name of one target in errors.
        range_noun: The name of all their values.
    """

    supports_smoothing = True
    target_noun: str
    range_noun: str

    def convert_targets(self, targets: Any, source: str) -> np.ndarray:
        array = np.asarray(targets)
        if array.dtype.kind not in "biu":
            raise UserError(
                f"{source} must contain integer {self.target_noun}s, not {array.dtype}."
            )
        if array.size and not -(2**31) <= array.min() <= array.max() < 2**31:
            raise UserError(f"{source} has a {self.target_noun} that does not fit in 32 bits.")
        return array.astype(np.int32, copy=False)

    def validate_shapes(self, outputs: Any, inputs: Any, targets: Any) -> None:
        shape = get_output_shape(outputs, "logits")
        if shape[:-1] != targets.shape:
            raise UserError(
                f"The model must return a logit for each of the {self.range_noun}: for targets of "
                f"shape {targets.shape}, expected shape ({', '.join(map(str, targets.shape))}, N), "
                f"got {shape}."
            )

    def validate_targets(self, outputs: Any, inputs: Any, targets: Any) -> None:
        count, mask = outputs.shape[-1], self.get_mask(inputs, targets)
        where = True if mask is None else mask
        for value in targets.min(initial=0, where=where), targets.max(initial=0, where=where):
            if not 0 <= int(value) < count:
                raise UserError(
                    f"The target {self.target_noun} {value} is outside the model's "
                    f"{self.range_noun}: it returns {count} logits, so expected 0 to {count - 1}."
                )

    def compute_losses(self, outputs: Any, targets: Any, smoothing: float) -> jax.Array:
        logits = outputs.astype(jnp.float32)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        if not smoothing:
            return losses
        # A logit of -inf excludes its class, as in a vocabulary that is padded.
        is_possible = logits > jnp.finfo(outputs.dtype).min / 2
        uniform_losses = -jnp.mean(jax.nn.log_softmax(logits), axis=-1, where=is_possible)
        return (1 - smoothing) * losses + smoothing * uniform_losses
