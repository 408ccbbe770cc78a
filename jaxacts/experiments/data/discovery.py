"""Finds the single dataset at or below a path, and reads it."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from jaxacts.experiments.data import files, image_files
from jaxacts.experiments.data.dataset import Dataset
from jaxacts.experiments.data.files import Directory, LocalDirectory
from jaxacts.experiments.data.formats import cifar, class_directories, idx, npz, parquet
from jaxacts.experiments.data.images import resize_dataset
from jaxacts.experiments.data.validation import validate_dataset
from jaxacts.experiments.errors import UserError

_FORMATS = (cifar, parquet, idx, npz, class_directories)
_MAX_DEPTH = 4  # Enough for the Hugging Face cache's NAME/snapshots/REVISION/plain_text.
_MAX_LISTED_COUNT = 8

_logger = logging.getLogger(__name__)


class _DatasetCandidate(NamedTuple):
    format: ModuleType
    directory: Directory


def read_path(path: Path, image_size: int | None) -> Dataset:
    with contextlib.ExitStack() as stack:
        if path.is_dir():
            root: Directory = LocalDirectory(path)
        elif files.is_archive(path.name):
            root = files.open_archive(files.get_local_file(str(path)), stack)
        else:
            raise UserError(
                f"{path} is not a directory, an .npz, a .zip or a tar archive. If it is one file "
                "of a dataset, pass the directory that contains it."
            )
        format, directory = _find_dataset(root, stack)
        dataset = resize_dataset(format.read_dataset(directory, image_size), image_size)
    return validate_dataset(dataset, directory.path)


def _find_dataset(root: Directory, stack: contextlib.ExitStack) -> _DatasetCandidate:
    errors: list[UserError] = []
    matches = list(_find_candidates(root, _MAX_DEPTH, stack, errors))
    candidates = [a for a in matches if not any(_is_archive_of(a, b) for b in matches)]
    if len(candidates) > 1:
        lines = [f"\n  {directory.path} ({format.DESCRIPTION})" for format, directory in candidates]
        raise UserError(
            f"{root.path} is ambiguous: it contains {len(candidates)} datasets. "
            f"Pass a path that contains only one:{''.join(lines[:_MAX_LISTED_COUNT])}"
        )
    if candidates:
        for error in errors:
            _logger.warning("Using %s, and skipping this: %s", candidates[0].directory.path, error)
        return candidates[0]
    if errors:
        raise errors[0]
    # Unsplit classes are tried last, because any two directories of images match that layout.
    archives = [file for name, file in root.files.items() if files.is_archive(name)]
    is_archived = len(archives) == 1 and not image_files.has_images(root)
    contents = files.open_archive(archives[0], stack) if is_archived else root
    if unsplit_root := class_directories.find_unsplit_root(contents):
        return _DatasetCandidate(class_directories, unsplit_root)
    entries = [f"{name}/" for name in sorted(root.directories)] + sorted(root.files)
    if len(entries) > _MAX_LISTED_COUNT:
        entries[_MAX_LISTED_COUNT:] = ["..."]
    raise UserError(
        f"No dataset in {root.path}, which contains {', '.join(entries) or 'nothing'}. "
        "Expected one of:" + "".join(f"\n  {format.DESCRIPTION}" for format in _FORMATS)
    )


def _find_candidates(
    directory: Directory, max_depth: int, stack: contextlib.ExitStack, errors: list[UserError]
) -> Iterator[_DatasetCandidate]:
    """Yields `directory` if it is a dataset, or else those in its subdirectories and archives."""
    try:
        formats = [format for format in _FORMATS if format.has_dataset(directory)]
    except UserError as error:
        errors.append(error)
        return
    yield from (_DatasetCandidate(format, directory) for format in formats)
    if formats or max_depth == 0:
        return
    children = [child for _, child in sorted(directory.directories.items())]
    for name in sorted(filter(files.is_archive, directory.files)):
        try:
            children.append(files.open_archive(directory.files[name], stack))
        except UserError as error:
            errors.append(error)
    for child in children:
        yield from _find_candidates(child, max_depth - 1, stack, errors)


def _is_archive_of(archived: _DatasetCandidate, extracted: _DatasetCandidate) -> bool:
    """Returns whether `extracted` came from `archived`. torchvision and Keras keep both."""
    if isinstance(archived.directory, LocalDirectory) or archived.format is not extracted.format:
        return False
    if not isinstance(extracted.directory, LocalDirectory):
        return False
    sizes = {path: file.size for path, file in extracted.directory.walk()}
    return all(sizes.get(path) == file.size for path, file in archived.directory.walk())
