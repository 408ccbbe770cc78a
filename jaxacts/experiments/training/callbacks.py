"""Epoch callbacks, and one that logs to TensorBoard."""

import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxacts.experiments.runtime.distributed import is_primary_process
from jaxacts.experiments.signatures import call_with_optional
from jaxacts.experiments.training.activation import activation_mask
from jaxacts.experiments.training.epoch_metrics import EpochMetrics
from jaxacts.experiments.training.steps import TrainState

type EpochCallback = Callable[..., object]

_MAX_LOGGED_SCALARS = 16


def call_epoch_callback(
    callback: EpochCallback | None, metrics: EpochMetrics, state: TrainState, run: Any = None
) -> None:
    """Calls ``callback(metrics, state)``, with ``run`` if it has such a parameter."""
    if callback is not None:
        # The next step donates the state, and a callback may keep it.
        call_with_optional(callback, metrics, jax.tree.map(jnp.copy, state), run=run)


class TensorBoardLogger:
    """An epoch callback that logs the metrics and the activations' parameters.

    In a comparison, each run gets a subdirectory. Only the first process writes.

    Args:
        directory: The directory for ``tensorboard --logdir``.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._directory = os.fspath(directory)

    def __call__(self, metrics: EpochMetrics, state: TrainState, run: Any = None) -> None:
        if not is_primary_process():
            return
        from tensorboardX import SummaryWriter

        values = metrics.to_dict()
        epoch, params = values.pop("epoch"), state.variables["params"]
        mask = jax.tree.leaves(activation_mask(params))
        directory = f"{self._directory}/{run.name}" if run else self._directory
        # A new file per epoch needs no closing. Its suffix orders the files of one second.
        with SummaryWriter(directory, filename_suffix=f".{epoch:06}") as writer:
            for name, value in values.items():
                writer.add_scalar(name, value, epoch)
            for (path, leaf), is_logged in zip(
                jax.tree.leaves_with_path(params), mask, strict=True
            ):
                if not is_logged:
                    continue
                name = jax.tree_util.keystr(path, simple=True, separator="/")
                array = np.asarray(leaf, np.float32).ravel()
                if array.size > _MAX_LOGGED_SCALARS:
                    writer.add_histogram(name, array, epoch)
                    continue
                for index, value in enumerate(array):
                    writer.add_scalar(f"{name}/{index}", value, epoch)
