"""A histogram of any range in fixed memory."""

from functools import cache

import numpy as np

# The bin edges are the bfloat16 numbers, so a bin's relative width is under 0.8% at any scale.
_DROPPED_BIT_COUNT = 16
_BINS_PER_SIGN = 0x7F80  # The bit pattern of infinity in bfloat16.


@cache
def _get_bin_edges() -> np.ndarray:
    positive = (
        (np.arange(_BINS_PER_SIGN, dtype=np.uint32) << _DROPPED_BIT_COUNT)
        .view(np.float32)
        .astype(np.float64)
    )
    max_value = float(np.finfo(np.float32).max)
    return np.r_[-max_value, -positive[:0:-1], positive, max_value]


class Histogram:
    """The distribution of a stream of values, in 0.5 MB, with bins under 0.8% wide.

    Attributes:
        count: The number of finite values.
        nonfinite: The number of NaN or infinite values, which all other statistics exclude.
        mean: The mean of the finite values.
    """

    def __init__(self) -> None:
        self._bins = np.zeros(2 * _BINS_PER_SIGN, np.int64)
        self._squared_deviations = 0.0
        self.count = self.nonfinite = 0
        self.mean = 0.0

    def add(self, values: np.ndarray) -> None:
        """Counts the values of an array of any shape."""
        values = np.asarray(values, np.float32).ravel()
        finite = values[np.isfinite(values)]
        self.nonfinite += values.size - finite.size
        if not finite.size:
            return
        magnitudes = np.abs(finite).view(np.int32)
        ordered = np.where(finite < 0, -magnitudes, magnitudes)
        self._bins += np.bincount(
            (ordered >> _DROPPED_BIT_COUNT) + _BINS_PER_SIGN, minlength=self._bins.size
        )
        shift, fraction = (
            finite.mean(dtype=np.float64) - self.mean,
            finite.size / (self.count + finite.size),
        )
        self._squared_deviations += finite.size * finite.var(dtype=np.float64)
        self._squared_deviations += shift**2 * self.count * fraction
        self.mean += float(shift * fraction)
        self.count += finite.size

    @property
    def std(self) -> float:
        """The standard deviation."""
        return float(np.sqrt(self._squared_deviations / max(self.count, 1)))

    def share_below(self, points: np.ndarray) -> np.ndarray:
        """The fraction of values below each point: exact at bfloat16 numbers, else interpolated."""
        return np.interp(points, _get_bin_edges(), np.r_[0, self._bins.cumsum()]) / max(
            self.count, 1
        )

    def quantiles(self, shares: np.ndarray) -> np.ndarray:
        """The quantiles at the probabilities `shares`, rounded down to bfloat16 numbers."""
        ranks = np.minimum(np.asarray(shares) * self.count, self.count - 1)
        return _get_bin_edges()[np.searchsorted(self._bins.cumsum(), ranks, side="right")]
