"""Infers a model's call arguments: its inputs, and those that select training or evaluation."""

import copy
import dataclasses
import enum
import functools
import inspect
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import flax.errors
import flax.linen as nn
import jax

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.tasks.base import LOSS_MASK_KEY, MASK_KEYS
from jaxacts.experiments.training.adapters.base import MODE_HINT

type Kwargs = Mapping[str, Any]

RNG_STREAMS = ("params", "dropout", "rrelu")
# The conventional names of a mode, with their values in training.
TRAINING_VALUES = {
    "train": True,
    "training": True,
    "is_train": True,
    "is_training": True,
    "deterministic": False,
    "use_running_average": False,
}


def split_rngs(key: jax.Array) -> dict[str, jax.Array]:
    # Flax folds each layer's path into these keys, so the layers' streams are independent.
    return dict(zip(RNG_STREAMS, jax.random.split(key, len(RNG_STREAMS)), strict=True))


def apply_mode(module: nn.Module, kwargs: Kwargs) -> tuple[nn.Module, dict[str, Any]]:
    """Returns ``module`` with the fields in ``kwargs`` replaced, and the other keywords."""
    names = _get_fields(module).keys() - _get_parameters(module).keys()
    fields = {name: value for name, value in kwargs.items() if name in names}
    call_kwargs = {name: value for name, value in kwargs.items() if name not in names}
    return module.clone(**fields) if fields else module, call_kwargs


def unpack_inputs(module: Any, x: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns ``x`` as arguments. A tuple or a dict is unpacked if ``__call__`` names its items."""
    parameters = {
        name: parameter
        for name, parameter in _get_parameters(module).items()
        if name not in (*TRAINING_VALUES, "rngs") and parameter.kind is not parameter.VAR_KEYWORD
    }
    if type(x) is tuple and sum(p.kind is not p.KEYWORD_ONLY for p in parameters.values()) >= len(
        x
    ):
        return x, {}
    if isinstance(x, dict):
        inputs = {name: value for name, value in x.items() if name in parameters}
        # The loss uses the mask, even if the model does not.
        if next(iter(parameters)) in x and x.keys() - set(MASK_KEYS) <= inputs.keys():
            unfilled = [name for name in parameters if "mask" in name and name not in inputs]
            if unfilled and (dropped := sorted(x.keys() - inputs.keys() - {LOSS_MASK_KEY})):
                raise UserError(
                    f"The model takes {unfilled[0]}, but the inputs have {dropped[0]!r}. Name it "
                    f"{unfilled[0]!r} for the model, or {LOSS_MASK_KEY!r} for the loss alone."
                )
            return (), inputs
    return (x,), {}


def get_named_arguments(module: Any) -> dict[str, bool]:
    """Returns the training value of each parameter of ``__call__`` that has a conventional name."""
    defaults = {name: parameter.default for name, parameter in _get_parameters(module).items()}
    return _select_conventional(defaults)


def get_unconventional_flags(module: Any) -> dict[str, bool]:
    """Returns the default of each other boolean parameter of ``__call__``."""
    defaults = {name: parameter.default for name, parameter in _get_parameters(module).items()}
    return {k: v for k, v in defaults.items() if isinstance(v, bool) and k not in TRAINING_VALUES}


def reject_mode(model_name: str, cause: str) -> NoReturn:
    raise UserError(f"The mode of {model_name} cannot be inferred: {cause}. {MODE_HINT}")


def invert_mode(train_kwargs: Mapping[str, bool]) -> dict[str, bool]:
    return {name: not value for name, value in train_kwargs.items()}


def infer_train_kwargs(module: nn.Module, x: Any) -> dict[str, bool]:
    """Returns the boolean arguments and fields that put ``module`` in training mode.

    Evaluation mode is one that needs neither random keys nor mutable state. Any other argument,
    field or config attribute that can make the model need them may be a mode too.

    Raises:
        UserError: The model has such a value, and no conventional name sets it.
    """
    parameters = _get_parameters(module)
    fields = {name: value for name, value in _get_fields(module).items() if name not in parameters}
    # Beside an argument, such a field may instead freeze a layer on purpose.
    train_kwargs = get_named_arguments(module) or _select_conventional(fields)
    evaluation_module, kwargs = apply_mode(module, invert_mode(train_kwargs))
    args, inputs = unpack_inputs(module, x)
    initialize = functools.partial(evaluation_module.init, **kwargs)
    variables = jax.eval_shape(initialize, split_rngs(jax.random.key(0)), *args, **inputs)

    def is_training(overrides: Kwargs, interceptor: Any = _call_unchanged) -> bool | None:
        """Whether the call needs random keys or mutable state; None if it is invalid."""
        changed, kwargs = apply_mode(module, invert_mode(train_kwargs) | dict(overrides))
        try:
            with nn.intercept_methods(interceptor):
                jax.eval_shape(
                    functools.partial(changed.apply, **kwargs), variables, *args, **inputs
                )
        except (flax.errors.InvalidRngError, flax.errors.ModifyScopeVariableError):
            return True
        except Exception:  # The model can reject a trial value with any error.
            return None
        return False

    if _accepts_any_keyword(module):
        for name, value in TRAINING_VALUES.items():
            is_unused = name not in train_kwargs and name not in fields
            if is_unused and is_training({name: value}) and is_training({name: not value}) is False:
                train_kwargs[name] = value

    reject = functools.partial(reject_mode, type(module).__name__)
    if is_training({}):
        reject("it updates state or draws random numbers in evaluation")
    for description, name, value in _list_trial_values(module):
        if name not in train_kwargs and is_training({name: value}):
            reject(f"with {description}, it updates state or draws random numbers")
    # In a model with a mode, a layer that stays in evaluation is frozen on purpose.
    has_frozen_layer = not train_kwargs and is_training({}, _force_training_flags)
    if has_frozen_layer and not _reads_mode_from_context(module, variables, x):
        reject("a layer with state or random numbers is always in evaluation mode")
    return train_kwargs


def _reads_mode_from_context(module: nn.Module, variables: Any, x: Any) -> bool:
    """Whether its mode follows ``has_rng`` or ``is_mutable_collection``."""

    def count_equations(**kwargs: Any) -> int:
        apply = functools.partial(module.apply, **kwargs)
        return len(jax.make_jaxpr(apply)(variables, *args, **inputs).eqns)

    (args, inputs), rngs = unpack_inputs(module, x), split_rngs(jax.random.key(0))
    return count_equations() != count_equations(rngs=rngs, mutable=list(variables))


def _get_fields(module: nn.Module) -> dict[str, Any]:
    names = (field.name for field in dataclasses.fields(module))
    return {name: getattr(module, name) for name in names if name not in ("parent", "name")}


def _get_parameters(module: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(module.__call__).parameters


def _accepts_any_keyword(module: nn.Module) -> bool:
    return any(p.kind is p.VAR_KEYWORD for p in _get_parameters(module).values())


def _select_conventional(values: Kwargs) -> dict[str, bool]:
    """Returns the training value of each conventional name in ``values`` that holds a flag."""
    return {
        name: training_value
        for name, training_value in TRAINING_VALUES.items()
        if name in values and not isinstance(values[name], str | enum.Enum)
    }


def _list_trial_values(module: nn.Module) -> Iterator[tuple[str, str, Any]]:
    """Yields a description, a keyword and a value for each change that could select training."""
    defaults = {name: parameter.default for name, parameter in _get_parameters(module).items()}
    keywords = dict.fromkeys(("mode", "phase", "stage") if _accepts_any_keyword(module) else ())
    for name, value in (keywords | _get_fields(module) | defaults).items():
        yield from ((f"{name}={other!r}", name, other) for other in _list_alternatives(value))
        is_config = not callable(value) and hasattr(value, "__dict__")
        for attribute, current in vars(value).items() if is_config else ():
            for other in _list_alternatives(current):
                config = copy.copy(value)
                vars(config)[attribute] = other
                yield f"{name}.{attribute}={other!r}", name, config


def _list_alternatives(value: Any) -> list[Any]:
    if isinstance(value, enum.Enum):
        return list(type(value))
    if isinstance(value, str):
        return ["TRAIN"] if value.isupper() else ["train", "training"]
    return [not value] if isinstance(value, bool) else ["train", True] if value is None else []


def _call_unchanged(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    return method(*args, **kwargs)


def _force_training_flags(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
    """A Linen interceptor that sets each layer's conventional flags to their training values."""
    layer, call = context.module, inspect.signature(context.orig_method).bind(*args, **kwargs)
    call.apply_defaults()
    for name, training_value in (TRAINING_VALUES | {"update_stats": True}).items():
        for values in (call.arguments, vars(layer)):  # The layer is a copy, made for this call.
            if values.get(name) is (not training_value):
                values[name] = training_value
    return method(*call.args, **call.kwargs)
