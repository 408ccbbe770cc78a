"""The CSV and LaTeX files. CSV has unrounded values, and fractions from 0 to 1."""

import csv
import io
import re
import statistics
from collections.abc import Iterable, Sequence

from jaxacts.experiments.report.formatting import MISSING, MetricFormat
from jaxacts.experiments.report.tables import format_cells
from jaxacts.experiments.studies.confidence_intervals import PairedDifference
from jaxacts.experiments.studies.results import RunResult
from jaxacts.experiments.studies.summary import Row, Summary

_FORMULA_PREFIXES = ("=", "+", "-", "@")
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    # At the start of a row, these would be arguments of the preceding line break or rule.
    | {character: f"{{{character}}}" for character in "[*"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "'": r"\textquotesingle{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
        "−": "$-$",
        "×": r"$\times$",
        MISSING: r"\textendash{}",
    }
)


def format_runs_csv(summary: Summary) -> str:
    """Returns a row per saved run. ``in_table`` marks those that the report's table uses."""
    setup = summary.study.setup
    in_table = {run.key for row in summary.rows for run in row.runs}
    order = {row.activation: index for index, row in enumerate(summary.rows)}

    def compute_sort_key(run: RunResult) -> tuple[object, ...]:
        return order.get(run.activation, -1), *(0 if part is None else part for part in run.key)

    def get_metric(run: RunResult, split: str) -> float | None:
        return run.metric[-1] if run.split == split and not run.diverged else None

    columns = (
        *("activation", "seed", f"test_{setup.metric.key}", f"validation_{setup.metric.key}"),
        *("status", "learning_rate", "in_table", "epochs", "train_loss", "activation_parameters"),
        *("step_seconds", "model", "data", "scale", "note", "hardware", "weight_decay", "error"),
    )
    rows = (
        [
            *(run.activation, run.seed, get_metric(run, "test"), get_metric(run, "validation")),
            *(run.status, run.learning_rate, run.key in in_table, len(run.metric)),
            run.train_loss[-1] if run.train_loss and not run.diverged else None,
            *(run.activation_parameters, run.step_seconds),
            *(setup.settings["model"], setup.data, setup.scale, setup.note, run.hardware),
            *(_get_weight_decay(summary, run.weight_decay), run.error),
        ]
        for run in sorted(summary.study.runs.values(), key=compute_sort_key)
    )
    return format_csv([columns, *rows])


def format_summary_csv(summary: Summary) -> str:
    """Returns a row per activation."""
    metric = summary.study.setup.metric

    def get_fields(row: Row) -> dict[str, object]:
        return {
            "activation": row.activation,
            "baseline": summary.baseline.activation,
            "metric": f"{summary.score}_{metric.key}",
            "metric_name": metric.name,
            "higher_is_better": metric.higher_is_better,
            "mean": row.metric,
            "std": statistics.stdev(row.metrics) if len(row.metrics) > 1 else None,
            "seeds": len(row.runs),
            "diverged": row.diverged,
            **_get_difference_fields("", row.versus_baseline),
            "outcome": "baseline" if row is summary.baseline and not row.diverged else row.outcome,
            **_get_difference_fields("equal_time_", row.at_equal_time),
            "control": row.control,
            **_get_difference_fields("control_", row.versus_control),
            "learning_rate": row.learning_rate,
            "weight_decay": _get_weight_decay(summary, row.weight_decay),
            "activation_parameters": row.activation_parameters,
            "step_seconds": row.step_seconds,
            "seconds": row.seconds,
        }

    rows = [get_fields(row) for row in summary.rows]
    return format_csv([list(rows[0]), *(list(row.values()) for row in rows)])


def format_summary_latex(summary: Summary) -> str:
    """Returns a ``tabular`` environment for the booktabs package, without its empty columns."""
    numbers, rows = MetricFormat.from_summary(summary), summary.rows
    cells = [format_cells(summary, row) for row in rows]
    columns = [
        ["Activation", *(cell.activation for cell in cells)],
        [f"{summary.split_prefix.capitalize()}{numbers.label}", *(cell.metric for cell in cells)],
        ["Seeds", *(cell.seeds for cell in cells)],
        ["Result", *(cell.outcome for cell in cells)],
    ]
    for heading, differences in (
        ("Difference", [row.versus_baseline for row in rows]),
        ("At equal time", [r.at_equal_time if r.at_equal_time.is_reliable else None for r in rows]),
        ("From frozen", [row.versus_control for row in rows]),
    ):
        if any(paired and paired.values for paired in differences):
            columns += [
                [title, *(format_cell(paired) if paired else MISSING for paired in differences)]
                for title, format_cell in (
                    (heading, numbers.format_difference),
                    ("95% CI", numbers.format_interval),
                )
            ]
    header, *body = (
        " & ".join(map(escape_latex, line)) + r" \\" for line in zip(*columns, strict=True)
    )
    lines = [
        r"% Requires \usepackage{booktabs}. Values are the mean and standard deviation over seeds;",
        "% * excludes runs that did not finish. Differences are paired by seed, from the first row",
        "% or from the frozen control. Confidence intervals have the Bonferroni correction.",
        rf"\begin{{tabular}}{{l{'r' * (len(columns) - 1)}}}",
        *(r"\toprule", header, r"\midrule", *body, r"\bottomrule"),
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def escape_latex(text: str) -> str:
    """Returns LaTeX that typesets ``text`` literally, on one line and without dash ligatures."""
    return re.sub("-(?=-)", "-{}", " ".join(text.split()).translate(_LATEX_ESCAPES))


def format_csv(rows: Iterable[Sequence[object]]) -> str:
    """Returns CSV. A cell that a spreadsheet would evaluate gets a leading apostrophe."""

    def escape_formula(cell: object) -> object:
        is_formula = isinstance(cell, str) and cell.lstrip().startswith(_FORMULA_PREFIXES)
        return f"'{cell}" if is_formula else cell

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(escape_formula, row) for row in rows)
    return text.getvalue()


def _get_weight_decay(summary: Summary, tuned_value: float | None) -> object:
    return summary.study.setup.settings.get("weight_decay") if tuned_value is None else tuned_value


def _get_difference_fields(prefix: str, paired: PairedDifference | None) -> dict[str, object]:
    names = ("difference", "ci_low", "ci_high", "outcome", "additional_seeds")
    values: Sequence[object] = [None] * len(names)
    if paired:
        interval = paired.interval or (None, None)
        values = [paired.mean, *interval, paired.outcome, paired.additional_seeds]
    return {prefix + name: value for name, value in zip(names, values, strict=True)}
