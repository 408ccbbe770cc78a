"""Converts stored parameters to the current format."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxacts._activations.mrelu import BREAKPOINTS, BREAKPOINTS_DIVISOR, INITIAL_DIVISOR


def create_initial_divisor(template: Any, is_optimizer_state: bool) -> np.ndarray:
    """Returns a divisor, or its optimizer moment, with the dtype and leading axes of `template`."""
    shape = (*template.shape[:-1], len(INITIAL_DIVISOR))
    return np.full(shape, 0 if is_optimizer_state else INITIAL_DIVISOR, template.dtype)


def migrate_variables(variables: Any, *, is_optimizer_state: bool = False) -> Any:
    """Converts variables that jaxacts 0.1.0 saved to the current format.

    Each calibrated layer gains `activation_breakpoints_divisor`, which is (1, 2). Other layers, and
    variables in the current format, are unchanged.

    Args:
        variables: Linen variables or parameters, an `nnx.State`, or nested dictionaries of either.
        is_optimizer_state: Convert an optimizer's state instead, in which the new entries are 0.

    Returns:
        A tree of the same types, which shares its arrays with `variables`.

    Examples:
        >>> migrate_variables({"activation_breakpoints": np.float32([-1, 0, 1])})[
        ...     "activation_breakpoints_divisor"
        ... ].tolist()
        [1.0, 2.0]
    """

    def create_divisor(breakpoints: Any) -> np.ndarray:
        if not is_optimizer_state and breakpoints.shape[-1] > 1 and not breakpoints.any():
            raise ValueError(
                f"{BREAKPOINTS} is all zeros, as in an optimizer's state. Migrate that state "
                "separately from the variables, with is_optimizer_state=True."
            )
        return create_initial_divisor(breakpoints, is_optimizer_state)

    def is_outdated_layer(node: Any) -> bool:
        return isinstance(node, Mapping) and BREAKPOINTS in node and BREAKPOINTS_DIVISOR not in node

    def migrate_node(node: Any) -> Any:
        if not is_outdated_layer(node):
            return node
        divisor = jax.tree.map(create_divisor, node[BREAKPOINTS])
        return type(node)({**node, BREAKPOINTS_DIVISOR: divisor})

    return jax.tree.map(migrate_node, variables, is_leaf=is_outdated_layer)
