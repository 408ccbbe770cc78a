"""The entry points of a comparison: train the missing runs, then write the report."""

import dataclasses
import os
import shlex
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jaxacts._registry import ORIGINAL
from jaxacts._suggestions import format_suggestion
from jaxacts.experiments.comparison.activations import parse_activations
from jaxacts.experiments.comparison.duration import compute_deadline
from jaxacts.experiments.comparison.job import Job
from jaxacts.experiments.comparison.options import ComparisonConfig
from jaxacts.experiments.comparison.shared_directory import format_call, publish_study
from jaxacts.experiments.comparison.training_task import TrainingTask
from jaxacts.experiments.console import make_console
from jaxacts.experiments.data import Dataset
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.options import format_arguments
from jaxacts.experiments.runtime.distributed import is_primary_process, propagate_errors
from jaxacts.experiments.studies.study_directory import StudyDirectory
from jaxacts.experiments.studies.summary import Summary
from jaxacts.experiments.training import Experiment, TrainingOptions
from jaxacts.experiments.training.activation import Activation, Factory, parse_replacement
from jaxacts.experiments.training.adapters import is_model_factory
from jaxacts.experiments.training.callbacks import EpochCallback
from jaxacts.rewrite.api import Selector

DEFAULT_REPLACEMENTS = (ORIGINAL, "corrected:base=original", "mrelu")


def compare(
    model: Any,
    dataset: Dataset,
    out: str | os.PathLike[str],
    *,
    where: Selector = None,
    own_activations: Mapping[str, Factory] | None = None,
    loss_fn: Callable[..., Any] | None = None,
    metric_fn: Callable[..., Any] | None = None,
    higher_is_better: bool | None = None,
    train_kwargs: Mapping[str, Any] | None = None,
    eval_kwargs: Mapping[str, Any] | None = None,
    stream: bool | None = None,
    on_epoch: EpochCallback | None = None,
    assume_same_model: bool = False,
    minutes: float | None = None,
    quiet: bool = False,
    **options: Any,
) -> Summary:
    """Compares activations in your own model, and writes the report.

    Call it again to resume, or with more seeds, activations or learning rates to extend.

    Args:
        model: An unedited Linen module, or a function of ``rngs`` that builds an NNX module. Any
            other callable builds a Linen module from a factory of activation layers.
        dataset: From ``jaxacts.experiments.data``. It determines the task.
        out: A new or empty directory, or that of this same comparison.
        where: Selects an unedited model's activations, as in ``rewrite.find_activations``.
        own_activations: Factories of custom Linen layers, by names that ``activations`` can use.
        loss_fn: Replaces the task's loss. This and the next five are as for ``Trainer``.
        metric_fn: Replaces the task's metric.
        higher_is_better: The direction of ``metric_fn``.
        train_kwargs: The arguments and fields that select training mode.
        eval_kwargs: The same for evaluation mode.
        stream: Whether to prefetch batches from the host.
        on_epoch: Called after each epoch with its metrics and state, and with the run's
            ``RunKey`` if it has a parameter named ``run``.
        assume_same_model: Keeps the saved results although the fingerprint of the model or of a
            custom activation differs, and stores the new fingerprint. Pass it for one call.
        minutes: A time budget.
        quiet: Whether to print nothing.
        **options: Any fields of ``ComparisonConfig`` (``activations``, ``seeds``, ...) and of
            ``TrainingOptions`` (``epochs``, ``optimizer``, ...).

    Raises:
        UserError: An argument is invalid, or ``out`` holds something else. Nothing is saved.
        Interrupted: SIGINT or SIGTERM arrived. The finished runs are saved.
    """
    deadline = compute_deadline(minutes)
    # NumPy's scalars and arrays cannot be saved as JSON.
    options = jax.tree.map(lambda x: x.tolist() if hasattr(x, "tolist") else x, options)
    is_factory = is_model_factory(model)
    defaults = {} if is_factory else {"activations": DEFAULT_REPLACEMENTS}
    comparison, requested = _parse_keywords(defaults | options)
    parse = Activation.parse if is_factory else parse_replacement
    activations = parse_activations(comparison, own_activations or {}, parse)
    directory = StudyDirectory(out)
    task = TrainingTask.from_custom_model(
        *(model, dataset, directory.apply_stored_settings(requested), comparison, where),
        loss_fn=loss_fn,
        metric_fn=metric_fn,
        higher_is_better=higher_is_better,
        train_kwargs=train_kwargs,
        eval_kwargs=eval_kwargs,
        stream=stream,
    )
    shown = {name: requested.to_settings().get(name, value) for name, value in options.items()}
    shown |= {"assume_same_model": True} if assume_same_model else {}
    job = Job(
        *(task, requested, comparison, activations, directory),
        format_call("compare(model, dataset, out", shown),
        assume_same_model=assume_same_model,
        on_epoch=on_epoch,
    )
    return run_and_report(job, deadline, quiet=quiet)


def create_builtin_job(
    requested: Experiment,
    comparison: ComparisonConfig,
    out: str | os.PathLike[str],
    load_data: Callable[[Experiment], Dataset] = Experiment.load_data,
) -> Job:
    """Returns the job that starts, resumes or extends a built-in network's study in ``out``."""
    activations = parse_activations(comparison, {}, requested.parse_activation)
    directory = StudyDirectory(out)
    with propagate_errors():
        experiment = directory.apply_stored_settings(requested)
        dataset = load_data(experiment)
    task = TrainingTask.from_builtin_model(experiment, dataset, comparison)
    command = format_command(task.options, comparison, out)
    return Job(task, requested, comparison, activations, directory, command)


def run_and_report(job: Job, deadline: float, *, quiet: bool = False) -> Summary:
    console = make_console(quiet=quiet or not is_primary_process())
    job.run(console, deadline)
    return publish_study(job.directory, console)


def format_command(
    options: TrainingOptions, comparison: ComparisonConfig, out: str | os.PathLike[str]
) -> str:
    """Returns the command line for these runs, with every training default resolved."""
    fields = dataclasses.asdict(options.resolve_defaults()) | {"precision": options.dtype}
    if comparison.learning_rates:
        del fields["learning_rate"]
    if comparison.weight_decays:
        del fields["weight_decay"]
    defaults = dataclasses.asdict(ComparisonConfig()) | {"activations": None, "seeds": None}
    fields |= {k: v for k, v in dataclasses.asdict(comparison).items() if v != defaults[k]}
    return shlex.join(["jaxacts", "compare", *format_arguments(fields | {"out": os.fspath(out)})])


def _parse_keywords(options: dict[str, Any]) -> tuple[ComparisonConfig, TrainingOptions]:
    comparison_names, training_names = (
        [field.name for field in dataclasses.fields(cls)]
        for cls in (ComparisonConfig, TrainingOptions)
    )
    for name in options.keys() - (valid_names := comparison_names + training_names):
        raise UserError(f"compare has no option {name}. {format_suggestion(name, valid_names)}")
    return (
        ComparisonConfig(**{k: v for k, v in options.items() if k in comparison_names}),
        TrainingOptions(**{k: v for k, v in options.items() if k in training_names}),
    )
