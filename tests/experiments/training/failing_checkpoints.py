"""A program that makes checkpoint saves and restores fail repeatedly, and prints each error."""

import gc
import resource
import sys
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from etils import epath

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.runtime.orbax_logging import install_orbax_log_filter
from jaxacts.experiments.training.runs.checkpoints import Checkpoints

SMALL_ARRAY_SIZE, LARGE_ARRAY_SIZE = 30, 3000


class State(NamedTuple):
    step: jax.Array
    weights: list[jax.Array]


def save_to_full_disk(checkpoints, state, directory):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (6000, limits[1]))
    try:
        checkpoints.save(state, [])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def restore_corrupted_arrays(checkpoints, state, directory):
    checkpoints.save(state, [])
    # Small arrays are inlined in the OCDBT index, which fails on open. Large ones fail on read.
    data_path = "d" if state.weights[0].size == SMALL_ARRAY_SIZE else "ocdbt.process_0/d"
    for file in directory.glob(f"*/state/{data_path}/*"):
        file.write_bytes(b"")
    checkpoints.restore_state(state)


def main(base_directory, iteration_count):
    install_orbax_log_filter()
    rng = np.random.default_rng(0)
    for index in range(iteration_count):
        weights = rng.random((80, LARGE_ARRAY_SIZE if index % 2 else SMALL_ARRAY_SIZE), np.float32)
        state = jax.device_put(State(np.int32(1), list(weights)))
        for operation in (save_to_full_disk, restore_corrupted_arrays):
            directory = base_directory / f"{operation.__name__}{index}"
            checkpoints = Checkpoints(epath.Path(directory))
            try:
                operation(checkpoints, state, directory)
            except UserError as error:
                print(error)
            checkpoints.close()
            gc.collect()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
