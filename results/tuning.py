"""Tunes each method's learning rate on validation data, then scores it once on the test split.

The rule: on one tuning seed, try two learning rates a factor of about 3 apart, and continue in the
better direction until the best is not at an end, or five have been tried. Then train three other
seeds at the best one. No run stops early, and no seeds are added.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxacts.experiments.comparison import Summary, compare_runs
from jaxacts.experiments.studies.results import SplitName

# Maps a method, a learning rate, a seed and the split to evaluate, to the metric.
type TrainFunction = Callable[[str, float, int, SplitName], float]

LEARNING_RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)
_MAX_TRIAL_COUNT = 5
_TUNING_SEED = 100
_SEED_COUNT = 3


def format_name(method: str, learning_rate: float) -> str:
    return f"{method} at {learning_rate:g}"


def parse_name(name: str) -> tuple[str, float]:
    method, _, learning_rate = name.rpartition(" at ")
    return method, float(learning_rate)


class Protocol:
    """Saves the tuning runs in ``out``-tuning, and the scored runs in ``out``.

    ``compare_runs`` files every run under the split "test". The metric's name has the true split.
    """

    def __init__(
        self,
        train: TrainFunction,
        out: Path,
        metric: str,
        *,
        higher_is_better: bool,
        settings: Mapping[str, Any],
    ) -> None:
        self._train, self._out, self._metric = train, out, metric
        self._compare = functools.partial(
            compare_runs, higher_is_better=higher_is_better, name=out.name, settings=settings
        )

    def tune(self, method: str, initial_learning_rate: float) -> float:
        """Starts with ``initial_learning_rate`` and the next one."""
        low = LEARNING_RATES.index(initial_learning_rate)
        high = low + 1
        while True:
            names = [format_name(method, value) for value in LEARNING_RATES[low : high + 1]]
            summary = self._run(names, "validation", first_seed=_TUNING_SEED, seeds=1, quiet=True)
            sign = summary.baseline.measure.sign
            rows = [summary[name] for name in names]
            scores = [-float("inf") if row.metric is None else sign * row.metric for row in rows]
            best = scores.index(max(scores))
            print(self._out.name, {row.activation: row.metric for row in rows}, flush=True)
            if 0 < best < len(names) - 1 or len(names) == _MAX_TRIAL_COUNT:
                return LEARNING_RATES[low + best]
            low, high = (low - 1, high) if best == 0 else (low, high + 1)

    def score(self, learning_rates: Mapping[str, float]) -> Summary:
        names = [format_name(*item) for item in learning_rates.items()]
        return self._run(names, "test", seeds=_SEED_COUNT)

    def _run(self, names: Sequence[str], split: SplitName, **options: Any) -> Summary:
        def train_fn(name: str, seed: int) -> dict[str, float]:
            return {f"{split} {self._metric}": self._train(*parse_name(name), seed, split)}

        out = self._out if split == "test" else f"{self._out}-tuning"
        return self._compare(train_fn, out, activations=names, **options)
