"""Runs the comparisons behind the paper's tables and figures, and writes its page."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import jax
import tyro
from etils import epath
from rich.console import Console

from jaxacts._suggestions import format_suggestion
from jaxacts.experiments.comparison.api import create_builtin_job
from jaxacts.experiments.comparison.duration import compute_deadline, measure_run_seconds
from jaxacts.experiments.comparison.job import Job
from jaxacts.experiments.comparison.options import ComparisonConfig, Names
from jaxacts.experiments.console import format_count, format_duration, make_console
from jaxacts.experiments.data import Dataset
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.paper import features
from jaxacts.experiments.paper.presets import FEATURES, ITEMS, PRESETS, PUBLISHED, SCALES, ScaleName
from jaxacts.experiments.storage.output_directory import OutputDirectory
from jaxacts.experiments.studies.summary import summarize_study
from jaxacts.experiments.training import Experiment

# Subtracted from a time budget, for drawing the paper's figures.
_PAGE_SECONDS = 10.0


class ReproductionDirectory(OutputDirectory):
    metadata_name, format_name, kind = "reproduction.json", "jaxacts paper", "reproduction"


@dataclasses.dataclass(frozen=True)
class ReproductionConfig:
    """Which of the paper's tables and figures to reproduce, and at which scale."""

    items: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="ITEM ...")] = ()
    """Any of table3, table4 and figure1 to figure6. By default, all."""
    scale: ScaleName | None = None
    """None is full on a GPU or TPU, and reduced on a CPU. headline is MReLU against ReLU on
    CIFAR-10 at full width, and smoke is only a smoke test."""
    data: Annotated[str | None, tyro.conf.arg(metavar="DIR")] = None
    """A directory that holds cifar10 and cifar100. By default they are downloaded."""
    out: Annotated[str | None, tyro.conf.arg(metavar="DIR")] = None
    """The output directory. None is runs/paper-SCALE."""
    activations: Names = ()
    """Train only these columns of the tables."""
    seeds: int | None = None
    """Runs per activation. None is 5, or 3 at reduced and 2 at smoke."""
    first_seed: int = 0
    """The first seed, so that each machine can run its own range."""
    minutes: float | None = None
    """Stop within this time, and report the finished runs."""
    estimate: bool = False
    """Only print the estimated duration."""


def reproduce_paper(config: ReproductionConfig) -> None:
    from jaxacts.experiments.paper import page  # Matplotlib is slow to import.
    from jaxacts.experiments.report.page import write_report

    deadline, console = compute_deadline(config.minutes) - _PAGE_SECONDS, make_console()
    for item in config.items:
        if item not in ITEMS:
            raise UserError(f"Unknown item {item!r}. {format_suggestion(item, ITEMS)}")
    scale = config.scale or ("reduced" if jax.default_backend() == "cpu" else "full")
    items = config.items or SCALES[scale].items
    out = config.out or f"runs/paper-{scale}"
    directory = ReproductionDirectory(out)
    directory.validate_contents()
    # Every job is validated first, so that an error does not come after hours of training.
    jobs = [
        job for job in _create_jobs(config, items, scale, epath.Path(out)) if job.list_pending()
    ]
    if config.estimate or scale != "smoke":
        _print_estimate(jobs, console)
    if config.estimate:
        return
    directory.write_metadata({})
    for job in jobs:
        is_finished = job.run(console, deadline)
        write_report(summarize_study(job.directory.read()), job.directory.path)
        if not is_finished:
            break
    page.publish_page(directory.path, items, scale, console)


def _create_jobs(
    config: ReproductionConfig, items: Sequence[str], scale_name: ScaleName, out: epath.Path
) -> Iterator[Job]:
    scale, datasets = SCALES[scale_name], dict[str, Dataset]()

    def load_data_once(experiment: Experiment) -> Dataset:
        if experiment.data not in datasets:
            datasets[experiment.data] = experiment.load_data()
        return datasets[experiment.data]

    for name in dict.fromkeys(name for item in items for name in ITEMS[item].presets):
        preset = PRESETS[name]
        if preset.data not in scale.datasets:
            continue
        data = preset.data if config.data is None else str(Path(config.data) / preset.data)
        if config.data is not None and data == preset.data:
            data = f"./{data}"  # The bare name would be downloaded.
        width = scale.widths[preset.model]
        settings = {**scale.settings, **scale.settings_by_model.get(preset.model, {})}
        experiment = Experiment(
            model=preset.model, data=data, width=width, recipe="paper", **settings
        )
        activations = (
            (config.activations or scale.activations) if name in PUBLISHED else preset.activations
        )
        seeds = scale.seeds if config.seeds is None else config.seeds
        comparison = ComparisonConfig(
            activations=activations,
            baseline=preset.activations[0] if preset.activations[0] in activations else None,
            seeds=1 if name == FEATURES else seeds,
            first_seed=config.first_seed,
        )
        job = create_builtin_job(experiment, comparison, out / name, load_data_once)
        study_config = dataclasses.replace(job.task.config, scale=scale_name)
        yield dataclasses.replace(
            job,
            task=dataclasses.replace(job.task, config=study_config),
            measure_extras=features.measure_features if name == FEATURES else None,
        )


def _print_estimate(jobs: Sequence[Job], console: Console) -> None:
    """Times a few steps of each network, and prints the duration of the missing runs."""
    if jobs:
        console.print("Timing a few steps of each network, to estimate the total.")
    timings: dict[str, tuple[float, float]] = {}
    total = 0.0
    for job in jobs:
        pending, model = job.list_pending(), job.task.config.settings["model"]
        if model not in timings:
            trainer = job.task.create_trainer(job.activations[pending[0].activation], "test")
            timings[model] = measure_run_seconds(trainer)
        compile_seconds, run_seconds = timings[model]
        activation_count = len({key.activation for key in pending})
        seconds = len(pending) * run_seconds + activation_count * compile_seconds
        total += seconds
        runs = format_count(len(pending), "run")
        console.print(f"  {job.directory.path.name}: {runs}, {format_duration(seconds)}")
    console.print(
        f"In total, about {format_duration(total)}." if jobs else "Nothing is left to train."
    )
