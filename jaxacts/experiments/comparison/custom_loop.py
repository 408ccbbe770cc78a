"""Compares activations in a user's own training loop."""

import dataclasses
import json
import math
import os
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxacts.experiments.comparison.activations import check_name
from jaxacts.experiments.comparison.metric_reader import (
    UNNAMED,
    InvalidResult,
    MetricReader,
    convert_scalar,
)
from jaxacts.experiments.comparison.options import ComparisonConfig
from jaxacts.experiments.comparison.planner import add_plans
from jaxacts.experiments.comparison.progress import describe_result
from jaxacts.experiments.comparison.shared_directory import (
    PlannedStudy,
    format_call,
    open_study,
    publish_study,
    save_result,
)
from jaxacts.experiments.console import format_count, make_console
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.runtime.distributed import (
    find_processes,
    is_primary_process,
    run_on_primary,
)
from jaxacts.experiments.runtime.environment import describe_environment
from jaxacts.experiments.studies.config import StudyConfig
from jaxacts.experiments.studies.results import METRIC_DIGITS, RunKey, RunResult, round_significant
from jaxacts.experiments.studies.study import Study
from jaxacts.experiments.studies.study_directory import StudyDirectory
from jaxacts.experiments.studies.summary import Summary
from jaxacts.experiments.tasks import Metric
from jaxacts.experiments.training.stored_settings import get_defaults_version

type TrainFunction = Callable[[str, int], Any]

_MAX_ERROR_LENGTH = 300


def compare_runs(
    train_fn: TrainFunction,
    out: str | os.PathLike[str],
    *,
    activations: Sequence[str],
    seeds: int = 5,
    higher_is_better: bool | None = None,
    metric: str | None = None,
    first_seed: int = 0,
    baseline: str | None = None,
    name: str = "train_fn",
    settings: Mapping[str, Any] | None = None,
    note: str = "",
    quiet: bool = False,
) -> Summary:
    """Calls ``train_fn`` for each activation and seed, saves the results, and writes the report.

    Call it again to resume or extend. A run that raises or is not finite is recorded as a
    failure. One that raised is tried again by the next call. On several hosts, every process calls
    ``train_fn``, and the first one's results are saved.

    Args:
        train_fn: Takes an item of ``activations`` and a seed. It returns the final metric, or
            yields a dict of metrics per epoch. A ``"train_loss"`` entry is plotted too.
        out: A new or empty directory, or that of this same comparison.
        activations: Any names. ``"X:lr_scale=0"`` is reported as the frozen control of ``"X"``.
        seeds: Runs per activation.
        higher_is_better: The metric's direction. It may be omitted, as False, for a loss or an
            unnamed number.
        metric: The key to compare, if the dicts have several that could be it.
        first_seed: The first seed, so that each machine can run its own range.
        baseline: The reference activation. By default, it is "original" or the first one.
        name: The model's name in the report.
        settings: JSON values that identify the experiment. Edits to ``train_fn`` are not
            detected, but a directory with other settings is rejected.
        note: A remark for the report.
        quiet: Whether to print nothing.

    Raises:
        UserError: An argument or the type of a result is invalid, or ``out`` holds something else.
    """
    comparison = ComparisonConfig(
        activations=activations,  # type: ignore[arg-type]
        seeds=seeds,
        first_seed=first_seed,
        baseline=baseline,
        note=note,
    )
    for text in name, *activations:
        check_name(text)
    if len(set(activations)) < len(activations):
        raise UserError(f"A name is duplicated in activations={activations!r}.")
    try:
        stored = json.loads(json.dumps({**(settings or {}), "model": name}, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise UserError(f"settings must contain JSON values: {error}.") from error
    directory = StudyDirectory(out)
    console = make_console(quiet=quiet or not is_primary_process())
    keywords = {"activations": list(activations), "seeds": seeds, "first_seed": first_seed}
    command = format_call("compare_runs(train_fn, out", keywords)
    requested = Metric(metric or UNNAMED, UNNAMED, bool(higher_is_better))

    def load_and_plan() -> PlannedStudy:
        config = StudyConfig(stored, "", "", {}, "", note, get_defaults_version(), metric=requested)
        study = Study(config, activations[0], "test")
        if directory.validate_contents():
            study = directory.read()
            config = _reconcile_metric(study, config, metric, higher_is_better)
            directory.reject_differences(study.setup.describe_differences(config))
            study.setup = dataclasses.replace(study.setup, note=note or study.setup.note)
        study.commands = list(dict.fromkeys([*study.commands, command]))
        return study, add_plans(
            study, comparison, activations, None, is_default_learning_rate=False
        )

    with open_study(directory, load_and_plan) as (study, plans):
        study.runs = {key: run for key, run in study.runs.items() if not run.extras.get("raised")}
        # By seed, so that an interrupted comparison has pairs, and machine load affects all alike.
        pending = sorted(study.list_pending(*plans), key=lambda key: key.seed)
        console.print(f"{format_count(len(pending), 'run')} to train; {len(study.runs):,} saved.")
        start_time = time.monotonic()
        for index, key in enumerate(pending, 1):
            has_values = any(run.metric for run in study.runs.values())
            reader = MetricReader(study.setup.metric, has_values or higher_is_better is not None)
            run = _execute_run(train_fn, key, reader)
            if reader.metric != study.setup.metric:
                study.setup = dataclasses.replace(study.setup, metric=reader.metric)
                run_on_primary(lambda: directory.write_plan(study))
            save_result(directory, study, run)
            remaining = (time.monotonic() - start_time) / index * (len(pending) - index)
            console.print(describe_result(run, study.setup, index, len(pending), remaining))
    return publish_study(directory, console)


def _reconcile_metric(
    study: Study, config: StudyConfig, name: str | None, higher_is_better: bool | None
) -> StudyConfig:
    """The saved metric applies where the call leaves it open, unless no run has a value yet."""
    if study.setup.has_custom_loop and not any(run.metric for run in study.runs.values()):
        study.setup = dataclasses.replace(study.setup, metric=config.metric)
    saved = study.setup.metric
    direction = saved.higher_is_better if higher_is_better is None else higher_is_better
    return dataclasses.replace(config, metric=Metric(name or saved.name, UNNAMED, direction))


def _iterate_results(train_fn: TrainFunction, key: RunKey) -> Iterable[Any]:
    result = train_fn(key.activation, key.seed)
    return result if isinstance(result, Iterator | list) else [result]


def _execute_run(train_fn: TrainFunction, key: RunKey, reader: MetricReader) -> RunResult:
    values, train_losses, times = list[float](), list[float](), [time.monotonic()]
    error, has_raised = None, False
    results: Iterable[Any] = ()
    try:
        for result in (results := _iterate_results(train_fn, key)):
            value = reader.read(result)
            times.append(time.monotonic())
            # The loop continues, because other processes may be waiting for this one.
            if not math.isfinite(value):
                error = error or f"{reader.metric.name} is {value} in epoch {len(values) + 1}"
            elif not error:
                values.append(value)
                if isinstance(result, Mapping) and "train_loss" in result:
                    train_losses.append(convert_scalar(result["train_loss"]))
        if len(times) == 1:
            raise InvalidResult("train_fn yielded no metrics; expected a dict per epoch.")
    except InvalidResult:
        raise
    except Exception as exception:
        frame = traceback.extract_tb(exception.__traceback__)[-1]
        location = f"{Path(frame.filename).name}:{frame.lineno}"
        error, has_raised = f"{type(exception).__name__} at {location}: {exception}", True
    if (failed_indices := find_processes(has_raised)) and not has_raised:
        error, has_raised = f"train_fn raised in process {failed_indices[0]}", True
    has_train_losses = len(train_losses) == len(values) and np.isfinite(train_losses).all()
    # The epochs of a list were not timed separately.
    is_timed = isinstance(results, Iterator) and len(times) > 2
    return RunResult(
        **key._asdict(),
        train_loss=round_significant(train_losses) if has_train_losses else [],
        loss=[],
        metric=round_significant(values, METRIC_DIGITS),
        diverged_in=len(values) + 1 if error else None,
        step_seconds=round_significant(np.diff(times).min()) if is_timed else None,
        seconds=round_significant(time.monotonic() - times[0]),
        weights=None,
        activation_parameters=None,
        environment=describe_environment(),
        extras={"raised": True} if has_raised else {},
        error=error
        and "".join(filter(str.isprintable, " ".join(error.split())))[:_MAX_ERROR_LENGTH],
    )
