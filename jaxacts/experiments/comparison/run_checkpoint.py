"""The checkpoint of a comparison's run in progress."""

import contextlib
import time
from typing import TYPE_CHECKING

from jaxacts.experiments.runtime.distributed import find_processes, run_on_primary
from jaxacts.experiments.studies.results import RunKey
from jaxacts.experiments.studies.study_directory import StudyDirectory
from jaxacts.experiments.training import Result

if TYPE_CHECKING:
    from jaxacts.experiments.training.runs.checkpoints import Checkpoints

# Bounds the work that a killed process loses, beyond an epoch. A save takes about a second.
CHECKPOINT_PERIOD_SECONDS = 60.0


class RunCheckpoint:
    """Every process must make each call. Orbax is imported only if a checkpoint is used."""

    def __init__(self, directory: StudyDirectory, key: RunKey) -> None:
        self._directory, self._path = directory, directory.checkpoints / key.name
        self._save_time = time.monotonic()

    def restore(self, initial: Result) -> Result:
        """Returns the saved state and metrics, or ``initial`` if there are none."""
        if not find_processes(self._path.exists()):
            return initial
        with self._open() as checkpoints:
            if checkpoints.latest_step is None:
                return initial
            return Result(checkpoints.restore_state(initial.state), checkpoints.restore_history())

    def is_due(self) -> bool:
        return bool(find_processes(time.monotonic() - self._save_time > CHECKPOINT_PERIOD_SECONDS))

    def save(self, result: Result) -> None:
        run_on_primary(self._directory.check_lock)
        if int(result.state.step):
            with self._open() as checkpoints:
                if int(result.state.step) > (checkpoints.latest_step or 0):
                    checkpoints.save(*result)
        self._save_time = time.monotonic()

    def delete(self) -> None:
        def delete_directories() -> None:
            if self._path.exists():
                self._path.rmtree()
                if self._path.parent.exists() and not any(self._path.parent.iterdir()):
                    self._path.parent.rmdir()

        run_on_primary(delete_directories)

    def _open(self) -> "contextlib.closing[Checkpoints]":
        from jaxacts.experiments.training.runs.checkpoints import Checkpoints

        return contextlib.closing(Checkpoints(self._path))
