"""Converts users' inputs and targets, which may be pytrees, to validated NumPy arrays."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from jaxacts._suggestions import format_suggestion
from jaxacts.experiments.data.dataset import Split
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.tasks import TASKS, Task, TaskName
from jaxacts.experiments.tasks.custom import CustomTargets

_INT32 = np.iinfo(np.int32)


def get_task(name: TaskName) -> Task:
    if name not in TASKS:
        raise UserError(f"Invalid task {name!r}. {format_suggestion(str(name), TASKS)}")
    return TASKS[name]


def convert_to_arrays(values: Any, source: str) -> Any:
    """Returns an array, or a pytree of arrays. A list is always one array."""
    if _is_tree(values):
        tree = dict(values) if isinstance(values, Mapping) else values
        if not jax.tree.leaves(tree, lambda x: isinstance(x, list)):
            raise UserError(f"{source} must contain an array, got {values!r}.")
        return jax.tree.map_with_path(
            lambda path, leaf: convert_to_arrays(leaf, source + jax.tree_util.keystr(path)),
            tree,
            is_leaf=lambda node: node is not tree,
        )
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise UserError(f"{source}: its examples differ in shape, expected one shape.") from error
    if array.dtype.kind == "U" and not isinstance(values, np.ndarray):
        array = np.asarray(values, object)  # Otherwise a NaN among strings becomes "nan".
    if array.ndim == 0:
        raise UserError(f"{source} must be an array with a row per example, not {values!r}.")
    return array


def require_array(tree: Any, source: str) -> np.ndarray:
    if not isinstance(tree, np.ndarray):
        raise UserError(
            f"{source} must be one array, got a {type(tree).__name__}. For structured targets, "
            "pass task='custom'."
        )
    return tree


def convert_values(tree: Any, source: str) -> Any:
    """Returns floats as float32 and integers as int32. Masks and uint8 images keep their dtype."""

    def convert_array(path: jax.tree_util.KeyPath, x: np.ndarray) -> np.ndarray:
        name = source + jax.tree_util.keystr(path)
        if not np.can_cast(x.dtype, np.float32, "same_kind"):
            raise UserError(f"{name} must contain real numbers, not {x.dtype}.")
        if x.size == 0:
            raise UserError(f"{name} must have a row of values per example, not shape {x.shape}.")
        if x.dtype == bool or (x.dtype == np.uint8 and x.ndim == 4):
            return x
        if x.dtype.kind in "iu" and _INT32.min <= x.min() <= x.max() <= _INT32.max:
            return np.ascontiguousarray(x, np.int32)
        with np.errstate(over="ignore"):
            x = np.ascontiguousarray(x, np.float32)
        if not np.isfinite([x.min(), x.max()]).all():
            raise UserError(f"{name} contains NaN, or values that are infinite in float32.")
        return x

    return jax.tree.map_with_path(convert_array, tree)


def create_split(inputs: Any, targets: Any, task: Task, x_source: str, y_source: str) -> Split:
    """Pairs converted ``inputs`` with ``targets``, which it converts."""
    if isinstance(task, CustomTargets):
        targets = convert_values(targets, y_source)
    else:
        targets = task.convert_targets(require_array(targets, y_source), y_source)
    split = Split(inputs, targets)
    for source, tree in (x_source, inputs), (y_source, targets):
        for path, x in jax.tree.leaves_with_path(tree):
            if len(x) != len(split):
                raise UserError(
                    f"{source}{jax.tree_util.keystr(path)} has {len(x):,} examples, but "
                    f"{y_source} has {len(split):,} labels."
                )
    return split


def check_same_layout(expected: Any, actual: Any, expected_source: str, source: str) -> None:
    """Raises ``UserError`` unless the two differ at most in their example count."""
    expected, actual = (
        jax.tree.map(lambda x: f"{x.dtype} examples of shape {x.shape[1:]}", tree)
        for tree in (expected, actual)
    )
    if actual != expected:
        raise UserError(f"{source} has {actual}, but {expected_source} has {expected}.")


def _is_tree(values: Any) -> bool:
    if values is None or isinstance(values, list) or hasattr(values, "__array__"):
        return False
    if type(values) is tuple:  # A tuple of numbers, names or lists is one array.
        return bool(values) and all(
            _is_tree(x) or (np.ndim(x) and hasattr(x, "shape")) for x in values
        )
    return isinstance(values, Mapping) or not jax.tree_util.all_leaves([values])
