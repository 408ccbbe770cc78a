"""The in-memory training loop. It writes no files and prints nothing."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxacts._activations.mrelu import BREAKPOINTS_DIVISOR
from jaxacts._parameters import get_parameter_name
from jaxacts.experiments.data import Dataset
from jaxacts.experiments.data.iterables import IterableSplit
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.runtime.distributed import broadcast_from_primary
from jaxacts.experiments.tasks import customize_task
from jaxacts.experiments.training.activation import Activation, parse_replacement
from jaxacts.experiments.training.adapters import RewrittenAdapter, create_adapter
from jaxacts.experiments.training.adapters.rewritten import ACTIVATIONS_KEY
from jaxacts.experiments.training.auto_batch_size import choose_auto_options
from jaxacts.experiments.training.callbacks import EpochCallback, call_epoch_callback
from jaxacts.experiments.training.dispatchers import (
    Dispatch,
    ResidentDispatcher,
    StreamingDispatcher,
)
from jaxacts.experiments.training.epoch_metrics import EpochMetrics
from jaxacts.experiments.training.evaluation import Evaluator
from jaxacts.experiments.training.forward_pass import ForwardPass, get_trace_batch_size
from jaxacts.experiments.training.inputs import (
    RECIPES,
    InputNormalization,
    get_abstract_batch,
)
from jaxacts.experiments.training.optimizers import OptimizerArguments, build_optimizer
from jaxacts.experiments.training.options import TrainingOptions
from jaxacts.experiments.training.sharding import DataParallelSharding
from jaxacts.experiments.training.steps import StepFunctions, TrainState
from jaxacts.experiments.training.steps_per_dispatch import resolve_steps_per_dispatch
from jaxacts.experiments.training.streaming import should_stream
from jaxacts.rewrite.api import Selector

_SAMPLE_SIZE = 256


class Result(NamedTuple):
    """The final state, and the metrics of each epoch."""

    state: TrainState
    history: list[EpochMetrics]


class Diverged(UserError):
    """The loss, a gradient or the metric became NaN or infinite."""

    def __init__(self, epoch: int, cause: str | None = None) -> None:
        super().__init__(
            f"Training diverged in epoch {epoch}: "
            f"{cause or 'the loss or its gradient is no longer finite'}. "
            "Try a lower learning rate, with a new --out."
        )
        self.epoch, self.cause = epoch, cause


class Stopped(Exception):
    """Training stopped on request. ``Trainer.epochs(stopped.state)`` resumes it."""

    def __init__(self, state: TrainState) -> None:
        super().__init__(f"Training stopped after {int(state.step)} steps.")
        self.state = state


class Trainer:
    """Trains a model on a dataset. All seeds and learning rates share one compilation.

    For a given seed, models that differ only in their activation get the same random numbers for
    their weights, data order, augmentation and dropout. Values that the model sows under the name
    ``losses`` are added to the objective.

    Args:
        model: A Linen module, or a function of ``rngs`` that builds an NNX module.
        dataset: It determines the task, and with it the loss and the metric.
        options: The hyperparameters. The ``options`` attribute has the resolved values.
        activation: An activation string, which replaces the model's own activations; or the
            ``Activation`` that the model was built with, for its training options.
        where: Selects the activations to replace, as in ``rewrite.find_activations``.
        loss_fn: Maps a batch's ``(outputs, targets)`` to a scalar, in place of the task's loss.
        metric_fn: Maps the whole test split's ``(outputs, targets)``, as NumPy arrays, to a scalar.
            Either function also receives ``inputs`` if it has such a parameter.
        higher_is_better: The direction of ``metric_fn``.
        devices: The devices over which each batch is sharded; all of them by default.
        train_kwargs: The call arguments and module fields that select training mode. By default,
            those named ``train``, ``training``, ``is_train``, ``is_training``, ``deterministic``
            or ``use_running_average`` are set for each mode.
        eval_kwargs: The same for evaluation mode. If either is given, only arguments with those
            names are inferred.
        stream: Whether batches are prefetched from the host, instead of keeping the dataset on
            every device. By default they are if it exceeds a quarter of a device's memory.
        steps_per_dispatch: The number of steps in one call of the compiled program, at most an
            epoch's. It affects only speed and rounding. By default it is up to 32 on an
            accelerator, and on a CPU for a small model without convolutions. Streaming uses 1.

    Raises:
        UserError: The model's modes cannot be inferred, or it does not suit the dataset.
    """

    def __init__(
        self,
        model: Any,
        dataset: Dataset,
        options: TrainingOptions | None = None,
        *,
        activation: Activation | str | None = None,
        where: Selector = None,
        loss_fn: Callable[..., Any] | None = None,
        metric_fn: Callable[..., Any] | None = None,
        higher_is_better: bool | None = None,
        devices: Sequence[Any] | None = None,
        train_kwargs: Mapping[str, Any] | None = None,
        eval_kwargs: Mapping[str, Any] | None = None,
        stream: bool | None = None,
        steps_per_dispatch: int | None = None,
    ) -> None:
        if not isinstance(activation, str | Activation | None):
            raise UserError(
                f"activation must be a string such as 'sin' or an Activation, got {activation!r}."
            )
        self.model = model
        self.dataset = dataset
        self.task = task = customize_task(dataset.task, loss_fn, metric_fn, higher_is_better)
        x = get_abstract_batch(dataset, get_trace_batch_size(dataset))
        adapter = create_adapter(model, x, train_kwargs, eval_kwargs)
        options = options or TrainingOptions()
        self.auto_options = choose_auto_options(options, adapter, dataset, devices, task)
        options = dataclasses.replace(options, **self.auto_options).resolve_defaults()
        self.options = options
        if isinstance(activation, str):
            activation = parse_replacement(activation)
            adapter = RewrittenAdapter(adapter, x, activation, where) if activation else adapter
        self.adapter = adapter
        self._calibrated = activation is not None and activation.calibrated
        self._forward_pass = ForwardPass.trace(adapter, dataset, task)
        self.sharding = sharding = DataParallelSharding(devices)
        self.is_streaming = should_stream(dataset, sharding, stream)
        if isinstance(dataset.train, IterableSplit):
            self.batch_size = len(dataset.train) // dataset.train.batch_count
        else:
            self.batch_size = min(int(options.batch_size), len(dataset.train))
        self.steps_per_epoch = len(dataset.train) // self.batch_size
        self.total_steps = self.steps_per_epoch * options.epochs
        self._validate_options()

        self.build_optimizer = functools.partial(
            build_optimizer,
            options.optimizer,
            step_count=self.total_steps,
            schedule=options.schedule,
            activation_lr_scale=activation.lr_scale if activation else 1.0,
        )
        steps = StepFunctions(
            *(adapter, task, self.build_optimizer, sharding, self.steps_per_epoch),
            augment=RECIPES[options.recipe],
            compute_penalty=activation.compute_penalty if activation else lambda params: 0.0,
            label_smoothing=options.label_smoothing,
            freeze_activations=activation is not None and not activation.lr_scale,
        )
        jit = functools.partial(jax.jit, out_shardings=sharding.replicated)
        self._init_state = jit(
            steps.init_state, static_argnums=4, compiler_options=sharding.run_once_options
        )
        steps_per_dispatch = resolve_steps_per_dispatch(
            steps_per_dispatch, steps, self._forward_pass, self.batch_size
        )
        self._evaluate_in_one_dispatch = steps_per_dispatch > 1
        arguments = steps, dataset.train, self.batch_size
        self.dispatcher = (
            StreamingDispatcher(*arguments, self._forward_pass.validate_examples)
            if self.is_streaming
            else ResidentDispatcher(*arguments, min(steps_per_dispatch, self.steps_per_epoch))
        )
        self.steps_per_dispatch = self.dispatcher.steps_per_dispatch
        self._predict = jit(lambda variables, scaling, x: adapter.predict(variables, scaling(x)))
        self.scaling = InputNormalization.fit(dataset.train.images, options.pixels)
        if not isinstance(options.optimizer, str):
            self._validate_optimizer()

    def fit(
        self,
        seed: int = 0,
        learning_rate: float | None = None,
        *,
        weight_decay: float | None = None,
        deadline: float = math.inf,
        on_epoch: EpochCallback | None = None,
        on_step: Callable[[int], object] = lambda step: None,
    ) -> Result:
        """Trains from initialization to the last epoch.

        Args:
            seed: Determines every random number.
            learning_rate: Overrides ``options.learning_rate``.
            weight_decay: Overrides ``options.weight_decay``. Each value is compiled separately.
            deadline: A value of ``time.monotonic()`` at which to stop.
            on_epoch: Called after each epoch with its ``EpochMetrics`` and a copy of the state.
            on_step: Called for each step with the step count so far; see ``epochs``.

        Raises:
            Diverged: The loss is no longer finite.
            Stopped: The deadline has passed.
        """
        return self.fit_from(
            self.start(seed, learning_rate, weight_decay),
            on_result=lambda result: call_epoch_callback(
                on_epoch, result.history[-1], result.state
            ),
            should_stop=lambda: time.monotonic() > deadline,
            on_step=on_step,
        )

    def predict(self, state: TrainState, inputs: Any) -> Any:
        """Returns the outputs in evaluation mode, for a batch like ``dataset.test.images``."""
        return self._predict(state.variables, state.scaling, inputs)

    def fit_from(
        self,
        state: TrainState,
        history: Sequence[EpochMetrics] = (),
        *,
        on_result: Callable[[Result], object] = lambda result: None,
        **callbacks: Any,
    ) -> Result:
        """Trains from ``state``, whose earlier metrics are ``history``, to the last epoch.

        ``on_result`` receives the result so far after each epoch. ``callbacks`` go to ``epochs``.
        """
        result = Result(state, list(history))
        for updated_state, metrics in self.epochs(state, **callbacks):
            result.history.append(metrics)
            result = result._replace(state=updated_state)
            on_result(result)
        return result

    def start(
        self, seed: int = 0, learning_rate: float | None = None, weight_decay: float | None = None
    ) -> TrainState:
        """Returns the initial state."""
        state = self._init_state(*self._get_init_arguments(seed, learning_rate, weight_decay))
        if not self._calibrated:
            return state
        # In training mode, because batch normalization has no running statistics yet.
        variables = self.adapter.calibrate(
            jax.device_get(state.variables), self.scaling(self.sample), jax.random.key(seed)
        )
        return state.replace(variables=self.sharding.replicate(broadcast_from_primary(variables)))

    def epochs(
        self,
        state: TrainState,
        *,
        should_stop: Callable[[], bool] = lambda: False,
        on_step: Callable[[int], object] = lambda step: None,
    ) -> Iterator[tuple[TrainState, EpochMetrics]]:
        """Trains from any step, and yields after each epoch.

        A yielded state is donated to the next step, so it is valid only until iteration resumes.
        ``should_stop`` is called before each step, and must return the same value in every
        process. ``on_step`` is called once a step is queued. The queue is dispatched when it has
        ``steps_per_dispatch`` steps, at the end of an epoch, and on a stop.
        """
        if (step := int(state.step)) >= self.total_steps:
            return
        with self.dispatcher.open_run(state, self.total_steps) as start_epoch:
            while step < self.total_steps:
                epoch = step // self.steps_per_epoch + 1
                dispatch = start_epoch(epoch)
                start_step, end_step = step, epoch * self.steps_per_epoch
                start_time = time.perf_counter()
                state, step = self._take_steps(state, end_step, dispatch, should_stop, on_step)
                if not state.finite:
                    raise Diverged(epoch)
                if step < end_step:
                    raise Stopped(state)
                seconds = time.perf_counter() - start_time
                test = self.evaluate(state.variables, state.scaling)
                if not math.isfinite(test.loss):
                    raise Diverged(epoch)
                if not math.isfinite(test.metric):
                    raise Diverged(epoch, f"metric_fn returned {test.metric}")
                train_loss = float(state.epoch_loss) / self.steps_per_epoch
                throughput = (step - start_step) * self.batch_size / seconds
                key = self.task.metric.key
                yield state, EpochMetrics(epoch, train_loss, *test, throughput, key)

    @functools.cached_property
    def abstract_state(self) -> TrainState:
        """The shapes, dtypes and shardings of a state."""
        return self._init_state.eval_shape(*self._get_init_arguments(0, None, None))

    @property
    def parameter_count(self) -> int:
        """Excludes the constant by which calibrated layers divide their breakpoints."""
        leaves = jax.tree.leaves_with_path(self.abstract_state.variables["params"])
        return sum(x.size for path, x in leaves if get_parameter_name(path) != BREAKPOINTS_DIVISOR)

    @functools.cached_property
    def sample(self) -> Any:
        """A fixed sample of the training examples, before normalization."""
        return self.dataset.get_sample(_SAMPLE_SIZE).images

    @functools.cached_property
    def evaluate(self) -> Evaluator:
        """Maps variables and a normalization to the loss and metric on the test split."""
        return Evaluator(
            self.adapter,
            self.task,
            self.dataset.test,
            int(self.options.batch_size),
            self.sharding,
            single_dispatch=self._evaluate_in_one_dispatch,
            stream=self.is_streaming,
            validate_examples=self._forward_pass.validate_examples,
        )

    def _validate_options(self) -> None:
        shapes = jax.tree.map(lambda x: x.shape[1:], self.dataset.train.images)
        if RECIPES[self.options.recipe] and getattr(self.dataset.train.images, "ndim", 0) != 4:
            raise UserError(
                f"The {self.options.recipe} recipe flips and crops images, but these examples have "
                f"shape {shapes}."
            )
        if self.options.label_smoothing and not self.task.supports_smoothing:
            raise UserError(
                "label_smoothing applies to the cross-entropy of a classification or sequence "
                f"task, and must otherwise be 0, got {self.options.label_smoothing}."
            )

    def _validate_optimizer(self) -> None:
        try:
            _ = self.abstract_state
        except (TypeError, ValueError, LookupError) as error:
            raise UserError(
                f"The optimizer raised {type(error).__name__}: {error}\nReplaced activations add "
                f"the entry {ACTIVATIONS_KEY!r} to params, so labels and masks must be functions."
            ) from error

    def _take_steps(
        self,
        state: TrainState,
        end_step: int,
        dispatch: Dispatch,
        should_stop: Callable[[], bool],
        on_step: Callable[[int], object],
    ) -> tuple[TrainState, int]:
        # Waiting for each dispatch keeps pending work from delaying a stop. Only single steps on
        # an accelerator are too short to amortize the wait.
        synchronize = self.sharding.on_cpu or self.steps_per_dispatch > 1
        step, queued_count = int(state.step), 0
        while step < end_step and not should_stop():
            step += 1
            queued_count = (queued_count + 1) % self.steps_per_dispatch
            if queued_count == 0:
                state = dispatch(state, step)
            on_step(step)
            if queued_count == 0 and synchronize and not state.finite:
                break
        return dispatch(state, step) if queued_count else state, step

    def _get_init_arguments(
        self, seed: int, learning_rate: float | None, weight_decay: float | None
    ) -> tuple[Any, ...]:
        if self.options.schedule and learning_rate is not None:
            raise UserError(
                f"A schedule sets the learning rate, got learning_rate={learning_rate}."
            )
        self.options.check_tunable(
            learning_rate=learning_rate is not None, weight_decay=weight_decay is not None
        )
        if learning_rate is None:
            learning_rate = self.options.peak_learning_rate
        if weight_decay is None:
            weight_decay = self.options.weight_decay
        # A named optimizer's learning rate is an input of the step. A function may need its value.
        is_named = isinstance(self.options.optimizer, str)
        factor = learning_rate if is_named and learning_rate is not None else 1
        arrays = np.uint32(seed), np.float32(factor), self.scaling, self.sample
        constants = OptimizerArguments(None if is_named else learning_rate, weight_decay)
        return *self.sharding.replicate(arrays), constants
