"""Replaces the activations of a trained model by learnable ones that are fitted to them."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxacts import _introspection, linen
from jaxacts._activations.base import Function, Parameterization
from jaxacts._activations.fitting import get_function_name
from jaxacts._activations.rrelu import DEFAULT_RNG_COLLECTION
from jaxacts._activations.wrappers import list_wrapped_layers
from jaxacts._introspection import linen as linen_adapter
from jaxacts._introspection.base import Path, as_args, format_path, jit_model
from jaxacts._migration import migrate_variables
from jaxacts._recognition.functions import recognize_function
from jaxacts._recognition.matching import RECTIFIERS
from jaxacts.rewrite import find_activations

__all__ = ["FUNCTIONS", "Replacement", "carry_over", "migrate_variables", "replace"]

FUNCTIONS: tuple[Function, ...] = tuple(RECTIFIERS)
"""The default of `replace`: the named rectifiers, so no sigmoid, tanh or softplus."""

# Among `FUNCTIONS`, these get an exact `Corrected` layer by default instead of a fitted MReLU.
_CORRECTED_NAMES = ("squared_relu", "quick_gelu")
_ERROR_POINTS = np.linspace(-8, 8, 4097, dtype=np.float32)


@dataclasses.dataclass(frozen=True)
class Replacement:
    """One activation that was replaced.

    Attributes:
        name: The path of the new layer.
        old: The name of the function that `error` is measured against.
        new: The class name of the new layer.
        error: The maximum absolute difference between them on [-8, 8].
        argument: The argument that supplied `old`, or None if it was read from the model.
    """

    name: str
    old: str
    new: str
    error: float
    argument: str | None = None

    def __str__(self) -> str:
        if self.argument is None:
            fit = f"max error {self.error:.3g}" if self.error else "exact"
            return f"{self.name}: {self.old} -> {self.new}, {fit} on [-8, 8]"
        fit = f"{self.new} fits {self.argument}={self.old}"
        return f"{self.name}: {fit} with max error {self.error:.3g} on [-8, 8]"


def carry_over(
    variables: Mapping[str, Any],
    model: Any,
    example: Any,
    *,
    like: Function | None = None,
    **kwargs: Any,
) -> tuple[Any, list[Replacement]]:
    """Transfers trained Linen variables to the same model with learnable activations.

    Args:
        variables: The trained variables, of the same model with its old activation.
        model: The model, built with learnable activations.
        example: An input, or a tuple of the model's positional arguments.
        like: The old activation, against which errors are measured. Each new layer is fitted to
            it, unless it sets `like=` itself or has a `base`.
        **kwargs: Passed to `model.init`.

    Returns:
        The variables for `model`, and each new layer's fit to `like`. The old model is not an
        argument, so the report cannot confirm that `like` was its activation.
    """
    if not linen_adapter.is_model(model):
        raise TypeError(
            f"model must be a Linen module, got {type(model).__name__}. For NNX, use replace."
        )
    linen_adapter.check_variables(variables)
    trained = traverse_util.flatten_dict(migrate_variables(variables))
    layers: dict[Path, linen.Learnable] = {}
    wrappers: dict[Path, Any] = {}

    def record_layer(path: Path, layer: Any, _: jax.Array, output: jax.Array) -> jax.Array:
        if isinstance(layer, linen.Learnable):
            layers[path] = layer
        elif isinstance(layer, linen.Bipolar | linen.Scaled):
            wrappers[path] = layer, list_wrapped_layers(layer)[-1].path
        return output

    @jit_model  # XLA then eliminates the initialization of the trained variables.
    def initialize_new_variables(*args: Any) -> dict[Path, Any]:
        rngs = dict.fromkeys(("params", "dropout", DEFAULT_RNG_COLLECTION), jax.random.key(0))
        with linen_adapter.intercept_layers(record_layer):
            initial = traverse_util.flatten_dict(model.init(rngs, *args, **kwargs))
        _check_same_model(trained, initial, layers | wrappers)
        return {key: value for key, value in initial.items() if key not in trained}

    added = initialize_new_variables(*as_args(example))
    layers = {path: layers[path] for path in layers if any(key[1:-1] == path for key in added)}
    if not added:
        raise ValueError(
            "Nothing was replaced: the model has no learnable activation that the variables lack. "
            "In the model, change\n"
            "    x = nn.relu(x)\nto\n    x = jaxacts.linen.MReLU(like=nn.relu)(x)"
        )
    initial_params, report = {}, []
    for path, layer in layers.items():
        target = layer.like or layer.parameterization.get_base() or like
        if target is None:
            raise ValueError(f"Pass like= with the activation that {format_path(path)} replaces.")
        outer = [wrapper for wrapper, inner_path in wrappers.values() if inner_path == path]
        is_bipolar = any(isinstance(wrapper, linen.Bipolar) for wrapper in outer)
        scale = math.prod(getattr(wrapper, "input_scale", 1) for wrapper in outer)
        parameterization, old = layer.parameterization, like or target
        params = initial_params[path] = parameterization.compute_initial_params(target)
        error = _measure_error(old, parameterization, params, layer.param_dtype, is_bipolar, scale)
        new_name = f"{'bipolar ' * is_bipolar}{type(layer).__name__}"
        argument = "like" if like or layer.like else "base"
        report.append(
            Replacement(format_path(path), get_function_name(old), new_name, error, argument)
        )
    merged = type(variables)(traverse_util.unflatten_dict(trained | added))  # type: ignore[call-arg]
    return linen_adapter.update_params(model, merged, initial_params), report


def replace(
    model: Any,
    layer: Callable[..., Any] | None = None,
    *,
    per_channel: bool = False,
    example: Any = None,
    functions: Iterable[Function] = FUNCTIONS,
    exclude: Collection[str] = (),
    **options: Any,
) -> tuple[Any, list[Replacement]]:
    """Returns a copy of an NNX model, with a learnable layer for each activation attribute.

    A value matches a member of `functions` if it is that function, a copy or a `functools.partial`
    of it, or an elementwise function with the same values and derivatives. Leaky ReLU matches with
    any slope between 0 and 1, ELU and CELU with any positive `alpha`, and GELU also without its
    approximation.

    To compare values, it traces plain functions and partials. It skips bound methods, callable
    objects, and functions that capture a JAX array; to replace one of those, list it in
    `functions`.

    Args:
        model: An NNX module that stores its activations in attributes, lists or dictionaries.
        layer: A learnable class of `jaxacts.nnx` or a `partial` of one. It is fitted to each old
            function; `Spline` and `Corrected` add to it instead, and are exact. The default is
            `MReLU` for the functions of `jax.nn` and any that you list, and `Corrected` for others.
        per_channel: Give each channel separate parameters. Requires `example`.
        example: An input, or a tuple of the model's positional arguments, on which to trace the
            new model. A warning then lists the activations that remain, such as inline calls.
        functions: The functions to replace.
        exclude: The names, as in the report, of activations to leave unchanged.
        **options: Passed to `layer`. `forward_mode` is True by default, so that the new model
            supports `jvp` as the old one does.

    Returns:
        The new model, and one `Replacement` per new layer.
    """
    adapter = _introspection.load_adapter("nnx")
    if not adapter.is_model(model):
        raise TypeError(
            f"model must be an NNX module, got {type(model).__name__}. For Linen, use carry_over."
        )
    cls: Any = getattr(layer, "func", layer) or adapter.layers.MReLU
    if not (isinstance(cls, type) and issubclass(cls, adapter.layers.Learnable)):
        raise TypeError(f"layer must be a learnable class such as jaxacts.nnx.PWLU, got {layer!r}.")
    if isinstance(exclude, str):
        raise TypeError(f"exclude must be a collection of names, got the string {exclude!r}.")
    if per_channel and example is None:
        raise ValueError(
            "per_channel=True requires example=, an input that gives the channel counts."
        )
    options = getattr(layer, "keywords", {}) | options
    is_default_list, functions = functions is FUNCTIONS, tuple(functions)
    recognized_names, report = [], []
    channel_counts: dict[Path, int] = {}

    def replace_functions(create_layer: Callable[[Path, Function, str], Any]) -> Any:
        def substitute(path: Path, value: Any) -> Any:
            function = value.fn if isinstance(value, adapter.layers.Elementwise) else value
            known = recognize_function(function, functions)
            if known is None:
                return value
            recognized_names.append(format_path(path))
            if format_path(path) in exclude:
                return value
            return create_layer(path, function, get_function_name(known))

        return adapter.replace_values(model, substitute)

    def create_counting_layer(path: Path, old: Function, old_name: str) -> Any:
        counter = partial(_record_channel_count, channel_counts, path, options.get("axis", -1), old)
        return adapter.layers.Elementwise(counter)

    def create_learnable_layer(path: Path, old: Function, old_name: str) -> Any:
        is_fitted = layer or not is_default_list or old_name not in _CORRECTED_NAMES
        new_class = cls if is_fitted else adapter.layers.Corrected
        has_base = issubclass(new_class, adapter.layers.Corrected | adapter.layers.Spline)
        keyword = "base" if has_base and "base" not in options else "like"
        new = new_class(**{keyword: old}, num_channels=channel_counts.get(path), **options)
        new.forward_mode = options.get("forward_mode", True)
        params: Mapping[str, Any] = new.parameters()
        if options.get("slope_init") is None:  # Fit again, because `params` can be traced.
            params = new.parameterization.compute_initial_params(options.get("like") or old)
        dtype = options.get("param_dtype", np.float32)
        error = _measure_error(old, new.parameterization, params, dtype)
        report.append(Replacement(format_path(path), old_name, new_class.__name__, error))
        return new

    if per_channel:
        _check_forward_pass(adapter, replace_functions(create_counting_layer), example)
    converted = replace_functions(create_learnable_layer)
    if unknown_names := sorted(set(exclude) - set(recognized_names)):
        raise ValueError(
            f"exclude must name activations among {sorted(set(recognized_names))}, "
            f"got {unknown_names}."
        )
    if not report:
        raise ValueError(
            "Nothing was replaced: the model has no known activation in an attribute, and one "
            "that is called inline cannot be replaced here. Use\n"
            "rewrite.replace_activations, or change\n"
            "    x = nnx.relu(x)\n"
            "to\n"
            "    self.activation = nnx.relu  # in __init__\n"
            "    x = self.activation(x)      # in __call__\n"
            "For a custom function, pass it in functions=."
        )
    if example is not None:
        _check_forward_pass(adapter, converted, example)
        if sites := find_activations(converted, *as_args(example)):
            lines = [f"  {site.function} at {site.source}" for site in sites]
            heading = "These activations stay unchanged. rewrite.replace_activations replaces them:"
            warnings.warn("\n".join([heading, *lines]), stacklevel=2)
    return converted, report


def _record_channel_count(
    counts: dict[Path, int], path: Path, axis: int, function: Function, x: jax.Array
) -> jax.Array:
    if counts.setdefault(path, x.shape[axis]) != x.shape[axis]:
        raise ValueError(
            f"{format_path(path)} is called with {counts[path]} and with {x.shape[axis]} "
            "channels. Use one attribute per call site, or per_channel=False."
        )
    return function(x)


def _check_forward_pass(adapter: Any, model: Any, example: Any) -> None:
    try:
        adapter.trace_forward_pass(model, example)
    except (TypeError, ValueError) as error:
        error.add_note(
            "The converted model fails on the example. An activation must be called with x alone: "
            "bind its keywords with functools.partial. Convert a scanned stack of blocks with "
            "nnx.vmap(lambda block: replace(block)[0])(stack)."
        )
        raise


def _check_same_model(
    trained: Mapping[Path, Any], initial: Mapping[Path, Any], layers: Any
) -> None:
    def get_shapes(value: Any) -> list[tuple[int, ...]]:
        return [jnp.shape(leaf) for leaf in jax.tree.leaves(value)]

    mismatches = [f"the model has no {format_path(key)}" for key in trained if key not in initial]
    for key, value in initial.items():
        if key not in trained and key[1:-1] not in layers:
            mismatches.append(f"the variables have no {format_path(key)}")
        elif key in trained and get_shapes(trained[key]) != get_shapes(value):
            actual, expected = get_shapes(trained[key])[0], get_shapes(value)[0]
            mismatches.append(f"{format_path(key)} has shape {actual}, expected {expected}")
    if mismatches:
        more = f", and {len(mismatches) - 5} more" if len(mismatches) > 5 else ""
        raise ValueError(f"variables do not match model: {'; '.join(mismatches[:5])}{more}.")


def _measure_error(
    old: Function,
    parameterization: Parameterization,
    params: Mapping[str, Any],
    dtype: Any,
    is_bipolar: bool = False,
    scale: float = 1.0,
) -> float:
    """The maximum absolute difference from `old` on [-8, 8]; NaN if `params` are traced."""
    if any(isinstance(value, jax.core.Tracer) for value in params.values()):
        return np.nan
    params = {
        name: np.asarray(value, dtype) for name, value in params.items()
    } | parameterization.get_fixed_arrays()
    with jax.core.eval_context():
        points = jnp.asarray(_ERROR_POINTS)
        new = parameterization.compute_curves(params, scale * points)
        expected = np.asarray(jax.jit(old)(points))
    return float(np.abs(np.stack([new, -new[::-1] if is_bipolar else new]) - expected).max())
