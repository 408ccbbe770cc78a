"""From stored examples to a model's input, on the device: gather, augment and normalize."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import lax

from jaxacts.experiments.data import Dataset, Split
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.training.sharding import DataParallelSharding

PixelScale = Literal["standard", "unit", "raw"]
RecipeName = Literal["paper", "modern"]

# Estimates the mean and standard deviation to about 1%, at a cost independent of the dataset size.
_SAMPLED_VALUE_COUNT = 2**24


class DeviceSplit(struct.PyTreeNode):
    """A split on the device. Examples are flattened, so that no device pads their channels."""

    rows: list[jax.Array]
    treedef: Any = struct.field(pytree_node=False)
    shapes: tuple[tuple[int, ...], ...] = struct.field(pytree_node=False)

    @classmethod
    def from_split(cls, split: Split, sharding: DataParallelSharding | None = None) -> Self:
        """Copies the arrays to every device of ``sharding``, if it is given."""
        leaves, treedef = jax.tree.flatten((split.images, split.labels))
        rows = [x.reshape(len(x), -1) if x.ndim > 2 else x for x in leaves]
        shapes = tuple(x.shape[1:] for x in leaves)
        return cls(sharding.replicate(rows) if sharding else rows, treedef, shapes)

    def take(self, indices: jax.Array) -> tuple[Any, Any]:
        """Returns the inputs and the targets at ``indices``."""
        pairs = zip(self.rows, self.shapes, strict=True)
        return self.treedef.unflatten(x[indices].reshape(-1, *shape) for x, shape in pairs)  # type: ignore[no-any-return]


class InputNormalization(NamedTuple):
    """Maps stored values to ``(x - mean) / spread`` along the last axis.

    Tokens and pytrees are unchanged, except that bytes of text become int32.
    """

    mean: np.ndarray | jax.Array
    spread: np.ndarray | jax.Array  # The standard deviation. The name is a checkpoint key.

    @classmethod
    def fit(cls, images: Any, pixels: PixelScale) -> Self:
        """Returns the normalization for ``pixels``; the identity for floats that are not images."""
        if not _is_normalized(images):
            if pixels == "unit":
                raise UserError("--pixels unit needs one array of uint8 images.")
            return cls(np.zeros(1, np.float32), np.ones(1, np.float32))
        mean, std = np.zeros(images.shape[1:][-1:]), np.ones(images.shape[1:][-1:])
        if pixels == "unit":
            if images.dtype != np.uint8:
                raise UserError(f"--pixels unit needs uint8 pixels, got {images.dtype}.")
            std *= 255
        has_image_shape = images.ndim == 4 and images.shape[-1] <= 4
        if pixels == "standard" and (images.dtype == np.uint8 or has_image_shape):
            count = max(1, min(len(images), _SAMPLED_VALUE_COUNT // images[0].size))
            sample = images[np.random.default_rng(0).choice(len(images), count, replace=False)]
            sample = sample.reshape(-1, images.shape[-1])
            mean, std = sample.mean(axis=0, dtype=float), sample.std(axis=0, dtype=float)
            std = np.maximum(std, np.abs(sample).max() / 255 or 1)  # For a constant channel.
        return cls(mean.astype(np.float32), std.astype(np.float32))

    def __call__(self, images: Any) -> Any:
        if not _is_normalized(images):
            return images.astype(np.int32) if getattr(images, "dtype", "") == "uint8" else images
        x = jnp.asarray(images, jnp.float32)
        return (x - jnp.broadcast_to(self.mean, x.shape)) / jnp.broadcast_to(self.spread, x.shape)


def _is_normalized(x: Any) -> bool:
    return hasattr(x, "dtype") and (x.dtype.kind == "f" or (x.dtype == np.uint8 and x.ndim > 2))


def get_abstract_batch(dataset: Dataset, size: int = 2) -> Any:
    """Returns the shapes and dtypes of the model's inputs."""
    stored = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct((size, *x.shape[1:]), x.dtype), dataset.train.images
    )
    identity = InputNormalization(np.zeros(()), np.ones(()))
    return jax.eval_shape(InputNormalization.__call__, identity, stored)


def flip_and_crop(key: jax.Array, images: jax.Array) -> jax.Array:
    """Flips each image with probability 1/2, and translates it by up to 1/8 of its size."""
    count, height, width, _ = images.shape
    pad_y, pad_x = height // 8, width // 8
    upper_bounds = jnp.array([[2, 2 * pad_y + 1, 2 * pad_x + 1]])
    flips, tops, lefts = jax.random.randint(key, (count, 3), 0, upper_bounds).T
    images = jnp.where(flips[:, None, None, None] == 1, images[:, :, ::-1], images)
    padded = jnp.pad(images, ((0, 0), (pad_y, pad_y), (pad_x, pad_x), (0, 0)), mode="reflect")

    def crop_image(image: jax.Array, top: jax.Array, left: jax.Array) -> jax.Array:
        return lax.dynamic_slice(image, (top, left, jnp.zeros_like(top)), images.shape[1:])

    return jax.vmap(crop_image)(padded, tops, lefts)


RECIPES: dict[RecipeName, Callable[[jax.Array, jax.Array], jax.Array] | None] = {
    "paper": None,
    "modern": flip_and_crop,
}
