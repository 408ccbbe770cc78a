"""The tables of the page and the terminal."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from jaxacts.experiments.console import format_count
from jaxacts.experiments.report.formatting import (
    MISSING,
    MetricFormat,
    format_additional_seeds,
    format_failure_verb,
)
from jaxacts.experiments.studies.confidence_intervals import PairedDifference
from jaxacts.experiments.studies.results import Hyperparameters, RunResult
from jaxacts.experiments.studies.study import Study
from jaxacts.experiments.studies.summary import Row, Summary

EQUAL_TIME_NOTE = (
    "The slower of each pair is read at the time when the faster ends. Its learning-rate schedule "
    "is cut short, so this is pessimistic for it."
)

_LOG_WIDTH = 200


class RowCells(NamedTuple):
    """The formatted cells of a row of the main table."""

    activation: str
    metric: str
    difference: str
    interval: str
    outcome: str
    additional_seeds: str
    seeds: str
    learning_rate: str
    weight_decay: str
    parameters: str
    time: str


class Column(NamedTuple):
    """A column of the main table. ``field`` is its name in ``RowCells``."""

    field: str
    heading: str
    short_heading: str


class Grid(NamedTuple):
    """A table whose first column has the names of activations or sites."""

    headings: list[str]
    rows: list[list[str]]


class TuningRow(NamedTuple):
    """One weight decay of an activation. A cell has its text and whether it was selected."""

    activation: str
    weight_decay: float | None
    cells: list[tuple[str, bool]]


def get_time_unit(summary: Summary) -> Literal["step", "epoch", "run"]:
    """Returns the smallest unit of training whose duration is known for every activation."""
    if not summary.study.setup.has_custom_loop:
        return "step"
    return "epoch" if all(row.step_seconds for row in summary.rows if row.seconds) else "run"


def format_cells(summary: Summary, row: Row) -> RowCells:
    numbers, planned = MetricFormat.from_summary(summary), len(row.plan.seeds)
    outcome = _format_outcome(row.versus_baseline)
    if row.diverged:
        outcome = f"{row.diverged} of {len(row.runs)} {format_failure_verb(row.runs)}"
    elif row is summary.baseline:
        outcome = "baseline"
    return RowCells(
        row.activation,
        numbers.format_mean_and_std(row.finished) + ("*" if row.diverged and row.finished else ""),
        numbers.format_difference(row.versus_baseline),
        numbers.format_interval(row.versus_baseline),
        outcome,
        format_additional_seeds(row.versus_baseline),
        f"{planned}" if len(row.runs) == planned else f"{len(row.runs)} of {planned}",
        format_optional(row.learning_rate),
        format_optional(row.weight_decay),
        format_optional(row.activation_parameters, ","),
        _format_time(summary, row),
    )


def format_optional(value: float | None, spec: str = "g") -> str:
    return MISSING if value is None else format(value, spec)


def list_columns(summary: Summary, rows: Sequence[RowCells]) -> list[Column]:
    """Returns the columns of the main table that have a value."""
    numbers, unit = MetricFormat.from_summary(summary), get_time_unit(summary)
    short_label = "%" if numbers.metric.is_fraction else numbers.label
    columns = [
        Column("activation", "Activation", "activation"),
        Column(
            "metric",
            f"{summary.split_prefix.capitalize()}{numbers.label}",
            f"{summary.split_prefix}{short_label}",
        ),
        Column("difference", f"Difference{numbers.difference_suffix}", "diff."),
        Column("interval", "95% confidence interval", "95% CI"),
        Column("outcome", "Result", "result"),
        Column("seeds", "Seeds", "seeds"),
        Column("additional_seeds", "More seeds needed", "+seeds"),
        Column("learning_rate", "Learning rate", "lr"),
        Column("weight_decay", "Weight decay", "wd"),
        Column("parameters", "Parameters added", "+params"),
        Column("time", f"Time per {unit}", f"per {unit}"),
    ]
    return [c for c in columns if any(getattr(row, c.field) != MISSING for row in rows)]


def format_equal_time_table(summary: Summary) -> Grid:
    """Returns a row for each activation that has a difference from the baseline."""
    numbers = MetricFormat.from_summary(summary)

    def format_row(row: Row) -> list[str]:
        paired, outcome = row.at_equal_time, _format_outcome(row.at_equal_time)
        if not paired.values:
            is_timed = row.seconds and summary.baseline.seconds
            outcome = "too few epochs" if is_timed else "different hardware"
        return [
            *(row.activation, numbers.format_difference(row.versus_baseline)),
            *(numbers.format_difference(paired), numbers.format_interval(paired), outcome),
        ]

    final = "at the end" if summary.study.setup.has_custom_loop else "equal steps"
    return Grid(
        ["activation", final, "equal time", "95% CI", "result"],
        [format_row(row) for row in summary.rows if row.differences and row.step_seconds],
    )


def format_learning_table(summary: Summary) -> Grid:
    """Returns a row for each activation that has a frozen control."""
    numbers = MetricFormat.from_summary(summary)
    return Grid(
        ["activation", "learned", "frozen", "difference", "95% CI", "result", "more seeds needed"],
        [
            [
                row.activation,
                *(format_cells(summary, item).metric for item in (row, summary[row.control])),
                *(numbers.format_difference(paired), numbers.format_interval(paired)),
                *(_format_outcome(paired), format_additional_seeds(paired)),
            ]
            for row in summary.rows
            if row.control and (paired := row.versus_control)
        ],
    )


def format_tuning_table(summary: Summary) -> tuple[list[float | None], list[TuningRow]]:
    """Returns the tuned learning rates, and the validation metric at each."""
    numbers = MetricFormat.from_summary(summary)

    def format_cell(runs: list[RunResult]) -> str:
        if diverged := sum(run.diverged for run in runs):
            return f"{diverged} of {format_count(len(runs), 'run')} {format_failure_verb(runs)}"
        return numbers.format_mean_and_std(runs)

    tuned = [(row, summary.study.get_tuning_runs(row.plan)) for row in summary.rows]
    rates = sorted({c.learning_rate for _, runs in tuned for c in runs}, key=lambda x: x or 0)
    rows = []
    for row, runs in tuned:
        for weight_decay in dict.fromkeys(candidate.weight_decay for candidate in runs):
            candidates = [Hyperparameters(rate, weight_decay) for rate in rates]
            cells = [(format_cell(runs.get(c, [])), c == row.hyperparameters) for c in candidates]
            rows.append(TuningRow(row.activation, weight_decay, cells))
    return rates, rows


def format_site_table(study: Study) -> Grid:
    rows = [[site.name, site.input, str(site.call_count), site.source] for site in study.sites]
    return Grid(["site", "input", "calls", "source"], rows)


def print_summary(summary: Summary, console: Console) -> None:
    rows = [format_cells(summary, row) for row in summary.rows]
    # These columns are omitted if constant, to fit a narrow terminal.
    columns = [
        column
        for column in list_columns(summary, rows)
        if column.field not in ("seeds", "learning_rate", "weight_decay")
        or len({getattr(row, column.field) for row in rows}) > 1
    ]
    print_table(
        [column.short_heading for column in columns],
        [[getattr(row, column.field) for column in columns] for row in rows],
        console,
    )
    equal_time = format_equal_time_table(summary)
    if equal_time.rows and not any(row.at_equal_time.values for row in summary.rows):
        console.print("The difference at equal training time needs more epochs, on one machine.\n")
    elif equal_time.rows:
        console.print(f"At equal training time. {EQUAL_TIME_NOTE}")
        print_table(*equal_time, console)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], console: Console) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=0)
    for index, heading in enumerate(headings):
        table.add_column(Text(heading), justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(Text, row))
    # A log file has no terminal width.
    options = console.options if console.is_terminal else console.options.update_width(_LOG_WIDTH)
    for line in console.render_lines(table, options, pad=False):
        text = Text.assemble(*((part.text, part.style or "") for part in line))
        text.rstrip()
        console.print(text)


def _format_outcome(paired: PairedDifference) -> str:
    return MISSING if paired.outcome == "untested" else paired.outcome


def _format_time(summary: Summary, row: Row) -> str:
    is_per_run = get_time_unit(summary) == "run"
    seconds, reference = (
        r.seconds if is_per_run else r.step_seconds for r in (row, summary.baseline)
    )
    if not seconds:
        return MISSING
    ratio = f" ({seconds / reference:.2f}×)" if reference else ""
    if seconds >= 1:
        return f"{seconds:,.2f} s{ratio}"
    return f"{1000 * seconds:.{1 if seconds > 0.01 else 2}f} ms{ratio}"
