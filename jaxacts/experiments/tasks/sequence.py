"""Next-token prediction: a token per position, scored by the cross-entropy per token."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.tasks.base import LOSS_MASK_KEY, MASK_KEYS, align_mask
from jaxacts.experiments.tasks.cross_entropy import CrossEntropyTask
from jaxacts.experiments.tasks.metric import Metric

# The convention of PyTorch and Hugging Face for a position without a target.
IGNORED_TOKEN = -100


class Sequence(CrossEntropyTask):
    metric = Metric("cross-entropy", "loss", higher_is_better=False, unit="nats")
    has_token_inputs = True
    target_noun, range_noun = "token", "vocabulary"

    def convert_targets(self, targets: Any, source: str) -> np.ndarray:
        tokens = super().convert_targets(targets, source)
        if tokens.ndim < 2:
            raise UserError(
                f"{source} must have shape (examples, positions), got {tokens.shape}. For one "
                "target per example, use task='classification'."
            )
        return tokens

    def validate_targets(self, outputs: Any, inputs: Any, targets: Any) -> None:
        super().validate_targets(outputs, inputs, targets)
        if not isinstance(inputs, Mapping) or inputs.keys() & MASK_KEYS or targets.min() < 0:
            return
        for name, value in inputs.items():
            if (
                "mask" in name
                and align_mask(value, targets) is not None
                and value.min() != value.max()
            ):
                raise UserError(
                    f"The inputs have {name!r}, but it is unknown which of its values marks "
                    f"padding. Add {LOSS_MASK_KEY!r}, which is true where a target counts."
                )

    def get_mask(self, inputs: Any, targets: Any) -> Any:
        mask = super().get_mask(inputs, targets)
        if isinstance(inputs, tuple):
            masks = [x for x in inputs if getattr(x, "dtype", None) == np.bool_]
            mask = align_mask(masks[0], targets) if len(masks) == 1 else None
        if targets.dtype == np.uint8:  # Bytes of text.
            return mask
        return (targets != IGNORED_TOKEN) & (True if mask is None else mask)

    def compute_losses(self, outputs: Any, targets: Any, smoothing: float) -> jax.Array:
        # A masked target can be out of range, and its NaN would reach the gradient.
        tokens = jnp.clip(targets.astype(jnp.int32), 0, outputs.shape[-1] - 1)
        return super().compute_losses(outputs, tokens, smoothing)
