"""The configuration that all runs of a study share."""

import dataclasses
from collections.abc import Collection
from typing import Any, Self

from jaxacts.experiments.console import format_count
from jaxacts.experiments.data import explain_revisions
from jaxacts.experiments.options import describe_differences
from jaxacts.experiments.tasks.metric import Metric
from jaxacts.experiments.training.options import Experiment
from jaxacts.experiments.training.stored_settings import StoredSettings


@dataclasses.dataclass(frozen=True)
class StudyConfig:
    """The model, dataset and hyperparameters of a study. Every result file repeats them.

    With a custom loop, ``settings`` has the model's name and the user's own keys, and ``data``,
    ``fingerprint``, ``sizes`` and ``scale`` may be empty.

    Attributes:
        settings: The model's name and the training options, except the learning rate.
        data: The dataset's name.
        fingerprint: The digest of its arrays.
        sizes: The class count or vocabulary size, if any, and the example count of each split. The
            validation examples are part of the training split, and are held out only in runs that
            are evaluated on them.
        scale: full, reduced or smoke.
        note: A remark on the data.
        defaults_version: Identifies the defaults that applied when the study was created.
        auto_options: The values that ``--batch-size auto`` chose then, if it was given.
        data_revisions: The loader fixes that changed the arrays.
        model_id: For a custom model, its digest when the study was created. It associates result
            files with their study; ``Study.fingerprints`` identifies the model.
        metric: The quantity by which runs are ranked.
    """

    settings: dict[str, Any]
    data: str
    fingerprint: str
    sizes: dict[str, int]
    scale: str
    note: str
    defaults_version: int
    auto_options: dict[str, Any] = dataclasses.field(default_factory=dict)
    data_revisions: list[str] = dataclasses.field(default_factory=list)
    model_id: str | None = None
    metric: Metric = dataclasses.field(kw_only=True)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        others = {name: value for name, value in fields.items() if name != "metric"}
        return cls(**others, metric=Metric(**fields["metric"]))

    @property
    def has_custom_loop(self) -> bool:
        """Whether the runs come from the user's own training loop, through ``compare_runs``."""
        return not self.fingerprint

    def format_split_prefix(self, split: str) -> str:
        """Returns the word before the metric's name. A custom loop's split is unknown."""
        return "" if self.has_custom_loop else f"{split} "

    @property
    def stored_settings(self) -> StoredSettings:
        return StoredSettings(self.settings, self.defaults_version, self.auto_options)

    def describe_differences(self, other: Self, ignored_options: Collection[str] = ()) -> list[str]:
        """Returns why the runs of the two are not comparable. Names and notes are ignored."""
        if self.has_custom_loop != other.has_custom_loop:
            return ["one is from compare_runs, and the other is from compare"]
        if self.has_custom_loop:
            differences = [
                f"the setting {name!r} was {saved!r}, and is now {current!r}"
                for name in self.settings | other.settings
                if (saved := self.settings.get(name)) != (current := other.settings.get(name))
            ]
        else:
            differences = self._describe_option_differences(other, ignored_options)
        if self.metric != other.metric:
            differences.append(f"the metric was {self.metric}, and is now {other.metric}")
        if self.fingerprint != other.fingerprint:
            differences.append(
                f"the examples or labels differ ({self.data}, and now {other.data})"
                + explain_revisions(self.data_revisions, other.data_revisions)
            )
        return differences

    def describe(self) -> str:
        """Returns the scale of the experiment as a one-line caption."""
        if self.has_custom_loop:
            data = f" on {self.data}" if self.data else ""
            return f"Custom training loop: {self.settings['model']}{data}. {self.note}".strip()
        width, epochs = self.settings.get("width", 1), self.settings["epochs"]
        model = self.settings["model"] + ("" if width == 1 else f" at width {width:g}")
        image_size = self.settings.get("image_size")
        data = self.data + (f" at {image_size}×{image_size}" if image_size else "")
        return (
            f"{self.scale.capitalize()} scale: {model} on {data}, {self.sizes['train']:,} "
            f"training examples, {format_count(epochs, 'epoch')}. {self.note}"
        ).strip()

    def _describe_option_differences(self, other: Self, ignored: Collection[str]) -> list[str]:
        names = (self.settings | other.settings).keys() - set(ignored)
        if self.model_id and other.model_id:
            names -= {"model"}
        saved, current = (
            {name: value for name, value in settings.items() if name in names}
            for settings in (c.stored_settings.fill_defaults(Experiment) for c in (self, other))
        )
        return describe_differences(saved, current)
