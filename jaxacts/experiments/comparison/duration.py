"""Time budgets, and estimates of how long runs take."""

import math
import sys
import time

import jax

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.training import Trainer

# Subtracted from a time budget, for starting Python, the last layer profiles and the report.
_RESERVED_SECONDS = 12.0
_RESERVED_SECONDS_PER_ACTIVATION = 1.5
_MEASUREMENT_SECONDS = 2.0


def compute_deadline(minutes: float | None) -> float:
    """Returns the value of ``time.monotonic()`` at which a budget that starts now ends."""
    if minutes is not None and not minutes > 0:
        raise UserError(f"--minutes must be above 0, got {minutes}.")
    return math.inf if minutes is None else time.monotonic() + 60 * minutes


def compute_reserved_seconds(activation_count: int) -> float:
    """Returns how long before the deadline training must end."""
    return _RESERVED_SECONDS + _RESERVED_SECONDS_PER_ACTIVATION * activation_count


class DurationEstimator:
    """Extrapolates from the mean durations of the epochs and compilations so far."""

    def __init__(self) -> None:
        self._epoch_count = 0
        self._training_seconds = 0.0
        self._compile_seconds: list[float] = []

    def add_epoch(self, seconds: float, *, compile_seconds: float | None = None) -> None:
        """Records an epoch and, for a model's first one, the additional compilation time."""
        self._epoch_count += 1
        self._training_seconds += seconds
        if compile_seconds is not None:
            self._compile_seconds.append(compile_seconds)

    def estimate_seconds(self, epoch_count: int, compilation_count: int) -> float:
        """Returns 0 until an epoch has been recorded."""
        per_epoch = self._training_seconds / max(self._epoch_count, 1)
        per_compilation = sum(self._compile_seconds) / max(len(self._compile_seconds), 1)
        return epoch_count * per_epoch + compilation_count * per_compilation


def measure_run_seconds(trainer: Trainer) -> tuple[float, float]:
    """Times a few steps, and returns the durations of the compilation and of a whole run."""
    start_time, stride = time.monotonic(), trainer.steps_per_dispatch
    state = trainer.start()
    with trainer.dispatcher.open_run(state, sys.maxsize) as start_epoch:
        dispatch = start_epoch(1)
        state = jax.block_until_ready(dispatch(state, stride))
        compiled_time, step_count = time.monotonic(), 0
        while time.monotonic() < compiled_time + _MEASUREMENT_SECONDS:
            step_count += stride
            state = jax.block_until_ready(dispatch(state, stride + step_count))
    step_seconds = (time.monotonic() - compiled_time) / step_count
    # Evaluating an example costs about a third of training on it.
    evaluation_fraction = len(trainer.dataset.test) / len(trainer.dataset.train) / 3
    return compiled_time - start_time, step_seconds * trainer.total_steps * (
        1 + evaluation_fraction
    )
