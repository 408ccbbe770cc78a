"""A dataset in memory, and its seeded, stratified samples."""

import dataclasses
import hashlib
from typing import Any

import jax
import numpy as np

from jaxacts.experiments.data.revisions import Revision
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.tasks import TASKS, Task


@dataclasses.dataclass(frozen=True, eq=False)
class Split:
    """Inputs and their targets, each with a row per example.

    Attributes:
        images: The inputs: uint8 images of shape (N, H, W, C), other values of shape (N, ...), or a
            pytree of arrays.
        labels: The targets. For classification, int32 class indices of shape (N,).
    """

    images: Any
    labels: Any

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.labels)[0])

    @property
    def byte_count(self) -> int:
        return sum(x.nbytes for x in jax.tree.leaves((self.images, self.labels)))

    def take(self, indices: np.ndarray | slice) -> "Split":
        """Returns the examples at `indices`."""
        return Split(*jax.tree.map(lambda x: x[indices], (self.images, self.labels)))

    def update_digest(self, digest: Any) -> None:
        for tree in self.images, self.labels:
            if not isinstance(tree, np.ndarray):
                paths = (path for path, _ in jax.tree.leaves_with_path(tree))
                digest.update(" ".join(map(jax.tree_util.keystr, paths)).encode())
            # Stored fingerprints have a table of integer features as float32.
            elif tree is self.images and tree.ndim == 2 and tree.dtype == np.int32:
                tree = tree.astype(np.float32)
            for array in jax.tree.leaves(tree):
                digest.update(f"{array.dtype.str}{array.shape}".encode())
                digest.update(np.ascontiguousarray(array).view(np.uint8).data)


@dataclasses.dataclass(frozen=True, eq=False)
class Dataset:
    """A training and a test split.

    Attributes:
        class_names: The names that class indices refer to; empty for other targets.
        sampled: Whether `subset` has dropped examples.
        note: A remark for reports, such as how a missing test split was created.
        revisions: The loader fixes that changed the arrays.
        is_jpeg_parquet: Whether the source is unarchived parquet shards whose first image is a
            JPEG, as in lossy copies of CIFAR.
        task: The loss and the metric.
    """

    name: str
    train: Split
    test: Split
    class_names: tuple[str, ...]
    sampled: bool = False
    note: str = ""
    revisions: frozenset[Revision] = frozenset()
    is_jpeg_parquet: bool = False
    task: Task = TASKS["classification"]

    @property
    def num_classes(self) -> int:
        return len(self.class_names)

    def fingerprint(self) -> str:
        """Returns the SHA-256 of the arrays, which is independent of the file format."""
        digest = hashlib.sha256()
        self.train.update_digest(digest)
        self.test.update_digest(digest)
        return digest.hexdigest()

    def get_sample(self, size: int) -> Split:
        """Returns a fixed sample of at most `size` training examples."""
        return self._sample_split(self.train, min(size, len(self.train)), 0, "size")

    def get_validation_size(self, fraction: float) -> int:
        return max(1, round(fraction * len(self.train)))

    def subset(
        self, train_size: int | None = None, test_size: int | None = None, seed: int = 0
    ) -> "Dataset":
        """Returns a seeded, stratified sample of each split; a size of None keeps the whole split.

        Every class gets one example before any gets two, and then keeps its fraction of the split.
        With one `seed`, a smaller sample is a subset of a larger one.
        """
        train = self._sample_split(self.train, train_size, seed, "train_size")
        test = self._sample_split(self.test, test_size, seed, "test_size")
        sampled = self.sampled or train is not self.train or test is not self.test
        return dataclasses.replace(self, train=train, test=test, sampled=sampled)

    def with_validation(self, size: int, seed: int = 0) -> "Dataset":
        """Returns a dataset whose test split is `size` examples held out of the training split.

        The sample is stratified, and each class keeps at least one training example.
        """
        train_indices, test_indices = split_indices(self._get_strata(self.train), size, seed)
        train, test = self.train.take(train_indices), self.train.take(test_indices)
        return dataclasses.replace(self, train=train, test=test)

    def _sample_split(self, split: Split, size: int | None, seed: int, parameter: str) -> Split:
        if size is None or size == len(split):
            return split
        if not 1 <= size <= len(split):
            raise UserError(
                f"{parameter} must be from 1 to {len(split):,} for {self.name}, not {size:,}."
            )
        return split.take(np.sort(_compute_stratified_order(self._get_strata(split), seed)[:size]))

    def _get_strata(self, split: Split) -> np.ndarray:
        return split.labels if self.task.has_classes else np.zeros(len(split), np.int32)


def split_indices(labels: np.ndarray, size: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted indices outside and inside a stratified sample of `size` examples."""
    class_count = len(np.unique(labels))
    if not 1 <= size <= len(labels) - class_count:
        raise UserError(
            f"The validation size must be from 1 to {len(labels) - class_count:,}, so that each "
            f"class keeps a training example, not {size:,}."
        )
    order = _compute_stratified_order(labels, seed)
    return np.sort(order[:-size]), np.sort(order[-size:])


def _compute_stratified_order(labels: np.ndarray, seed: int) -> np.ndarray:
    """Returns a permutation with one example of each class first, then each class evenly spaced."""
    shuffled = np.random.default_rng(seed).permutation(len(labels))
    classes = labels[shuffled]
    counts = np.bincount(classes)
    rank_in_class = np.empty(len(labels))
    class_offsets = np.repeat(np.cumsum(counts) - counts, counts)
    rank_in_class[np.argsort(classes, kind="stable")] = np.arange(len(labels)) - class_offsets
    return shuffled[np.argsort(rank_in_class / counts[classes], kind="stable")]
