"""Lists the image files of a directory."""

import contextlib
import logging
import posixpath
import re
from collections.abc import Collection, Iterator

from jaxacts.experiments.data import files, images
from jaxacts.experiments.data.files import Directory, File
from jaxacts.experiments.data.validation import check_files_used

_IMAGE_SUFFIX = re.compile(
    r"\.(png|jpe?g|jpe|jfif|bmp|gif|p[pgbn]m|tiff?|webp|avif"
    # These cannot be decoded, but an error is better than training without them.
    r"|hei[cf]|jxl|jp2|dng|cr[23]|nef|arw|dcm|svg|eps|psd|tga)$",
    re.IGNORECASE,
)
# Annotations need not be opened, and backups would duplicate their originals.
_IGNORED_SUFFIXES = (".csv", ".json", ".txt", ".xml", ".bak", ".old", ".orig", "_original", "~")

_logger = logging.getLogger(__name__)


def has_image_suffix(path: str) -> bool:
    return _IMAGE_SUFFIX.search(path) is not None


def has_direct_images(directory: Directory) -> bool:
    return any(map(has_image_suffix, directory.files))


def has_images(directory: Directory) -> bool:
    return has_direct_images(directory) or any(map(has_images, directory.directories.values()))


def get_image_directories(directory: Directory) -> dict[str, Directory]:
    """Returns the subdirectories that have an image at any depth."""
    return {name: child for name, child in directory.directories.items() if has_images(child)}


def list_images(directory: Directory) -> list[tuple[str, File]]:
    """Returns the images below `directory`, by suffix or else by content, with relative paths."""
    entries, skipped = [], []
    for path, file in files.sort_by_archive_offset(directory.walk(), lambda entry: entry[1]):
        if has_image_suffix(path) or (
            not path.lower().endswith(_IGNORED_SUFFIXES) and images.has_image_header(file)
        ):
            entries.append((path, file))
        else:
            skipped.append(file)
    if skipped:
        image_keys = {_make_copy_key(*entry) for entry in entries}
        check_files_used(_find_archived_images(skipped, image_keys), used=())
        example = min(file.path for file in skipped)
        _logger.warning("Skipped %d non-image file(s), such as %s", len(skipped), example)
    return entries


def _make_copy_key(path: str, file: File) -> tuple[str, int]:
    """Returns the file name and size, which are equal for an archived image and its copy."""
    return posixpath.basename(path), file.size


def _find_archived_images(
    candidates: list[File], extracted_keys: Collection[tuple[str, int]]
) -> Iterator[File]:
    """Yields the images in archives among `candidates` that have no extracted copy."""
    for candidate in candidates:
        if files.is_archive(candidate.path):
            with contextlib.ExitStack() as stack:
                for path, file in files.open_archive(candidate, stack).walk():
                    if has_image_suffix(path) and _make_copy_key(path, file) not in extracted_keys:
                        yield file
