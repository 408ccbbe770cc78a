"""Loads a dataset by name or path. Readers are imported on first use, as some import slowly."""

import dataclasses
import os
from pathlib import Path

import numpy as np

from jaxacts._suggestions import find_closest
from jaxacts.experiments.data import limits
from jaxacts.experiments.data.dataset import Dataset, Split
from jaxacts.experiments.errors import UserError

NAMES = ("digits", "cifar10", "cifar100", "fashion-mnist")
_DIGITS_MAX_PIXEL = 16
_DIGITS_TEST_SIZE = 360  # A fifth of the 1,797 images.


def load(name_or_path: str | os.PathLike[str], *, image_size: int | None = None) -> Dataset:
    """Loads a dataset into memory.

    Args:
        name_or_path: One of `NAMES`, downloaded once if necessary, or the path of a directory, an
            archive or an `.npz`. Write `./cifar10` for a directory with such a name.
        image_size: Scales and center-crops every image to a square of this side. By default,
            images get the size that most training images have, within 256 pixels a side.

    Raises:
        UserError: The data is missing, corrupt, ambiguous or over the size limit.

    Example:
        >>> digits = load("digits")
        >>> digits.train.images.shape, len(digits.test), digits.num_classes
        ((1437, 8, 8, 1), 360, 10)
    """
    if image_size is not None and not 1 <= image_size <= limits.MAX_SIDE:
        raise UserError(f"image_size must be from 1 to {limits.MAX_SIDE}, not {image_size}.")
    try:
        if name_or_path == "digits":
            return _load_digits(image_size)
        if isinstance(name_or_path, str) and name_or_path in NAMES:
            from jaxacts.experiments.data.download import fetch_dataset

            dataset = _load_path(str(fetch_dataset(name_or_path)), image_size)
            return dataclasses.replace(dataset, name=name_or_path)
        return _load_path(os.fspath(name_or_path), image_size)
    except MemoryError as error:
        raise UserError(f"{name_or_path} does not fit in this machine's memory.") from error


def _load_digits(image_size: int | None) -> Dataset:
    """Returns scikit-learn's 8×8 handwritten digits, by E. Alpaydin and C. Kaynak."""
    from sklearn.datasets import load_digits

    from jaxacts.experiments.data.images import resize_dataset

    digits = load_digits()
    images = np.round(digits.images * (255 / _DIGITS_MAX_PIXEL)).astype(np.uint8)[..., None]
    examples = Split(images, digits.target.astype(np.int32))
    dataset = Dataset("digits", examples, examples, tuple("0123456789"))
    return resize_dataset(dataset.with_validation(_DIGITS_TEST_SIZE, seed=0), image_size)


def _load_path(path_text: str, image_size: int | None) -> Dataset:
    from jaxacts.experiments.data import discovery, files

    with files.translate_decode_errors(path_text):
        path = Path(path_text).expanduser()
        exists = bool(path_text) and path.exists()
    if not exists:
        closest = find_closest(path_text, NAMES)
        hint = f" Did you mean {closest!r}?" if closest else ""
        raise UserError(
            f"{path_text!r} is neither a path that exists nor one of {', '.join(NAMES)}.{hint}"
        )
    return discovery.read_path(path, image_size)
