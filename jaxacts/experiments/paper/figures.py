"""The paper's six figures. Those of trained models are None until there is a run to draw."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from matplotlib.figure import Figure

import jaxacts
from jaxacts import plots
from jaxacts.experiments.paper.presets import ACTIVATIONS, EXAMPLE_SLOPES
from jaxacts.experiments.report import drawing, figures
from jaxacts.experiments.studies.summary import Summary


def plot_feature_maps(summary: Summary) -> Figure | None:
    if not (measured := _get_extras(summary)):
        return None
    figure = drawing.create_figure(2.5, summary.study.setup.describe())
    axes = iter(drawing.create_panels(figure, 2 * len(measured), 4))
    for name, extras in measured.items():
        maps = {"convolution": extras["feature_map"], "activation": extras["activation_map"]}
        limit = np.abs(list(maps.values())).max() or 1
        pair = [next(axes), next(axes)]
        for ax, (title, values) in zip(pair, maps.items(), strict=True):
            image = ax.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit)
            ax.set(title=f"{name}, channel {extras['channel']}: {title}", xticks=[], yticks=[])
            ax.spines[:].set_visible(True)
        figure.colorbar(image, ax=pair, shrink=0.8, aspect=25)
    return figure


def plot_histograms(summary: Summary) -> Figure | None:
    if not (measured := _get_extras(summary)):
        return None
    figure = drawing.create_figure(3.0, summary.study.setup.describe())
    for ax, (name, extras) in zip(
        drawing.create_panels(figure, len(measured), 2), measured.items(), strict=True
    ):
        image_count, channel_count = extras["images"], extras["channels"]
        low, high = extras["limits"]
        edges = np.linspace(low, high, len(extras["shares"]) + 1)
        ax.stairs(100 * np.array(extras["shares"]), edges, fill=True, color=drawing.BLUE)
        ax.set(
            title=f"{name}: {extras['zero_share']:.1%} are exactly zero, and are not drawn",
            xlabel=f"activation ({image_count:,} test images, {channel_count} channels)",
            ylabel="fraction of all activations (%)",
        )
    return figure


def plot_common_activations() -> Figure:
    figure = drawing.create_figure(
        6.6,
        "Initial functions; rrelu in evaluation. brelu is bipolar, and is not in the paper.",
    )
    for ax, name in zip(
        drawing.create_panels(figure, len(ACTIVATIONS), 4), ACTIVATIONS, strict=True
    ):
        plots.activation(name, limits=(-8, 8) if name == "bounded_relu" else (-4, 4), ax=ax)
    return figure


def plot_example_mrelu() -> Figure:
    slopes, breakpoints = (
        ", ".join(f"{x:g}" for x in values) for values in (EXAMPLE_SLOPES, jaxacts.PARTITIONS[2])
    )
    figure = drawing.create_figure(
        3.6, f"Slopes {slopes}; breakpoints {breakpoints}. Jumps are dashed."
    )
    function = functools.partial(jaxacts.mrelu, slopes=np.array(EXAMPLE_SLOPES, np.float32))
    ax = plots.activation(function, limits=(-10, 10), ax=figure.subplots())
    ax.set(xticks=jaxacts.PARTITIONS[2], xlabel="x")
    return figure


FIGURES: dict[str, Callable[..., Figure | None]] = {
    "figure1": plot_feature_maps,
    "figure2": plot_histograms,
    "figure3": plot_common_activations,
    "figure4": plot_example_mrelu,
    "figure5": figures.plot_metric,
    "figure6": figures.plot_metric,
}


def _get_extras(summary: Summary) -> dict[str, dict[str, Any]]:
    return {
        row.activation: extras[0]
        for row in summary.rows
        if (extras := [run.extras for run in row.runs if run.extras])
    }
