"""Calls an NNX model as a pure function of its variables."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util

from jaxacts._jax_compat import remove_dead_code
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.signatures import has_parameter
from jaxacts.experiments.training.adapters import modes
from jaxacts.experiments.training.adapters.base import (
    LOSS_NAME,
    ModelAdapter,
    TrainingOutput,
    Variables,
    explain_trace_errors,
)


def reject_instance(model: Any) -> None:
    if isinstance(model, nnx.Module):
        raise UserError(
            "Each seed needs new weights, so model must build the NNX module, as in lambda rngs: "
            f"{type(model).__name__}(..., rngs=rngs); got an instance."
        )


class NNXAdapter(ModelAdapter):
    """Variables are ``{"params": ..., "state": ...}``. Each call reseeds the random streams."""

    def __init__(
        self,
        constructor: Callable[..., nnx.Module],
        x: Any,
        train_kwargs: modes.Kwargs | None,
        eval_kwargs: modes.Kwargs | None,
    ) -> None:
        self._constructor = constructor
        with explain_trace_errors("The model's constructor", {}):
            model = nnx.eval_shape(lambda: self._construct(jax.random.key(0)))
        self._name = type(model).__name__
        self._graphdef, state = nnx.split(model)
        self._templates = dict(nnx.to_flat_state(state))
        flags = modes.get_named_arguments(model)
        self._train_kwargs = {**flags, **(train_kwargs or {})}
        self._eval_kwargs = {**modes.invert_mode(flags), **(eval_kwargs or {})}
        self._takes_rngs = has_parameter(model.__call__, "rngs")
        if train_kwargs is None and eval_kwargs is None:
            with explain_trace_errors(self._name, x):
                self._check_mode(model, x)

    @property
    def name(self) -> str:
        return self._name

    def init(self, key: jax.Array, x: Any) -> Variables:
        return self._extract_variables(self._construct(key))

    def predict(self, variables: Variables, x: Any) -> Any:
        return self._call_model(variables, x, jax.random.key(0), is_training=False)[1]

    def apply_training(self, variables: Variables, x: Any, key: jax.Array) -> TrainingOutput:
        model, outputs, sown = self._call_model(variables, x, key, is_training=True)
        losses = [value for path, value in sown if LOSS_NAME.fullmatch(str(path[-1]))]
        state = self._extract_variables(model)
        state.pop("params", None)
        return TrainingOutput(outputs, jax.tree.leaves(losses), state)

    def _check_mode(self, model: nnx.Module, x: Any) -> None:
        """Raises if the mode may be held in an argument that has no conventional name."""
        key = jax.random.key(0)
        variables = jax.eval_shape(self.init, key, x)

        def find_used_inputs(overrides: modes.Kwargs) -> list[bool]:
            """Returns whether evaluation reads the random key, and each array of state."""

            def predict(key: jax.Array, state: Variables, params: Variables, x: Any) -> Any:
                variables = {"state": state, "params": params}
                return self._call_model(variables, x, key, False, **overrides)[1]

            state, params = (variables.get(name, {}) for name in ("state", "params"))
            jaxpr = jax.make_jaxpr(predict)(key, state, params, x).jaxpr
            return remove_dead_code(jaxpr)[1][: 1 + len(jax.tree.leaves(state))]

        if (used := find_used_inputs({}))[0]:
            modes.reject_mode(self._name, "it draws random numbers in evaluation")
        for name, value in modes.get_unconventional_flags(model).items():
            try:
                is_mode = find_used_inputs({name: not value}) != used
            except (TypeError, ValueError, AttributeError):  # As decode=True does without a cache.
                continue
            if is_mode:
                modes.reject_mode(self._name, f"{name} changes its use of state or random numbers")

    def _construct(self, key: jax.Array) -> nnx.Module:
        model = self._constructor(rngs=nnx.Rngs(key))
        if not (isinstance(model, nnx.Module) and callable(model)):
            raise UserError(f"model(rngs=...) must return a callable NNX module, got {model!r}.")
        return model

    def _extract_variables(self, model: nnx.Module) -> Variables:
        return traverse_util.unflatten_dict(  # type: ignore[no-any-return]
            {
                _get_variable_path(path, leaf): _get_value(leaf)
                for path, leaf in nnx.to_flat_state(nnx.state(model))
                if path in self._templates and not isinstance(leaf, nnx.RngState)
            }
        )

    def _call_model(
        self, variables: Variables, x: Any, key: jax.Array, is_training: bool, **overrides: Any
    ) -> tuple[nnx.Module, Any, list[Any]]:
        """Returns the model after the call, its outputs, and the paths and values that it sowed."""

        def restore_leaf(index: int, path: tuple[Any, ...], template: Any) -> Any:
            value = _get_value(template)
            if isinstance(template, nnx.RngKey):
                value = jax.random.split(jax.random.fold_in(key, index), value.shape)
            elif isinstance(template, nnx.RngState):
                value = jnp.zeros(value.shape, value.dtype)
            else:
                value = variables
                for name in _get_variable_path(path, template):
                    value = value[name]
            return template.replace(value) if isinstance(template, nnx.Variable) else value

        items = enumerate(self._templates.items(), 1)
        state = {path: restore_leaf(index, path, template) for index, (path, template) in items}
        model = nnx.merge(self._graphdef, nnx.from_flat_state(state))
        kwargs = _apply_mode(
            model, is_training, self._train_kwargs if is_training else self._eval_kwargs
        )
        kwargs |= overrides
        if self._takes_rngs:
            kwargs["rngs"] = nnx.Rngs(jax.random.fold_in(key, 0))
        args, inputs = modes.unpack_inputs(model, x)
        call = nnx.capture(model, nnx.Intermediate, *_list_custom_types(nnx.Variable))
        outputs, *states = call(*args, **inputs, **kwargs)
        return model, outputs, [item for state in states for item in nnx.to_flat_state(state)]


def _list_custom_types(cls: type) -> list[Any]:
    """Returns the subclasses that a user defined, under any of which a loss may be sown."""
    subclasses: list[type] = cls.__subclasses__()
    custom = [c for c in subclasses if not c.__module__.startswith(("flax.", "jaxacts."))]
    return list(dict.fromkeys(custom + [c for sub in subclasses for c in _list_custom_types(sub)]))


def _apply_mode(model: Any, is_training: bool, mode: modes.Kwargs) -> dict[str, Any]:
    """Sets the mode of every layer, and returns the items of ``mode`` that are call arguments."""
    # Through the class, because a flag named train would hide the method.
    (type(model).train if is_training else type(model).eval)(model)
    flags = modes.TRAINING_VALUES if is_training else modes.invert_mode(modes.TRAINING_VALUES)
    kwargs = dict(mode)
    for _, layer in nnx.iter_modules(model):
        attributes = vars(layer)
        values = {k: v for k, v in flags.items() if isinstance(attributes.get(k), bool)} | {
            k: v for k, v in mode.items() if k in attributes and not has_parameter(model, k)
        }
        for name, value in values.items():
            setattr(layer, name, value)
            if not has_parameter(model, name):
                kwargs.pop(name, None)
    return kwargs


def _get_variable_path(path: tuple[Any, ...], leaf: Any) -> tuple[str, ...]:
    return "params" if isinstance(leaf, nnx.Param) else "state", *map(str, path)


def _get_value(leaf: Any) -> Any:
    return leaf.get_value() if isinstance(leaf, nnx.Variable) else leaf
