"""Paths and atomic writes, for local and ``gs://`` files."""

import os

from etils import epath

from jaxacts.experiments.errors import UserError

DISK_FULL_HINT = "If the disk is full, free some space and run the same command again."
TEMPORARY_SUFFIX = ".partial"


def is_in_bucket(path: epath.Path) -> bool:
    return "://" in os.fspath(path)


def resolve_path(path: str | os.PathLike[str]) -> epath.Path:
    """Returns a local path as an absolute one, and a ``gs://`` path unchanged."""
    resolved = epath.Path(path)
    return resolved if is_in_bucket(resolved) else resolved.expanduser().resolve()


def write_text_atomic(file: epath.Path, text: str) -> None:
    """Writes ``file`` so that a killed process or a full disk leaves the previous one intact."""
    temporary = file.with_name(f".{file.name}{TEMPORARY_SUFFIX}")
    try:
        temporary.write_bytes(text.encode())
        temporary.replace(file)
    except Exception as error:  # gcsfs raises HttpError, which is not an OSError.
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{file} could not be written: {cause}. {DISK_FULL_HINT}") from error
