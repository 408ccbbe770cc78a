"""Chooses, creates, checks and describes the activation of each site."""

import dataclasses
import fnmatch
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxacts import _registry
from jaxacts._activations import spline
from jaxacts._activations.base import ElementwiseDefinition, Function
from jaxacts._pytree import ActivationPytree, build_activation
from jaxacts._validation import is_layer
from jaxacts.rewrite.channels import find_channel_axis
from jaxacts.rewrite.sites import ActivationSite, LocatedSite

type Replacement = str | Function | ActivationPytree | None
type ActivationChoice = (
    Replacement | Mapping[str, Replacement] | Callable[[ActivationSite], Replacement]
)

# A larger scale overfits small tables. More knots fit more detail, but optimize worse under a loss
# with second derivatives, which a rectifier does not support. See docs/results.md.
_DEFAULT = f"spline:base={_registry.ORIGINAL}:coefficient_scale=0.1"
_DEFAULT_BY_FUNCTION = dict.fromkeys(("relu", "leaky_relu"), f"{_DEFAULT}:knots=129")
_ERROR_POINTS = np.linspace(-8, 8, 1600, dtype=np.float32)


def choose_activations(
    choice: ActivationChoice, sites: Sequence[ActivationSite]
) -> list[Replacement]:
    """Returns the replacement of each site."""
    if isinstance(choice, Mapping):
        matches = [
            [p for p in choice if p == site.name or fnmatch.fnmatchcase(site.name, p)]
            for site in sites
        ]
        if unused := choice.keys() - {pattern for patterns in matches for pattern in patterns}:
            names = ", ".join(site.name for site in sites[:20])
            raise ValueError(
                f"activation has patterns {sorted(unused)} that match none of {names}."
            )
        return [choice[patterns[0]] if patterns else None for patterns in matches]
    if _is_plain_function(choice):
        # It is a function of the site if it returns a replacement for each, and else of an array.
        try:
            return [_check_type(choice(site)) for site in sites]  # type: ignore[arg-type,misc,operator]
        except Exception as error:
            if not _maps_arrays(choice, sites[0]):  # type: ignore[arg-type]
                error.add_note(
                    "As activation=, a function must map a site to its replacement, or an array "
                    "to an array of the same shape."
                )
                raise
    return [choice] * len(sites)  # type: ignore[list-item]


def _is_plain_function(value: Any) -> bool:
    """Whether `value` is callable, and has no parameters that would be frozen in a copy."""
    has_arrays = any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(value))
    is_module = is_layer(value) or isinstance(value, ActivationPytree)
    return callable(value) and not (has_arrays or is_module)


def _check_type(value: Any) -> Replacement:
    if not (isinstance(value, str | ActivationPytree | None) or _is_plain_function(value)):
        raise TypeError(
            "activation must be a string such as 'mrelu', a plain function, a result of "
            f"create_activation or None, got {type(value).__name__}."
        )
    return value  # type: ignore[no-any-return]


def _maps_arrays(function: Function, site: ActivationSite) -> bool:
    try:
        y = jax.eval_shape(lambda x: function(x), jax.ShapeDtypeStruct(site.shape, site.dtype))
    except Exception:  # A function of a site can raise any error for an array.
        return False
    return isinstance(y, jax.ShapeDtypeStruct) and y.shape == site.shape


def check_replacement(name: str, activation: Any, initial: ActivationPytree) -> None:
    """Raises unless `activation` can take the position of `initial` at the site `name`."""
    if not callable(activation):
        raise TypeError(
            f"activations[{name!r}] must be an activation, got {type(activation).__name__}. "
            "Restore a checkpoint with a target."
        )
    actual, expected = (
        {
            jax.tree_util.keystr(path[-1:], simple=True): np.shape(leaf)
            for path, leaf in jax.tree.leaves_with_path(tree)
        }
        for tree in (activation, initial)
    )
    # Any other callable pytree can take an activation's position.
    if isinstance(activation, ActivationPytree) and actual != expected:
        message = f"activations[{name!r}] has shapes {actual}, expected {expected}."
        if spline.COEFFICIENTS in expected.keys() - actual.keys():
            message += (
                " For activations from the default of jaxacts 0.2.0, pass activation=lambda site: "
                "'mrelu:like=original' if site.function in ('relu', 'leaky_relu') else "
                "'corrected:base=original'."
            )
        raise ValueError(message)


def create_replacement(
    site: LocatedSite, choice: Replacement, per_channel: bool
) -> tuple[ActivationPytree, float]:
    """Returns the activation for `site`, and its largest difference from it on [-8, 8]."""
    if _check_type(choice) is None:
        choice = _DEFAULT_BY_FUNCTION.get(site.site.function, _DEFAULT)
    if isinstance(choice, str):
        activation, error = _create_from_text(site, choice, per_channel)
    else:
        if not isinstance(choice, ActivationPytree):
            choice = ActivationPytree({}, "Elementwise", ElementwiseDefinition(choice))  # type: ignore[arg-type]
        activation, error = _adapt_activation(site, choice, per_channel)
    # Each site gets separate buffers, so that all of them can be donated.
    stack_shape = site.site.stack_shape[len(activation.stack_shape) :]
    stacked = jax.tree.map(
        lambda leaf: jnp.array(np.broadcast_to(leaf, (*stack_shape, *leaf.shape))), activation
    )
    return stacked, error


def _validate_channel_axis(site: LocatedSite, description: str, axis: int | None) -> int:
    if any(node.name == "shard_map" for node in site.candidate.nodes[-1].iterate_ancestors()):
        raise ValueError(
            f"{site.site.name} is inside shard_map, where its channels may be sharded, so "
            f"{description} cannot depend on the channel. Use one that all channels share."
        )
    axis = find_channel_axis(site) if axis is None else axis
    if not -len(site.site.shape) <= axis < len(site.site.shape):
        raise ValueError(f"{site.site.name} has shape {site.site.shape}, and no axis {axis}.")
    return axis


def _create_from_text(
    site: LocatedSite, text: str, per_channel: bool
) -> tuple[ActivationPytree, float]:
    name, options = _registry.parse(text)
    per_channel = options.get("per_channel", per_channel)
    axis, channel_count = options.get("axis", -1), None
    if per_channel or _registry.is_bipolar(name) or "groups" in options:
        axis = _validate_channel_axis(site, repr(text), options.get("axis"))
        channel_count = site.site.shape[axis] if per_channel else None
    return _create_activation(text, site.candidate.function, axis, channel_count)


@lru_cache(maxsize=256)
def _create_activation(
    text: str, original: Function, axis: int, channel_count: int | None
) -> tuple[ActivationPytree, float]:
    name, options = _registry.parse(text)
    accepted = _registry.list_options(name, options)
    # With `forward_mode`, the new function supports `jvp` as the old one does.
    defaults = {"axis": axis, "forward_mode": True}
    options = {key: value for key, value in defaults.items() if key in accepted} | options
    with jax.core.eval_context():
        activation = jax.tree.map(
            np.asarray, build_activation(name, options, channel_count, original)
        )
        # All channels have the same initial values.
        options.pop("per_channel", None)
        shared = build_activation(name, options, None, original)
    return activation, _measure_error(shared, original)


def _adapt_activation(
    site: LocatedSite, activation: ActivationPytree, per_channel: bool
) -> tuple[ActivationPytree, float]:
    """Returns `activation` with the channel axis of `site`, and its difference from `site`."""
    name, stack_shape = site.site.name, activation.stack_shape
    if stack_shape not in ((), site.site.stack_shape):
        raise ValueError(
            f"The activation for {name} is a stack of shape {stack_shape}, but the site has stack "
            f"shape {site.site.stack_shape}. Select one: jax.tree.map(lambda a: a[0], activation)."
        )
    activation = dataclasses.replace(jax.device_get(activation), forward_mode=True)
    layers = [jax.tree.map(lambda a, i=i: a[i], activation) for i in np.ndindex(stack_shape)]
    expands = per_channel and bool(activation.parameters) and activation.num_channels is None
    if expands or activation.get_bipolar() or activation.num_channels is not None:
        # -1 is every activation's default, so it does not resolve an ambiguous site.
        declared = None if activation.channel_axis == -1 else activation.channel_axis
        try:
            axis = find_channel_axis(site, default=declared)
        except ValueError as error:
            error.add_note("For a pytree, pass activation.with_axis(axis), with an axis from 0.")
            raise
        activation = activation.with_axis(_validate_channel_axis(site, activation.kind, axis))
    if expands:
        count = site.site.shape[activation.axis]
        params = {k: v[..., None, :].repeat(count, -2) for k, v in activation.parameters.items()}
        activation = dataclasses.replace(activation, parameters=params, num_channels=count)
    first = jax.tree.map(lambda leaf: leaf[(0,) * len(stack_shape)], activation)
    y = jax.eval_shape(first, jax.ShapeDtypeStruct(site.site.shape, site.site.dtype))
    if getattr(y, "shape", None) != site.site.shape:
        raise ValueError(
            f"The activation for {name} must keep the shape {site.site.shape}, got {y}."
        )
    return activation, max(_measure_error(layer, site.candidate.function) for layer in layers)


def _measure_error(activation: ActivationPytree, original: Function) -> float:
    # Two channels cover both halves of a bipolar activation.
    x = np.stack([_ERROR_POINTS] * (activation.num_channels or 2), axis=-1)
    with jax.core.eval_context():
        return float(_compute_error(activation.with_axis(-1), original, x))


@partial(jax.jit, static_argnums=1)
def _compute_error(activation: ActivationPytree, original: Function, x: jax.Array) -> jax.Array:
    return jnp.abs(activation(x) - original(x)).max()


def format_table(rows: Sequence[tuple[LocatedSite, ActivationPytree, float]]) -> str:
    """Formats each site with its replacement and their largest difference."""
    lines = [("site", "input", "new activation", "parameters", "max difference", "calls", "source")]
    for located, activation, error in rows:
        site = located.site
        kind = ("bipolar " if activation.bipolar else "") + activation.kind
        if activation.num_channels is not None:
            kind += f", per channel on axis {activation.axis}"
        size = sum(leaf.size for leaf in jax.tree.leaves(activation))
        numbers = f"{size:,}", f"{error:.2g}", str(site.call_count)
        source = site.format_source()
        lines.append((site.name, site.format_input(), kind, *numbers, source))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
