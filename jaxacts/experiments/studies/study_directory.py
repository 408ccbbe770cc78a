"""A study's directory: ``study.json`` holds the plan, and ``runs/`` a file for each result."""

import dataclasses

from etils import epath

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.storage.output_directory import OutputDirectory
from jaxacts.experiments.storage.versioned_json import open_versioned_json, write_versioned_json
from jaxacts.experiments.studies.config import StudyConfig
from jaxacts.experiments.studies.fingerprint import ModelFingerprint
from jaxacts.experiments.studies.results import RunResult
from jaxacts.experiments.studies.study import ActivationPlan, SiteRecord, Study
from jaxacts.experiments.training import TrainingOptions

# Like the hardware, these affect only rounding and speed, so merged parts may differ in them.
MERGEABLE_OPTIONS = ("remat",)

_RESULT_FORMAT = "jaxacts result"


class StudyDirectory(OutputDirectory):
    metadata_name, format_name, kind = "study.json", "jaxacts study", "comparison"

    @property
    def checkpoints(self) -> epath.Path:
        """The directory for the checkpoints of the run in progress."""
        return self.path / "checkpoints"

    def read(self) -> Study:
        study = self._read_plan()
        for file in sorted((self.path / "runs").glob("[!.]*.json")):
            with open_versioned_json(file, _RESULT_FORMAT) as fields:
                config = StudyConfig.from_json(fields.pop("setup"))
                if not fields["metric"]:  # A custom loop can fail before its metric is known.
                    config = dataclasses.replace(config, metric=study.setup.metric)
                differences = study.setup.describe_differences(config, MERGEABLE_OPTIONS)
                differences += ["the model differs"] * (config.model_id != study.setup.model_id)
                if differences:
                    raise UserError(
                        f"{file} belongs to a different study: {'; '.join(differences)}."
                    )
                run = RunResult.from_json(fields, study.setup)
                study.runs[run.key] = run
        return study

    def apply_stored_settings[T: TrainingOptions](self, options: T) -> T:
        """Returns ``options`` after ``StoredSettings.apply_to``, if the directory has a study."""
        if not self.metadata_file.exists():
            return options
        return self._read_plan().setup.stored_settings.apply_to(options)

    def write_plan(self, study: Study) -> None:
        fields = dataclasses.asdict(dataclasses.replace(study, runs={}))
        del fields["runs"]
        self.write_metadata(fields)

    def write_run(self, config: StudyConfig, run: RunResult) -> None:
        self.check_lock()
        (self.path / "runs").mkdir(exist_ok=True)
        fields = {"setup": dataclasses.asdict(config), **dataclasses.asdict(run)}
        write_versioned_json(self.path / "runs" / run.key.file_name, _RESULT_FORMAT, fields)

    def _read_plan(self) -> Study:
        with self.open_metadata() as fields:
            fields["setup"] = StudyConfig.from_json(fields["setup"])
            fields["arms"] = [ActivationPlan(**plan) for plan in fields["arms"]]
            fields["fingerprints"] = {
                key: value and ModelFingerprint(**value)
                for key, value in fields["fingerprints"].items()
            }
            fields["sites"] = [SiteRecord(**site) for site in fields["sites"]]
            study = Study(**fields)
            names = [study.baseline, *(plan.activation for plan in study.arms)]
            if not all(text.isprintable() for text in (study.setup.describe(), *names)):
                raise ValueError("a name in it is not one line of text")
            return study
