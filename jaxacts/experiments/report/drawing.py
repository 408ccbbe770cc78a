"""The Matplotlib style and layouts that all figures share."""

import contextlib
import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import MaxNLocator

# Okabe and Ito's palette, which is colorblind-safe, then further hues. Markers differ as well.
DARK_GRAY, BLUE, GRAY = "#333333", "#0072B2", "#8A8A8A"
_COLORS = (
    *(BLUE, "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#882255", "#999933"),
    *("#332288", "#44AA99", "#8C510A", "#AA44CC", "#117733", "#EE3377", "#6677AA", "#B2182B"),
)
_MARKERS = "s^Dvp"

WIDTH = 10.0  # Inches. One width for all figures gives them one font size on the page.
_COLUMNS = 5
_MAX_SERIES_PER_PANEL = 6
_MAX_MARKER_COUNT = 10
_Y_AXIS_WIDTH, _X_AXIS_HEIGHT = 0.85, 0.5  # Inches, for the tick labels and the axis label.
_STYLE: Any = {
    "axes.axisbelow": True,
    "axes.edgecolor": GRAY,
    "axes.formatter.limits": (-4, 6),
    "axes.formatter.useoffset": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 9,
    "font.sans-serif": ["DejaVu Sans", "Verdana", "Arial"],
    "font.size": 9,
    "grid.color": "#E8E8E8",
    "legend.frameon": False,
    "svg.fonttype": "none",  # Text is faster to write than glyph outlines.
    "svg.hashsalt": "jaxacts",  # The same results give the same bytes.
    "text.parse_math": False,  # A dollar sign in a name is not mathtext.
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
}


class SeriesStyle(NamedTuple):
    """An activation's appearance. A frozen control is dashed, with hollow markers."""

    color: str
    marker: str
    is_frozen: bool = False

    @property
    def line_properties(self) -> dict[str, Any]:
        return {
            "color": self.color,
            "marker": self.marker,
            "linestyle": "dashed" if self.is_frozen else "solid",
            "markerfacecolor": "white" if self.is_frozen else self.color,
        }


class Series(NamedTuple):
    """One activation's curves. ``values`` has the shape (seeds, positions)."""

    label: str
    style: SeriesStyle
    values: Any


def get_series_style(index: int) -> SeriesStyle:
    """Returns the style of an activation. Index 0 is the baseline's, and is never repeated."""
    if index == 0:
        return SeriesStyle(DARK_GRAY, "o")
    return SeriesStyle(_COLORS[(index - 1) % len(_COLORS)], _MARKERS[(index - 1) % len(_MARKERS)])


@contextlib.contextmanager
def use_style() -> Iterator[None]:
    """Overrides the user's Matplotlib settings while figures are created and saved."""
    with mpl.rc_context(), warnings.catch_warnings():
        mpl.rcdefaults()
        mpl.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The table still has the name.
        yield


def create_figure(height: float, caption: str) -> Figure:
    """Returns a figure that contains its caption, so that the SVG file is self-contained."""
    lines = textwrap.wrap(caption, 165, max_lines=6)
    footer = 0.08 + 0.15 * len(lines)
    total = height + footer
    figure = Figure(figsize=(WIDTH, total))
    figure.set_layout_engine("constrained", rect=(0, footer / total, 1, height / total))
    figure.text(0.006, 0.04 / total, "\n".join(lines), fontsize=7.5, color="#666666", va="bottom")
    return figure


def set_margins(
    figure: Figure,
    height: float,
    *,
    left: float = _Y_AXIS_WIDTH,
    right: float = 0.3,
    top: float = 0.2,
) -> None:
    """Replaces the automatic layout, which draws a figure twice, with margins in inches.

    Args:
        figure: A result of ``create_figure`` that has its axes.
        height: The argument of ``create_figure``.
        left: The margin that holds the y axis's labels.
        right: The margin that holds the legend, if any.
        top: The margin that holds titles, if any.
    """
    total = figure.get_figheight()
    figure.set_layout_engine(None)
    bottom = total - height + _X_AXIS_HEIGHT
    figure.subplots_adjust(left / WIDTH, bottom / total, 1 - right / WIDTH, 1 - top / total)
    # A label without a fixed position measures all the tick labels.
    for ax in figure.axes:
        box = ax.get_position()
        ax.xaxis.set_label_coords(0.5, -0.27 / (box.height * total))
        ax.yaxis.set_label_coords((0.2 - left) / (box.width * WIDTH), 0.5)
        ax.set_title(ax.get_title(), y=1)


def measure_width(labels: Iterable[str]) -> float:
    """Returns the width of the longest line in ``labels``, in inches."""
    lines, font = "\n".join(labels).splitlines(), FontProperties()
    return max(text_to_path.get_text_width_height_descent(x, font, False)[0] for x in lines) / 72


def create_panels(figure: Figure, count: int, columns: int, **sharing: Any) -> list[Axes]:
    """Returns ``count`` axes in a grid with ``columns`` columns."""
    grid = figure.subplots(math.ceil(count / columns), columns, squeeze=False, **sharing).ravel()
    for index in range(count, len(grid)):
        grid[index].remove()
        if index >= columns:
            grid[index - columns].tick_params(labelbottom=True)
    return list(grid[:count])


def render_svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None, "Creator": None})
    return text.getvalue()


def wrap_name(name: str, width: int, max_lines: int = 4) -> str:
    """Wraps an activation string to lines of ``width``, preferably after its colons."""
    lines = textwrap.wrap(name.replace(":", ": "), width, max_lines=max_lines, placeholder="…")
    return "\n".join(lines).replace(": ", ":")


def draw_curves(series: Sequence[Series], xlabel: str, ylabel: str, caption: str) -> Figure:
    """Draws each series' mean over seeds, in a band from the lowest seed to the highest.

    Up to six share one panel. More get a panel each, with the first repeated as a reference.
    """
    if len(series) <= _MAX_SERIES_PER_PANEL:
        labels = [wrap_name(item.label, 28) for item in series]
        height = max(3.3, 0.4 + sum(0.07 + 0.15 * len(label.splitlines()) for label in labels))
        figure = create_figure(height, caption)
        axes = [figure.subplots()]
        lines = [_draw_band(axes[0], item) for item in series]
        figure.legend(lines, labels, loc="upper right", handlelength=3)
        axes[0].set(xlabel=xlabel, ylabel=wrap_name(ylabel, 44, max_lines=1))
        set_margins(figure, height, right=0.8 + measure_width(labels))
    else:
        reference, *others = series
        titles = [wrap_name(item.label, 22) for item in others]
        title_height = 0.1 + 0.15 * max(len(title.splitlines()) for title in titles)
        row_count, gap = math.ceil(len(others) / _COLUMNS), 0.2 + title_height
        height = 0.6 + row_count * (1.3 + gap)
        figure = create_figure(height, caption)
        axes = create_panels(figure, len(others), _COLUMNS, sharex=True, sharey=True)
        for ax, item, title in zip(axes, others, titles, strict=True):
            line = _draw_band(ax, reference)
            _draw_band(ax, item)
            ax.set_title(title)
        for ax in axes[-_COLUMNS:]:
            ax.set_xlabel(xlabel)
        figure.supylabel(
            wrap_name(ylabel, 48, max_lines=1),
            x=0.008,
            y=1 - height / 2 / figure.get_figheight(),
            size=9,
        )
        figure.legend(
            [line], [wrap_name(reference.label, 80, max_lines=1)], loc="upper right", handlelength=3
        )
        set_margins(figure, height, right=0.1, top=0.3 + title_height)
        figure.subplots_adjust(wspace=0.1, hspace=gap / 1.3)
    for ax in axes:
        ax.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        ax.locator_params("y", nbins=5)
        ax.grid(axis="y")
    return figure


def _draw_band(ax: Axes, series: Series) -> Any:
    values, style = np.asarray(series.values, np.float64), series.style
    x = np.arange(1, values.shape[1] + 1)
    if len(values) > 1:
        ax.fill_between(x, values.min(0), values.max(0), color=style.color, alpha=0.14, linewidth=0)
    step = math.ceil(len(x) / _MAX_MARKER_COUNT)
    return ax.plot(x, values.mean(0), markersize=4, markevery=step, **style.line_properties)[0]
