"""The figure of an activation's function in each layer, over the histogram of its inputs.

All panels are drawn on one ``Axes``, in inches from the bottom left corner. With an ``Axes`` for
each, creating their ticks would take most of a report's time.
"""

import math
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from jaxacts import plots
from jaxacts.experiments.report import drawing
from jaxacts.experiments.report.figures import assign_styles, find_run_with_layers
from jaxacts.experiments.studies.results import LayerProfile
from jaxacts.experiments.studies.summary import Row, Summary

MAX_LAYER_COUNT = 36

_MIN_COLUMN_COUNT, _MAX_COLUMN_COUNT = 4, 6
_ROW_HEIGHT, _PANEL_HEIGHT = 1.55, 1.05
_LEFT_MARGIN, _RIGHT_MARGIN, _BOTTOM_MARGIN = 0.45, 0.08, 0.25
_TICK_LENGTH = 0.04
_TICK_LOCATOR = MaxNLocator(4, steps=[1, 2, 5, 10])


def plot_layers(summary: Summary, row: Row) -> Figure | None:
    if (run := find_run_with_layers(row)) is None:
        return None
    shown = run.layers[:: math.ceil(len(run.layers) / MAX_LAYER_COUNT)]
    row_count = math.ceil(len(shown) / _MAX_COLUMN_COUNT)
    column_count = max(_MIN_COLUMN_COUNT, math.ceil(len(shown) / row_count))
    caption = f"{row.activation}, seed {run.seed}. {summary.study.setup.describe()}"
    if any(map(_get_changed_initial_curve, shown)):
        caption += " The thin gray line is the initial function."
    if len(shown) < len(run.layers):
        caption += f" {len(shown)} of its {len(run.layers)} layers are shown."
    figure = drawing.create_figure(_ROW_HEIGHT * row_count, caption)
    figure.set_layout_engine(None)
    height, column_width = figure.get_figheight(), drawing.WIDTH / column_count
    ax = figure.add_axes((0, 0, 1, 1), xlim=(0, drawing.WIDTH), ylim=(0, height))
    ax.set_axis_off()
    color = assign_styles(summary)[row.activation].color
    panel_width = column_width - _LEFT_MARGIN - _RIGHT_MARGIN
    histograms, frames, zero_lines = [], [], []
    for index, layer in enumerate(shown):
        row_index, column_index = divmod(index, column_count)
        left = column_index * column_width + _LEFT_MARGIN
        bottom = height - (row_index + 1) * _ROW_HEIGHT + _BOTTOM_MARGIN
        panel = _Panel(ax, layer, (left, left + panel_width), (bottom, bottom + _PANEL_HEIGHT))
        panel.draw_curves(color)
        panel.draw_labels()
        histograms.append(panel.compute_histogram_outline())
        frames += panel.compute_frame_lines()
        zero_lines += panel.compute_zero_lines()
    for collection in (
        PolyCollection(histograms, facecolors="#DDDDDD", linewidths=0, zorder=0),
        LineCollection(zero_lines, colors="#BBBBBB", linewidths=0.6, zorder=1),
        LineCollection(frames, colors=drawing.GRAY, linewidths=0.8, zorder=1),
    ):
        ax.add_collection(collection, autolim=False)
    return figure


class _Scale:
    """Maps the data range ``limits`` to the range ``extent``, in inches."""

    def __init__(self, limits: tuple[float, float], extent: tuple[float, float]) -> None:
        self.limits, self.extent = _TICK_LOCATOR.nonsingular(*limits), extent
        low, high = self.limits
        self.ticks = {
            f"{value + 0:g}".replace("-", "−"): self(value)
            for value in _TICK_LOCATOR.tick_values(low, high)
            if low <= value <= high
        }

    def __call__(self, values: Any) -> Any:
        return np.interp(values, self.limits, self.extent)


class _Panel:
    def __init__(
        self,
        ax: Axes,
        layer: LayerProfile,
        x_extent: tuple[float, float],
        y_extent: tuple[float, float],
    ) -> None:
        self._ax, self._layer, self._initial_curve = ax, layer, _get_changed_initial_curve(layer)
        values = [0, *layer.curve, *self._initial_curve]
        padding = 0.05 * (max(values) - min(values))
        self._x = _Scale((layer.limits[0], layer.limits[1]), x_extent)
        self._y = _Scale((min(values) - padding, max(values) + padding), y_extent)

    def draw_curves(self, color: str) -> None:
        x = np.linspace(*self._x.extent, len(self._layer.curve))
        if self._initial_curve:
            y = self._y(self._initial_curve)
            plots.draw_curve(self._ax, x, y, color=drawing.GRAY, linewidth=1)
        plots.draw_curve(self._ax, x, self._y(self._layer.curve), color=color, linewidth=1.7)

    def draw_labels(self) -> None:
        (left, right), (bottom, top), name = self._x.extent, self._y.extent, self._layer.name
        title = name if len(name) < 24 else f"…{name[-22:]}"
        self._ax.text((left + right) / 2, top + 0.05, title, ha="center")
        for label, x in self._x.ticks.items():
            self._ax.text(x, bottom - 0.17, label, ha="center", fontsize=8)
        for label, y in self._y.ticks.items():
            self._ax.text(left - 0.07, y - 0.04, label, ha="right", fontsize=8)

    def compute_histogram_outline(self) -> np.ndarray:
        counts = np.array(self._layer.histogram)
        edges = np.linspace(*self._x.extent, counts.size + 1)
        heights = np.pad(np.repeat(0.9 * _PANEL_HEIGHT * counts / (counts.max() or 1), 2), 1)
        return np.column_stack([np.repeat(edges, 2), self._y.extent[0] + heights])

    def compute_frame_lines(self) -> list[Any]:
        (left, right), (bottom, top) = self._x.extent, self._y.extent
        return [
            [(left, top), (left, bottom), (right, bottom)],
            *([(x, bottom), (x, bottom - _TICK_LENGTH)] for x in self._x.ticks.values()),
            *([(left, y), (left - _TICK_LENGTH, y)] for y in self._y.ticks.values()),
        ]

    def compute_zero_lines(self) -> list[Any]:
        lines = [[(x, self._y(0)) for x in self._x.extent]]
        if self._x.limits[0] < 0 < self._x.limits[1]:
            lines.append([(self._x(0), y) for y in self._y.extent])
        return lines


def _get_changed_initial_curve(layer: LayerProfile) -> list[float]:
    return layer.initial_curve if layer.initial_curve and layer.initial_curve != layer.curve else []
