"""Schedules a study's pending runs within a time budget, and saves each as it ends."""

import dataclasses
import signal
import time
from collections.abc import Callable

import jax
import numpy as np
from rich.console import Console

from jaxacts import linen
from jaxacts.experiments.comparison.duration import DurationEstimator, compute_reserved_seconds
from jaxacts.experiments.comparison.progress import ProgressDisplay
from jaxacts.experiments.comparison.run_checkpoint import RunCheckpoint
from jaxacts.experiments.comparison.run_results import (
    MeasureExtras,
    create_run_result,
    profile_layers,
)
from jaxacts.experiments.comparison.shared_directory import save_result
from jaxacts.experiments.comparison.training_task import TrainerCache
from jaxacts.experiments.console import format_count, make_progress
from jaxacts.experiments.runtime.distributed import find_processes, propagate_errors
from jaxacts.experiments.runtime.signals import Interrupted, capture_stop_signals
from jaxacts.experiments.studies.results import RunKey, RunResult
from jaxacts.experiments.studies.study import ActivationPlan, Study
from jaxacts.experiments.studies.study_directory import StudyDirectory
from jaxacts.experiments.training import Diverged, Result, Stopped
from jaxacts.experiments.training.callbacks import EpochCallback, call_epoch_callback


@dataclasses.dataclass
class Runner:
    """Trains one activation at a time, so that the devices hold a single copy of the dataset."""

    study: Study
    plans: list[ActivationPlan]
    directory: StudyDirectory
    trainers: TrainerCache
    measure_extras: MeasureExtras | None
    on_epoch: EpochCallback | None

    def __post_init__(self) -> None:
        self._epochs = self.study.setup.settings["epochs"]
        self._estimator = DurationEstimator()
        self._compiled: tuple[str, str] | None = None  # The activation and split in use.

    def run(self, console: Console, deadline: float) -> bool:
        """Returns whether all the runs finished. Raises ``Interrupted`` on a signal."""
        deadline -= compute_reserved_seconds(len(self.study.arms))
        pending = self.study.list_pending(*self.plans)
        console.print(
            f"{format_count(len(pending), 'run')} to train; {len(self.study.runs):,} saved."
        )
        # Rich's estimate of the remaining time would omit future compilations.
        with (
            capture_stop_signals() as request,
            make_progress(console, show_remaining=False) as progress,
        ):
            display = ProgressDisplay(progress, self._epochs, self.study.setup)

            def should_stop() -> bool:
                return bool(request) or time.monotonic() >= deadline

            while pending and not find_processes(should_stop()):
                checkpoint = RunCheckpoint(self.directory, pending[0])
                try:
                    run = self._train_next_run(pending, checkpoint, display, should_stop)
                except Stopped:
                    break
                save_result(self.directory, self.study, run)
                checkpoint.delete()
                pending = self.study.list_pending(*self.plans)
                display.log_result(run, len(pending), self._estimate_seconds(pending))
        remaining = f"{format_count(len(pending), 'run')} left. Run the same command to resume."
        if find_processes(bool(request)):
            raise Interrupted(f"Stopped with {remaining}", request.signal_number or signal.SIGTERM)
        if pending:
            hint = "" if self._compiled else " No step was taken, so raise --minutes."
            console.print(f"The --minutes budget is exhausted, with {remaining}{hint}")
        return not pending

    def _estimate_seconds(self, keys: list[RunKey], completed_epochs: int = 0) -> float:
        uncompiled = {(key.activation, key.split) for key in keys} - {self._compiled}
        epoch_count = len(keys) * self._epochs - completed_epochs
        return self._estimator.estimate_seconds(epoch_count, len(uncompiled))

    def _train_next_run(
        self,
        pending: list[RunKey],
        checkpoint: RunCheckpoint,
        display: ProgressDisplay,
        should_stop: Callable[[], bool],
    ) -> RunResult:
        key = pending[0]
        start_time = epoch_start_time = time.monotonic()
        if is_compiling := self._compiled != (key.activation, key.split):
            self.trainers.release(self._compiled)
            self._compiled = key.activation, key.split
            display.show_compilation()
        trainer = self.trainers.get(key.activation, key.split)
        state = trainer.start(key.seed, key.learning_rate, key.weight_decay)
        # A copy, because on a CPU the arrays would share the buffers that training donates.
        initial = jax.tree.map(np.array, state.variables) if self._needs_profiles(key) else None
        state, history = checkpoint.restore(Result(state, []))
        if step := int(state.step):
            display.log_resumption(key, step, trainer.total_steps)
        epoch_size = trainer.steps_per_epoch * trainer.batch_size
        start_time -= sum(epoch_size / metrics.images_per_second for metrics in history)

        def finish_epoch(result: Result) -> None:
            nonlocal epoch_start_time, is_compiling
            history.append(metrics := result.history[-1])
            seconds, epoch_start_time = time.monotonic() - epoch_start_time, time.monotonic()
            if is_compiling:
                training = epoch_size / metrics.images_per_second
                self._estimator.add_epoch(training, compile_seconds=max(0, seconds - training))
            else:
                self._estimator.add_epoch(seconds)
            is_compiling = False
            remaining_seconds = self._estimate_seconds(pending, metrics.epoch)
            display.show_epoch(metrics.epoch, len(pending), remaining_seconds)
            try:
                with propagate_errors():
                    call_epoch_callback(self.on_epoch, metrics, result.state, key)
            except BaseException:
                checkpoint.save(result)
                raise
            if metrics.epoch < self._epochs and find_processes(should_stop()):
                raise Stopped(result.state)
            if metrics.epoch < self._epochs and checkpoint.is_due():
                checkpoint.save(result)

        cause, is_single_process = None, jax.process_count() == 1
        try:
            state, _ = trainer.fit_from(
                *(state, history),
                on_result=finish_epoch,
                # Several processes can agree to stop only at the end of an epoch.
                should_stop=lambda: is_single_process and should_stop(),
            )
        except Stopped as stopped:
            checkpoint.save(Result(stopped.state, history))
            raise
        except Diverged as diverged:  # It leaves the history incomplete.
            cause = diverged.cause
        seconds = time.monotonic() - start_time
        run = create_run_result(key, trainer, history, seconds, self.trainers.task.weight_count)
        if run.diverged:
            return dataclasses.replace(run, error=cause)
        return dataclasses.replace(
            run,
            layers=profile_layers(trainer, state, initial) if initial else [],
            extras=self.measure_extras(trainer, state) if self.measure_extras else {},
        )

    def _needs_profiles(self, key: RunKey) -> bool:
        """Whether this is the first scored run of its activation and hyperparameters to finish."""
        activation = self.trainers.activations[key.activation]
        is_observable = activation is not None and isinstance(activation.layer, linen.Activation)
        seeds = self.study.get_plans(self.study.score)[key.activation].seeds
        runs = (self.study.runs.get(key._replace(seed=seed)) for seed in seeds)
        is_scored = key.split == self.study.score and key.seed in seeds
        return is_observable and is_scored and not any(run and run.layers for run in runs)
