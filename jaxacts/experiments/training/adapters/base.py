"""The interface of a model adapter."""

import abc
import contextlib
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import flax.errors
import jax
import jax.numpy as jnp

from jaxacts.calibration import Observation
from jaxacts.experiments.errors import UserError

type Variables = dict[str, Any]

# Matches losses, loss, aux_loss and the like.
LOSS_NAME = re.compile(r"(\w+_)?loss(es)?")
# What an unsuitable argument raises while the model is traced.
_TRACE_ERRORS = (TypeError, ValueError, LookupError, AssertionError, flax.errors.FlaxError)
MODE_HINT = (
    "Pass the call arguments or module fields of each mode, such as "
    "train_kwargs={'mode': 'train'}, eval_kwargs={'mode': 'eval'}. If the model has one mode, "
    "pass train_kwargs={}."
)


class TrainingOutput(NamedTuple):
    outputs: Any
    sown_losses: list[jax.Array]
    state: Variables  # Every collection of the model's variables except params.

    @property
    def sown_loss(self) -> jax.Array | int:
        return sum(jnp.sum(value, dtype=jnp.float32) for value in self.sown_losses)


class ModelAdapter(abc.ABC):
    """A model as pure functions of its variables, whose ``"params"`` entry is trained."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """The name of the model's class."""

    @abc.abstractmethod
    def init(self, key: jax.Array, x: Any) -> Variables:
        """Returns the parameters and state, as nested dicts of arrays."""

    @abc.abstractmethod
    def predict(self, variables: Variables, x: Any) -> Any:
        """Returns the outputs in evaluation mode."""

    @abc.abstractmethod
    def apply_training(self, variables: Variables, x: Any, key: jax.Array) -> TrainingOutput:
        """Calls the model in training mode."""

    def calibrate(self, variables: Variables, x: Any, key: jax.Array) -> Variables:
        """Fits the activations' breakpoints to their inputs in training mode."""
        raise UserError(f"calibrated=true is not supported for {self.name}.")

    def observe(self, variables: Variables, x: Any) -> dict[str, Observation]:
        """Records the inputs of the activations that are being compared."""
        return {}

    def get_layer_params(self, variables: Variables, path: tuple[Any, ...]) -> Variables:
        """Returns the parameters of the layer whose observation has ``path``."""
        raise NotImplementedError

    def trace_training(self, x: Any) -> tuple[Variables, TrainingOutput]:
        """Returns the shapes of the variables and of the outputs in training mode."""
        key = jax.random.key(0)
        variables = jax.eval_shape(self.init, key, x)
        return variables, jax.eval_shape(self.apply_training, variables, x, key)


@contextlib.contextmanager
def explain_trace_errors(model_name: str, x: Any) -> Iterator[None]:
    """Converts an error in tracing a model on the abstract inputs ``x`` to a ``UserError``."""
    try:
        yield
    except _TRACE_ERRORS as error:
        inputs = jax.tree.map(lambda x: f"{x.dtype}{list(x.shape)}", x)
        raise UserError(
            f"{model_name} raised {type(error).__name__}: {error}\nIts inputs were {inputs}. If "
            f"the cause is its mode: {MODE_HINT}"
        ) from error
