"""A run's directory: ``run.json`` and ``metrics.jsonl``, beside the checkpoints."""

import contextlib
import dataclasses
import datetime
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from etils import epath

from jaxacts.experiments import data as datasets
from jaxacts.experiments.data.text import PYTHON_CORPUS
from jaxacts.experiments.options import describe_differences
from jaxacts.experiments.runtime.environment import describe_environment
from jaxacts.experiments.storage.files import write_text_atomic
from jaxacts.experiments.storage.output_directory import OutputDirectory
from jaxacts.experiments.training.epoch_metrics import EpochMetrics
from jaxacts.experiments.training.options import RunSettings
from jaxacts.experiments.training.stored_settings import StoredSettings, get_defaults_version


@dataclasses.dataclass(frozen=True)
class RunMetadata:
    """The contents of ``run.json``.

    Attributes:
        settings: The run's options, with every default resolved.
        fingerprint: The digest of the training and test arrays.
        class_names: The name of each logit.
        image_shape: The height, width and channel count of an image, or the context length.
        image_dtype: The dtype of its values.
        starts: The time, precision, versions and hardware of each start and resumption.
        defaults_version: Identifies the defaults that applied when the run was created.
        auto_options: The values that ``--batch-size auto`` chose then, if it was given.
        data_revisions: The loader fixes that changed the arrays.
    """

    settings: RunSettings
    fingerprint: str
    class_names: list[str]
    image_shape: list[int]
    image_dtype: str
    starts: list[dict[str, Any]]
    defaults_version: int
    auto_options: dict[str, Any]
    data_revisions: list[str]

    @classmethod
    def create(
        cls,
        settings: RunSettings,
        dataset: datasets.Dataset,
        auto_options: dict[str, Any] | None = None,
    ) -> Self:
        """Returns the metadata of a run that starts now."""
        if settings.data not in ([PYTHON_CORPUS] if settings.is_text else datasets.NAMES):
            data = str(Path(settings.data).expanduser().resolve())
            settings = dataclasses.replace(settings, data=data)
        start = {
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
            "precision": settings.dtype,
            **describe_environment(),
        }
        return cls(
            settings.resolve_defaults(),
            dataset.fingerprint(),
            list(dataset.class_names),
            list(dataset.train.images.shape[1:]),
            dataset.train.images.dtype.name,
            [start],
            get_defaults_version(),
            auto_options or {},
            sorted(dataset.revisions),
        )

    def describe_differences(self, current: Self) -> list[str]:
        """Returns why ``current`` is another run. The same arrays may come from another path."""
        settings = dataclasses.asdict(self.settings)
        differences = describe_differences(
            settings, dataclasses.asdict(current.settings) | {"data": settings["data"]}
        )
        if self.fingerprint != current.fingerprint:
            differences.append(
                f"the data's images or labels differ (it was {self.settings.data}, "
                f"and is now {current.settings.data})"
                + datasets.explain_revisions(self.data_revisions, current.data_revisions)
            )
        return differences


class RunDirectory(OutputDirectory):
    metadata_name, format_name, kind = "run.json", "jaxacts run", "run"

    @property
    def checkpoints(self) -> epath.Path:
        return self.path / "checkpoints"

    def read(self) -> RunMetadata:
        with self.open_metadata() as fields:
            stored = StoredSettings(
                fields.pop("settings"), fields["defaults_version"], fields["auto_options"]
            )
            return RunMetadata(RunSettings(**stored.fill_defaults(RunSettings)), **fields)

    def apply_stored_settings(self, settings: RunSettings) -> RunSettings:
        """Returns ``settings`` after ``StoredSettings.apply_to``, if the directory has a run."""
        if not self.validate_contents():
            return settings
        saved = self.read()
        values = dataclasses.asdict(saved.settings)
        return StoredSettings(values, saved.defaults_version, saved.auto_options).apply_to(settings)

    @contextlib.contextmanager
    def lock_for_run(self, metadata: RunMetadata) -> Iterator[None]:
        """Locks the directory, which must be empty or hold the same run, and saves a new run."""
        with self.lock_and_load(lambda: self._read_same_run(metadata)) as saved:
            if saved is None:
                self.add_start(metadata)
            yield

    def add_start(self, metadata: RunMetadata) -> None:
        """Saves ``metadata``, with its start appended to those in the directory."""
        saved = self._read_same_run(metadata) or metadata
        earlier_starts = [start for start in saved.starts if start not in metadata.starts]
        updated = dataclasses.replace(
            metadata,
            starts=earlier_starts + metadata.starts,
            defaults_version=saved.defaults_version,
            auto_options=saved.auto_options,
        )
        self.write_metadata(dataclasses.asdict(updated))

    def write_metrics(self, history: Sequence[EpochMetrics]) -> None:
        self.check_lock()
        lines = (json.dumps(metrics.to_dict()) + "\n" for metrics in history)
        write_text_atomic(self.path / "metrics.jsonl", "".join(lines))

    def _read_same_run(self, metadata: RunMetadata) -> RunMetadata | None:
        """Returns the saved metadata, if any. Raises ``UserError`` if it is of another run."""
        if not self.validate_contents():
            return None
        saved = self.read()
        self.reject_differences(saved.describe_differences(metadata))
        return saved
