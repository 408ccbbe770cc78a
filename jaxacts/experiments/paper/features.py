"""Measures the input and output of a trained NIN's third activation, for Figures 1 and 2."""

from typing import Any

import jax
import numpy as np

from jaxacts._histogram import Histogram
from jaxacts.experiments.studies.results import round_significant
from jaxacts.experiments.training import Trainer, TrainState

_MAX_IMAGE_COUNT = 1024
_BATCH_SIZE = 64
_BIN_COUNT = 100
_LAYERS = ("conv3", "act3")


def measure_features(trainer: Trainer, state: TrainState) -> dict[str, Any]:
    """Returns one channel's maps for the first test image, and a histogram of the outputs."""
    variables, scaling = jax.device_get((state.variables, state.scaling))

    @jax.jit
    def compute_maps(variables: Any, images: Any) -> list[jax.Array]:
        _, collections = trainer.model.apply(
            variables,
            scaling(images),
            capture_intermediates=lambda module, _: module.name in _LAYERS,
            mutable="intermediates",
        )
        return [collections["intermediates"][name]["__call__"][-1] for name in _LAYERS]

    images, histogram, zero_count = trainer.dataset.test.images[:_MAX_IMAGE_COUNT], Histogram(), 0
    for offset in range(0, len(images), _BATCH_SIZE):
        inputs, outputs = (
            np.asarray(x, np.float32)
            for x in compute_maps(variables, images[offset:][:_BATCH_SIZE])
        )
        histogram.add(outputs[outputs != 0])
        zero_count += int(np.sum(outputs == 0))
        if offset == 0:
            first_input, first_output = inputs[0], outputs[0]

    # The channel with the most mass on both sides of zero shows both halves of the activation.
    sides = np.maximum(first_input, 0).sum((0, 1)), np.maximum(-first_input, 0).sum((0, 1))
    channel = int(np.minimum(*sides).argmax())
    low, high = histogram.quantiles(np.array([0.0005, 0.9995])) if histogram.count else (0, 0)
    limits = round_significant([min(low, 0), max(high, low + 1e-6, 0)])
    total = histogram.count + zero_count
    fractions = np.diff(histogram.share_below(np.linspace(limits[0], limits[1], _BIN_COUNT + 1)))
    return {
        "channel": channel,
        "feature_map": round_significant(first_input[..., channel], 3),
        "activation_map": round_significant(first_output[..., channel], 3),
        "images": len(images),
        "channels": first_output.shape[-1],
        "zero_share": round_significant(zero_count / total),
        "limits": limits,
        "shares": round_significant(fractions * histogram.count / total, 3),
    }
