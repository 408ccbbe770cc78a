"""The numbers and phrases that sentences, tables and figures share."""

import dataclasses
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import Self

from jaxacts.experiments.studies.confidence_intervals import MAX_SEED_COUNT, PairedDifference
from jaxacts.experiments.studies.results import METRIC_DIGITS, RunResult
from jaxacts.experiments.studies.summary import Row, Summary
from jaxacts.experiments.tasks.metric import Metric

MISSING = "–"
MAX_LISTED_NAMES = 4

_MIN_DIGITS = 4
_MAX_FIXED_DECIMALS = 8


@dataclasses.dataclass(frozen=True)
class MetricFormat:
    """Formats values and differences with the same decimals. Fractions are in percent."""

    metric: Metric
    decimals: int = 2

    @classmethod
    def from_summary(cls, summary: Summary) -> Self:
        """Chooses enough decimals for two significant digits of the smallest difference."""
        metric = summary.study.setup.metric
        magnitudes = [abs(row.metric) for row in summary.rows if row.metric]
        if metric.is_fraction or not magnitudes:
            return cls(metric)
        exponent = _get_exponent(min(magnitudes))
        extents = [
            max(map(abs, paired.interval or paired.values))
            for row in summary.rows
            for paired in (row.versus_baseline, row.versus_control)
            if paired and any(paired.values)
        ]
        decimals = max([_MIN_DIGITS - 1 - exponent, *(1 - _get_exponent(x) for x in extents)])
        return cls(metric, max(0, min(decimals, METRIC_DIGITS - 1 - exponent)))

    @property
    def scale(self) -> int:
        return 100 if self.metric.is_fraction else 1

    @property
    def label(self) -> str:
        """The metric's name, with its unit in parentheses."""
        return self.metric.name + (f" ({self.metric.unit})" if self.metric.unit else "")

    @property
    def difference_unit(self) -> str:
        return "points" if self.metric.is_fraction else self.metric.unit

    @property
    def difference_suffix(self) -> str:
        """The unit of a difference as the end of a heading."""
        return f" ({self.difference_unit})" if self.difference_unit else ""

    def _format_scaled(self, value: float, sign: str = "") -> str:
        value = round(value, self.decimals) + 0  # The sum has no negative zero.
        if value == 0 and self.decimals > _MAX_FIXED_DECIMALS:
            spec = ".0f"
        elif abs(value) >= 10**METRIC_DIGITS:
            spec = f".{_MIN_DIGITS - 1}e"
        elif self.decimals > _MAX_FIXED_DECIMALS:
            spec = f".{min(_get_exponent(value) + self.decimals, METRIC_DIGITS - 1)}e"
        else:
            spec = f".{self.decimals}f"
        return format(value, sign + spec).replace("-", "−")

    def format_mean_and_std(self, runs: Sequence[RunResult]) -> str:
        """Formats the mean of the last epoch's metric, with its standard deviation over seeds."""
        values = [self.scale * run.metric[-1] for run in runs]
        std = f" ± {self._format_scaled(statistics.stdev(values))}" if len(values) > 1 else ""
        return self._format_scaled(statistics.fmean(values)) + std if values else MISSING

    def format_difference(self, paired: PairedDifference) -> str:
        return (
            MISSING if paired.mean is None else self._format_scaled(self.scale * paired.mean, "+")
        )

    def format_interval(self, paired: PairedDifference) -> str:
        ends = (self._format_scaled(self.scale * end, "+") for end in paired.interval or ())
        return " to ".join(ends) or MISSING

    def describe_difference(self, paired: PairedDifference) -> str:
        """Returns the difference, its unit and its confidence interval, for use in a sentence."""
        unit = f" {self.difference_unit}" if self.difference_unit else f" in {self.metric.name}"
        interval = f"95% confidence interval {self.format_interval(paired)}"
        return f"{self.format_difference(paired)}{unit} ({interval})"


def format_additional_seeds(paired: PairedDifference) -> str:
    if (count := paired.additional_seeds) is None:
        return MISSING
    return f"over {MAX_SEED_COUNT:,}" if math.isinf(count) else f"{count:,}"


def format_failure_verb(runs: Iterable[RunResult]) -> str:
    """Returns "diverged", "failed" or both, for those of ``runs`` that did not finish."""
    return " or ".join(sorted({run.status for run in runs if run.diverged}))


def format_names(rows: Iterable[Row]) -> str:
    names = [row.activation for row in rows]
    if len(names) > MAX_LISTED_NAMES:
        names[MAX_LISTED_NAMES - 1 :] = [f"{len(names) - MAX_LISTED_NAMES + 1} others"]
    return join_phrases(names)


def join_phrases(phrases: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(phrases[:-1]), phrases[-1]]))


def _get_exponent(value: float) -> int:
    return math.floor(math.log10(abs(value)))
