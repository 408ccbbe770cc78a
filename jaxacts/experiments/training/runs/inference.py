"""Loads the model of a finished run for inference and evaluation."""

import contextlib
import dataclasses
import functools
import os
import re
from collections.abc import Callable

import jax
import numpy as np

from jaxacts.experiments.data import explain_revisions
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.models import Network
from jaxacts.experiments.runtime.distributed import propagate_errors
from jaxacts.experiments.tasks import EvaluationMetrics, Metric
from jaxacts.experiments.training.adapters import LinenAdapter, Variables
from jaxacts.experiments.training.evaluation import Evaluator
from jaxacts.experiments.training.inputs import InputNormalization
from jaxacts.experiments.training.runs.checkpoints import Checkpoints
from jaxacts.experiments.training.runs.run_directory import RunDirectory, RunMetadata
from jaxacts.experiments.training.sharding import DataParallelSharding


@dataclasses.dataclass(frozen=True, eq=False)
class TrainedModel:
    """Maps uint8 images of shape (N, H, W, C) to logits, with the training normalization.

    For ``gpt``, it maps bytes, of shape (N, positions), to the logits of the next bytes.

    Attributes:
        module: The Linen network, for ``module.apply(variables, scaling(images))``.
        variables: Its parameters and batch statistics.
        scaling: The input normalization.
        metadata: The run's settings, class names and image shape.
    """

    module: Network
    variables: Variables
    scaling: InputNormalization
    metadata: RunMetadata

    @property
    def class_names(self) -> list[str]:
        return self.metadata.class_names

    def __call__(self, images: np.ndarray | jax.Array) -> jax.Array:
        shape = self.metadata.image_shape
        if self.metadata.settings.is_text:
            is_integer = np.issubdtype(images.dtype, np.integer) and images.ndim == 2
            if not (is_integer and images.shape[1] <= shape[0]):
                raise UserError(
                    f"Expected integer tokens of shape (N, at most {shape[0]}), got {images.dtype} "
                    f"of shape {images.shape}."
                )
        elif list(images.shape[1:]) != shape or images.dtype != self.metadata.image_dtype:
            raise UserError(
                f"images must be a {self.metadata.image_dtype} array of shape "
                f"(N, {', '.join(map(str, shape))}), got {images.dtype} of shape {images.shape}."
            )
        return self._compute_logits(self.variables, self.scaling(images))

    @functools.cached_property
    def _compute_logits(self) -> Callable[[Variables, jax.Array], jax.Array]:
        return jax.jit(LinenAdapter.from_named_arguments(self.module).predict)


def load_model(out: str | os.PathLike[str]) -> TrainedModel:
    """Loads the model of the finished run in ``out``. The dataset is not required."""
    directory = RunDirectory(out)
    with propagate_errors():
        metadata = directory.read()
    settings = dataclasses.replace(metadata.settings, precision=metadata.starts[-1]["precision"])
    # The checkpoint replaces the initial values, so they are not fitted.
    activation = settings.parse_activation(re.sub(r":\s*like\s*=[^:]*", "", settings.activation))
    module = settings.build_model(activation, len(metadata.class_names))
    with contextlib.closing(Checkpoints(directory.checkpoints, read_only=True)) as checkpoints:
        if (epoch_count := len(checkpoints.restore_history())) < settings.epochs:
            raise UserError(
                f"The run in {directory.path} has completed {epoch_count} of its "
                f"{settings.epochs} epochs. Run its train command again to finish it."
            )
        example = np.zeros((1, *metadata.image_shape), metadata.image_dtype)
        scaling = InputNormalization.fit(example, "raw")
        variables = jax.eval_shape(lambda: module.init(jax.random.key(0), scaling(example)))
        target = {"variables": variables, "scaling": scaling._asdict()}
        restored = checkpoints.restore_state(
            jax.tree.map(lambda x: np.empty(x.shape, x.dtype), target)
        )
    restored = jax.device_put(restored)
    return TrainedModel(
        module, restored["variables"], InputNormalization(**restored["scaling"]), metadata
    )


def evaluate(
    out: str | os.PathLike[str], data: str | None = None
) -> tuple[EvaluationMetrics, Metric]:
    """Returns a finished run's loss and metric on its test split, and the task's ``Metric``.

    Args:
        out: The output directory of the run.
        data: The current path of the run's dataset, if it has moved.
    """
    model = load_model(out)
    settings = dataclasses.replace(
        model.metadata.settings, data=data or model.metadata.settings.data
    )
    with propagate_errors():
        dataset = settings.load_data()
    if dataset.fingerprint() != model.metadata.fingerprint:
        raise UserError(
            f"The images or labels of {settings.data} do not match the run's dataset fingerprint"
            + (
                explain_revisions(model.metadata.data_revisions, dataset.revisions)
                or ". Set --data to the dataset that the run was trained on"
            )
            + "."
        )
    assert settings.batch_size != "auto"  # run.json stores the chosen value.
    sharding = DataParallelSharding()
    evaluator = Evaluator(
        LinenAdapter.from_named_arguments(model.module),
        dataset.task,
        dataset.test,
        settings.batch_size,
        sharding,
        single_dispatch=not sharding.on_cpu,
    )
    return evaluator(*sharding.replicate((model.variables, model.scaling))), dataset.task.metric
