"""A dataset that a user's pipeline yields in batches."""

import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any, Self

from jaxacts.experiments.data.dataset import Dataset, Split
from jaxacts.experiments.data.examples import (
    convert_to_arrays,
    convert_values,
    create_split,
    get_task,
)
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.options import require_integer
from jaxacts.experiments.tasks import Task, TaskName

type Batches = Iterable[Any] | Callable[[int, int], Iterable[Any]]

MAX_EVALUATION_BATCHES = 100_000


@dataclasses.dataclass(frozen=True, eq=False)
class IterableSplit(Split):
    """Batches on demand. ``images`` and ``labels`` are the first batch's, and show their shapes.

    Attributes:
        read_pass: Yields one pass over the batches, given a seed and the index of the pass.
        batch_count: The number of batches in an epoch.
        example_count: The number of examples in an epoch, if every batch is like the first.
    """

    read_pass: Callable[[int, int], Iterator[Split]]
    batch_count: int
    example_count: int

    def __len__(self) -> int:
        return self.example_count

    def iterate_from(self, seed: int, step: int) -> Iterator[Split]:
        """Yields the batches of consecutive passes without end, except the first ``step``."""
        passes = (self.read_pass(seed, index) for index in itertools.count())
        return itertools.islice(itertools.chain.from_iterable(passes), step, None)

    def update_digest(self, digest: Any) -> None:
        super().update_digest(digest)
        digest.update(f"{self.batch_count} batches, {self.example_count} examples".encode())


@dataclasses.dataclass(frozen=True, eq=False)
class IterableDataset(Dataset):
    validation: IterableSplit | None = None

    def fingerprint(self) -> str:
        """Returns the SHA-256 of each split's first batch and size."""
        digest = hashlib.sha256(super().fingerprint().encode())
        if self.validation:
            self.validation.update_digest(digest)
        return digest.hexdigest()

    def get_sample(self, size: int) -> Split:
        return self.train.take(slice(size))

    def get_validation_size(self, fraction: float) -> int:
        return len(self.validation) if self.validation else 0

    def subset(
        self, train_size: int | None = None, test_size: int | None = None, seed: int = 0
    ) -> Self:
        raise UserError("A dataset from iterables cannot be sampled. Shorten its iterables.")

    def with_validation(self, size: int = 0, seed: int = 0) -> Self:
        if self.validation is None:
            raise UserError(
                "Tuning and score='validation' need validation batches: pass validation= to "
                "data.from_iterables."
            )
        return dataclasses.replace(self, test=self.validation)


def from_iterables(
    train: Batches,
    test: Batches,
    *,
    validation: Batches | None = None,
    task: TaskName = "classification",
    steps_per_epoch: int | None = None,
    name: str = "iterables",
) -> Dataset:
    """Creates a dataset from iterables of ``(inputs, targets)`` batches, such as Grain datasets.

    Args:
        train: An iterable that yields the same batches on each pass; or, to shuffle or augment, a
            function of ``(seed, pass_index)`` that returns an iterable and depends on nothing else.
            It may be endless. With several hosts, each must yield the whole batch.
        test: The same, but finite. A function is called with ``(0, 0)``.
        validation: As ``test``. Tuning needs it.
        task: As in ``from_arrays``. Class labels must be indices.
        steps_per_epoch: The batches between two evaluations. By default, ``len(train)``.
        name: The dataset's name in reports.

    Raises:
        UserError: A batch is invalid, or two passes with the same arguments begin differently.
    """
    resolved_task = get_task(task)
    if steps_per_epoch is None:
        batches = _open_batches(train, "train", 0, 0)
        try:
            steps_per_epoch = len(batches) if isinstance(batches, Sized) else None
        except TypeError:  # As PyTorch's loader does for an iterable dataset.
            steps_per_epoch = None
    if not (constraint := require_integer(1, 2**31)).is_valid(steps_per_epoch):
        raise UserError(
            f"steps_per_epoch, or else len(train), must be {constraint.expected}, got "
            f"{steps_per_epoch!r}."
        )
    return IterableDataset(
        name,
        _create_split(train, "train", resolved_task, steps_per_epoch),
        _create_split(test, "test", resolved_task),
        (),
        task=resolved_task,
        validation=None
        if validation is None
        else _create_split(validation, "validation", resolved_task),
    )


def _open_batches(batches: Any, source: str, seed: int, pass_index: int) -> Iterable[Any]:
    if isinstance(batches, Iterator):
        raise UserError(
            f"{source} is an iterator, which only one run could read. Pass an iterable, or a "
            "function of (seed, pass_index) that returns one."
        )
    return batches(seed, pass_index) if callable(batches) else batches  # type: ignore[no-any-return]


def _create_split(
    batches: Batches, source: str, task: Task, batch_count: int | None = None
) -> IterableSplit:
    def read_pass(seed: int, pass_index: int) -> Iterator[Split]:
        is_empty = True
        for batch in _open_batches(batches, source, seed, pass_index):
            is_empty = False
            yield _convert_batch(batch, source, task)
        if is_empty:
            raise UserError(
                f"{source} yields no batch in pass {pass_index}; expected at least one."
            )

    first, repeated = next(read_pass(0, 0)), next(read_pass(0, 0))
    digests = hashlib.sha256(), hashlib.sha256()
    first.update_digest(digests[0])
    repeated.update_digest(digests[1])
    if digests[0].digest() != digests[1].digest():
        raise UserError(
            f"Two passes over {source} begin with different batches, so runs could not be paired "
            "or resumed. Pass a function of (seed, pass_index) that seeds its shuffling with both."
        )
    if batch_count is not None:
        return IterableSplit(
            first.images, first.labels, read_pass, batch_count, batch_count * len(first)
        )
    sizes = list(map(len, itertools.islice(read_pass(0, 0), MAX_EVALUATION_BATCHES + 1)))
    if len(sizes) > MAX_EVALUATION_BATCHES:
        raise UserError(
            f"{source} must be finite, with at most {MAX_EVALUATION_BATCHES:,} batches."
        )
    return IterableSplit(first.images, first.labels, read_pass, len(sizes), sum(sizes))


def _convert_batch(batch: Any, source: str, task: Task) -> Split:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise UserError(
            f"{source} must yield (inputs, targets) pairs, got a {type(batch).__name__}. Map its "
            "batches to pairs."
        )
    x_source, y_source = f"inputs of {source}", f"targets of {source}"
    inputs = convert_values(convert_to_arrays(batch[0], x_source), x_source)
    return create_split(inputs, convert_to_arrays(batch[1], y_source), task, x_source, y_source)
