"""One command's part of a study: validated against the output directory, then run under a lock."""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Mapping

from rich.console import Console

from jaxacts.experiments.comparison import version_1
from jaxacts.experiments.comparison.model_fingerprint import compute_fingerprint
from jaxacts.experiments.comparison.options import ComparisonConfig
from jaxacts.experiments.comparison.planner import add_plans
from jaxacts.experiments.comparison.run_results import MeasureExtras
from jaxacts.experiments.comparison.runner import Runner
from jaxacts.experiments.comparison.shared_directory import open_study
from jaxacts.experiments.comparison.training_task import TrainerCache, TrainingTask
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.options import format_flag
from jaxacts.experiments.studies.fingerprint import REFERENCE_KEY, ModelFingerprint
from jaxacts.experiments.studies.results import RunKey
from jaxacts.experiments.studies.study import ActivationPlan, Study
from jaxacts.experiments.studies.study_directory import StudyDirectory
from jaxacts.experiments.training import Activation, TrainingOptions
from jaxacts.experiments.training.callbacks import EpochCallback


@dataclasses.dataclass
class Job:
    """Starts, resumes or extends the study in ``directory``.

    Attributes:
        requested: The options as the user gave them. ``task.options`` has the values in use.
        command: The command line that reproduces these runs.
        measure_extras: Returns a finished run's ``extras``.
        assume_same_model: Whether to replace the saved fingerprints instead of comparing them.
    """

    task: TrainingTask
    requested: TrainingOptions
    comparison: ComparisonConfig
    activations: Mapping[str, Activation | None]
    directory: StudyDirectory
    command: str
    measure_extras: MeasureExtras | None = None
    assume_same_model: bool = False
    on_epoch: EpochCallback | None = None

    def __post_init__(self) -> None:
        comparison, requested = self.comparison, self.requested
        grids = {
            "learning_rate": comparison.learning_rates,
            "weight_decay": comparison.weight_decays,
        }
        for name, grid in grids.items():
            if grid and (value := requested.to_settings()[name]) is not None:
                flag = format_flag(name)
                raise UserError(
                    f"{flag} and {flag}s are mutually exclusive, got {value} and {grid}."
                )
        requested.check_tunable(**{name: bool(grid) for name, grid in grids.items()})
        self.trainers = TrainerCache(self.task, self.activations)

    def list_pending(self) -> list[RunKey]:
        """Returns the runs that ``run`` would train. Nothing is written."""
        study, plans = self._load_and_plan()
        return study.list_pending(*plans)

    def run(self, console: Console, deadline: float = math.inf) -> bool:
        """Trains until ``deadline``, and returns whether all the runs have finished."""
        with open_study(self.directory, self._load_and_validate) as (study, plans):
            console.print(study.setup.describe())
            options = self.task.options
            if self.comparison.learning_rates:
                options = dataclasses.replace(options, learning_rate=None)
            if self.comparison.weight_decays:
                options = dataclasses.replace(options, weight_decay=None)
            if line := self.requested.describe_resolved(options):
                console.print(line)
            if study.sites and not console.quiet:
                from jaxacts.experiments.report import tables  # Matplotlib is slow to import.

                tables.print_table(*tables.format_site_table(study), console)
                if self.task.exclusions:
                    console.print(self.task.exclusions)
            runner = Runner(
                study, plans, self.directory, self.trainers, self.measure_extras, self.on_epoch
            )
            return runner.run(console, deadline)

    def _load_and_validate(self) -> tuple[Study, list[ActivationPlan]]:
        study, plans = self._load_and_plan()
        # Creating a trainer traces its model, so an invalid one raises before anything is saved.
        for name, split in {
            k.activation: k.split for k in study.list_pending(*plans)[::-1]
        }.items():
            self.trainers.get(name, split)
        return study, plans

    def _load_and_plan(self) -> tuple[Study, list[ActivationPlan]]:
        study = current = self._create_study()
        if self.directory.validate_contents():
            study = self.directory.read()
            self.directory.reject_differences(study.setup.describe_differences(current.setup))
            for key in sorted(current.fingerprints.keys() & study.list_unverified()):
                self._verify_version_1(study, key)
                study.fingerprints[key] = current.fingerprints[key]
            if self.assume_same_model:
                study.fingerprints |= current.fingerprints
            self.directory.reject_differences(study.describe_differences(current))
            study.add_fingerprints(current)
            study.sites = current.sites
        learning_rate = self.task.options.peak_learning_rate
        is_default = not self.comparison.learning_rates and self.requested.learning_rate is None
        plans = add_plans(
            study,
            self.comparison,
            self.activations,
            learning_rate,
            is_default_learning_rate=is_default,
        )
        if self.comparison.note or not study.setup.note:
            study.setup = dataclasses.replace(study.setup, note=current.setup.note)
        study.commands = [*(old for old in study.commands if old != self.command), self.command]
        return study, plans

    def _create_study(self) -> Study:
        config, fingerprints = self.task.config, dict(self._fingerprints)
        if fingerprints:
            digest = hashlib.sha256(repr(fingerprints[REFERENCE_KEY]).encode()).hexdigest()
            config = dataclasses.replace(config, model_id=digest[:12])
        baseline = next(iter(self.activations))
        sites = list(self.task.sites)
        return Study(
            config, baseline, self.comparison.score, fingerprints=fingerprints, sites=sites
        )

    def _verify_version_1(self, study: Study, key: str) -> None:
        if key != REFERENCE_KEY:
            version_1.check_training(key, self.trainers.get(key, "test"))
            return
        if not self.assume_same_model:
            differences = version_1.describe_digest_difference(self.task, study.setup.model_id)
            self.directory.reject_differences(differences)
        version_1.check_training(key, self.task.create_trainer(Activation.parse("relu"), "test"))

    @functools.cached_property
    def _fingerprints(self) -> dict[str, ModelFingerprint | None]:
        if self.task.reference is None:
            return {}
        return {REFERENCE_KEY: compute_fingerprint(self.task.reference)} | {
            name: compute_fingerprint(self.trainers.get(name, "test"))
            if a and a.is_custom
            else None
            for name, a in self.activations.items()
        }
