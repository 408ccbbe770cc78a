"""Classification: one class per example, scored by accuracy."""

from typing import Any

import jax

from jaxacts.experiments.tasks.cross_entropy import CrossEntropyTask
from jaxacts.experiments.tasks.metric import FRACTION, Metric


class Classification(CrossEntropyTask):
    metric = Metric("accuracy", "accuracy", higher_is_better=True, unit=FRACTION)
    has_classes = True
    target_noun, range_noun = "label", "classes"

    def compute_scores(self, outputs: Any, targets: Any) -> jax.Array:
        return outputs.argmax(axis=-1) == targets  # type: ignore[no-any-return]
