"""Displays the progress of a comparison: a bar in a terminal, and lines in a log."""

import time

from rich.progress import Progress

from jaxacts.experiments.console import format_duration
from jaxacts.experiments.studies.config import StudyConfig
from jaxacts.experiments.studies.results import RunKey, RunResult

# Without a bar, the minimum time between two lines about a run in progress.
_LOG_PERIOD_SECONDS = 60


def describe_result(
    run: RunResult, config: StudyConfig, index: int, total: int, remaining_seconds: float
) -> str:
    if run.diverged:
        outcome = f"FAILED: {run.error}" if run.error else f"DIVERGED in epoch {run.diverged_in}"
    else:
        name = config.format_split_prefix(run.split) + config.metric.name
        outcome = f"{name} {config.metric.format_value(run.metric[-1])}"
    parts = run.activation, f"seed {run.seed}", run.key.hyperparameters.describe()
    remaining = f"; about {format_duration(remaining_seconds)} left" if remaining_seconds else ""
    return (
        f"[{index:{len(str(total))}}/{total}] {', '.join(filter(None, parts))}: {outcome} "
        f"({format_duration(run.seconds)}{remaining})"
    )


class ProgressDisplay:
    """``pending_count`` always includes the run in progress, if there is one."""

    def __init__(self, progress: Progress, epochs: int, config: StudyConfig) -> None:
        self._progress, self._epochs, self._config = progress, epochs, config
        self._bar = progress.add_task("Compiling", total=None)
        self._last_log_time = time.monotonic()
        self.completed_count = 0

    def show_compilation(self) -> None:
        self._progress.update(self._bar, description=f"Compiling run {self.completed_count + 1}")

    def show_epoch(self, epoch: int, pending_count: int, remaining_seconds: float) -> None:
        total, remaining = self.completed_count + pending_count, format_duration(remaining_seconds)
        self._progress.update(
            self._bar,
            description=f"Run {self.completed_count + 1} of {total}, about {remaining} left",
            total=total * self._epochs,
            completed=self.completed_count * self._epochs + epoch,
        )
        if self._progress.disable and time.monotonic() > self._last_log_time + _LOG_PERIOD_SECONDS:
            self._log_line(f"  epoch {epoch} of {self._epochs}; about {remaining} left in total")

    def log_result(self, run: RunResult, pending_count: int, remaining_seconds: float) -> None:
        self.completed_count += 1
        total = self.completed_count + pending_count
        self._log_line(
            describe_result(run, self._config, self.completed_count, total, remaining_seconds)
        )

    def log_resumption(self, key: RunKey, step: int, total_steps: int) -> None:
        self._log_line(
            f"Resuming {key.activation}, seed {key.seed}, at step {step:,} of {total_steps:,}."
        )

    def _log_line(self, line: str) -> None:
        self._progress.console.print(line)
        self._last_log_time = time.monotonic()
