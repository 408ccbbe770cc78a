"""Calls the compiled train step on an epoch's batches, which are on the devices or streamed."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxacts.experiments.data import Split
from jaxacts.experiments.data.iterables import IterableSplit
from jaxacts.experiments.training.inputs import DeviceSplit
from jaxacts.experiments.training.optimizers import OptimizerArguments
from jaxacts.experiments.training.steps import StepFunctions, TrainState
from jaxacts.experiments.training.streaming import prefetch

# Donates the state, and trains to the given step, which is at most one dispatch ahead.
type Dispatch = Callable[[TrainState, int], TrainState]


def shuffle_indices(count: int, batch_size: int, seed: int, epoch: int) -> np.ndarray:
    """Returns shuffled example indices of shape ``(steps_per_epoch, batch_size)``.

    The last ``count % batch_size`` indices of the permutation are dropped.
    """
    order = np.random.default_rng([seed, epoch]).permutation(count)
    return order[: count - count % batch_size].astype(np.int32).reshape(-1, batch_size)


class ResidentDispatcher:
    """Keeps the split on every device, and gathers each batch inside the compiled program."""

    def __init__(
        self, steps: StepFunctions, split: Split, batch_size: int, steps_per_dispatch: int
    ) -> None:
        self._sharding, self._split, self._batch_size = steps.sharding, split, batch_size
        self.steps_per_dispatch = steps_per_dispatch
        jit = functools.partial(jax.jit, out_shardings=steps.sharding.replicated, donate_argnums=0)
        self.train_step = jit(steps.train_step)
        self.train_steps = jit(functools.partial(steps.train_until, trip_count=steps_per_dispatch))
        self._compiled_steps: dict[OptimizerArguments, Any] = {}

    @contextlib.contextmanager
    def open_run(self, state: TrainState, total_steps: int) -> Iterator[Callable[[int], Dispatch]]:
        """Compiles, and yields a function from an epoch to its ``Dispatch``."""
        seed = int(state.seed)
        self.compile_step(state)

        def start_epoch(epoch: int) -> Dispatch:
            indices = self.get_batch_indices(seed, epoch)
            return lambda state, step: self.dispatch_steps(state, indices, step)

        yield start_epoch

    def dispatch_steps(self, state: TrainState, indices: jax.Array, stop_step: int) -> TrainState:
        """A ``Dispatch``, given the epoch's result of ``get_batch_indices``."""
        return self.compile_step(state)(state, *self._get_step_arguments(indices, stop_step))  # type: ignore[no-any-return]

    def get_batch_indices(self, seed: int, epoch: int) -> jax.Array:
        indices = shuffle_indices(len(self._split), self._batch_size, seed, epoch)
        return self._sharding.replicate(indices)  # type: ignore[return-value]

    def compile_step(self, state: TrainState) -> Any:
        key = state.optimizer_arguments
        if key not in self._compiled_steps:
            program = self.train_step if self.steps_per_dispatch == 1 else self.train_steps
            arguments = self._get_step_arguments(self.get_batch_indices(0, 0), 0)
            self._compiled_steps[key] = program.lower(state, *arguments).compile()
        return self._compiled_steps[key]

    @functools.cached_property
    def train_split(self) -> DeviceSplit:
        return DeviceSplit.from_split(self._split, self._sharding)

    def _get_step_arguments(self, indices: jax.Array, stop_step: int) -> tuple[Any, ...]:
        if self.steps_per_dispatch == 1:
            return self.train_split, indices
        return self.train_split, indices, self._sharding.replicate(np.int32(stop_step))


class StreamingDispatcher:
    """Prefetches each batch from the host. ``validate_examples`` checks those of an iterable."""

    steps_per_dispatch = 1

    def __init__(
        self,
        steps: StepFunctions,
        split: Split,
        batch_size: int,
        validate_examples: Callable[[Split], None],
    ) -> None:
        self._steps, self._split, self._batch_size = steps, split, batch_size
        self._validate_examples = validate_examples
        self._train_on_batch = jax.jit(
            steps.train_on_batch, out_shardings=steps.sharding.replicated, donate_argnums=0
        )

    @contextlib.contextmanager
    def open_run(self, state: TrainState, total_steps: int) -> Iterator[Callable[[int], Dispatch]]:
        """As for ``ResidentDispatcher``. A batch of another shape is compiled when it occurs."""
        put_batch, step = self._steps.sharding.put_batch, int(state.step)
        example = put_batch(self._split.take(slice(self._batch_size)))
        self._train_on_batch.lower(state, example).compile()
        remaining = itertools.islice(self._iterate_from(int(state.seed), step), total_steps - step)
        with contextlib.closing(prefetch(map(put_batch, remaining))) as batches:
            yield lambda epoch: lambda state, step: self._train_on_batch(state, next(batches))

    def _iterate_from(self, seed: int, step: int) -> Iterator[Split]:
        if isinstance(self._split, IterableSplit):
            for batch in self._split.iterate_from(seed, step):
                self._validate_examples(batch)
                yield batch
        completed_epochs, offset = divmod(step, self._steps.steps_per_epoch)
        for epoch in itertools.count(completed_epochs + 1):
            indices = shuffle_indices(len(self._split), self._batch_size, seed, epoch)
            yield from map(self._split.take, indices[offset:])
            offset = 0
