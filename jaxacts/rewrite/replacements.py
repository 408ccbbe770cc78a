"""Creates the activation for each site, and describes it."""

import fnmatch
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxacts import _registry
from jaxacts._activations.base import Function
from jaxacts._pytree import ActivationPytree, build_activation
from jaxacts.rewrite.channels import find_channel_axis
from jaxacts.rewrite.sites import ActivationSite, LocatedSite

type ActivationChoice = (
    str | Mapping[str, str | None] | Callable[[ActivationSite], str | None] | None
)

_ORIGINAL = "original"
_EXACT_IN_MRELU = ("relu", "leaky_relu")
_ERROR_POINTS = np.linspace(-8, 8, 1600, dtype=np.float32)


def choose_activations(
    choice: ActivationChoice, sites: Sequence[ActivationSite]
) -> list[str | None]:
    if isinstance(choice, Mapping):
        matches = [[p for p in choice if fnmatch.fnmatchcase(site.name, p)] for site in sites]
        if unused := choice.keys() - {pattern for patterns in matches for pattern in patterns}:
            names = ", ".join(site.name for site in sites[:20])
            raise ValueError(
                f"activation has patterns {sorted(unused)} that match none of {names}."
            )
        return [choice[patterns[0]] if patterns else None for patterns in matches]
    is_chooser = callable(choice) and not isinstance(choice, ActivationPytree)
    return [choice(site) if is_chooser else choice for site in sites]  # type: ignore[misc,operator]


def check_replacement(name: str, activation: Any, initial: ActivationPytree) -> None:
    actual, expected = (
        {
            jax.tree_util.keystr(path[-1:], simple=True): np.shape(leaf)
            for path, leaf in jax.tree.leaves_with_path(tree)
        }
        for tree in (activation, initial)
    )
    if not callable(activation):
        raise TypeError(
            f"activations[{name!r}] must be an activation, got "
            f"{type(activation).__name__}. Restore a checkpoint with a target."
        )
    # Any other callable pytree can take an activation's position.
    if isinstance(activation, ActivationPytree) and actual != expected:
        raise ValueError(f"activations[{name!r}] has shapes {actual}, expected {expected}.")


def create_replacement(
    site: LocatedSite, text: str | None, per_channel: bool
) -> tuple[ActivationPytree, float]:
    """Returns the activation `text` for `site`, and its largest difference from it on [-8, 8]."""
    if text is None:
        is_exact = site.site.function in _EXACT_IN_MRELU
        text = f"mrelu:like={_ORIGINAL}" if is_exact else f"corrected:base={_ORIGINAL}"
    if not isinstance(text, str):
        raise TypeError(f"activation must be a string such as 'mrelu' or None, got {text!r}.")
    name, options = _registry.parse(text)
    per_channel = options.get("per_channel", per_channel)
    axis, channel_count = options.get("axis", -1), None
    if per_channel or _registry.is_bipolar(name) or "groups" in options:
        if any(node.name == "shard_map" for node in site.candidate.nodes[-1].iterate_ancestors()):
            raise ValueError(
                f"{site.site.name} is inside shard_map, where its channels may be sharded, so "
                f"{text!r} cannot depend on the channel. Use an activation that all channels share."
            )
        axis = options["axis"] if "axis" in options else find_channel_axis(site)
        if not -len(site.site.shape) <= axis < len(site.site.shape):
            raise ValueError(f"{site.site.name} has shape {site.site.shape}, and no axis {axis}.")
        channel_count = site.site.shape[axis] if per_channel else None
    activation, error = _create_activation(text, site.candidate.function, axis, channel_count)
    # Each site gets separate buffers, so that all of them can be donated.
    stacked = jax.tree.map(
        lambda leaf: jnp.array(np.broadcast_to(leaf, (*site.site.stack_shape, *leaf.shape))),
        activation,
    )
    return stacked, error


@lru_cache(maxsize=256)
def _create_activation(
    text: str, original: Function, axis: int, channel_count: int | None
) -> tuple[ActivationPytree, float]:
    name, options = _registry.parse(text)
    options = {key: original if value == _ORIGINAL else value for key, value in options.items()}
    accepted = _registry.list_options(name)
    # With `forward_mode`, the new function supports `jvp` as the old one does.
    defaults = {"axis": axis, "forward_mode": True}
    options = {key: value for key, value in defaults.items() if key in accepted} | options
    with jax.core.eval_context():
        activation = build_activation(name, options, channel_count)
        # Two channels per group cover both halves of a bipolar activation.
        shared = build_activation(name, _drop_channel_options(options), None)
        x = np.stack([_ERROR_POINTS] * 2 * options.get("groups", 1), axis=-1)
        error = jax.jit(lambda shared, x: jnp.abs(shared(x) - original(x)).max())(shared, x)
    return jax.tree.map(np.asarray, activation), float(error)


def _drop_channel_options(options: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in options.items() if k not in ("axis", "axis_name", "per_channel")}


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
        source = site.source.rpartition("/")[2]
        lines.append((site.name, site.format_input(), kind, *numbers, source))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
