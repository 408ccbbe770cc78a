from functools import partial

import flax.linen as nn
import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxacts
from jaxacts import linen, plots
from tests.reference import FIGURE_4, normal


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def get_dashed_positions(ax):
    """Returns the x of each dashed line, for the function and for its derivative."""
    return [[round(start[0], 1) for start, _ in lines.get_segments()] for lines in ax.collections]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (partial(jaxacts.mrelu, slopes=FIGURE_4), [[-7, -3, -1, 1, 3, 7]] * 2),
        ("relu", [[], [0]]),
        ("swish", [[], []]),
        ("brelu", [[], []]),
    ],
)
def test_only_discontinuities_are_dashed(function, expected):
    assert get_dashed_positions(plots.activation(function, limits=(-9, 9))) == expected


def test_the_derivative_is_drawn():
    function, derivative = plots.activation(jax.numpy.sin).lines[:2]
    np.testing.assert_allclose(function.get_ydata(), np.sin(function.get_xdata()), atol=1e-6)
    np.testing.assert_allclose(derivative.get_ydata(), np.cos(function.get_xdata()), atol=1e-6)


def test_every_layer_is_drawn_over_its_inputs():
    model, x = nn.Sequential([linen.MReLU(per_channel=True), linen.BReLU()]), normal((999, 3))
    figure = plots.learned(model, [x], variables=model.init(jax.random.key(0), x))
    figure.canvas.draw()
    assert [ax.get_title() for ax in figure.axes] == ["layers_0\nMReLU", "layers_1\nBReLU"]
    mean = figure.axes[0].lines[3]
    np.testing.assert_allclose(mean.get_ydata(), nn.leaky_relu(mean.get_xdata(), 0.25), atol=1e-6)
    heights, edges, _ = figure.axes[0].patches[0].get_data()
    near_zero = np.abs(edges[1:] + edges[:-1]) < 2
    assert heights[near_zero].sum() / heights.sum() == pytest.approx(0.68, abs=0.04)
