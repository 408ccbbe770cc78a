"""Plots of activations. Requires Matplotlib, from the `plot` extra."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from jaxacts import _registry, calibration
from jaxacts._activations.base import Function
from jaxacts._introspection.rewritten import RewrittenFunction
from jaxacts._pytree import ActivationPytree, build_activation

__all__ = ["activation", "draw_curve", "learned"]

# From Okabe and Ito's palette, which is colorblind-safe.
_BLUE, _ORANGE, _GRAY = "#0072B2", "#D55E00", "#BBBBBB"
_POINT_COUNT = 2001
_BIN_COUNT = 60
_LINE_WIDTH = 2.2
_MAX_CURVE_COUNT = 32
_MAX_COLUMN_COUNT = 4


def activation(
    fn: Function | str, *, limits: tuple[float, float] = (-4.0, 4.0), ax: Axes | None = None
) -> Axes:
    """Draws an activation and its derivative, with discontinuities dashed.

    Args:
        fn: A function of x, an activation string, or a result of `create_activation`. It is called
            on two channels; if they differ, as for a bipolar activation, both are drawn without the
            derivative. A per-channel pytree is drawn as in `learned`.
        limits: The range of x.
        ax: The axes to draw on; by default those of a new figure.

    Returns:
        The axes.
    """
    ax = ax or plt.subplots(figsize=(4, 3), layout="constrained")[1]
    if isinstance(fn, str):
        ax.set_title(fn)
        name, options = _registry.parse(fn)
        options.pop("per_channel", None)  # All channels have the same initial values.
        fn = build_activation(name, options, None)
    x = np.linspace(*limits, _POINT_COUNT)
    if isinstance(fn, ActivationPytree):
        fn = fn.with_axis(-1)
        if fn.num_channels is not None:
            inputs = jnp.tile(jnp.float32(x)[:, None], fn.num_channels)
            _draw_channels(ax, x, np.transpose(dataclasses.replace(fn, bipolar=None)(inputs)))
            _style_axes(ax, limits)
            return ax
    y, pullback = jax.vjp(fn, jnp.asarray(np.stack([x, x], 1), jnp.float32))
    (slope,) = pullback(jnp.ones_like(y))
    if np.array_equal(y[:, 0], y[:, 1]):
        curves = {"f(x)": y[:, 0], "f′(x)": slope[:, 0]}
    else:
        curves = {"even channels": y[:, 0], "odd channels": y[:, 1]}
    for (label, values), color, width in zip(
        curves.items(), (_BLUE, _ORANGE), (_LINE_WIDTH, 1.4), strict=True
    ):
        draw_curve(ax, x, np.asarray(values), label=label, color=color, linewidth=width)
    _style_axes(ax, limits)
    ax.legend(frameon=False, fontsize="small")
    return ax


def learned(model: Any, batches: Iterable[Any], *, variables: Any = None, **kwargs: Any) -> Figure:
    """Draws every activation of a model over the histogram of its inputs.

    The arguments are those of `jaxacts.calibration.observe`. A per-channel layer shows the mean
    curve and up to 32 individual channels. A bipolar layer shows an unflipped channel. For a
    rewritten function, the initial curve is drawn too.
    """
    observations = calibration.observe(model, batches, variables=variables, **kwargs)
    column_count = min(len(observations), _MAX_COLUMN_COUNT)
    row_count = math.ceil(len(observations) / column_count)
    figure = plt.figure(figsize=(3.2 * column_count, 2.6 * row_count), layout="constrained")
    for index, (name, observation) in enumerate(observations.items()):
        ax = figure.add_subplot(row_count, column_count, index + 1)
        profile = calibration.compute_profile(observation, _BIN_COUNT, _POINT_COUNT)
        draw_profile(ax, profile)
        if isinstance(model, RewrittenFunction) and observation.parameterization:
            parameters = {**observation.parameters, **model.initial_activations[name].get_arrays()}
            x = np.linspace(*profile.limits, _POINT_COUNT)
            curves = dataclasses.replace(observation, parameters=parameters).curves(x)
            y = curves.reshape(-1, _POINT_COUNT).mean(0)
            draw_curve(ax, x, y, label="initial", color=_ORANGE, linewidth=1.2)
            ax.legend(frameon=False, fontsize="small")
        ax.set_title(f"{name}\n{observation.kind}", fontsize="medium", parse_math=False)
    return figure


def draw_profile(ax: Axes, profile: calibration.Profile, linewidth: float = _LINE_WIDTH) -> None:
    """Draws a layer's function over the histogram of its inputs."""
    limits, histogram, curves = profile
    ax.stairs(
        0.9 * histogram / (histogram.max() or 1),
        np.linspace(*limits, histogram.size + 1),
        fill=True,
        color=_GRAY,
        alpha=0.5,
        transform=ax.get_xaxis_transform(),  # Heights are fractions of the axes' height.
    )
    _draw_channels(ax, np.linspace(*limits, curves.shape[-1]), curves, linewidth)
    ax.use_sticky_edges = False  # The histogram's baseline would remove the margin at y = 0.
    _style_axes(ax, limits)


def draw_curve(
    ax: Axes, x: np.ndarray, y: np.ndarray, *, label: str | None = None, **style: Any
) -> None:
    """Draws a finely sampled curve, dashed where a step is over twice the adjacent steps."""
    steps = np.abs(np.diff(y))
    adjacent_steps = np.maximum(np.r_[steps[1], steps[:-1]], np.r_[steps[1:], steps[-2]])
    jumps = np.flatnonzero(steps > 2 * adjacent_steps + 1e-3 * np.ptp(y) + 1e-5)
    (line,) = ax.plot(
        np.insert(x, jumps + 1, np.nan), np.insert(y, jumps + 1, np.nan), label=label, **style
    )
    ax.vlines(
        (x[jumps] + x[jumps + 1]) / 2,
        y[jumps],
        y[jumps + 1],
        colors=line.get_color(),
        linestyles="dashed",
        linewidth=line.get_linewidth() / 2,
        alpha=line.get_alpha(),
    )


def _draw_channels(
    ax: Axes, x: np.ndarray, curves: np.ndarray, linewidth: float = _LINE_WIDTH
) -> None:
    if len(curves) > 1:
        for curve in curves[:: math.ceil(len(curves) / _MAX_CURVE_COUNT)]:
            draw_curve(ax, x, curve, color=_BLUE, linewidth=0.5, alpha=0.3)
    draw_curve(ax, x, curves.mean(0), color=_BLUE, linewidth=linewidth)


def _style_axes(ax: Axes, limits: tuple[float, float]) -> None:
    ax.axhline(0, color=_GRAY, linewidth=0.6, zorder=0)
    ax.axvline(0, color=_GRAY, linewidth=0.6, zorder=0)
    ax.set_xlim(limits)
    ax.spines[["top", "right"]].set_visible(False)
