"""Chooses the gray level onto which a dataset's transparent images are composited."""

from collections.abc import Iterable

import numpy as np
from PIL import Image

WHITE = 255
_BACKGROUNDS = (WHITE, 0, 128)  # In order of preference.
# A shape is invisible if the composite has less than this fraction of its alpha's contrast.
_MIN_CONTRAST_RATIO = 1 / 8


def is_transparent(image: Image.Image) -> bool:
    return image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255


def composite_onto(image: Image.Image, background: int) -> Image.Image:
    canvas = Image.new("RGBA", image.size, (background, background, background, 255))
    return Image.alpha_composite(canvas, image.convert("RGBA"))


def choose_background(images: Iterable[Image.Image]) -> int:
    """Returns the background on which the fewest of `images` are invisible."""
    invisible_counts = dict.fromkeys(_BACKGROUNDS, 0)
    for image in filter(is_transparent, images):
        rgba = image.convert("RGBA")
        min_contrast = _MIN_CONTRAST_RATIO * _compute_contrasts(rgba)[3]
        for background in _BACKGROUNDS:
            contrast = _compute_contrasts(composite_onto(rgba, background)).max()
            invisible_counts[background] += bool(contrast < min_contrast)
    return min(_BACKGROUNDS, key=invisible_counts.__getitem__)


def _compute_contrasts(rgba: Image.Image) -> np.ndarray:
    """Returns each channel's standard deviation, from histograms so that no pixel is copied."""
    frequencies = np.reshape(rgba.histogram(), (4, 256)) / (rgba.width * rgba.height)
    levels = np.arange(256)
    deviations = levels - (frequencies @ levels)[:, None]
    return np.sqrt((frequencies * deviations**2).sum(axis=1))
