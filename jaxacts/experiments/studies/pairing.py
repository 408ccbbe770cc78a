"""Subtracts the runs of two activations seed by seed, at equal steps or at equal training time."""

import numpy as np

from jaxacts.experiments.studies.results import RunResult

type Pair = tuple[RunResult, RunResult]


def pair_runs(runs: list[RunResult], references: list[RunResult]) -> list[Pair]:
    """Returns the runs that share a seed; none if any diverged, as the rest are a biased sample."""
    if any(run.diverged for run in runs + references):
        return []
    by_seed = {run.seed: run for run in references}
    return [(run, by_seed[run.seed]) for run in runs if run.seed in by_seed]


def subtract_final(pairs: list[Pair]) -> list[float]:
    return [run.metric[-1] - reference.metric[-1] for run, reference in pairs]


def subtract_at_equal_time(pairs: list[Pair], time_ratio: float) -> list[float]:
    """Returns each pair's difference at the time when the first of its two runs ends.

    The other run's metric is interpolated linearly between epochs. The result is empty if any run
    would have to be read before the end of its first epoch.

    Args:
        pairs: Each seed's run and reference run.
        time_ratio: The duration of an epoch of the run, divided by the reference's.
    """
    differences = []
    for run, reference in pairs:
        epoch = min(len(run.metric), len(reference.metric) / time_ratio)
        reference_epoch = min(len(reference.metric), len(run.metric) * time_ratio)
        if min(epoch, reference_epoch) < 1:
            return []
        differences.append(_interpolate(run, epoch) - _interpolate(reference, reference_epoch))
    return differences


def _interpolate(run: RunResult, epoch: float) -> float:
    return float(np.interp(epoch - 1, range(len(run.metric)), run.metric))
