"""The migration of checkpoints from version 1, whose calibrated layers lack a parameter."""

from collections.abc import Collection
from typing import Any

import jax

from jaxacts._activations.mrelu import BREAKPOINTS_DIVISOR
from jaxacts._migration import create_initial_divisor


def format_path(path: jax.tree_util.KeyPath) -> str:
    """Returns a leaf's name among a checkpoint's checksums."""
    return jax.tree_util.keystr(path, simple=True, separator="/")


def migrate_checkpoint(tree: Any, saved_names: Collection[str]) -> tuple[Any, list[str]]:
    """Fills the leaves that version 1 did not have, and returns the tree and their names.

    In ``tree``, a partial restore has left the target's placeholders for those leaves.
    """
    added_names = []

    def fill_leaf(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        name = format_path(path)
        if name in saved_names or not name.endswith(f"/{BREAKPOINTS_DIVISOR}"):
            return leaf
        added_names.append(name)
        value = create_initial_divisor(leaf, is_optimizer_state=not name.startswith("variables/"))
        return jax.device_put(value, getattr(leaf, "sharding", None))

    return jax.tree.map_with_path(fill_leaf, tree), added_names
