"""Verifies a custom model against a study from jaxacts 0.1.0, which has no fingerprints."""

import jax

from jaxacts import optim
from jaxacts.experiments.comparison.model_fingerprint import compute_fingerprint
from jaxacts.experiments.comparison.training_task import TrainingTask
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.storage.migrations import model_digest
from jaxacts.experiments.studies.fingerprint import REFERENCE_KEY
from jaxacts.experiments.studies.study import SAME_MODEL_HINT
from jaxacts.experiments.training import Activation, Trainer
from jaxacts.experiments.training.activation import activation_mask
from jaxacts.experiments.training.adapters import LinenAdapter
from jaxacts.experiments.training.inputs import get_abstract_batch


def describe_digest_difference(task: TrainingTask, expected: str | None) -> list[str]:
    """Compares the task's version 1 ``model_digest`` with ``expected``."""
    if task.base is not None:
        return ["its model took a factory of activations, and this one is unedited"]
    module = task.build_model(Activation(model_digest.factory, gain=1.0))
    x = jax.ShapeDtypeStruct((1, *task.dataset.train.images.shape[1:]), "float32")
    kwargs = LinenAdapter.from_named_arguments(module).eval_kwargs
    actual = model_digest.compute_model_digest(module, x, kwargs)
    message = f"the model's code, fields or shapes have changed; {SAME_MODEL_HINT}"
    return [] if actual == expected else [message]


def check_training(key: str, trainer: Trainer) -> None:
    """Raises if a correction since 0.1.0 changes how ``trainer`` trains its model."""
    adapter, changes = trainer.adapter, []
    assert isinstance(adapter, LinenAdapter)
    variables, output = adapter.trace_training(get_abstract_batch(trainer.dataset))
    if output.sown_losses:
        changes.append("ignored its sown losses")
    previous = LinenAdapter.from_named_arguments(adapter.module)
    if previous != adapter and compute_fingerprint(trainer).describe_difference(
        compute_fingerprint(trainer, previous)
    ):
        names = ", ".join({**adapter.train_kwargs, **adapter.eval_kwargs})
        changes.append(f"did not set its mode ({names})")
    params = variables["params"]
    if jax.tree.leaves(activation_mask(params)) != jax.tree.leaves(optim.activation_mask(params)):
        changes.append("decayed and clipped its parameters as weights")
    if changes:
        subject = "The model" if key == REFERENCE_KEY else f"The activation {key}"
        rename_hint = "" if key == REFERENCE_KEY else ", or another name for the activation"
        raise UserError(
            f"{subject} now trains differently than in the saved study, because jaxacts 0.1.0 "
            f"{' and '.join(changes)}. Choose another output directory{rename_hint}."
        )
