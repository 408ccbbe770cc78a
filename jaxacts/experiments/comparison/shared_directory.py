"""A study's directory as all processes of a job use it: each reads it, and the first writes."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rich.console import Console

from jaxacts.experiments.runtime.distributed import (
    is_primary_process,
    propagate_errors,
    run_on_primary,
)
from jaxacts.experiments.studies.results import RunResult
from jaxacts.experiments.studies.study import ActivationPlan, Study
from jaxacts.experiments.studies.study_directory import StudyDirectory
from jaxacts.experiments.studies.summary import Summary, summarize_study

type PlannedStudy = tuple[Study, list[ActivationPlan]]


@contextlib.contextmanager
def open_study(
    directory: StudyDirectory, load: Callable[[], PlannedStudy]
) -> Iterator[PlannedStudy]:
    """Locks the directory, and saves and yields the plan that ``load`` returns."""
    directory.check_shared()
    with contextlib.ExitStack() as stack:
        with propagate_errors():
            if is_primary_process():
                planned = stack.enter_context(directory.lock_and_load(load))
            else:
                planned = load()
        run_on_primary(lambda: directory.write_plan(planned[0]))
        yield planned


def save_result(directory: StudyDirectory, study: Study, run: RunResult) -> None:
    run_on_primary(lambda: directory.write_run(study.setup, run))
    study.runs[run.key] = run


def publish_study(directory: StudyDirectory, console: Console) -> Summary:
    """Writes the report, and returns the summary in every process."""
    from jaxacts.experiments import report  # Matplotlib is slow to import.

    with propagate_errors():
        summary = summarize_study(directory.read())
    run_on_primary(lambda: report.publish_report(summary, directory.path, console))
    return summary


def format_call(prefix: str, keywords: Mapping[str, Any]) -> str:
    """Returns the record of a Python call, for a study's list of commands."""
    arguments = "".join(f", {name}={value!r}" for name, value in keywords.items())
    return f"# In {Path(sys.argv[0]).name or 'Python'}: {prefix}{arguments})"
