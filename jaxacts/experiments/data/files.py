"""A common interface to directories, zip files and tar files. Archives are never extracted."""

import contextlib
import dataclasses
import functools
import math
import os
import re
import tarfile
import unicodedata
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Literal

import numpy as np

from jaxacts.experiments.data import limits
from jaxacts.experiments.errors import UserError

_ARCHIVE_SUFFIX = re.compile(r"\.(zip|npz|tar|tgz|tar\.(gz|bz2|xz))$", re.IGNORECASE)
_IGNORED_NAMES = {"__macosx", "__pycache__", "@eadir", "thumbs.db", "desktop.ini"}
_DIGITS = re.compile(r"\d+")
_GENERIC_NAMES = {"data", "default", "plain_text", "raw"}
_ZIP_ENCRYPTED_FLAG = 0x1
_ZIP_UTF8_FLAG = 0x800
CHUNK_BYTES = 2**20


@contextlib.contextmanager
def translate_decode_errors(source: str) -> Iterator[None]:
    """Converts any exception of a decoder to a `UserError` that names `source`."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise UserError(f"{source} cannot be read: {error.strerror}.") from error
        raise UserError(f"{source} is truncated or corrupt: {error}") from error


@dataclasses.dataclass(frozen=True, slots=True)
class File:
    """A file on disk or in an archive.

    Attributes:
        path: Its name in error messages.
        size: Its length in bytes.
        opener: Opens it for reading.
        archive_offset: Its byte offset in its archive, or None on disk.
    """

    path: str
    size: int
    opener: Callable[[], IO[bytes]]
    archive_offset: int | None = None

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with translate_decode_errors(self.path), self.opener() as stream:
            yield stream

    def read(self) -> bytes:
        limits.check_size(self.path, self.size)
        with self.open() as stream:
            return stream.read()


class Directory:
    """A directory's files and subdirectories by name, without hidden and system files."""

    def __init__(self, path: str) -> None:
        self.path = path

    @property
    def name(self) -> str:
        """The name of a dataset in this directory."""
        parts = Path(os.path.normpath(Path(self.path).absolute())).parts
        specific_parts = [part for part in parts if part not in _GENERIC_NAMES]
        return _ARCHIVE_SUFFIX.sub("", _normalize_name(specific_parts[-1]))

    @functools.cached_property
    def _entries(self) -> tuple[dict[str, File], dict[str, "Directory"]]:
        return {}, {}

    @property
    def files(self) -> dict[str, File]:
        return self._entries[0]

    @property
    def directories(self) -> dict[str, "Directory"]:
        return self._entries[1]

    def get_file(self, name: str) -> File:
        if name not in self.files:
            raise UserError(f"{self.path} is incomplete: {name} is missing.")
        return self.files[name]

    def walk(self, prefix: str = "") -> Iterator[tuple[str, File]]:
        """Yields every file below, with its relative path."""
        for name, file in self.files.items():
            yield prefix + name, file
        for name, directory in self.directories.items():
            yield from directory.walk(f"{prefix}{name}/")


class LocalDirectory(Directory):
    """A directory that is listed on first access."""

    def __init__(self, path: Path, ancestors: tuple[Path, ...] = ()) -> None:
        super().__init__(str(path))
        self._ancestors = ancestors

    @functools.cached_property
    def _entries(self) -> tuple[dict[str, File], dict[str, Directory]]:
        files: dict[str, File] = {}
        directories: dict[str, Directory] = {}
        ancestors = (*self._ancestors, Path(self.path).resolve())
        with translate_decode_errors(self.path), os.scandir(self.path) as entries:
            for entry in entries:
                name = _normalize_name(entry.name)
                if _is_ignored(name):
                    continue
                if name in files or name in directories:
                    raise UserError(f"{entry.path} exists twice, in two Unicode normalizations.")
                if not entry.is_dir():
                    files[name] = get_local_file(entry.path)
                elif Path(entry.path).resolve() not in ancestors:  # Skips symlink cycles.
                    directories[name] = LocalDirectory(Path(entry.path), ancestors)
        return files, directories


def get_local_file(path: str) -> File:
    try:
        size = os.stat(path).st_size  # noqa: PTH116 (a Path per image doubles the listing's cost)
    except OSError:
        size = 0  # A broken symlink is an error only if it is opened.
    return File(path, size, lambda: open(path, "rb"))  # noqa: PTH123


def sort_by_archive_offset[Item](
    items: Iterable[Item], get_file: Callable[[Item], File]
) -> list[Item]:
    """Sorts `items` for reading: each backward seek in a compressed tar decompresses it again."""
    return sorted(items, key=lambda item: get_file(item).archive_offset or 0)


def make_natural_sort_key(name: str) -> str:
    """Returns a key that sorts "2.png" before "10.png"."""
    return _DIGITS.sub(lambda digits: digits[0].zfill(20), name)


def read_array(
    stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype, order: Literal["C", "F"] = "C"
) -> np.ndarray:
    """Reads the rest of `stream`, which must be exactly one array, without a second copy."""
    buffer = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    offset = 0
    while chunk := stream.read(CHUNK_BYTES):
        if offset + len(chunk) > len(buffer):
            raise ValueError(f"it has more than the {len(buffer):,} bytes that its header declares")
        buffer[offset : offset + len(chunk)] = np.frombuffer(chunk, np.uint8)
        offset += len(chunk)
    if offset < len(buffer):
        raise ValueError(f"it has {offset:,} of the {len(buffer):,} bytes that its header declares")
    return buffer.view(dtype).reshape(shape, order=order)


def is_archive(name: str) -> bool:
    return _ARCHIVE_SUFFIX.search(name) is not None


def open_archive(file: File, stack: contextlib.ExitStack) -> Directory:
    """Lists an archive, whose files can be read until `stack` closes."""
    limits.check_size(file.path, file.size)
    root = Directory(file.path)
    list_members = (
        _list_zip_members if file.path.lower().endswith((".zip", ".npz")) else _list_tar_members
    )
    byte_count = 0
    with translate_decode_errors(file.path):
        stream = stack.enter_context(file.opener())
        for count, (name, member) in enumerate(list_members(stream, file.path), 1):
            byte_count += member.size if member else 0
            limits.check_size(file.path, byte_count, count)
            _insert_member(root, name, member)
    return root


def _list_zip_members(stream: IO[bytes], path: str) -> Iterator[tuple[str, File | None]]:
    archive = zipfile.ZipFile(stream)
    for info in archive.infolist():
        name = info.filename.replace("\\", "/")
        if not info.flag_bits & _ZIP_UTF8_FLAG:
            # macOS writes UTF-8 names without setting the UTF-8 flag.
            with contextlib.suppress(UnicodeError):
                name = name.encode("cp437").decode()
        if info.flag_bits & _ZIP_ENCRYPTED_FLAG:
            raise UserError(f"{path} is encrypted. Extract it first.")
        opener = functools.partial(archive.open, info)
        member = File(f"{path}/{name}", info.file_size, opener, info.header_offset)
        yield name, None if name.endswith("/") else member


def _list_tar_members(stream: IO[bytes], path: str) -> Iterator[tuple[str, File | None]]:
    try:
        archive = tarfile.open(fileobj=stream)  # noqa: SIM115 (the caller closes the stream)
    except tarfile.ReadError as error:
        raise ValueError("it has no valid tar header") from error

    def open_member(info: tarfile.TarInfo) -> IO[bytes]:
        # Links resolve within the archive only.
        with contextlib.suppress(KeyError):
            if member := archive.extractfile(info):
                return member
        raise UserError(f"{path}/{info.name} is not a file within the archive. Extract it first.")

    for info in archive:
        member = File(
            f"{path}/{info.name}", info.size, functools.partial(open_member, info), info.offset
        )
        yield info.name, None if info.isdir() else member
    # tarfile treats a corrupt header as the end. Reading further also verifies gzip's checksum.
    assert archive.fileobj is not None
    padding = archive.fileobj.read(16 * CHUNK_BYTES)
    if not padding or padding.strip(b"\0"):
        raise ValueError("no end-of-archive marker follows its last readable member")


def _insert_member(root: Directory, member_name: str, file: File | None) -> None:
    parts = [part for part in _normalize_name(member_name).split("/") if part not in ("", ".")]
    if ".." in parts:
        raise UserError(f"{root.path} is unsafe: {member_name} points outside the archive.")
    if not parts or any(map(_is_ignored, parts)):
        return
    directory = root
    for part in parts[:-1] if file else parts:
        if part not in directory.directories:
            directory.directories[part] = Directory(f"{directory.path}/{part}")
        directory = directory.directories[part]
    if file:
        directory.files[parts[-1]] = file


def _normalize_name(name: str) -> str:
    """Returns `name` in NFC. macOS stores "é" as two code points, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def _is_ignored(name: str) -> bool:
    return name.startswith(".") or name.lower() in _IGNORED_NAMES
