import itertools

import jax
import numpy as np
import pytest

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.training.inputs import InputNormalization, flip_and_crop


def test_pixel_normalization_modes():
    images = np.random.default_rng(0).integers(0, [256, 50, 1], (200, 4, 4, 3), np.uint8)
    standardized = np.float64(InputNormalization.fit(images, "standard")(images))
    np.testing.assert_allclose(standardized.mean(axis=(0, 1, 2)), 0, atol=1e-5)
    np.testing.assert_allclose(standardized.std(axis=(0, 1, 2)), [1, 1, 0], atol=1e-5)
    np.testing.assert_allclose(
        InputNormalization.fit(images, "unit")(images), images / 255, atol=1e-6
    )
    np.testing.assert_array_equal(InputNormalization.fit(images, "raw")(images), images)


def test_float_images_are_standardized_like_integer_images():
    images = np.random.default_rng(0).integers(0, 241, (50, 4, 4, 3), np.uint8)
    floats = images / np.float32(1000)
    expected = InputNormalization.fit(images, "standard")(images)
    np.testing.assert_allclose(
        InputNormalization.fit(floats, "standard")(floats), expected, atol=1e-5
    )
    with pytest.raises(UserError, match="needs uint8 pixels"):
        InputNormalization.fit(floats, "unit")


def test_feature_vectors_are_not_normalized():
    features = np.random.default_rng(0).normal(5, 3, (10, 4)).astype(np.float32)
    np.testing.assert_array_equal(InputNormalization.fit(features, "standard")(features), features)


def test_augmentation_samples_exactly_all_flips_and_shifts():
    image = np.arange(16 * 8, dtype=np.uint8).reshape(16, 8, 1)
    expected = set()
    for flip, top, left in itertools.product((1, -1), range(5), range(3)):
        padded = np.pad(image[:, ::flip], ((2, 2), (1, 1), (0, 0)), mode="reflect")
        expected.add(padded[top : top + 16, left : left + 8].tobytes())
    augmented = jax.jit(flip_and_crop)(jax.random.key(0), np.stack([image] * 600))
    assert {output.tobytes() for output in np.asarray(augmented)} == expected
