"""Collective operations. Every process of a job must make the same calls in the same order."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxacts.experiments.errors import UserError


def is_primary_process() -> bool:
    """Whether this is process 0. Not collective, and initializes no backend in a single process."""
    return not jax.distributed.is_initialized() or jax.process_index() == 0


def find_processes(condition: bool) -> list[int]:
    """Returns the indices of the processes in which ``condition`` is true."""
    if jax.process_count() == 1:
        return [0] if condition else []
    return np.flatnonzero(multihost_utils.process_allgather(np.bool_(condition))).tolist()


def broadcast_from_primary[T](tree: T) -> T:
    """Returns process 0's value of ``tree``, a pytree of arrays, in every process."""
    return tree if jax.process_count() == 1 else multihost_utils.broadcast_one_to_all(tree)


@contextlib.contextmanager
def propagate_errors() -> Iterator[None]:
    """Raises in every process if the block raises in any, so that none waits for a failed one.

    The block must not contain a collective operation.
    """
    try:
        yield
    except Exception:
        find_processes(True)
        raise
    if failed_indices := find_processes(False):
        raise UserError(f"Process {failed_indices[0]} failed. See its output for the error.")


def run_on_primary(action: Callable[[], object]) -> None:
    """Calls ``action`` in process 0 only. If it raises, every process raises."""
    with propagate_errors():
        if jax.process_index() == 0:
            action()


def find_processes_without_access(directory: Path) -> list[int]:
    """Returns the indices of the processes that do not share ``directory`` with process 0.

    Process 0 creates the directory and a temporary file in it. The file has a random name, so a
    host-local copy of the directory is not mistaken for shared storage.
    """
    token = broadcast_from_primary(np.random.default_rng().integers(2**31, dtype=np.int32))
    # Output directories ignore files with this suffix, in case a killed process leaves one behind.
    probe_file = directory / f".probe-{token}.partial"
    run_on_primary(lambda: directory.mkdir(parents=True, exist_ok=True))
    run_on_primary(probe_file.touch)
    with propagate_errors():
        is_visible = probe_file.exists()
    process_indices = find_processes(not is_visible)
    run_on_primary(probe_file.unlink)
    return process_indices
