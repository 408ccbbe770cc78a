"""Converts labels, stored as numbers, names or one-hot rows, to class indices."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from jaxacts.experiments.data import limits
from jaxacts.experiments.errors import UserError


def flatten_labels(labels: ArrayLike, source: str) -> np.ndarray:
    """Returns one integer or one name per example, from (N,), (N, 1) or one-hot rows."""
    array = np.asarray(labels)
    if array.size == 0:
        raise UserError(f"{source} has no examples.")
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    elif array.ndim == 2 and _is_one_hot(array):
        array = array.argmax(axis=1)
    if array.ndim != 1:
        raise UserError(
            f"{source}: labels must have shape (N,) or (N, 1), or be one-hot rows, "
            f"but have shape {array.shape}."
        )
    if array.dtype.kind == "S":
        try:
            return np.strings.decode(array, "utf-8")
        except UnicodeDecodeError as error:
            raise UserError(
                f"{source}: label {error.object!r} is not valid UTF-8. Decode the labels with "
                "their encoding, as in np.strings.decode(labels, encoding), and save them as text."
            ) from error
    if array.dtype.kind in "OUT" and all(isinstance(label, str) for label in array):
        return np.array(array.tolist())
    if array.dtype.kind not in "biuf":
        raise UserError(f"{source}: labels must be all integers or all strings, none missing.")
    if array.dtype.kind == "f":
        _reject_any(array != np.round(array), array, source, "is not an integer")
    return array


def has_labels(labels: ArrayLike) -> bool:
    """Returns False if `labels` is empty or has only placeholders: -1, NaN, None or ""."""
    values = np.ravel(labels).tolist()
    return any(value not in (-1, None, "", b"") and value == value for value in values)


def encode_labels(
    train: Sequence[tuple[np.ndarray, str]],
    test: Sequence[tuple[np.ndarray, str]],
    class_names: Sequence[str] | None = None,
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Returns the training and test class indices, and the class names.

    Args:
        train: The flat labels of each part of the training split, with its name for errors.
        test: The same for the test split.
        class_names: The classes in order. By default, they are inferred from `train`.
    """
    parts = [*train, *test]
    if class_names is None and (sources := [source for y, source in train if y.dtype.kind == "U"]):
        for labels, source in parts:
            if labels.dtype.kind != "U":
                raise UserError(f"{sources[0]} has names, but {source} has numbers.")
    train_labels = np.concatenate([labels for labels, _ in train])
    if class_names is None and np.array_equal(np.unique(train_labels), (-1, 1)):
        class_names = ("-1", "1")
        parts = [(_format_labels(labels), source) for labels, source in parts]
    elif class_names is None:
        class_names = _infer_class_names(train_labels, train[0][1])
    indices = [index_labels(labels, class_names, source) for labels, source in parts]
    train_indices, test_indices = indices[: len(train)], indices[len(train) :]
    return np.concatenate(train_indices), np.concatenate(test_indices), tuple(class_names)


def _format_labels(labels: np.ndarray) -> np.ndarray:
    return labels if labels.dtype.kind == "U" else np.strings.mod("%.0f", labels)


def sort_class_names(names: Iterable[str]) -> tuple[str, ...]:
    """Sorts class names as text, or by value if they are all numbers."""
    ordered = sorted(set(names))
    if all(name.isdecimal() for name in ordered):
        ordered.sort(key=int)
    return tuple(ordered)


def _infer_class_names(train_labels: np.ndarray, source: str) -> tuple[str, ...]:
    """Returns the classes of a dataset that lists none, from its flat training labels."""
    if train_labels.dtype.kind == "U":
        _reject_any(train_labels == "", train_labels, source, "is empty")
        return sort_class_names(train_labels.tolist())
    _check_range(train_labels, limits.MAX_CLASSES, source)
    return tuple(map(str, range(int(train_labels.max()) + 1)))


def index_labels(labels: ArrayLike, class_names: Sequence[str], source: str) -> np.ndarray:
    """Returns int32 indices into `class_names`, and rejects any other label."""
    array = flatten_labels(labels, source)
    if array.dtype.kind == "U":
        class_indices = {name: index for index, name in enumerate(class_names)}
        indices = np.array([class_indices.get(name, -1) for name in array.tolist()], np.int32)
        _reject_any(indices < 0, array, source, "is not a class of the training set")
        return indices
    _check_range(array, len(class_names), source)
    return array.astype(np.int32)


def _is_one_hot(array: np.ndarray) -> bool:
    return bool((array == 1).any(axis=1).all()) and np.count_nonzero(array) == len(array)


def _check_range(labels: np.ndarray, class_count: int, source: str) -> None:
    is_out_of_range = (labels < 0) | (labels >= class_count)
    cause = f"is out of range: expected 0 to {class_count - 1}"
    _reject_any(is_out_of_range, labels, source, cause)


def _reject_any(is_invalid: np.ndarray, labels: np.ndarray, source: str, cause: str) -> None:
    if is_invalid.any():
        index = int(is_invalid.argmax())
        raise UserError(f"{source}: label {labels[index].item()!r} at index {index} {cause}.")
