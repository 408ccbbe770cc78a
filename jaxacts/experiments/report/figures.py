"""The figures of a comparison. Each function returns None if there is nothing to draw."""

from collections.abc import Callable, Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator

from jaxacts.experiments.console import format_count
from jaxacts.experiments.report import drawing
from jaxacts.experiments.report.drawing import DARK_GRAY, GRAY, Series, SeriesStyle
from jaxacts.experiments.report.formatting import MetricFormat, format_failure_verb
from jaxacts.experiments.studies.results import RunResult
from jaxacts.experiments.studies.summary import Row, Summary


def assign_styles(summary: Summary) -> dict[str, SeriesStyle]:
    """Returns each activation's style in every figure. A control has its activation's color."""
    owners = {row.control: row.activation for row in summary.rows[::-1] if row.control}
    names = [row.activation for row in summary.rows if row.activation not in owners]
    styles = {name: drawing.get_series_style(index) for index, name in enumerate(names)}
    return styles | {name: styles[owner]._replace(is_frozen=True) for name, owner in owners.items()}


def plot_differences(summary: Summary) -> Figure | None:
    """Plots each activation's paired difference from the baseline: seeds, mean and CI."""
    numbers, styles = MetricFormat.from_summary(summary), assign_styles(summary)
    metric = numbers.metric
    rows = sorted(
        summary.rows[1:], key=lambda r: (not r.differences, -metric.sign * (r.difference or 0))
    )
    if not any(row.differences for row in rows):
        return None
    labels = [drawing.wrap_name(row.activation, 36) for row in rows]
    row_height = 0.16 + 0.13 * max(label.count("\n") + 1 for label in labels)
    height = 0.75 + row_height * len(rows)
    figure = drawing.create_figure(height, summary.study.setup.describe())
    ax = figure.subplots()
    drawing.set_margins(figure, height, left=0.2 + drawing.measure_width(labels))
    ax.axvline(0, color=DARK_GRAY, linewidth=0.9)
    for y, row in enumerate(rows):
        if row.difference is None:
            reason = format_failure_verb(row.runs) or "no paired runs yet"
            ax.annotate(reason, (0, y), (5, 0), textcoords="offset points", va="center", color=GRAY)
            continue
        style, seeds = styles[row.activation], numbers.scale * np.array(row.differences)
        if row.interval:
            ends = numbers.scale * np.array(row.interval)
            ax.plot(ends, [y, y], color=style.color, linewidth=5, alpha=0.25, solid_capstyle="butt")
        ax.plot(seeds, np.full_like(seeds, y), "|", color=style.color, markersize=8)
        ax.plot(numbers.scale * row.difference, y, markersize=7, **style.line_properties)
    ax.set_yticks(range(len(rows)), labels, fontsize=9)
    ax.set_ylim(len(rows) - 0.4, -0.6)
    baseline = drawing.wrap_name(summary.baseline.activation, 60, max_lines=1)
    ax.set_xlabel(
        f"{summary.split_prefix}{metric.name} minus that of {baseline}{numbers.difference_suffix}; "
        f"{'higher' if metric.higher_is_better else 'lower'} is better"
    )
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    ax.grid(axis="x")
    return figure


def plot_metric(summary: Summary) -> Figure | None:
    numbers = MetricFormat.from_summary(summary)
    return _plot_by_epoch(
        summary,
        lambda run: [numbers.scale * value for value in run.metric],
        f"{summary.split_prefix}{numbers.label}",
        allow_log_scale=not numbers.metric.is_fraction,
    )


def plot_training_loss(summary: Summary) -> Figure | None:
    return _plot_by_epoch(summary, lambda run: run.train_loss, "training loss")


def plot_evaluation_loss(summary: Summary) -> Figure | None:
    if summary.study.setup.metric.key == "loss":
        return None  # `plot_metric` draws it.
    return _plot_by_epoch(summary, lambda run: run.loss, f"{summary.score} loss")


def plot_mean_by_depth(summary: Summary) -> Figure | None:
    styles = assign_styles(summary)
    series = [
        Series(row.activation, styles[row.activation], [[x.output_mean for x in run.layers]])
        for row in summary.rows
        if (run := find_run_with_layers(row))
    ]
    if not series:
        return None
    return drawing.draw_curves(series, "activation layer", "mean output", _format_caption(summary))


def find_run_with_layers(row: Row) -> RunResult | None:
    return next((run for run in row.runs if run.layers), None)


def _plot_by_epoch(
    summary: Summary,
    get_curve: Callable[[RunResult], Sequence[float]],
    ylabel: str,
    *,
    allow_log_scale: bool = True,
) -> Figure | None:
    styles, series, lengths = assign_styles(summary), [], set[int]()
    caption = _format_caption(summary)
    for row in summary.rows:
        if curves := [curve for run in row.finished if (curve := get_curve(run))]:
            lengths.update(map(len, curves))
            length = max(map(len, curves))
            padded = [np.pad(curve, (0, length - len(curve)), "edge") for curve in curves]
            series.append(Series(_format_label(row), styles[row.activation], padded))
    if not series or (summary.study.setup.has_custom_loop and lengths == {1}):
        return None
    if len(lengths) > 1:
        caption += " In the means, a run that ended early keeps its last value."
    figure = drawing.draw_curves(series, "epoch", ylabel, caption)
    values = np.concatenate([np.ravel(item.values) for item in series])
    low, high = values[values > 0].min(initial=np.inf), values.max()
    if allow_log_scale and values.min() >= 0 and high > 20 * low:
        ax = figure.axes[0]
        ax.set_yscale("log")
        ax.yaxis.set_major_formatter("{x:g}")
        ax.yaxis.set_minor_locator(NullLocator())
        if high < 500 * low:
            ax.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
    return figure


def _format_label(row: Row) -> str:
    runs = format_count(row.diverged, f"{format_failure_verb(row.runs)} run")
    return f"{row.activation} (without {runs})" if row.diverged else row.activation


def _format_caption(summary: Summary) -> str:
    caption = summary.study.setup.describe()
    if omitted := [row for row in summary.rows if row.runs and not row.finished]:
        verb = format_failure_verb(run for row in omitted for run in row.runs)
        caption += f" Not drawn, as every run {verb}: {', '.join(r.activation for r in omitted)}."
    return caption
