"""Draws the pictures of activations in the README and the gallery. Run from the root."""

from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt

import jaxacts
from jaxacts import catalog, plots

IMAGES = Path(__file__).parent / "images"
EXAMPLE_SLOPES = (0.1, 0.25, 0.5, 1.0, 1.0, 0.5, 0.25, 0.1)

# Many learnable activations have the same initial curve, so these use example parameters.
SHAPES = {
    "spline": partial(jaxacts.spline, coefficients=(0, 0, 0.9, -0.6, 0, 1.2, -0.9, 0, 0)),
    "prelu": partial(jaxacts.prelu, slope=0.25),
    "grelu": partial(jaxacts.grelu, slopes=(0.0, 0.4, 1.5, 0.3), endpoints=(-2.5, -0.5, 1.0, 2.5)),
    "mrelu": partial(jaxacts.mrelu, slopes=EXAMPLE_SLOPES),
    "continuous_mrelu": partial(jaxacts.continuous_mrelu, slopes=EXAMPLE_SLOPES),
    "srelu": partial(jaxacts.srelu, slopes=(0.2, 0.4), endpoints=(-1.0, 1.5)),
    "apl": partial(jaxacts.apl, weights=(0.8, -0.5), hinges=(-2.0, 0.0)),
    "star_relu": partial(jaxacts.star_relu, scale=0.5, bias=-1.0),
    "acon": partial(jaxacts.acon, p1=1.2, p2=-0.3, beta=1.0),
    "pwlu": partial(
        jaxacts.pwlu,
        heights=(0.5, -0.6, 0.0, 2.0, 2.2),
        outer_slopes=(0.0, 1.0),
        bounds=(-3.0, 3.0),
    ),
}


def main() -> None:
    figure, (left, right) = plt.subplots(1, 2, figsize=(8, 2.6), layout="constrained")
    plots.activation("brelu", ax=left).set_title("BReLU")
    plots.activation(SHAPES["mrelu"], limits=(-9, 9), ax=right).set_title("MReLU")
    figure.savefig(IMAGES / "functions.png", dpi=130)

    names = (*(name for name in catalog.NAMES if name not in ("silu", "identity")), "bipolar_elu")
    figure, axes = plt.subplots(-(-len(names) // 5), 5, figsize=(12, 11), layout="constrained")
    for ax in axes.flat[len(names) :]:
        ax.remove()
    for name, ax in zip(names, axes.flat, strict=False):
        limits = (-4, 8) if name == "bounded_relu" else (-4, 4)
        plots.activation(SHAPES.get(name, name), limits=limits, ax=ax).set_title(name)
    figure.savefig(IMAGES / "gallery.png", dpi=100)


if __name__ == "__main__":
    main()
