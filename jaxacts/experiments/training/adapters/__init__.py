"""One adapter per kind of model, through which the trainer initializes and calls it."""

from typing import Any

import flax.linen as nn

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.signatures import has_parameter
from jaxacts.experiments.training.adapters.base import ModelAdapter, TrainingOutput, Variables
from jaxacts.experiments.training.adapters.linen import LinenAdapter
from jaxacts.experiments.training.adapters.modes import Kwargs
from jaxacts.experiments.training.adapters.rewritten import RewrittenAdapter

__all__ = [
    "LinenAdapter",
    "ModelAdapter",
    "RewrittenAdapter",
    "TrainingOutput",
    "Variables",
    "create_adapter",
    "is_model_factory",
]


def is_model_factory(model: Any) -> bool:
    """Whether ``model`` takes a factory of activations: it is no module, and has no ``rngs``."""
    # By name, because NNX is slow to import.
    is_module = any(cls.__module__.startswith("flax.") for cls in type(model).__mro__)
    is_instance = is_module and not isinstance(model, type)
    return callable(model) and not is_instance and not has_parameter(model, "rngs")


def create_adapter(
    model: Any, x: Any, train_kwargs: Kwargs | None = None, eval_kwargs: Kwargs | None = None
) -> ModelAdapter:
    """Returns the adapter for ``model``, given an abstract batch of inputs."""
    if isinstance(model, ModelAdapter):
        return model
    if isinstance(model, nn.Module):
        return LinenAdapter.create(model, x, train_kwargs, eval_kwargs)
    from jaxacts.experiments.training.adapters.nnx import NNXAdapter, reject_instance

    reject_instance(model)
    if not callable(model) or is_model_factory(model):
        raise UserError(
            "model must be a Linen module, or a function with a parameter named rngs that builds "
            f"an NNX module, got {model!r}."
        )
    return NNXAdapter(model, x, train_kwargs, eval_kwargs)
