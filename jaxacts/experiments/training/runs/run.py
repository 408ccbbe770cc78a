"""Training with checkpoints in an output directory, resumed from the latest checkpoint."""

import contextlib
import dataclasses
import os
import signal

import jax
from rich.console import Console

from jaxacts.experiments.console import make_console, make_progress
from jaxacts.experiments.runtime.distributed import (
    find_processes,
    is_primary_process,
    propagate_errors,
    run_on_primary,
)
from jaxacts.experiments.runtime.signals import Interrupted, capture_stop_signals
from jaxacts.experiments.training.callbacks import EpochCallback, call_epoch_callback
from jaxacts.experiments.training.epoch_metrics import EpochMetrics
from jaxacts.experiments.training.options import RunSettings
from jaxacts.experiments.training.runs import display
from jaxacts.experiments.training.runs.checkpoints import Checkpoints
from jaxacts.experiments.training.runs.run_directory import RunDirectory, RunMetadata
from jaxacts.experiments.training.steps import TrainState
from jaxacts.experiments.training.trainer import Diverged, Result, Stopped, Trainer


def train(
    settings: RunSettings,
    out: str | os.PathLike[str],
    *,
    on_epoch: EpochCallback | None = None,
    quiet: bool = False,
) -> Result:
    """Trains a built-in network, with a checkpoint after each epoch. Call it again to resume.

    Args:
        settings: The model, dataset, activation and hyperparameters.
        out: The output directory, local or ``gs://``. It must be new, empty or contain this run.
        on_epoch: As for ``Trainer.fit``. It is called once the epoch's checkpoint is saved.
        quiet: Whether to suppress console output.

    Raises:
        UserError: An option is invalid, ``out`` is unusable, or a checkpoint operation failed.
        Diverged: The loss is not finite. Earlier checkpoints are kept.
        Interrupted: SIGINT or SIGTERM was received, and the current state was saved.
    """
    directory, requested_settings = RunDirectory(out), settings
    directory.check_shared()
    with propagate_errors():
        settings = directory.apply_stored_settings(requested_settings)
        activation = settings.parse_activation(settings.activation)
        dataset = settings.load_data()
    model = settings.build_model(activation, dataset.num_classes)
    trainer = Trainer(model, dataset, settings, activation=activation)
    settings = dataclasses.replace(settings, **trainer.auto_options)
    metadata = RunMetadata.create(settings, dataset, trainer.auto_options)
    console = make_console(quiet=quiet or not is_primary_process())

    with contextlib.ExitStack() as stack:
        run_on_primary(lambda: stack.enter_context(directory.lock_for_run(metadata)))
        checkpoints = stack.enter_context(contextlib.closing(Checkpoints(directory.checkpoints)))
        history = checkpoints.restore_history()
        run_on_primary(lambda: directory.write_metrics(history))
        console.print(display.describe_run(settings, trainer))
        if line := requested_settings.describe_resolved(settings):
            console.print(line)
        if checkpoints.latest_step is None:
            state = trainer.start(settings.seed)
        else:
            state = checkpoints.restore_state(trainer.abstract_state)
            console.print(f"Found {len(history)} of {settings.epochs} epochs done.")
        if len(history) < settings.epochs:
            run_on_primary(lambda: directory.add_start(metadata))
            state, history = _train_remaining_epochs(
                trainer, state, history, directory, checkpoints, console, on_epoch
            )

    for line in display.describe_activations(activation, state.variables):
        console.print(line)
    metric = trainer.task.metric
    value = metric.format_value(history[-1].test_metric)
    console.print(f"Test {metric.name} {value}. Output directory: {directory.path}")
    return Result(state, history)


def _train_remaining_epochs(
    trainer: Trainer,
    state: TrainState,
    history: list[EpochMetrics],
    directory: RunDirectory,
    checkpoints: Checkpoints,
    console: Console,
    on_epoch: EpochCallback | None,
) -> Result:
    is_single_process = jax.process_count() == 1

    def save_checkpoint(state: TrainState) -> None:
        run_on_primary(directory.check_lock)
        checkpoints.save(state, history)

    def finish_epoch(result: Result) -> None:
        nonlocal history
        history = result.history
        save_checkpoint(result.state)
        run_on_primary(lambda: directory.write_metrics(history))
        console.print(display.describe_epoch(history[-1], trainer))
        with propagate_errors():
            call_epoch_callback(on_epoch, history[-1], result.state)
        # Also after the last epoch, or a script would continue with its next run.
        if find_processes(bool(stop_request)):
            raise Stopped(result.state)

    with capture_stop_signals() as stop_request, make_progress(console) as progress:
        bar = progress.add_task("Training", total=trainer.total_steps, completed=int(state.step))
        try:
            return trainer.fit_from(
                state,
                history,
                on_result=finish_epoch,
                on_step=lambda step: progress.update(bar, completed=step),
                # All processes must stop at the same step, and a collective in every step would
                # stall the devices, so a multi-process job stops only at the end of an epoch.
                should_stop=lambda: is_single_process and bool(stop_request),
            )
        except Stopped as stopped:
            step = int(stopped.state.step)
            if step > (checkpoints.latest_step or 0):
                save_checkpoint(stopped.state)
            raise Interrupted(
                f"Stopped at step {step:,} of {trainer.total_steps:,}. "
                "Run the same command again to resume.",
                stop_request.signal_number or signal.SIGTERM,
            ) from None
        except Diverged as diverged:
            if checkpoints.latest_step is not None:
                checkpoint_path = directory.checkpoints / str(checkpoints.latest_step)
                diverged.add_note(f"The last finite checkpoint is {checkpoint_path}")
            raise
