"""The ``model_digest`` of version 1 studies: a hash of a model's source text, fields and shapes.

It is computed once per study, to migrate it. Every string that it hashes is part of that format.
"""

import contextlib
import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import numpy as np

import jaxacts
from jaxacts import linen
from jaxacts._activations.mrelu import BREAKPOINTS_DIVISOR
from jaxacts._parameters import get_parameter_name
from jaxacts._pickling import PicklablePartial

# The layers that have gained each field since version 1.
_ADDED_FIELDS = {
    "groups": linen.Rational,
    "jump_half_width": linen.MReLU,
    "jump_relative_half_width": linen.MReLU,
    "max_slope": linen.MReLU,
    "min_slope": linen.MReLU,
}
_MAX_DEPTH = 3  # Levels of nested closures, partials and dataclasses.
_FORMERLY_JITTED = jaxacts.apl, jaxacts.prelu, jaxacts.rational, jaxacts.rrelu


def factory(**options: Any) -> nn.Module:
    """Creates the ReLU layer with which the digest is computed. Its name is hashed."""
    return linen.Elementwise(jax.nn.relu, **options)


def compute_model_digest(model: nn.Module, x: Any, kwargs: Mapping[str, Any]) -> str:
    """``model`` is built with ``factory``, and ``x`` is an abstract batch of one example."""
    descriptions: set[str] = set()

    def record_module(method: Any, args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        is_custom = not _is_from_library(type(module))
        if is_custom:
            descriptions.add(_get_source(getattr(type(module), context.method_name)))
        for field in dataclasses.fields(module):
            value = getattr(module, field.name)
            is_new = isinstance(module, _ADDED_FIELDS.get(field.name, ()))
            if field.name != "parent" and not is_new and (is_custom or value is not field.default):
                descriptions.add(f"{module.path} {field.name}={_describe_tree(value, _MAX_DEPTH)}")
        return method(*args, **kwargs)

    with nn.intercept_methods(record_module):
        initialize = functools.partial(model.init, **kwargs)
        variables = nn.unbox(jax.eval_shape(initialize, jax.random.key(0), x))
    shapes = [
        (leaf.shape, leaf.dtype.name)
        for path, leaf in jax.tree.leaves_with_path(variables)
        if get_parameter_name(path) != BREAKPOINTS_DIVISOR
    ]
    return hashlib.sha256(repr((sorted(descriptions), shapes)).encode()).hexdigest()[:12]


def _describe_tree(tree: Any, depth: int) -> list[Any]:
    return [_describe_leaf(leaf, depth) for leaf in jax.tree.leaves(tree)]


def _describe_leaf(leaf: Any, depth: int) -> Any:
    if isinstance(leaf, int | float | str | np.dtype | np.generic):
        return str(leaf)
    if isinstance(leaf, np.ndarray | jax.Array) and not isinstance(leaf, jax.core.Tracer):
        return hashlib.sha256(np.asarray(leaf).tobytes()).hexdigest()
    if any(leaf is function for function in _FORMERLY_JITTED):
        return leaf.__name__
    if former_closure := _get_former_closure(leaf):
        name, variables = former_closure
        return (name, _describe_tree(variables, depth - 1)) if depth else name
    type_name = "partial" if isinstance(leaf, PicklablePartial) else type(leaf).__name__
    name = getattr(leaf, "__name__", type_name)
    if depth == 0 or isinstance(leaf, nn.Module) or leaf is factory:
        return name
    if isinstance(leaf, functools.partial):
        return _describe_tree([leaf.func, leaf.args, leaf.keywords], depth - 1)
    if inspect.isfunction(leaf):
        closure = _describe_tree(inspect.getclosurevars(leaf).nonlocals, depth - 1)
        return name if _is_from_library(leaf) else _get_source(leaf), closure
    if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
        values = [getattr(leaf, field.name) for field in dataclasses.fields(leaf)]
        return _describe_tree(values, depth - 1)
    return name


def _get_former_closure(leaf: Any) -> tuple[str, dict[str, Any]] | None:
    """Returns the name and variables of the closure that this partial was in version 0.1.0."""
    if not isinstance(leaf, PicklablePartial):
        return None
    match leaf.func.__name__, leaf.args:
        case "_apply_bipolar", args:
            return "bipolar_fn", dict(zip(("fn", "axis", "layout", "axis_name"), args, strict=True))
        case "_initialize_slopes", (slopes,):
            return "initializer", {"slopes": slopes}
        case "_create_bipolar_layer", (make,):
            return "make_bipolar", {"flipping": leaf.keywords, "make": make}
        case "_apply_initial_layer", (layer,):
            deterministic = getattr(getattr(layer, "layer", layer), "deterministic", None)
            return "started", {"fixed_mode": deterministic is not None, "layer": layer}
        case "_initialize_constant", (value,):
            return "init", inspect.getclosurevars(nn.initializers.constant(value)).nonlocals  # type: ignore[return-value]
    return None


def _is_from_library(value: Any) -> bool:
    return (value.__module__ or "").partition(".")[0] in ("flax", "jax", "jaxacts")


def _get_source(function: Any) -> str:
    with contextlib.suppress(OSError, TypeError):  # A function defined in a REPL has no source.
        return inspect.getsource(function)
    return str(function.__name__)
