"""The command-line interface. Each subcommand is a callable dataclass of its options."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from typing import Annotated

import tyro

from jaxacts.experiments.comparison import ComparisonConfig
from jaxacts.experiments.comparison.api import create_builtin_job, run_and_report
from jaxacts.experiments.comparison.duration import compute_deadline
from jaxacts.experiments.console import format_count, make_console
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.paper import ReproductionConfig, reproduce_paper
from jaxacts.experiments.runtime.distributed import is_primary_process
from jaxacts.experiments.runtime.orbax_logging import install_orbax_log_filter
from jaxacts.experiments.runtime.signals import Interrupted
from jaxacts.experiments.studies.merging import merge_studies
from jaxacts.experiments.studies.results import SplitName
from jaxacts.experiments.studies.study_directory import StudyDirectory
from jaxacts.experiments.studies.summary import summarize_study
from jaxacts.experiments.training import Experiment, RunSettings, TensorBoardLogger, prepare_process

Directory = Annotated[str, tyro.conf.arg(metavar="DIR")]
LogDirectory = Annotated[
    str | None, tyro.conf.arg(metavar="DIR", help="Log each epoch to this TensorBoard directory.")
]


def _create_logger(directory: str | None) -> TensorBoardLogger | None:
    return None if directory is None else TensorBoardLogger(directory)


@dataclasses.dataclass(frozen=True)
class Train:
    """Train a network. Run the same command again to resume."""

    settings: Annotated[RunSettings, tyro.conf.arg(name="")]
    out: Directory
    """The output directory: a local path or a gs:// path."""
    tensorboard: LogDirectory = None

    def __call__(self) -> None:
        from jaxacts.experiments.training import runs  # Orbax is slow to import.

        runs.train(self.settings, self.out, on_epoch=_create_logger(self.tensorboard))


@dataclasses.dataclass(frozen=True)
class Evaluate:
    """Compute the test loss and metric of a finished run."""

    directory: tyro.conf.Positional[Directory]
    """The output directory of the run."""
    data: str | None = None
    """The current path of the run's dataset, if it has moved."""

    def __call__(self) -> None:
        from jaxacts.experiments.training.runs import display, evaluate

        values, metric = evaluate(self.directory, self.data)
        console = make_console(quiet=not is_primary_process())
        console.print(display.describe_evaluation(*values, metric))


@dataclasses.dataclass(frozen=True)
class Compare:
    """Find which activation is best for a model. Run it again to resume or extend."""

    comparison: Annotated[ComparisonConfig, tyro.conf.arg(name="")]
    experiment: Annotated[Experiment, tyro.conf.arg(name="")]
    out: Directory
    """The output directory, for the results and the report."""
    minutes: float | None = None
    """Stop within this time, and report the finished runs."""
    tensorboard: LogDirectory = None

    def __call__(self) -> None:
        deadline = compute_deadline(self.minutes)
        job = create_builtin_job(self.experiment, self.comparison, self.out)
        job.on_epoch = _create_logger(self.tensorboard)
        run_and_report(job, deadline)


@dataclasses.dataclass(frozen=True)
class Report:
    """Rebuild a comparison's report from its saved results."""

    directory: tyro.conf.Positional[Directory]
    """The output directory of the comparison."""
    baseline: str | None = None
    """Compare the others with this activation."""
    score: SplitName | None = None
    """The split to report, if the directory has both. None is the one scored last."""

    def __call__(self) -> None:
        from jaxacts.experiments import report  # Matplotlib is slow to import.

        directory = StudyDirectory(self.directory)
        summary = summarize_study(directory.read(), baseline=self.baseline, score=self.score)
        report.publish_report(summary, directory.path, make_console())


@dataclasses.dataclass(frozen=True)
class Merge:
    """Join parts of a comparison that ran on different machines."""

    parts: Annotated[tyro.conf.Positional[tuple[str, ...]], tyro.conf.arg(metavar="DIR [DIR ...]")]
    """The output directories of the parts."""
    out: Directory
    """A new directory, or one of the parts."""

    def __call__(self) -> None:
        if duplicate_count := merge_studies(self.parts, self.out):
            duplicates = format_count(duplicate_count, "run")
            make_console().print(f"{duplicates} occurred twice: the first is kept.")
        Report(self.out)()


@dataclasses.dataclass(frozen=True)
class Reproduce(ReproductionConfig):
    """Reproduce the MReLU paper's tables and figures. Run it again to resume."""

    def __call__(self) -> None:
        reproduce_paper(self)


COMMANDS: dict[str, Callable[..., Callable[[], None]]] = {
    "train": Train,
    "evaluate": Evaluate,
    "compare": Compare,
    "report": Report,
    "merge": Merge,
    "reproduce": Reproduce,
}


def parse_command(arguments: Sequence[str]) -> Callable[[], None]:
    """Returns the subcommand that ``arguments`` specify, without running it."""
    return tyro.extras.subcommand_cli_from_dict(
        COMMANDS,
        prog="jaxacts",
        description="Train and compare networks with bipolar and learnable activations.",
        args=arguments,
    )


def run_command(arguments: Sequence[str]) -> int:
    """Runs a command line, and returns its exit status."""
    try:
        command = parse_command(arguments)
        # These use no devices, so they must not wait for the other hosts of a cluster.
        if not isinstance(command, Report | Merge):
            install_orbax_log_filter()
            prepare_process()
        command()
    except SystemExit as request:  # Tyro has printed the help or a usage error.
        return 1 if request.code else 0
    except Interrupted as interrupted:
        print(interrupted, file=sys.stderr)
        return 128 + interrupted.signal_number
    except (UserError, OSError) as error:
        print(f"error: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 1
    return 0
