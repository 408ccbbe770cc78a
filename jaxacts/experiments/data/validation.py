"""Checks that apply to a loaded dataset in every format."""

from collections.abc import Iterable

import numpy as np

from jaxacts.experiments.data.dataset import Dataset
from jaxacts.experiments.data.files import File
from jaxacts.experiments.errors import UserError


def validate_dataset(dataset: Dataset, source: str) -> Dataset:
    """Returns `dataset`, or raises `UserError` if accuracy on it would be meaningless."""
    if not dataset.task.has_classes:
        return dataset
    train_classes, test_classes = np.unique(dataset.train.labels), np.unique(dataset.test.labels)
    if len(train_classes) < 2:
        raise UserError(
            f"{source}: every training example has class "
            f"{dataset.class_names[train_classes[0]]!r}, but at least two classes are required."
        )
    if len(untrained := np.setdiff1d(test_classes, train_classes)):
        raise UserError(
            f"{source}: test label {untrained[0]} (class {dataset.class_names[untrained[0]]!r}) "
            "has no training example. Check that both splits number their classes the same way."
        )
    for split_name, examples, classes in (
        ("training", dataset.train.images, train_classes),
        ("test", dataset.test.images, test_classes),
    ):
        is_checked = len(classes) > 1 and isinstance(examples, np.ndarray)
        if is_checked and all(np.array_equal(x, examples[0]) for x in examples):
            raise UserError(
                f"{source}: the {split_name} examples are constant: all {len(examples):,} are "
                f"identical, with values from {examples[0].min()} to {examples[0].max()}."
            )
    return dataset


def check_files_used(matching: Iterable[File], used: Iterable[File]) -> None:
    """Raises `UserError` if a file that appears to be part of the dataset is not in `used`."""
    if unused := {file.path for file in matching} - {file.path for file in used}:
        raise UserError(
            f"{min(unused)} appears to be part of the dataset, but would not be loaded. "
            "Store its examples in the same way as the others, or move it out of the dataset."
        )
