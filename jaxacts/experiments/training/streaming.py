"""Streams batches from the host, for data that is not kept on the devices."""

import collections
import concurrent.futures
from collections.abc import Generator, Iterator

from jaxacts.experiments.data import Dataset
from jaxacts.experiments.data.iterables import IterableDataset
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.training.sharding import DataParallelSharding

PREFETCH_DEPTH = 4
# Of a device's memory. The remainder is for the training state and the layers' outputs.
MAX_RESIDENT_FRACTION = 0.25


def should_stream(dataset: Dataset, sharding: DataParallelSharding, stream: bool | None) -> bool:
    """Resolves the option ``stream``, for which None depends on the dataset's size."""
    if isinstance(dataset, IterableDataset):
        if stream is False:
            raise UserError("A dataset from iterables is always streamed, got stream=False.")
        return True
    if stream is not None:
        return stream
    byte_count = dataset.train.byte_count + dataset.test.byte_count
    return byte_count > MAX_RESIDENT_FRACTION * sharding.agree_on_memory_limit()


def prefetch[T](items: Iterator[T]) -> Generator[T]:
    """Yields ``items``, which a thread computes ahead. An error is raised in its item's turn."""
    executor = concurrent.futures.ThreadPoolExecutor(1)
    try:
        futures = collections.deque(
            executor.submit(next, items, None) for _ in range(PREFETCH_DEPTH)
        )
        while (item := futures.popleft().result()) is not None:
            futures.append(executor.submit(next, items, None))
            yield item
    finally:
        executor.shutdown(cancel_futures=True)
