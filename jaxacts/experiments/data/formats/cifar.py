"""CIFAR-10 and CIFAR-100, as binary records or as the pickles that torchvision and Keras cache."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxacts.experiments.data import images, restricted_unpickler
from jaxacts.experiments.data.dataset import Dataset, Split
from jaxacts.experiments.data.files import Directory, File, translate_decode_errors
from jaxacts.experiments.data.labels import flatten_labels, index_labels
from jaxacts.experiments.data.validation import check_files_used
from jaxacts.experiments.errors import UserError

DESCRIPTION = "CIFAR's binary or Python batches"

_IMAGE_BYTES = 3 * 32 * 32
_RECORDS_PER_READ = 512
_BATCH_NUMBER = re.compile(r"[-_]?\d+")
_BATCH_NAMES = tuple(f"data_batch_{number}" for number in range(1, 6))

# The images of one file, as rows of R, G and B planes, and their labels, in one or more chunks.
type _Chunks = Iterator[tuple[np.ndarray, np.ndarray]]


class _Layout(NamedTuple):
    class_count: int
    train_files: tuple[str, ...]
    test_file: str
    names_file: str
    label_key: str | None = None  # The singular of the pickles' key, or None for binary records.


_LAYOUTS = (
    _Layout(10, tuple(f"{x}.bin" for x in _BATCH_NAMES), "test_batch.bin", "batches.meta.txt"),
    _Layout(100, ("train.bin",), "test.bin", "fine_label_names.txt"),
    _Layout(10, _BATCH_NAMES, "test_batch", "batches.meta", "label"),
    _Layout(100, ("train",), "test", "meta", "fine_label"),
)


def has_dataset(directory: Directory) -> bool:
    return bool(_find_layouts(directory))


def read_dataset(directory: Directory, image_size: int | None) -> Dataset:
    layout, *others = _find_layouts(directory)
    if others:
        raise UserError(
            f"{directory.path} is ambiguous: {layout.train_files[0]} and "
            f"{others[0].train_files[0]} belong to two datasets. Move each to its own directory."
        )
    train_files = [directory.get_file(name) for name in layout.train_files]
    test_file = directory.get_file(layout.test_file)
    stems = {_BATCH_NUMBER.sub("", name) for name in (*layout.train_files, layout.test_file)}
    batches = (
        file for name, file in directory.files.items() if _BATCH_NUMBER.sub("", name) in stems
    )
    check_files_used(batches, [*train_files, test_file])
    # File sizes give upper bounds on the counts. Pages that are never written use no memory.
    split_files = train_files, [test_file]
    max_counts = [sum(file.size // _IMAGE_BYTES for file in files) for files in split_files]
    outputs = images.allocate_images(directory.path, max_counts, (32, 32, 3))
    class_names = _read_class_names(directory.files.get(layout.names_file), layout)
    read_chunks = _read_pickle if layout.label_key else _read_records

    def read_split(files: Sequence[File], output: np.ndarray) -> Split:
        labels, count = [], 0
        for file in files:
            label_chunks = []
            for rows, chunk_labels in read_chunks(file, layout):
                output[count : count + len(rows)] = np.moveaxis(rows.reshape(-1, 3, 32, 32), 1, -1)
                count += len(rows)
                label_chunks.append(chunk_labels)
            labels.append(index_labels(np.concatenate(label_chunks), class_names, file.path))
        return Split(output[:count], np.concatenate(labels))

    train, test = map(read_split, split_files, outputs)
    return Dataset(f"cifar{layout.class_count}", train, test, class_names)


def _find_layouts(directory: Directory) -> list[_Layout]:
    # Without the names file, a file named "test" is more likely a script.
    return [
        layout
        for layout in _LAYOUTS
        if any(name in directory.files for name in layout.train_files)
        or (layout.test_file in directory.files and layout.names_file in directory.files)
    ]


def _read_class_names(file: File | None, layout: _Layout) -> tuple[str, ...]:
    if file is None:
        return tuple(map(str, range(layout.class_count)))
    if layout.label_key:
        with translate_decode_errors(file.path):
            [values] = _load_values(file, f"{layout.label_key}_names")
            return tuple(map(restricted_unpickler.decode_text, values))
    try:
        lines = file.read().decode("utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise UserError(f"{file.path} is not UTF-8 text. Save it as UTF-8.") from error
    names = tuple(filter(None, map(str.strip, lines)))
    # An extra or a missing line would assign every later name to the wrong class.
    if len(names) != layout.class_count:
        raise UserError(
            f"{file.path} must list {layout.class_count} classes, one per line, not {len(names)}."
        )
    return names


def _read_records(file: File, layout: _Layout) -> _Chunks:
    label_bytes = 2 if layout.class_count == 100 else 1  # The coarse label precedes the fine one.
    record_bytes = label_bytes + _IMAGE_BYTES
    with file.open() as stream:
        if file.size == 0 or file.size % record_bytes:
            raise ValueError(f"it has {file.size:,} bytes, expected records of {record_bytes:,}")
        while chunk := stream.read(_RECORDS_PER_READ * record_bytes):
            records = np.frombuffer(chunk, np.uint8).reshape(-1, record_bytes)
            yield records[:, label_bytes:], records[:, label_bytes - 1].copy()


def _read_pickle(file: File, layout: _Layout) -> _Chunks:
    with translate_decode_errors(file.path):
        rows, labels = _load_values(file, "data", f"{layout.label_key}s")
        labels = flatten_labels(labels, file.path)
        if rows.dtype != "uint8" or rows.shape != (len(labels), _IMAGE_BYTES):
            raise UserError(
                f"{file.path} has {len(labels):,} labels, so its data must be uint8 of shape "
                f"{(len(labels), _IMAGE_BYTES)}, not {rows.dtype} of shape {rows.shape}."
            )
    yield rows, labels


def _load_values(file: File, *keys: str) -> list[Any]:
    contents = restricted_unpickler.load_dict(file)
    for key in keys:
        if key not in contents:
            raise UserError(f"{file.path} has no key {key!r}, only {', '.join(contents)}.")
    return [contents[key] for key in keys]
