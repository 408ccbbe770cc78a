"""Writes ``report.html``, with its CSV and LaTeX files and ``figures/`` beside it."""

import base64
from typing import Any

import jinja2
from etils import epath
from matplotlib.figure import Figure
from rich.console import Console

from jaxacts.experiments.console import format_count
from jaxacts.experiments.report import conclusions, drawing, exports, figures, tables
from jaxacts.experiments.report.formatting import MetricFormat
from jaxacts.experiments.report.layer_figure import plot_layers
from jaxacts.experiments.report.limitations import format_warnings
from jaxacts.experiments.storage import files
from jaxacts.experiments.studies.results import make_slug
from jaxacts.experiments.studies.summary import Summary

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
# By the name of their SVG file. The metric's figure is named after its key.
_PLOTS = {
    "differences": figures.plot_differences,
    "loss": figures.plot_evaluation_loss,
    "training_loss": figures.plot_training_loss,
    "mean_by_depth": figures.plot_mean_by_depth,
}
_EXPORTS = {
    "results.csv": exports.format_runs_csv,
    "summary.csv": exports.format_summary_csv,
    "summary.tex": exports.format_summary_latex,
}


def render_template(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(format_count=format_count, **values)


def save_figure(figure: Figure | None, file: epath.Path) -> str | None:
    """Writes a figure as SVG, and returns its data URL. None deletes the file."""
    if figure is None:
        file.unlink(missing_ok=True)  # It would show earlier results.
        return None
    svg = drawing.render_svg(figure)
    file.parent.mkdir(parents=True, exist_ok=True)
    files.write_text_atomic(file, svg)
    return "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()


def write_report(summary: Summary, directory: epath.Path) -> epath.Path:
    """Writes the CSV and LaTeX files, the figures and the page, and returns the page's path."""
    for name, format_file in _EXPORTS.items():
        files.write_text_atomic(directory / name, format_file(summary))
    metric_name = make_slug(summary.study.setup.metric.key)
    if metric_name in _PLOTS.keys() - {"loss"}:
        metric_name = f"metric-{metric_name}"
    with drawing.use_style():
        images = {
            name: save_figure(plot(summary), directory / "figures" / f"{name}.svg")
            for name, plot in _PLOTS.items()
        }
        metric_file = directory / "figures" / f"{metric_name}.svg"
        images["metric"] = save_figure(figures.plot_metric(summary), metric_file)
        layer_images = [
            (row, image)
            for row in summary.rows
            for file in [directory / "figures" / f"layers-{make_slug(row.activation)}.svg"]
            if (image := save_figure(plot_layers(summary, row), file))
        ]
    runs = summary.study.runs.values()
    rows = [tables.format_cells(summary, row) for row in summary.rows]
    page = render_template(
        "report.html",
        summary=summary,
        setup=summary.study.setup,
        conclusions=conclusions.format_conclusions(summary),
        warnings=format_warnings(summary),
        numbers=MetricFormat.from_summary(summary),
        columns=tables.list_columns(summary, rows),
        rows=list(zip(summary.rows, rows, strict=True)),
        time_unit=tables.get_time_unit(summary),
        equal_time=tables.format_equal_time_table(summary),
        equal_time_note=tables.EQUAL_TIME_NOTE,
        learning_conclusions=conclusions.format_learning_conclusions(summary),
        learning=tables.format_learning_table(summary),
        tuning=tables.format_tuning_table(summary),
        sites=tables.format_site_table(summary.study),
        format_optional=tables.format_optional,
        images=images,
        layer_images=layer_images,
        diverged=[run for run in runs if run.diverged],
        weights=next((run.weights for run in summary.baseline.runs), None),
        hardware=sorted({run.hardware for run in runs}),
        versions=sorted(
            {", ".join(f"{k} {v}" for k, v in run.environment["versions"].items()) for run in runs}
        ),
    )
    files.write_text_atomic(directory / "report.html", page)
    return directory / "report.html"


def publish_report(summary: Summary, directory: epath.Path, console: Console) -> None:
    """Writes the report, and prints its conclusions, its table and its path."""
    page = write_report(summary, directory)
    console.print()
    for line in conclusions.format_conclusions(summary) + format_warnings(summary):
        console.print(line)
    tables.print_summary(summary, console)
    if lines := conclusions.format_learning_conclusions(summary):
        console.print("Did learning help?", *lines, "", sep="\n")
    console.print(f"Report: {page}")
