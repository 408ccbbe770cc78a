"""Keras's four arrays. An `.npz` is a zip of `.npy` files, so a directory of them works too."""

import math
import re
from typing import IO

import numpy as np

from jaxacts.experiments.data import limits, splits
from jaxacts.experiments.data.arrays import build_dataset
from jaxacts.experiments.data.dataset import Dataset
from jaxacts.experiments.data.files import Directory, File, read_array
from jaxacts.experiments.data.labels import has_labels
from jaxacts.experiments.data.validation import check_files_used
from jaxacts.experiments.errors import UserError

DESCRIPTION = "an .npz with x_train, y_train, x_test and y_test"

_ROLE_PATTERN = "(?:(?P<x>x|images?|imgs?|data|features|inputs)|(?P<y>y|labels?|targets?))"
_SHARD_PATTERN = r"(?P<shard>[-_]?(part|shard)?[-_]?\d+)?\.npy"
_ARRAY_NAMES = (
    re.compile(f"{_ROLE_PATTERN}[-_]?{splits.SPLIT_PATTERN}{_SHARD_PATTERN}", re.IGNORECASE),
    re.compile(f"{splits.SPLIT_PATTERN}[-_]?{_ROLE_PATTERN}{_SHARD_PATTERN}", re.IGNORECASE),
)
_KERAS_NAME = re.compile(r"[xy]_(train|test)\.npy", re.IGNORECASE)


def has_dataset(directory: Directory) -> bool:
    # One array such as train_labels.npy may only accompany a dataset in another format.
    return any(map(_KERAS_NAME.fullmatch, directory.files)) or any(
        _find_arrays(directory, split_name, "x") and _find_arrays(directory, split_name, "y")
        for split_name in splits.TRAIN_NAMES
    )


def read_dataset(directory: Directory, image_size: int | None) -> Dataset:
    split_names = {match["split"].lower() for match in _parse_names(directory)}

    def has_split_labels(split_name: str) -> bool:
        return any(has_labels(_read_npy(file)) for file in _find_arrays(directory, split_name, "y"))

    train_name = splits.select_train_split(directory.path, split_names)
    hint = " Add x_test and y_test."
    test_name = splits.select_test_split(directory.path, split_names, has_split_labels, hint)
    files = [_get_array(directory, name, role) for name in (train_name, test_name) for role in "xy"]
    shards = (
        directory.files[match.string]
        for match in _parse_names(directory)
        if match["shard"] and match["x"] and match["split"].lower() in (train_name, test_name)
    )
    check_files_used(shards, files)
    limits.check_size(directory.path, sum(map(_read_byte_count, files)))
    axis_file = directory.files.get("channel_axis.npy")
    return build_dataset(
        directory.name,
        {file.path: _read_npy(file) for file in files},
        channel_axis=_read_npy(axis_file).tolist() if axis_file else None,
        float_images=True,
    )


def _parse_names(directory: Directory) -> list[re.Match[str]]:
    matches = (pattern.fullmatch(name) for name in directory.files for pattern in _ARRAY_NAMES)
    return [match for match in matches if match]


def _find_arrays(directory: Directory, split_name: str, role: str) -> list[File]:
    """Returns the candidates for a split's "x" or "y". Keras's name takes precedence."""
    names = [
        match.string
        for match in _parse_names(directory)
        if match[role] and match["split"].lower() == split_name and not match["shard"]
    ]
    return [directory.files[name] for name in list(filter(_KERAS_NAME.fullmatch, names)) or names]


def _get_array(directory: Directory, split_name: str, role: str) -> File:
    candidates = _find_arrays(directory, split_name, role)
    if not candidates:
        names = ", ".join(name.removesuffix(".npy") for name in directory.files)
        raise UserError(f"{directory.path} has no {role}_{split_name}, only {names}.")
    if len(candidates) > 1:
        raise UserError(
            f"{directory.path} is ambiguous: {candidates[0].path} and {candidates[1].path} "
            f"could each be {role}_{split_name}. Keep only one."
        )
    return candidates[0]


def _read_header(stream: IO[bytes], file: File) -> tuple[tuple[int, ...], bool, np.dtype]:
    if np.lib.format.read_magic(stream) == (1, 0):
        shape, is_fortran, dtype = np.lib.format.read_array_header_1_0(stream)
    else:
        shape, is_fortran, dtype = np.lib.format.read_array_header_2_0(stream)
    if dtype.hasobject:
        raise UserError(
            f"{file.path} is rejected: it contains pickled objects, which could run code. Save "
            "images of one size as numbers, and labels as numbers or with .astype(str)."
        )
    if min(shape, default=0) < 0:
        raise ValueError(f"its shape {shape} has a negative dimension")
    return shape, is_fortran, dtype


def _read_byte_count(file: File) -> int:
    with file.open() as stream:
        shape, _, dtype = _read_header(stream, file)
        return math.prod(shape) * dtype.itemsize


def _read_npy(file: File) -> np.ndarray:
    with file.open() as stream:
        shape, is_fortran, dtype = _read_header(stream, file)
        limits.check_size(file.path, math.prod(shape) * dtype.itemsize)
        return read_array(stream, shape, dtype, "F" if is_fortran else "C")
