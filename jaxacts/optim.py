"""Optax masks and transformations that separate activation parameters from other parameters.

They take any pytree: Linen or NNX parameters, with or without partitioning metadata, or a tree that
contains results of `create_activation`. They select by parameter name, not by module name.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxacts._activations.base import collect_parameter_names
from jaxacts._activations.mrelu import CALIBRATION_NAMES
from jaxacts._parameters import get_parameter_name

__all__ = ["activation_mask", "decay_mask", "freeze", "partition", "scale", "train_only"]


def activation_mask(params: Any) -> Any:
    """A tree like `params` that is True at the activations' parameters.

    Examples:
        >>> activation_mask({"activation_1": {"activation_slopes": 0, "activation_scale": 0}})
        {'activation_1': {'activation_scale': False, 'activation_slopes': True}}
    """
    names = collect_parameter_names()
    return jax.tree.map_with_path(lambda path, _: get_parameter_name(path) in names, params)


def decay_mask(params: Any) -> Any:
    """The `mask` for weight decay: True at matrices and kernels, but not at per-channel slopes.

    Examples:
        >>> optimizer = optax.adamw(1e-3, weight_decay=0.05, mask=decay_mask)
    """
    return jax.tree.map(
        lambda leaf, is_activation_param: jnp.ndim(leaf) > 1 and not is_activation_param,
        params,
        activation_mask(params),
    )


def partition(
    *, activations: optax.GradientTransformation, others: optax.GradientTransformation
) -> optax.GradientTransformation:
    """One optimizer for the activations' parameters, and another for the rest.

    Calibrated breakpoints are frozen, here and in `scale`, `freeze` and `train_only`.

    Examples:
        >>> optimizer = partition(activations=optax.adam(1e-2), others=optax.adamw(1e-3))
    """

    def get_label(path: jax.tree_util.KeyPath, is_activation_param: bool) -> str:
        if get_parameter_name(path) in CALIBRATION_NAMES:
            return "calibrated"
        return "activations" if is_activation_param else "others"

    def compute_labels(params: Any) -> Any:
        mask = activation_mask(params)
        if not any(jax.tree.leaves(mask)):
            raise ValueError("params contains no learnable activation from jaxacts.")
        return jax.tree.map_with_path(get_label, mask)

    optimizers = {"activations": activations, "others": others, "calibrated": optax.set_to_zero()}
    return optax.partition(optimizers, compute_labels)


def scale(optimizer: optax.GradientTransformation, factor: float) -> optax.GradientTransformation:
    """`optimizer`, with the activations' learning rate multiplied by `factor`."""
    return optax.chain(
        optimizer, partition(activations=optax.scale(factor), others=optax.identity())
    )


def freeze(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Applies `optimizer` to all other parameters, and freezes the activations."""
    return partition(activations=optax.set_to_zero(), others=optimizer)


def train_only(optimizer: optax.GradientTransformation) -> optax.GradientTransformation:
    """Applies `optimizer` to the activations, and freezes all other parameters."""
    return partition(activations=optimizer, others=optax.set_to_zero())
