"""Validates arrays and converts them to a dataset."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxacts.experiments.data import bit_depth, limits
from jaxacts.experiments.data.dataset import Dataset
from jaxacts.experiments.data.examples import (
    check_same_layout,
    convert_to_arrays,
    convert_values,
    create_split,
    get_task,
    require_array,
)
from jaxacts.experiments.data.labels import encode_labels, flatten_labels
from jaxacts.experiments.data.revisions import Revision
from jaxacts.experiments.data.validation import validate_dataset
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.tasks import TASKS, Task, TaskName

_MAX_COLOR_CHANNELS = 4


def from_arrays(
    x_train: Any,
    y_train: Any,
    x_test: Any,
    y_test: Any,
    *,
    task: TaskName = "classification",
    name: str = "arrays",
    class_names: Sequence[str] | None = None,
    channel_axis: int | None = None,
) -> Dataset:
    """Creates a validated dataset from arrays in memory.

    Args:
        x_train: An array, or a dict or tuple of arrays. Floats become float32, and integers int32.
            For classification and regression, a single integer array of shape (N, H, W),
            (N, H, W, C) or (N, C, H, W) holds images, which become uint8 (N, H, W, C).
        y_train: For classification, class indices or names of shape (N,) or (N, 1), or one-hot
            rows. For regression, real numbers. For a sequence, the next token at each position.
        x_test: As `x_train`.
        y_test: As `y_train`.
        task: Selects the loss and the metric. With "custom", the targets are any pytree of arrays,
            and training needs a `loss_fn`.
        name: The dataset's name in reports.
        class_names: The classes in order. By default, they are inferred from `y_train`.
        channel_axis: 1 or -1, for 4-D images. By default, it is inferred from their shape.

    Raises:
        UserError: The arrays are inconsistent, ambiguous or constant, or exceed the size limit.

    Example:
        >>> images = np.arange(256).reshape(4, 8, 8)
        >>> data = from_arrays(images, ["dog", "cat", "dog", "cat"], images[:1], ["dog"])
        >>> data.train.images.shape, data.class_names, data.test.labels.tolist()
        ((4, 8, 8, 1), ('cat', 'dog'), [1])
    """
    arrays = {"x_train": x_train, "y_train": y_train, "x_test": x_test, "y_test": y_test}
    dataset = build_dataset(name, arrays, class_names, channel_axis, task=get_task(task))
    return validate_dataset(dataset, name)


def build_dataset(
    name: str,
    arrays: Mapping[str, Any],
    class_names: Sequence[str] | None = None,
    channel_axis: int | None = None,
    *,
    float_images: bool = False,
    task: Task = TASKS["classification"],
) -> Dataset:
    """Converts the four `arrays`, in the order of `from_arrays` and keyed by their error names.

    With `float_images`, floats of rank 3 or 4 are images, and become channels-last too.
    """
    x_train, y_train, x_test, y_test = map(convert_to_arrays, arrays.values(), arrays)
    x_train_source, y_train_source, x_test_source, y_test_source = arrays
    may_be_images = not task.has_token_inputs and all(
        isinstance(x, np.ndarray) for x in (x_train, x_test)
    )
    limits.check_size(
        name,
        sum(
            x.size * (1 if may_be_images and not _is_feature_array(x) else 4)
            for x in jax.tree.leaves((x_train, x_test))
        ),
        sum(len(jax.tree.leaves(x)[0]) for x in (x_train, x_test)),
    )
    if channel_axis not in (None, 1, 3, -1) or (
        channel_axis and not (may_be_images and x_train.ndim == 4)
    ):
        raise UserError(
            f"{name}: channel_axis must be 1 or -1 and requires 4-D images, but it is "
            f"{channel_axis!r} and the images have shape {jax.tree.map(np.shape, x_train)}."
        )
    if task.has_classes:
        y_train, y_test, class_names = encode_labels(
            [
                (
                    flatten_labels(require_array(y_train, y_train_source), y_train_source),
                    y_train_source,
                )
            ],
            [(flatten_labels(require_array(y_test, y_test_source), y_test_source), y_test_source)],
            class_names,
        )
    elif class_names is not None:
        raise UserError(f"{name}: class_names applies to task='classification' alone.")
    revisions: set[Revision] = set()
    sources = x_train_source, x_test_source
    if may_be_images:
        inputs = _convert_images(
            name,
            dict(zip(sources, (x_train, x_test), strict=True)),
            channel_axis,
            float_images,
            revisions,
        )
    else:
        inputs = list(map(convert_values, (x_train, x_test), sources))
    train = create_split(inputs[0], y_train, task, x_train_source, y_train_source)
    test = create_split(inputs[1], y_test, task, x_test_source, y_test_source)
    check_same_layout(train.images, test.images, x_train_source, x_test_source)
    check_same_layout(train.labels, test.labels, y_train_source, y_test_source)
    return Dataset(
        name, train, test, tuple(class_names or ()), revisions=frozenset(revisions), task=task
    )


def _convert_images(
    name: str,
    inputs: Mapping[str, np.ndarray],
    channel_axis: int | None,
    float_images: bool,
    revisions: set[Revision],
) -> list[np.ndarray]:
    """Returns each split's `inputs` as channels-last images, or as features."""
    # One scale for both splits, so that a value has the same brightness in each.
    histogram = np.zeros(bit_depth.VALUE_COUNT, np.int64)
    for x in filter(_is_16_bit, inputs.values()):
        np.add.at(histogram, x, 1)
    scale = bit_depth.choose_scale(histogram, name, revisions)
    if scale not in (bit_depth.HIGH_BYTE, bit_depth.Scale(shift=0)):
        revisions.add(Revision.BIT_DEPTH)

    def convert_split(x_source: str, x: np.ndarray) -> np.ndarray:
        is_image = float_images or channel_axis or not _is_feature_array(x)
        if is_image and x.ndim == 3:
            x = x[..., None]
        elif is_image and x.ndim == 4:
            axis = channel_axis or _infer_channel_axis(x.shape, x_source)
            if (axis == 1) != _has_leading_color_channels(x.shape):
                revisions.add(Revision.CHANNEL_AXIS)
            x = np.moveaxis(x, axis, -1)
        return _convert_examples(x, scale, x_source)

    return [convert_split(*item) for item in inputs.items()]


def _has_leading_color_channels(shape: tuple[int, ...]) -> bool:
    return shape[1] <= _MAX_COLOR_CHANNELS < shape[3]


def _infer_channel_axis(shape: tuple[int, ...], source: str) -> int:
    _, first, middle, last = shape
    if _has_leading_color_channels(shape):
        return 1
    if last <= _MAX_COLOR_CHANNELS or first == middle != last or last < min(first, middle):
        return -1
    if first != middle == last:
        return 1
    raise UserError(
        f"{source} is ambiguous: shape {shape} could be (N, C, H, W) or (N, H, W, C). Pass "
        "channel_axis=1 or channel_axis=-1 to from_arrays, or to np.savez with the arrays."
    )


def _is_16_bit(x: np.ndarray) -> bool:
    return x.dtype.name == "uint16" and not _is_feature_array(x)


def _is_feature_array(x: np.ndarray) -> bool:
    return x.dtype.kind not in "biu" or x.ndim == 2


def _convert_examples(x: np.ndarray, scale: bit_depth.Scale, source: str) -> np.ndarray:
    """Returns `x` as features or as contiguous uint8 images."""
    if x.ndim < 2 or x.size == 0:
        raise UserError(f"{source} must have a row of values per example, not shape {x.shape}.")
    if _is_feature_array(x):
        return convert_values(x.astype(np.float32) if x.dtype == bool else x, source)  # type: ignore[no-any-return]
    if x.ndim > 4:
        raise UserError(f"{source}: images must have 3 or 4 axes, not shape {x.shape}.")
    if x.dtype.kind == "b":
        x = x * np.uint8(255)
    elif _is_16_bit(x):
        x = scale.apply(x)
    elif x.dtype != np.uint8 and (x.min() < 0 or x.max() > 255):
        raise UserError(
            f"{source}: pixels must be from 0 to 255, but are from {x.min()} to {x.max()}. "
            "Convert them to floats to keep their values."
        )
    return np.ascontiguousarray(x, np.uint8)
