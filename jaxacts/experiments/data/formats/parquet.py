"""Hugging Face's layout: `train-00000-of-00001.parquet` and `test-…`, with encoded images."""

import contextlib
import dataclasses
import functools
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from jaxacts.experiments.data import files, images, limits, splits
from jaxacts.experiments.data.dataset import Dataset
from jaxacts.experiments.data.files import Directory, File
from jaxacts.experiments.data.formats import parquet_files
from jaxacts.experiments.data.labels import encode_labels, flatten_labels, has_labels, index_labels
from jaxacts.experiments.data.revisions import Revision
from jaxacts.experiments.data.validation import check_files_used
from jaxacts.experiments.errors import UserError

DESCRIPTION = "Hugging Face parquet files"

_COLUMN_NAMES = {"Image": ("img", "image"), "ClassLabel": ("label", "fine_label", "labels")}
_BATCH_SIZE = 256
_JPEG_SIGNATURE = b"\xff\xd8\xff"


@dataclasses.dataclass(frozen=True)
class _Shard:
    file: File
    image_column: str
    labels: np.ndarray
    class_names: tuple[str, ...] | None


def has_dataset(directory: Directory) -> bool:
    groups = parquet_files.group_by_split(directory)
    paths = [path for shards in groups.values() for path in shards]
    # Tables of metadata, such as train/metadata.parquet, may accompany another format.
    return any(map(parquet_files.has_version_1_name, paths)) or any(
        _has_images(file) for shards in groups.values() for file in shards.values()
    )


def read_dataset(directory: Directory, image_size: int | None) -> Dataset:
    groups = parquet_files.group_by_split(directory)
    train_name = splits.select_train_split(directory.path, groups)
    test_name = splits.select_test_split(
        directory.path, groups, lambda name: any(map(_has_labels, groups[name].values()))
    )
    train_files = parquet_files.sort_shards(directory, groups[train_name])
    test_files = parquet_files.sort_shards(directory, groups[test_name])
    used_files = {*train_files, *test_files}
    other_files = set(parquet_files.find_possible_shards(directory, (train_name, test_name)))
    check_files_used(filter(_has_images, other_files - used_files), used_files)

    shards: dict[File, _Shard] = {}
    row_count = 0
    for file in files.sort_by_archive_offset(train_files + test_files, lambda file: file):
        if shard := _read_shard(file, directory, row_count):
            shards[file] = shard
            row_count += len(shard.labels)
    train = [shards[file] for file in train_files if file in shards]
    test = [shards[file] for file in test_files if file in shards]
    if not train or not test:
        raise UserError(f"{(test_files if train else train_files)[0].path} has no examples.")

    listed_names = train[0].class_names
    train_labels, test_labels, class_names = encode_labels(
        _collect_labels(train, listed_names), _collect_labels(test, listed_names), listed_names
    )
    paths = groups[train_name] | groups[test_name]
    revisions = (
        set() if all(map(parquet_files.has_version_1_name, paths)) else {Revision.SKIPPED_FILES}
    )
    readers = [functools.partial(_read_images, split) for split in (train, test)]
    dataset = images.decode_dataset(
        directory, readers, (train_labels, test_labels), class_names, image_size, revisions
    )
    first_shard = min(shards.values(), key=lambda shard: shard.file.path)
    return dataclasses.replace(dataset, is_jpeg_parquet=_starts_with_jpeg(first_shard))


@contextlib.contextmanager
def _open_parquet(file: File) -> Iterator[pq.ParquetFile]:
    # Parquet is read from its end, and seeking back is slow in an archive.
    source = file.path if file.archive_offset is None else pa.BufferReader(file.read())
    with (
        files.translate_decode_errors(file.path),
        pq.ParquetFile(
            source, buffer_size=files.CHUNK_BYTES, pre_buffer=False, page_checksum_verification=True
        ) as parquet,
    ):
        yield parquet


def _get_features(schema: pa.Schema) -> dict[str, Any]:
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return metadata.get("info", {}).get("features", {})


def _find_columns(schema: pa.Schema, feature_type: str) -> list[str]:
    features = _get_features(schema)
    typed = [name for name in schema.names if features.get(name, {}).get("_type") == feature_type]
    return [name for name in _COLUMN_NAMES[feature_type] if name in schema.names][:1] or typed


def _get_column(file: File, schema: pa.Schema, feature_type: str) -> str:
    columns = _find_columns(schema, feature_type)
    if len(columns) != 1:
        raise UserError(
            f"{file.path} must have a column named {' or '.join(_COLUMN_NAMES[feature_type])}, "
            f"but has {', '.join(schema.names)}."
        )
    return columns[0]


def _has_images(file: File) -> bool:
    with _open_parquet(file) as parquet:
        schema = parquet.schema_arrow
        # A string column lists the paths of images that are stored elsewhere.
        return any(
            schema.field(name).type not in (pa.string(), pa.large_string())
            for name in _find_columns(schema, "Image")
        )


def _has_labels(file: File) -> bool:
    with _open_parquet(file) as parquet:
        limits.check_size(file.path, example_count=parquet.metadata.num_rows)
        columns = _find_columns(parquet.schema_arrow, "ClassLabel")
        return any(has_labels(labels.to_pylist()) for labels in parquet.read(columns).columns)


def _read_shard(file: File, directory: Directory, previous_row_count: int) -> _Shard | None:
    """Returns the labels and column of a shard, or None if it has no rows."""
    with _open_parquet(file) as parquet:
        row_count = parquet.metadata.num_rows
        limits.check_size(directory.path, example_count=previous_row_count + row_count)
        if row_count == 0:
            return None
        schema = parquet.schema_arrow
        image_column = _get_column(file, schema, "Image")
        label_column = _get_column(file, schema, "ClassLabel")
        labels = parquet.read([label_column]).column(0)
        if labels.null_count:
            raise UserError(f"{file.path}: {labels.null_count:,} rows have no {label_column}.")
        names = _get_features(schema).get(label_column, {}).get("names")
        flat_labels = flatten_labels(labels.to_pylist(), file.path)
        return _Shard(file, image_column, flat_labels, tuple(names) if names else None)


def _collect_labels(
    shards: Sequence[_Shard], class_names: tuple[str, ...] | None
) -> list[tuple[np.ndarray, str]]:
    """Returns each shard's labels and path. Labels that index other classes become names."""
    parts = []
    for shard in shards:
        labels, shard_names = shard.labels, shard.class_names
        if shard_names and shard_names != class_names:
            labels = np.array(shard_names)[index_labels(labels, shard_names, shard.file.path)]
        parts.append((labels, shard.file.path))
    return parts


def _read_rows(shard: _Shard) -> Iterator[tuple[str, bytes]]:
    with _open_parquet(shard.file) as parquet:
        batches = parquet.iter_batches(_BATCH_SIZE, columns=[shard.image_column], use_threads=False)
        cells = (cell for batch in batches for cell in batch.column(0).to_pylist())
        for row, cell in zip(range(len(shard.labels)), cells, strict=True):
            source = f"{shard.file.path}, row {row},"
            encoded = cell.get("bytes") if isinstance(cell, dict) else cell
            if not isinstance(encoded, bytes):
                raise UserError(f"{source} has no image bytes in column {shard.image_column}.")
            yield source, encoded


def _starts_with_jpeg(shard: _Shard) -> bool:
    is_local = shard.file.archive_offset is None
    return is_local and next(_read_rows(shard))[1].startswith(_JPEG_SIGNATURE)


def _read_images(shards: Sequence[_Shard]) -> Iterator[images.EncodedImage]:
    offsets = itertools.accumulate((len(shard.labels) for shard in shards), initial=0)
    pairs = zip(shards, offsets, strict=False)
    for shard, offset in files.sort_by_archive_offset(pairs, lambda pair: pair[0].file):
        for index, (source, encoded) in enumerate(_read_rows(shard), offset):
            yield index, source, encoded
