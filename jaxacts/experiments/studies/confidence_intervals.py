"""The statistics of a paired difference: its confidence interval and the seeds that it needs."""

import bisect
import dataclasses
import math
import statistics
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

CONFIDENCE_LEVEL = 0.95
POWER = 0.8
MAX_SEED_COUNT = 1000

type Outcome = Literal["better", "worse", "unclear", "untested", "unreliable"]


class ConfidenceInterval(NamedTuple):
    low: float
    high: float


@dataclasses.dataclass(frozen=True)
class PairedDifference:
    """One activation's metric minus a reference's.

    Attributes:
        values: The difference for each seed that both have.
        comparison_count: The number of simultaneous comparisons. With the Bonferroni correction,
            all their confidence intervals hold with probability 95% or more.
        resolution: The step to which each value of the metric is quantized.
        sign: The factor that makes an improvement positive.
        limit: The largest possible magnitude of a difference.

    >>> difference = PairedDifference([0.01, 0.02, 0.03], comparison_count=1, resolution=1e-4)
    >>> [round(x, 4) for x in difference.interval], difference.outcome
    ([-0.0048, 0.0448], 'unclear')
    """

    values: list[float]
    comparison_count: int
    resolution: float
    sign: int = 1
    limit: float = math.inf
    is_reliable: bool = True  # False if the values depend on noisy timings.

    @property
    def mean(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def interval(self) -> ConfidenceInterval | None:
        """Student's t interval for the mean, or None for fewer than two values."""
        if (count := len(self.values)) < 2:
            return None
        mean = statistics.fmean(self.values)
        margin = self._compute_critical_value(count) * self._std / math.sqrt(count)
        return ConfidenceInterval(max(mean - margin, -self.limit), min(mean + margin, self.limit))

    @property
    def outcome(self) -> Outcome:
        if (interval := self.interval) is None:
            return "untested"
        if not self.is_reliable:
            return "unreliable"
        low, high = sorted(self.sign * end for end in interval)
        return "better" if low > 0 else "worse" if high < 0 else "unclear"

    @property
    def additional_seeds(self) -> float | None:
        """The further seeds that give an unclear difference a ``POWER`` chance of significance.

        It assumes that the observed mean and standard deviation are the true ones. It is infinite
        if the total would exceed ``MAX_SEED_COUNT``, and None for any other outcome.
        """
        if self.outcome != "unclear":
            return None
        effect_size = abs(self.mean) / self._std if self.mean else 0.0

        def has_power(count: int) -> bool:
            noncentrality = effect_size * math.sqrt(count)
            critical_value = self._compute_critical_value(count)
            # SciPy returns NaN for some probabilities that underflow.
            return not special.nctdtr(count - 1, noncentrality, critical_value) > 1 - POWER

        counts = range(len(self.values) + 1, MAX_SEED_COUNT + 1)
        index = bisect.bisect_left(counts, True, key=has_power)
        return index + 1 if index < len(counts) else math.inf

    @property
    def _std(self) -> float:
        # A few seeds can agree exactly by chance. The error of quantizing two values is a floor.
        return max(float(np.std(self.values, ddof=1)), self.resolution / math.sqrt(6))

    def _compute_critical_value(self, seed_count: int) -> float:
        tail_probability = (1 - CONFIDENCE_LEVEL) / (2 * self.comparison_count)
        return float(special.stdtrit(seed_count - 1, 1 - tail_probability))
