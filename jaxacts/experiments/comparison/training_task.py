"""What activations are compared on: a model, a dataset and hyperparameters."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import flax.linen as nn

from jaxacts.experiments.comparison.model_fingerprint import ReferenceActivation
from jaxacts.experiments.comparison.options import ComparisonConfig
from jaxacts.experiments.data import Dataset
from jaxacts.experiments.data.iterables import IterableDataset
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.studies.config import StudyConfig
from jaxacts.experiments.studies.results import SplitName
from jaxacts.experiments.studies.study import SiteRecord
from jaxacts.experiments.tasks import Metric
from jaxacts.experiments.training import Activation, Experiment, Trainer, TrainingOptions
from jaxacts.experiments.training.activation import Factory
from jaxacts.experiments.training.adapters import ModelAdapter, RewrittenAdapter, is_model_factory
from jaxacts.experiments.training.forward_pass import get_trace_batch_size
from jaxacts.experiments.training.inputs import get_abstract_batch
from jaxacts.experiments.training.options import CUSTOM
from jaxacts.experiments.training.stored_settings import get_defaults_version
from jaxacts.rewrite import ActivationSite
from jaxacts.rewrite.api import Selector


@dataclasses.dataclass(frozen=True)
class TrainingTask:
    """A model whose activation can be chosen, with its dataset and hyperparameters.

    Attributes:
        build_model: Returns the model with an activation.
        config: The study's configuration.
        options: The hyperparameters, with ``config.auto_options`` applied.
        trainer_kwargs: Further keywords of ``Trainer``.
        reference: For a custom model, its trainer as written or with ``ReferenceActivation``.
        base: An unedited model, from which ``build_model`` derives the others.
        sites: The activations that are replaced in ``base``.
        exclusions: A listing of those that stay unchanged.
    """

    build_model: Callable[[Activation], Any]
    dataset: Dataset
    options: TrainingOptions
    config: StudyConfig
    trainer_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    reference: Trainer | None = None
    base: ModelAdapter | None = None
    sites: Sequence[SiteRecord] = ()
    exclusions: str = ""

    @classmethod
    def from_builtin_model(
        cls, experiment: Experiment, dataset: Dataset, comparison: ComparisonConfig
    ) -> Self:
        """``dataset`` is the result of ``experiment.load_data()``."""
        build_model = functools.partial(experiment.build_model, num_classes=dataset.num_classes)
        auto_options = {}
        if experiment.batch_size == "auto":  # Chosen with ReLU, for all activations.
            relu_model = build_model(Activation.parse("relu"))
            auto_options = Trainer(relu_model, dataset, experiment).auto_options
        experiment = dataclasses.replace(experiment, **auto_options)
        settings = _get_settings(experiment, "data") | {"precision": experiment.dtype}
        is_reduced = experiment.width < 1 or experiment.image_size is not None
        config = _create_config(
            settings, auto_options, dataset, comparison, dataset.task.metric, is_reduced
        )
        return cls(build_model, dataset, experiment, config)

    @classmethod
    def from_custom_model(
        cls,
        model: Any,
        dataset: Dataset,
        options: TrainingOptions,
        comparison: ComparisonConfig,
        where: Selector = None,
        **trainer_kwargs: Any,
    ) -> Self:
        """``model`` is unedited, or builds a Linen module from a factory of activation layers."""
        if options.precision != "auto":
            raise UserError(
                f"precision must be 'auto' for a custom model, got {options.precision!r}. "
                "Set your model's dtype."
            )
        if comparison.weight_decays and options.weight_decay is None:
            # Each run overrides it, but a custom optimizer may require a value.
            options = dataclasses.replace(options, weight_decay=comparison.weight_decays[0])
        base, settings, exclusions = None, dict[str, Any](), ""
        sites: Mapping[str, ActivationSite] = {}
        build_model: Callable[[Activation], Any]
        if not is_model_factory(model):
            reference = Trainer(model, dataset, options, **trainer_kwargs)
            base, x = reference.adapter, get_abstract_batch(dataset, get_trace_batch_size(dataset))
            build_model = functools.partial(RewrittenAdapter, base, x, where=where)
            rewritten = build_model(Activation.parse("relu"))
            sites, exclusions = rewritten.sites, rewritten.exclusions
            settings |= {} if where is None else {"where": " ".join(sites)}
        elif where is not None:
            raise UserError("where selects the activations of an unedited model, not a factory's.")
        else:
            reference = _create_reference_trainer(model, dataset, options, trainer_kwargs)
            build_model = functools.partial(_build_from_factory, model)
        options = dataclasses.replace(options, **reference.auto_options)
        settings |= {"model": reference.adapter.name} | _get_settings(options, "precision")
        settings |= {"loss": CUSTOM} if trainer_kwargs.get("loss_fn") else {}
        settings |= {"schedule": CUSTOM} if options.schedule else {}
        if isinstance(dataset, IterableDataset):
            settings["batch_size"] = reference.batch_size
        config = _create_config(
            settings, reference.auto_options, dataset, comparison, reference.task.metric, False
        )
        records = list(map(_create_site_record, sites.values()))
        return cls(
            build_model,
            dataset,
            options,
            config,
            trainer_kwargs,
            reference,
            base,
            records,
            exclusions,
        )

    def create_trainer(self, activation: Activation | None, split: SplitName) -> Trainer:
        """Returns a trainer that evaluates on ``split``, and has no other test data.

        With None as ``activation``, it trains the unedited model.
        """
        dataset = self._validation_dataset if split == "validation" else self.dataset
        model = self.build_model(activation) if activation else self.base
        return Trainer(model, dataset, self.options, activation=activation, **self.trainer_kwargs)

    @property
    def weight_count(self) -> int | None:
        """A custom model's parameter count. Learnable layers that it always has are included."""
        return self.reference.parameter_count if self.reference else None

    @functools.cached_property
    def _validation_dataset(self) -> Dataset:
        return self.dataset.with_validation(self.config.sizes["validation"])


@dataclasses.dataclass
class TrainerCache:
    """A task's trainers by activation name and split. One uses no device memory until it runs."""

    task: TrainingTask
    activations: Mapping[str, Activation | None]
    _trainers: dict[Any, Trainer] = dataclasses.field(default_factory=dict)

    def get(self, name: str, split: SplitName) -> Trainer:
        if (name, split) not in self._trainers:
            try:
                self._trainers[name, split] = self.task.create_trainer(
                    self.activations[name], split
                )
            except UserError as error:
                raise UserError(f"Cannot train with {name}: {error}") from error
        return self._trainers[name, split]

    def release(self, name_and_split: tuple[str, str] | None) -> None:
        self._trainers.pop(name_and_split, None)


def _create_site_record(site: ActivationSite) -> SiteRecord:
    return SiteRecord(site.name, site.format_input(), site.call_count, site.format_source())


def _build_from_factory(model: Callable[[Factory], nn.Module], activation: Activation) -> nn.Module:
    if activation.gated:
        raise UserError("gated=true applies to --model gpt, got a custom model.")
    return model(activation.factory)


def _create_reference_trainer(
    model: Callable[[Factory], nn.Module],
    dataset: Dataset,
    options: TrainingOptions,
    trainer_kwargs: Mapping[str, Any],
) -> Trainer:
    layer_count = 0

    def create_reference_layer(**module_options: Any) -> nn.Module:
        nonlocal layer_count
        layer_count += 1
        return ReferenceActivation(**module_options)

    hint = (
        "To replace the activations of an unedited model, pass a Linen module instance, or a "
        "function of rngs that builds an NNX module."
    )
    try:
        reference = Trainer(model(create_reference_layer), dataset, options, **trainer_kwargs)
    except TypeError as error:
        raise UserError(f"model(activation_factory) raised TypeError: {error}. {hint}") from error
    if not layer_count:
        raise UserError(
            f"{reference.adapter.name} never creates a layer with its activation factory, so every "
            f"activation would score the same. Call it as activation()(x). {hint}"
        )
    return reference


def _get_settings(options: TrainingOptions, excluded: str) -> dict[str, Any]:
    settings = options.resolve_defaults().to_settings()
    del settings["learning_rate"], settings[excluded]
    return settings


def _create_config(
    settings: dict[str, Any],
    auto_options: dict[str, Any],
    dataset: Dataset,
    comparison: ComparisonConfig,
    metric: Metric,
    is_reduced: bool,
) -> StudyConfig:
    sizes = {
        **({"classes": dataset.num_classes} if dataset.num_classes else {}),
        "train": len(dataset.train),
        "validation": dataset.get_validation_size(comparison.validation_fraction),
        "test": len(dataset.test),
    }
    if comparison.weight_decays:
        settings = settings | {"weight_decay": None}
    jpeg_note = "The images are JPEG copies." if dataset.is_jpeg_parquet else ""
    notes = jpeg_note, dataset.note, comparison.note
    return StudyConfig(
        settings | {"validation_fraction": comparison.validation_fraction},
        dataset.name if dataset.name.isprintable() else ascii(dataset.name),
        dataset.fingerprint(),
        sizes,
        "reduced" if is_reduced or dataset.sampled else "full",
        " ".join(filter(None, notes)).strip(),
        get_defaults_version(),
        auto_options,
        sorted(dataset.revisions),
        metric=metric,
    )
