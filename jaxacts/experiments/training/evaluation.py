"""Computes a task's loss and metric on a split."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxacts.experiments.data import Split
from jaxacts.experiments.data.iterables import IterableSplit
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.tasks import EvaluationMetrics, Task
from jaxacts.experiments.training.adapters import ModelAdapter, Variables
from jaxacts.experiments.training.inputs import DeviceSplit, InputNormalization
from jaxacts.experiments.training.sharding import DataParallelSharding
from jaxacts.experiments.training.streaming import prefetch

MAX_MEASUREMENT_BYTES = 4 * 2**30


class Evaluator:
    """Evaluates every example of a split.

    Args:
        single_dispatch: Whether the loop over the batches is compiled too.
        stream: Whether the split stays on the host. Each batch shape is then compiled.
        validate_examples: Receives each batch of an iterable split.
    """

    def __init__(
        self,
        adapter: ModelAdapter,
        task: Task,
        split: Split,
        batch_size: int,
        sharding: DataParallelSharding,
        *,
        single_dispatch: bool,
        stream: bool = False,
        validate_examples: Callable[[Split], None] = lambda batch: None,
    ) -> None:
        self._task, self._split, self._sharding = task, split, sharding
        self._validate_examples = validate_examples
        count = len(split)
        self._batch_size = batch_size = min(batch_size, count)

        def measure_batch(variables: Variables, scaling: InputNormalization, batch: Any) -> Any:
            x, targets = sharding.shard_batch((scaling(batch[0]), batch[1]))
            return task.measure_batch(adapter.predict(variables, x), x, targets)

        def measure_rows(variables: Any, scaling: Any, split: DeviceSplit, offsets: Any) -> Any:
            def measure_at(offset: jax.Array) -> Any:
                # The last batch wraps around, so that all have one shape.
                indices = sharding.shard_batch(offset + jnp.arange(batch_size)) % count
                return measure_batch(variables, scaling, split.take(indices))

            if not single_dispatch:
                return measure_at(offsets)
            measurements = jax.lax.map(measure_at, offsets)
            return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), measurements)

        self._is_resident = task.is_per_example and not stream
        measure: Callable[..., Any] = measure_rows if self._is_resident else measure_batch
        self._measure = jax.jit(measure, out_shardings=sharding.replicated)
        if self._is_resident:
            offsets = np.arange(0, count, batch_size, dtype=np.int32)
            self._offsets_by_dispatch = [offsets] if single_dispatch else list(offsets)
            self._device_split = DeviceSplit.from_split(split, sharding)

    def __call__(self, variables: Variables, scaling: InputNormalization) -> EvaluationMetrics:
        if self._is_resident:
            parts = jax.device_get(
                [
                    self._measure(variables, scaling, self._device_split, offsets)
                    for offsets in self._offsets_by_dispatch
                ]
            )
        else:
            parts = list(self._measure_streamed(variables, scaling))
        length = len(self._split) if self._is_resident else None
        try:
            measurements = jax.tree.map(lambda *arrays: np.concatenate(arrays)[:length], *parts)
        except ValueError as error:
            raise UserError(
                "metric_fn receives the whole split, so its batches may differ only in their "
                f"first axis: {error}"
            ) from error
        return self._task.reduce_measurements(measurements)

    def _measure_streamed(self, variables: Variables, scaling: InputNormalization) -> Iterator[Any]:
        byte_count = 0
        for batch in prefetch(map(self._sharding.put_batch, self._iterate_batches())):
            yield (part := jax.device_get(self._measure(variables, scaling, batch)))
            byte_count += sum(x.nbytes for x in jax.tree.leaves(part))
            if byte_count > MAX_MEASUREMENT_BYTES:
                raise UserError(
                    "metric_fn receives the outputs for the whole split, which exceed the limit of "
                    f"{MAX_MEASUREMENT_BYTES / 2**30:g} GiB. Evaluate on fewer examples."
                )

    def _iterate_batches(self) -> Iterator[Split]:
        if isinstance(self._split, IterableSplit):
            for batch in self._split.read_pass(0, 0):
                self._validate_examples(batch)
                yield batch
            return
        for offset in range(0, len(self._split), self._batch_size):
            yield self._split.take(slice(offset, offset + self._batch_size))
