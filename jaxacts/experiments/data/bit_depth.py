"""Chooses the offset and the right shift that convert a dataset's 16-bit pixels to 8 bits."""

from typing import NamedTuple

import numpy as np

from jaxacts.experiments.data.revisions import Revision
from jaxacts.experiments.errors import UserError

VALUE_COUNT = 2**16
_SATURATED = VALUE_COUNT - 1
_MAX_RESCALED_BITS = 14  # The widest common sensor depth below 16 bits.
_MAX_SATURATED_FRACTION = 0.02  # Allows one stuck pixel in every 8×8 image.
_OUTLIER_QUANTILE = 0.999
_MIN_SAVED_BITS = 3  # Outliers are clipped, or an offset is subtracted, only to save this many.


class Scale(NamedTuple):
    """The conversion `(pixels - offset) >> shift`, clipped to the range of uint8."""

    shift: int
    offset: int = 0

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        clipped = pixels.clip(self.offset, min(_SATURATED, self.offset + (255 << self.shift)))
        clipped -= self.offset
        clipped >>= self.shift
        return clipped.astype(np.uint8)


HIGH_BYTE = Scale(8)


def compute_shift(max_value: int) -> int:
    """Returns the right shift that keeps the top 8 used bits of pixels up to `max_value`."""
    bit_count = max_value.bit_length()
    return HIGH_BYTE.shift if bit_count > _MAX_RESCALED_BITS else max(0, bit_count - 8)


def choose_scale(histogram: np.ndarray, source: str, revisions: set[Revision]) -> Scale:
    """Returns the scale for `histogram`, the count of each value, and adds to `revisions`."""
    values = np.flatnonzero(histogram[1:_SATURATED]) + 1  # Zero is valid at any bit depth.
    saturated_fraction = histogram[_SATURATED] / max(1, histogram[1:].sum())
    # In masks and drawings, 65535 is white.
    if saturated_fraction >= 0.5 or not len(values):
        return HIGH_BYTE
    min_value, max_value = int(values[0]), int(values[-1])
    quantile = np.quantile(
        values, _OUTLIER_QUANTILE, weights=histogram[values], method="inverted_cdf"
    )
    if max_value.bit_length() - int(quantile).bit_length() >= _MIN_SAVED_BITS:
        max_value = int(quantile)
    scale = Scale(compute_shift(max_value))
    # CT and thermal images have a narrow range far above 0. Widened 8-bit data has 256 values.
    offset_scale = Scale(compute_shift(max_value - min_value), min_value)
    if len(values) > 256 and scale.shift - offset_scale.shift >= _MIN_SAVED_BITS:
        scale = offset_scale
    if scale != HIGH_BYTE and saturated_fraction > _MAX_SATURATED_FRACTION:
        raise UserError(
            f"{source} has an ambiguous bit depth: {saturated_fraction:.0%} of its nonzero pixels "
            f"are {_SATURATED}, which could be white or mark missing data, and the others fit in "
            f"{scale.shift + 8} bits. Replace that value, or convert the images to 8 bits."
        )
    if histogram[scale.offset + (256 << scale.shift) :].any():
        revisions.add(Revision.OUTLIER_PIXELS)
    return scale
