"""A study: its planned runs, its finished runs, and the hyperparameters that they select."""

import dataclasses
import statistics
from collections.abc import Collection
from typing import Self

from jaxacts._registry import ORIGINAL
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.options import format_flag
from jaxacts.experiments.studies.config import StudyConfig
from jaxacts.experiments.studies.fingerprint import REFERENCE_KEY, ModelFingerprint
from jaxacts.experiments.studies.results import Hyperparameters, RunKey, RunResult, SplitName

SAME_MODEL_HINT = "if it computes the same as before, pass assume_same_model=True to compare"


@dataclasses.dataclass(frozen=True)
class ActivationPlan:
    """The planned runs of one activation, which is scored on ``split``.

    If ``learning_rates`` or ``weight_decays`` is empty, the study's settings apply.
    """

    activation: str
    split: SplitName
    learning_rates: list[float]
    seeds: list[int]
    tuning_seeds: list[int]
    weight_decays: list[float] = dataclasses.field(default_factory=list)

    @property
    def candidates(self) -> list[Hyperparameters]:
        """The tuning grid, which has at least one point."""
        return [
            Hyperparameters(learning_rate, weight_decay)
            for learning_rate in self.learning_rates or (None,)
            for weight_decay in self.weight_decays or (None,)
        ]

    @property
    def tuning_keys(self) -> list[RunKey]:
        """The runs that select the hyperparameters."""
        candidates = self.candidates if len(self.candidates) > 1 else []
        return [
            RunKey(self.activation, learning_rate, seed, "validation", weight_decay)
            for seed in self.tuning_seeds
            for learning_rate, weight_decay in candidates
        ]

    @property
    def reuses_tuning_runs(self) -> bool:
        """Whether some runs both select the hyperparameters and are scored, which biases scores."""
        return self.split == "validation" and any(k.seed in self.seeds for k in self.tuning_keys)

    def get_scoring_keys(self, hyperparameters: Hyperparameters) -> list[RunKey]:
        learning_rate, weight_decay = hyperparameters
        return [
            RunKey(self.activation, learning_rate, seed, self.split, weight_decay)
            for seed in self.seeds
        ]


@dataclasses.dataclass(frozen=True)
class SiteRecord:
    """A replaced activation of an unedited model; see ``rewrite.ActivationSite``."""

    name: str
    input: str
    call_count: int
    source: str


@dataclasses.dataclass
class Study:
    """The contents of a comparison's directory. The field names are keys of ``study.json``.

    Attributes:
        score: The split that the report describes by default.
        commands: The commands that created the runs.
        fingerprints: For a custom model, its fingerprint with each custom activation and under
            ``REFERENCE_KEY``. A catalog activation is identified by its name, and maps to None.
        sites: The activations that are replaced in an unedited model. It is empty for any other
            model, and in a study that jaxacts 0.2.0 wrote.
    """

    setup: StudyConfig
    baseline: str
    score: SplitName
    arms: list[ActivationPlan] = dataclasses.field(default_factory=list)
    commands: list[str] = dataclasses.field(default_factory=list)
    fingerprints: dict[str, ModelFingerprint | None] = dataclasses.field(default_factory=dict)
    sites: list[SiteRecord] = dataclasses.field(default_factory=list)
    runs: dict[RunKey, RunResult] = dataclasses.field(default_factory=dict)

    def get_plans(self, split: SplitName) -> dict[str, ActivationPlan]:
        return {plan.activation: plan for plan in self.arms if plan.split == split}

    def add_plan(self, plan: ActivationPlan, *, allow_larger_grid: bool = True) -> ActivationPlan:
        """Adds ``plan``, or extends the saved plan of its activation and split, and returns it."""
        saved = self.get_plans(plan.split).get(plan.activation)
        if saved is None:
            self.arms.append(plan)
            return plan
        is_unchanged = saved.candidates == plan.candidates
        if not (is_unchanged or (allow_larger_grid and {*saved.candidates} < {*plan.candidates})):
            raise create_grid_error(saved, plan)
        extended = dataclasses.replace(
            plan,
            seeds=sorted({*plan.seeds, *saved.seeds}),
            tuning_seeds=sorted(
                {*plan.tuning_seeds, *(saved.tuning_seeds if is_unchanged else [])}
            ),
        )
        self.arms[self.arms.index(saved)] = extended
        return extended

    def get_tuning_runs(self, plan: ActivationPlan) -> dict[Hyperparameters, list[RunResult]]:
        """Returns each candidate's tuning runs, for the seeds that all candidates have finished."""
        unfinished_seeds = {key.seed for key in plan.tuning_keys if key not in self.runs}
        runs: dict[Hyperparameters, list[RunResult]] = {}
        for key in plan.tuning_keys:
            if key.seed not in unfinished_seeds:
                runs.setdefault(key.hyperparameters, []).append(self.runs[key])
        return runs

    def select_hyperparameters(self, plan: ActivationPlan) -> Hyperparameters | None:
        """Minimizes the divergence count, then optimizes the metric; None until tuned."""
        if len(plan.candidates) == 1:
            return plan.candidates[0]
        runs = self.get_tuning_runs(plan)

        def compute_rank_key(candidate: Hyperparameters) -> tuple[int, float]:
            values = [run.metric[-1] for run in runs[candidate] if not run.diverged]
            return len(values), self.setup.metric.sign * statistics.fmean(values or [0])

        return max(runs, key=compute_rank_key, default=None)

    def list_pending(self, *plans: ActivationPlan) -> list[RunKey]:
        """Returns the missing runs. Until tuning ends, the scored runs' keys are provisional."""
        keys = []
        for plan in plans:
            hyperparameters = self.select_hyperparameters(plan) or plan.candidates[0]
            keys += plan.tuning_keys + plan.get_scoring_keys(hyperparameters)
        return [key for key in dict.fromkeys(keys) if key not in self.runs]

    def describe_differences(self, other: Self, ignored_options: Collection[str] = ()) -> list[str]:
        """Returns why the runs of the two studies are not comparable."""
        # Other data or options change the fingerprints too, so those come second.
        return (
            self.setup.describe_differences(other.setup, ignored_options)
            or self._describe_model_differences(other)
            or self.describe_site_differences(other)
        )

    def describe_site_differences(self, other: Self) -> list[str]:
        """Returns a message if the two replaced different activations of one model."""
        saved, current = self._list_site_names(), other._list_site_names()
        if not ((self.sites or other.sites) and saved and current) or saved == current:
            return []
        removed, added = (
            ", ".join(sorted(names)[:5]) or "none" for names in (saved - current, current - saved)
        )
        return [f"other activations are replaced (no longer: {removed}; newly: {added})"]

    def list_unverified(self) -> list[str]:
        """Returns the fingerprint keys that a custom model's study from version 1 still lacks."""
        keys = [REFERENCE_KEY, *(plan.activation for plan in self.arms)]
        return [key for key in keys if self.setup.model_id and key not in self.fingerprints]

    def add_fingerprints(self, other: Self) -> None:
        """Adds the fingerprints of ``other``, which must have no differences from this study."""
        for key, fingerprint in other.fingerprints.items():
            saved = self.fingerprints.get(key)
            self.fingerprints[key] = (
                saved.add_programs(fingerprint) if saved and fingerprint else fingerprint
            )

    def _list_site_names(self) -> set[str]:
        """Without ``sites``, they are the layers that the runs have profiled."""
        runs = (run for run in self.runs.values() if run.activation != ORIGINAL)
        profiled_names = {layer.name for run in runs for layer in run.layers}
        return {site.name for site in self.sites} or profiled_names

    def _describe_model_differences(self, other: Self) -> list[str]:
        for first, second in ((self, other), (other, self)):
            for key in first.list_unverified():
                has_same_digest = (
                    key == REFERENCE_KEY and first.setup.model_id == second.setup.model_id
                )
                if not has_same_digest and (key == REFERENCE_KEY or second.fingerprints.get(key)):
                    return [
                        "the model or a custom activation differs, or is from jaxacts 0.1.0 and "
                        "unverified; to verify it, repeat its compare call"
                    ]
        for key in sorted(self.fingerprints.keys() & other.fingerprints.keys()):
            saved, current = self.fingerprints[key], other.fingerprints[key]
            if saved and current and (part := saved.describe_difference(current)):
                subject = "the model" if key == REFERENCE_KEY else f"the activation {key}"
                return [f"{subject} has changed in its {part}; {SAME_MODEL_HINT}"]
            if (saved is None) != (current is None):
                return [f"{key} names both a catalog activation and a custom one"]
        return []


def create_grid_error(saved: ActivationPlan, requested: ActivationPlan) -> UserError:
    """Returns the error for a ``requested`` grid that cannot replace the ``saved`` one."""
    names = [
        name
        for name in ("learning_rates", "weight_decays")
        if getattr(saved, name) != getattr(requested, name)
    ] or ["learning_rates"]

    def format_values(plan: ActivationPlan, name: str) -> str:
        return ",".join(f"{value:g}" for value in getattr(plan, name)) or "unset"

    before = " and ".join(f"{format_flag(name)} {format_values(saved, name)}" for name in names)
    after = " and ".join(format_values(requested, name) for name in names)
    return UserError(
        f"{saved.activation} had {before}, and {requested.activation} now has {after}. Include "
        f"the saved {' and '.join(names).replace('_', ' ')}, or choose another --out."
    )
