"""Writes ``paper.html``, with a CSV for each table and an SVG for each figure beside it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from etils import epath
from rich.console import Console

from jaxacts.experiments.paper.figures import FIGURES
from jaxacts.experiments.paper.presets import ACTIVATIONS, FEATURES, ITEMS, PUBLISHED
from jaxacts.experiments.report import conclusions, drawing, exports, limitations, page, tables
from jaxacts.experiments.report.formatting import MISSING
from jaxacts.experiments.report.tables import RowCells
from jaxacts.experiments.storage import files
from jaxacts.experiments.studies.study_directory import StudyDirectory
from jaxacts.experiments.studies.summary import Summary, summarize_study

_OTHER_EXPERIMENT = (
    "This is not the paper's experiment: the networks are narrower, and see less data for less "
    "time. Our accuracies are not comparable with the published ones, "
    "and their order may differ too."
)
_CAVEATS = {
    "full": "The networks and data are of the paper's size. The paper gives no optimizer, schedule "
    "or epoch count, so the recipe is ours: judge each activation against our own ReLU.",
    "headline": "The networks and data are of the paper's size, but the runs are short, and "
    "the recipe is ours: judge each activation against our own ReLU.",
    "reduced": _OTHER_EXPERIMENT,
    "smoke": "This is not the paper's experiment. It only checks that everything runs: the "
    "networks are tiny and barely trained, and our accuracies are not meaningful.",
}


class Column(NamedTuple):
    """One activation in one comparison of a table."""

    activation: str
    published: str
    cells: RowCells


def publish_page(
    directory: epath.Path, requested: Sequence[str], scale: str, console: Console
) -> None:
    """Writes the ``requested`` items, and any others for which ``directory`` has results."""
    studies = {
        name: StudyDirectory(directory / name) for item in ITEMS.values() for name in item.presets
    }
    summaries = {
        name: summarize_study(study.read())
        for name, study in studies.items()
        if study.metadata_file.exists()
    }
    sections = []
    for key, item in ITEMS.items():
        item_summaries = {name: summaries[name] for name in item.presets if name in summaries}
        if not (item_summaries or key in requested or (directory / f"{key}.svg").exists()):
            continue
        section: dict[str, Any] = {"title": item.title, "image": None, "parts": []}
        for name, summary in item_summaries.items():
            columns = _create_columns(name, summary) if name in PUBLISHED else []
            sentences = conclusions.format_conclusions(summary) + limitations.format_warnings(
                summary
            )
            # One seed gives no conclusion, but a missing feature map needs an explanation.
            if name == FEATURES and all(row.finished for row in summary.rows):
                sentences = []
            section["parts"].append((name, summary.study.setup, columns, " ".join(sentences)))
        if key not in FIGURES:
            files.write_text_atomic(directory / f"{key}.csv", _format_csv(item_summaries))
        elif len(item_summaries) == len(item.presets):
            with drawing.use_style():
                figure = FIGURES[key](*item_summaries.values())
                section["image"] = page.save_figure(figure, directory / f"{key}.svg")
        sections.append(section)
        if key in requested:
            file = f"{key}.svg" if section["image"] else f"{key}.csv" if key not in FIGURES else ""
            console.print(f"\n{item.title}: {file or 'no finished run to draw'}")
            _print_section(section, console)

    scales = {summary.study.setup.scale for summary in summaries.values()} or {scale}
    caveats = [_CAVEATS[name] for name in _CAVEATS if name in scales] if summaries else []
    html = page.render_template(
        "paper.html", sections=sections, scales=sorted(scales), caveats=caveats
    )
    files.write_text_atomic(directory / "paper.html", html)
    console.print("", *caveats, f"Tables and figures: {directory / 'paper.html'}", sep="\n")


def _create_columns(name: str, summary: Summary) -> list[Column]:
    measured = {row.activation: tables.format_cells(summary, row) for row in summary.rows}
    not_run = RowCells(*[MISSING] * len(RowCells._fields))
    published = {activation: f"{value:.2f}" for activation, value in PUBLISHED[name].items()}
    return [
        Column(activation, published.get(activation, MISSING), measured.get(activation, not_run))
        for activation in dict.fromkeys([*ACTIVATIONS, *measured])
    ]


def _format_csv(summaries: dict[str, Summary]) -> str:
    """Returns a column for each activation, as in the paper, in percent."""
    rows: list[list[object]] = [["model", "data", "source", "scale", *ACTIVATIONS]]
    for name, summary in summaries.items():
        measured = {
            row.activation: "diverged" if row.diverged else round(100 * (row.accuracy or 0), 2)
            for row in summary.rows
            if row.runs
        }
        for source, scale, values in (
            ("published", "The paper's own experiment.", PUBLISHED[name]),
            ("jaxacts", summary.study.setup.describe(), measured),
        ):
            rows.append([*name.split("-"), source, scale, *map(values.get, ACTIVATIONS)])
    return exports.format_csv(rows)


def _print_section(section: dict[str, Any], console: Console) -> None:
    for _, setup, columns, sentences in section["parts"]:
        console.print(setup.describe(), *filter(None, [sentences]), sep="\n")
        if columns:
            headings = ["activation", "the paper's %", f"ours, {setup.scale} %", "diff."]
            rows = [
                [name, published, cells.metric, cells.difference, cells.interval, cells.outcome]
                for name, published, cells in columns
            ]
            tables.print_table([*headings, "95% CI", "result"], rows, console)
