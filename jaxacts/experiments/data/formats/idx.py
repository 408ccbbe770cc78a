"""The four IDX files of MNIST and Fashion-MNIST, gzipped or not."""

import contextlib
import gzip
import hashlib
import io
import math
import struct
import zlib
from collections.abc import Iterator
from typing import IO, cast

import numpy as np

from jaxacts.experiments.data import limits
from jaxacts.experiments.data.arrays import build_dataset
from jaxacts.experiments.data.dataset import Dataset
from jaxacts.experiments.data.files import Directory, File, read_array
from jaxacts.experiments.errors import UserError

DESCRIPTION = "MNIST-style IDX files"

_STEMS = (
    "train-images-idx3-ubyte",
    "train-labels-idx1-ubyte",
    "t10k-images-idx3-ubyte",
    "t10k-labels-idx1-ubyte",
)
_UNSIGNED_BYTES = b"\0\0\x08"

# IDX stores no class names, and MNIST uses the same file names, so its labels identify the dataset.
_FASHION_TRAIN_LABELS_CRC = 0x2ED6E46A
_FASHION_CLASSES = (
    *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
    *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
)


def has_dataset(directory: Directory) -> bool:
    return any(name in directory.files for stem in _STEMS for name in _get_file_names(stem))


def read_dataset(directory: Directory, image_size: int | None) -> Dataset:
    files = [_find_file(directory, stem) for stem in _STEMS]
    shapes = []
    for file in files:
        with _open_idx(file) as (_, shape):
            shapes.append(shape)
    limits.check_size(directory.path, sum(map(math.prod, shapes)), shapes[0][0] + shapes[2][0])
    arrays = {}
    for file in files:
        with _open_idx(file) as (stream, shape):
            arrays[file.path] = read_array(stream, shape, np.dtype(np.uint8))
    if zlib.crc32(arrays[files[1].path].data) == _FASHION_TRAIN_LABELS_CRC:
        return build_dataset("fashion-mnist", arrays, _FASHION_CLASSES)
    return build_dataset(directory.name, arrays)


def _get_file_names(stem: str) -> tuple[str, ...]:
    # The name stored inside MNIST's gzip files, which some tools extract to, has a dot.
    return f"{stem}.gz", stem, stem.replace("-idx", ".idx")


def _find_file(directory: Directory, stem: str) -> File:
    copies = [directory.files[name] for name in _get_file_names(stem) if name in directory.files]
    if len(copies) > 1 and len(set(map(_compute_digest, copies))) > 1:
        paths = " and ".join(file.path for file in copies)
        raise UserError(f"{directory.path} is ambiguous: {paths} differ. Keep only one.")
    return copies[0] if copies else directory.get_file(f"{stem}.gz")


def _compute_digest(file: File) -> bytes:
    with _open_idx(file) as (stream, _):
        return hashlib.file_digest(cast("io.BufferedIOBase", stream), "sha256").digest()


@contextlib.contextmanager
def _open_idx(file: File) -> Iterator[tuple[IO[bytes], tuple[int, ...]]]:
    with file.open() as stream:
        if file.path.endswith(".gz"):
            stream = cast("IO[bytes]", gzip.GzipFile(fileobj=stream))
        magic = stream.read(4)
        if len(magic) < 4 or magic[:3] != _UNSIGNED_BYTES or magic[3] == 0:
            raise ValueError("it has no IDX header for unsigned bytes")
        yield stream, struct.unpack(f">{magic[3]}I", stream.read(4 * magic[3]))
