"""Calls a Linen module in training and evaluation mode."""

import dataclasses
import functools
import operator
from typing import Any, Self

import flax.linen as nn
import jax
from flax import traverse_util

from jaxacts import calibration
from jaxacts.experiments.models import Network
from jaxacts.experiments.training.adapters import modes
from jaxacts.experiments.training.adapters.base import (
    LOSS_NAME,
    ModelAdapter,
    TrainingOutput,
    Variables,
    explain_trace_errors,
)


@dataclasses.dataclass(frozen=True)
class LinenAdapter(ModelAdapter):
    """A Linen module, with the arguments and fields of each mode."""

    module: nn.Module
    train_kwargs: modes.Kwargs
    eval_kwargs: modes.Kwargs

    @classmethod
    def from_named_arguments(cls, module: nn.Module) -> Self:
        """Sets the conventionally named arguments of ``__call__`` alone, without tracing."""
        train_kwargs = modes.get_named_arguments(module)
        return cls(module, train_kwargs, modes.invert_mode(train_kwargs))

    @classmethod
    def create(
        cls,
        module: nn.Module,
        x: Any,
        train_kwargs: modes.Kwargs | None = None,
        eval_kwargs: modes.Kwargs | None = None,
    ) -> Self:
        """Infers the modes from the abstract batch ``x``, unless one is given."""
        # Inference traces the model several times, which a built-in network does not need.
        if train_kwargs is None and eval_kwargs is None and not isinstance(module, Network):
            with explain_trace_errors(type(module).__name__, x):
                flags = modes.infer_train_kwargs(module, x)
        else:
            flags = modes.get_named_arguments(module)
        return cls(
            module,
            {**flags, **(train_kwargs or {})},
            {**modes.invert_mode(flags), **(eval_kwargs or {})},
        )

    @property
    def name(self) -> str:
        return type(self.module).__name__

    def init(self, key: jax.Array, x: Any) -> Variables:
        """Omits sown values and partitioning metadata."""
        module, args, kwargs = self.get_call(x)
        variables = nn.unbox(module.init(modes.split_rngs(key), *args, **kwargs))
        return {name: tree for name, tree in variables.items() if not _is_sown(name, tree)}

    def predict(self, variables: Variables, x: Any) -> Any:
        module, args, kwargs = self.get_call(x)
        return module.apply(variables, *args, **kwargs)

    def apply_training(self, variables: Variables, x: Any, key: jax.Array) -> TrainingOutput:
        module, args, kwargs = self.get_call(x, key)
        outputs, collections = module.apply(variables, *args, **kwargs)
        collections = nn.unbox(collections)
        losses = [tree for name, tree in collections.items() if LOSS_NAME.fullmatch(name)]
        state = {name: tree for name, tree in collections.items() if name in variables}
        return TrainingOutput(outputs, jax.tree.leaves(losses), state)

    def calibrate(self, variables: Variables, x: Any, key: jax.Array) -> Variables:
        module, args, kwargs = self.get_call(x, key)
        return calibration.calibrate(module, [args], variables=variables, **kwargs)  # type: ignore[no-any-return]

    def observe(self, variables: Variables, x: Any) -> dict[str, calibration.Observation]:
        module, args, kwargs = self.get_call(x)
        return calibration.observe(module, [args], variables=variables, **kwargs)

    def get_layer_params(self, variables: Variables, path: tuple[Any, ...]) -> Variables:
        return functools.reduce(operator.getitem, path, variables["params"])  # type: ignore[no-any-return]

    def get_call(
        self, x: Any, key: jax.Array | None = None
    ) -> tuple[nn.Module, tuple[Any, ...], dict[str, Any]]:
        """Returns the module and the arguments of ``apply``; given ``key``, in training mode."""
        mode = self.eval_kwargs if key is None else self.train_kwargs
        module, kwargs = modes.apply_mode(self.module, mode)
        if key is not None:
            kwargs |= {"rngs": modes.split_rngs(key), "mutable": nn.DenyList("params")}
        args, inputs = modes.unpack_inputs(module, x)
        return module, args, inputs | kwargs


def _is_sown(name: str, collection: Variables) -> bool:
    """Whether ``sow`` created the collection. Its values accumulate per call, and are not state."""
    values = traverse_util.flatten_dict(collection).values()
    is_tuples = bool(values) and all(type(value) is tuple for value in values)
    return is_tuples or bool(LOSS_NAME.fullmatch(name))
