"""Summarizes a study's runs in one row per activation."""

import collections
import dataclasses
import math
import statistics
from collections.abc import Collection, Iterable

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.studies import pairing
from jaxacts.experiments.studies.confidence_intervals import ConfidenceInterval, PairedDifference
from jaxacts.experiments.studies.results import (
    METRIC_DIGITS,
    Hyperparameters,
    RunResult,
    SplitName,
    canonicalize_activation,
    get_control_name,
    is_frozen,
)
from jaxacts.experiments.studies.study import ActivationPlan, Study
from jaxacts.experiments.tasks.metric import Metric

_MAX_STEP_TIME_RATIO = 1.25  # The slowest seed's step time over the fastest's.


@dataclasses.dataclass(frozen=True)
class Row:
    """One activation's result. Differences are in the metric's own unit and sign.

    Attributes:
        measure: The description of the metric.
        hyperparameters: The selected ones, or None until tuning can select them.
        runs: The runs with those hyperparameters, including diverged and failed ones.
        pending: The number of planned runs, for tuning or scoring, that are missing.
        step_seconds: The median step time on the summary's hardware.
        seconds: The median duration of a finished run on that hardware.
        versus_baseline: Its metric minus the baseline's after the last epoch. It has no values if a
            run of either diverged, because the remaining runs are a biased sample.
        at_equal_time: The same, at the time when the faster of the two ends. It also has no values
            without step times, or if the slower has not finished an epoch by then.
        control: The name of this activation with its parameters frozen, if the study has it.
        versus_control: Its metric minus that control's, which is the effect of learning.
    """

    plan: ActivationPlan
    measure: Metric
    hyperparameters: Hyperparameters | None
    runs: list[RunResult]
    pending: int
    step_seconds: float | None
    seconds: float | None
    versus_baseline: PairedDifference
    at_equal_time: PairedDifference
    control: str | None
    versus_control: PairedDifference | None

    @property
    def activation(self) -> str:
        return self.plan.activation

    @property
    def finished(self) -> list[RunResult]:
        """The runs that did not diverge."""
        return [run for run in self.runs if not run.diverged]

    @property
    def diverged(self) -> int:
        """The number of runs that diverged or failed."""
        return len(self.runs) - len(self.finished)

    @property
    def learning_rate(self) -> float | None:
        return self.hyperparameters.learning_rate if self.hyperparameters else None

    @property
    def weight_decay(self) -> float | None:
        """None unless the plan has its own weight decays."""
        return self.hyperparameters.weight_decay if self.hyperparameters else None

    @property
    def metrics(self) -> list[float]:
        """The last epoch's metric in each run that did not diverge."""
        return [run.metric[-1] for run in self.finished]

    @property
    def metric(self) -> float | None:
        """The mean of ``metrics``, which excludes diverged runs."""
        return statistics.fmean(self.metrics) if self.finished else None

    @property
    def accuracy(self) -> float | None:
        """``metric`` if that is an accuracy, as a fraction from 0 to 1, and otherwise None."""
        return self.metric if self.measure.key == "accuracy" else None

    @property
    def activation_parameters(self) -> int | None:
        return self.runs[0].activation_parameters if self.runs else None

    @property
    def is_learnable(self) -> bool:
        """Whether it is known to have parameters that are trained."""
        return bool(self.control or (self.activation_parameters and not is_frozen(self.activation)))

    @property
    def differences(self) -> list[float]:
        """Its metric minus the baseline's, for each seed that both have."""
        return self.versus_baseline.values

    @property
    def difference(self) -> float | None:
        """The mean of ``differences``."""
        return self.versus_baseline.mean

    @property
    def interval(self) -> ConfidenceInterval | None:
        """The corrected 95% confidence interval of ``difference``, given two or more seeds."""
        return self.versus_baseline.interval

    @property
    def outcome(self) -> str:
        """better, worse, unclear, diverged, or untested if there is no confidence interval."""
        return "diverged" if self.diverged else self.versus_baseline.outcome


@dataclasses.dataclass(frozen=True)
class Summary:
    """A study's rows, with the baseline's first. ``summary["mrelu"]`` is a row by name.

    Attributes:
        score: The split on which the metric was measured.
        hardware: The most frequent hardware. Step times come from its runs alone.
    """

    study: Study
    score: SplitName
    rows: list[Row]
    hardware: str | None

    @property
    def baseline(self) -> Row:
        return self.rows[0]

    @property
    def split_prefix(self) -> str:
        return self.study.setup.format_split_prefix(self.score)

    @property
    def pending(self) -> int:
        return sum(row.pending for row in self.rows)

    def __getitem__(self, activation: str) -> Row:
        rows = {row.activation: row for row in self.rows}
        return rows[resolve_activation_name(activation, rows)]


def resolve_activation_name(activation: str, names: Collection[str]) -> str:
    """Returns the element of ``names`` that spells ``activation``."""
    for name in (activation, canonicalize_activation(activation)):
        if name in names:
            return name
    raise UserError(f"{activation!r} is not one of the activations compared: {', '.join(names)}.")


def summarize_study(
    study: Study, *, baseline: str | None = None, score: SplitName | None = None
) -> Summary:
    """Compares each activation with the baseline. Both options default to the study's."""
    score = score or study.score
    plans = study.get_plans(score)
    if not plans:
        raise UserError(f"This comparison was not scored on the {score} split.")
    if baseline is None:
        baseline = study.baseline if study.baseline in plans else next(iter(plans))
    baseline = resolve_activation_name(baseline, plans)

    metric = study.setup.metric
    selected = {name: study.select_hyperparameters(plan) for name, plan in plans.items()}
    keys = {
        name: plans[name].get_scoring_keys(candidate) if candidate else []
        for name, candidate in selected.items()
    }
    runs = {name: [study.runs[key] for key in keys[name] if key in study.runs] for name in plans}
    hardware_counts = collections.Counter(run.hardware for name in runs for run in runs[name])
    hardware = max(hardware_counts, key=hardware_counts.__getitem__, default=None)
    timed_runs = {name: [run for run in runs[name] if run.hardware == hardware] for name in plans}
    step_seconds = {
        name: _compute_median(r.step_seconds for r in timed_runs[name]) for name in plans
    }
    controls = _find_controls(plans)

    def create_difference(
        name: str, reference: str, values: list[float], comparison_count: int
    ) -> PairedDifference:
        return PairedDifference(
            values,
            comparison_count * _count_candidates(plans[name]) * _count_candidates(plans[reference]),
            _compute_resolution(study, score, runs[name] + runs[reference]),
            metric.sign,
            limit=1 if metric.is_fraction else math.inf,
        )

    def create_row(name: str) -> Row:
        pairs = [] if name == baseline else pairing.pair_runs(runs[name], runs[baseline])
        equal_time_values, versus_control = [], None
        if (seconds := step_seconds[name]) and (baseline_seconds := step_seconds[baseline]):
            equal_time_values = pairing.subtract_at_equal_time(pairs, seconds / baseline_seconds)
        if control := controls.get(name):
            values = pairing.subtract_final(pairing.pair_runs(runs[name], runs[control]))
            versus_control = create_difference(name, control, values, len(controls))
        return Row(
            plan=plans[name],
            measure=metric,
            hyperparameters=selected[name],
            runs=runs[name],
            pending=len(study.list_pending(plans[name])),
            step_seconds=seconds,
            seconds=_compute_median(run.seconds for run in timed_runs[name] if not run.diverged),
            versus_baseline=create_difference(
                name, baseline, pairing.subtract_final(pairs), len(plans) - 1
            ),
            at_equal_time=dataclasses.replace(
                create_difference(name, baseline, equal_time_values, len(plans) - 1),
                is_reliable=has_stable_step_time(runs[name])
                and has_stable_step_time(runs[baseline]),
            ),
            control=control,
            versus_control=versus_control,
        )

    rows = [create_row(name) for name in dict.fromkeys([baseline, *plans])]
    return Summary(study, score, rows, hardware)


def has_stable_step_time(runs: Iterable[RunResult]) -> bool:
    times = [run.step_seconds for run in runs if run.step_seconds]
    return not times or max(times) <= _MAX_STEP_TIME_RATIO * min(times)


def _compute_resolution(study: Study, score: SplitName, runs: list[RunResult]) -> float:
    if study.setup.metric.is_fraction and score in study.setup.sizes:
        return 1 / study.setup.sizes[score]
    magnitude = max((abs(run.metric[-1]) for run in runs if run.metric), default=0)
    return magnitude * 10 ** (1 - METRIC_DIGITS)


def _count_candidates(plan: ActivationPlan) -> int:
    """A candidate selected on the scored runs needs a correction for all that were tried."""
    return len(plan.candidates) if plan.reuses_tuning_runs else 1


def _find_controls(names: Collection[str]) -> dict[str, str]:
    """Maps each activation to its frozen control, if that is among ``names``."""
    frozen = {get_control_name(name): name for name in names if is_frozen(name)}
    return {
        name: control
        for name in names
        if not is_frozen(name) and (control := frozen.get(get_control_name(name)))
    }


def _compute_median(durations: Iterable[float | None]) -> float | None:
    known = [seconds for seconds in durations if seconds]
    return statistics.median(known) if known else None
