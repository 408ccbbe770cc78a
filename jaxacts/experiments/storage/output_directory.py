"""What the directories of runs, comparisons and reproductions have in common."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import ClassVar

import jax

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.runtime.distributed import find_processes_without_access
from jaxacts.experiments.storage import files, locks
from jaxacts.experiments.storage.migrations import Fields
from jaxacts.experiments.storage.versioned_json import open_versioned_json, write_versioned_json

LOCK_FILE_NAME = ".run.lock"
# A directory with only these entries counts as empty.
_IGNORED_ENTRIES = {LOCK_FILE_NAME, ".DS_Store", "Thumbs.db", ".ipynb_checkpoints", "lost+found"}


class OutputDirectory:
    """A local or ``gs://`` directory, identified by a versioned JSON file in it."""

    metadata_name: ClassVar[str]
    format_name: ClassVar[str]
    kind: ClassVar[str]  # The noun for its contents in error messages.

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = files.resolve_path(path)
        self.metadata_file = self.path / self.metadata_name

    def validate_contents(self) -> bool:
        """Returns whether the metadata file exists. Raises if unrelated files are there instead."""
        if not self.path.exists():
            return False
        hint = "Choose a new or empty directory for --out."
        if not self.path.is_dir():
            raise UserError(f"{self.path} is a file. {hint}")
        entries = {entry.name for entry in self.path.iterdir()} - _IGNORED_ENTRIES
        names = sorted(name for name in entries if not name.endswith(files.TEMPORARY_SUFFIX))
        if names and self.metadata_name not in names:
            shown = ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
            raise UserError(
                f"{self.path} holds files that are not a {self.kind}'s ({shown}). {hint}"
            )
        return bool(names)

    def open_metadata(self) -> contextlib.AbstractContextManager[Fields]:
        if not self.metadata_file.exists():
            raise UserError(f"{self.path} holds no {self.kind}: it has no {self.metadata_name}.")
        return open_versioned_json(self.metadata_file, self.format_name)

    def write_metadata(self, fields: Fields) -> None:
        self.check_lock()
        self.path.mkdir(parents=True, exist_ok=True)
        write_versioned_json(self.metadata_file, self.format_name, fields)

    def check_shared(self) -> None:
        """Raises unless all processes share the directory. Orbax would hang in a save."""
        if jax.process_count() == 1 or files.is_in_bucket(self.path):
            return
        if process_indices := find_processes_without_access(Path(self.path)):
            raise UserError(
                f"--out {self.path} is not shared by all hosts: processes {process_indices} "
                "do not see the files of process 0. Use a shared file system or a gs:// path."
            )

    def check_lock(self) -> None:
        """Raises if this process has lost its lock on a bucket. Call it before each write."""
        locks.check_lock_held(self.path)

    def reject_differences(self, differences: Sequence[str]) -> None:
        if differences:
            raise UserError(
                f"{self.path} holds another {self.kind}: {'; '.join(differences)}. "
                "Repeat its settings to continue it, or choose another --out."
            )

    @contextlib.contextmanager
    def lock_and_load[T](self, load: Callable[[], T]) -> Iterator[T]:
        """Locks the directory, creating it if necessary, and yields ``load()``.

        ``load`` also runs before locking, so that nothing is created if it raises.
        """
        load()
        self.path.mkdir(parents=True, exist_ok=True)
        with locks.acquire_lock(self.path / LOCK_FILE_NAME):
            yield load()
