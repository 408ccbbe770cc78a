"""Orbax checkpoints, numbered by training step.

A checkpoint contains the training state and the metrics history, and is committed atomically.
``metrics.jsonl`` is derived from it, so the two are consistent after a crash. It also contains a
checksum of every leaf, because Orbax reports neither a corrupted byte nor a missing array.
"""

import os
import re
import zlib
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.runtime.orbax_logging import suppress_orbax_task_errors
from jaxacts.experiments.storage import files
from jaxacts.experiments.storage.migrations.checkpoints import format_path, migrate_checkpoint
from jaxacts.experiments.training.epoch_metrics import EpochMetrics
from jaxacts.experiments.training.steps import TrainState

_MAX_CHECKPOINT_COUNT = 2


class Checkpoints:
    """The checkpoints of one run. Every process of a multi-host job must make each call."""

    def __init__(self, directory: epath.Path, *, read_only: bool = False) -> None:
        self._directory = directory
        options = ocp.CheckpointManagerOptions(
            create=not read_only,
            cleanup_tmp_directories=not read_only,
            max_to_keep=_MAX_CHECKPOINT_COUNT,
            # An epoch is logged only after its checkpoint is committed.
            enable_async_checkpointing=False,
        )
        self._manager = ocp.CheckpointManager(directory, options=options)

    @property
    def latest_step(self) -> int | None:
        return self._manager.latest_step()

    def close(self) -> None:
        self._manager.close()

    def save(self, state: TrainState, history: Sequence[EpochMetrics]) -> None:
        rows = {"epochs": [metrics.to_dict() for metrics in history]}
        checksums = {"state": _compute_checksums(state), "history": _compute_checksums(rows)}
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(state),
            history=ocp.args.JsonSave(rows),
            checksums=ocp.args.JsonSave(checksums),
        )
        try:
            with suppress_orbax_task_errors():
                self._manager.save(int(state.step), args=items)
        # TensorStore raises ValueError for a full disk, and gcsfs raises HttpError, an Exception.
        except Exception as error:
            raise UserError(
                f"A checkpoint could not be saved in {self._directory}: "
                f"{_format_root_cause(error)}. Earlier checkpoints are intact. "
                f"{files.DISK_FULL_HINT}"
            ) from error

    def restore_history(self) -> list[EpochMetrics]:
        """Returns the metrics in the latest checkpoint, or an empty list if there is none."""
        if self.latest_step is None:
            return []
        rows = self._restore_item("history", ocp.args.JsonRestore(), is_partial=False)["epochs"]
        return [EpochMetrics.from_dict(row) for row in rows]

    def restore_state(self, target: Any) -> Any:
        """Restores the leaves of the latest state that ``target`` has, with their shardings."""
        restore_args = ocp.checkpoint_utils.construct_restore_args(target)
        arguments = ocp.args.PyTreeRestore(target, restore_args, partial_restore=True)
        return self._restore_item("state", arguments, is_partial=True)

    def _restore_item(self, item: str, arguments: Any, *, is_partial: bool) -> Any:
        """Restores and verifies ``item``. Unless ``is_partial``, a missing leaf is an error."""
        step = self.latest_step
        items = ocp.args.Composite(**{item: arguments}, checksums=ocp.args.JsonRestore())
        try:
            with suppress_orbax_task_errors():
                restored = self._manager.restore(step, args=items)
            expected = restored["checksums"][item]
            tree, added_names = migrate_checkpoint(restored[item], expected)
            actual = _compute_checksums(tree, excluded_names=added_names)
            for name in actual if is_partial else actual | expected:
                if actual.get(name) != expected.get(name):
                    raise ValueError(
                        f"CRC-32 mismatch for {item}/{name} at step {step}: "
                        f"expected {expected.get(name)}, got {actual.get(name)}"
                    )
        except Exception as error:  # Orbax raises a plain Exception for a corrupted array.
            raise UserError(
                f"The checkpoint {self._directory / str(step)} could not be read. If it is "
                "corrupted, delete it and train again to resume from the previous checkpoint. "
                f"Cause: {_format_root_cause(error)}."
            ) from error
        return tree


def _compute_checksums(tree: Any, excluded_names: Sequence[str] = ()) -> dict[str, int]:
    """Returns the CRC-32 of each leaf of ``tree``, by key path."""
    return {
        name: zlib.crc32(_to_numpy(x).tobytes())
        for path, x in jax.tree.leaves_with_path(tree)
        if (name := format_path(path)) not in excluded_names
    }


def _to_numpy(x: Any) -> np.ndarray:
    is_key = isinstance(x, jax.Array) and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x)


def _format_root_cause(error: BaseException) -> str:
    """Returns the first line of the innermost cause, or the ``strerror`` of an errno in it."""
    while error.__cause__:
        error = error.__cause__
    if errno_match := re.search(r"os_error_code='(\d+)'", str(error)):
        return os.strerror(int(errno_match[1]))
    return re.split(r"\n| \[(?:source locations|tensorstore_spec)", str(error))[0].rstrip(".")
