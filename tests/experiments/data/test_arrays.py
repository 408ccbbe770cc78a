import jax.numpy as jnp
import numpy as np
import pytest

from jaxacts.experiments.data import from_arrays, load
from jaxacts.experiments.errors import UserError
from tests.experiments.data import dataset_writers as writers
from tests.experiments.data.dataset_writers import COLOR, GRAY


@pytest.mark.parametrize(
    "convert",
    [
        lambda y: y[:, None],
        lambda y: y.astype(np.float64),
        lambda y: y.astype(np.uint8),
        lambda y: np.eye(10)[y],
        lambda y: y.tolist(),
        lambda y: np.array(writers.create_class_names())[y],
        lambda y: np.array(writers.create_class_names(), object)[y],
        lambda y: np.array(writers.create_class_names(), bytes)[y],
        lambda y: (y + 5).astype(str),
    ],
)
def test_label_encodings_load_the_same_indices(convert):
    x_train, y_train, x_test, y_test = GRAY
    writers.assert_arrays_equal(
        from_arrays(x_train, convert(y_train), x_test, convert(y_test)), GRAY
    )


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.astype(np.int64),
        lambda x: x.astype(np.uint16),
        lambda x: x.astype(np.uint16) * 257,
        lambda x: x.transpose(0, 3, 1, 2),
        np.asfortranarray,
    ],
)
@pytest.mark.parametrize("data", [COLOR, GRAY], ids=["color", "gray"])
def test_image_dtypes_and_layouts_load_the_same_pixels(convert, data):
    x_train, y_train, x_test, y_test = data
    writers.assert_arrays_equal(
        from_arrays(convert(x_train), y_train, convert(x_test), y_test), data
    )


def test_both_splits_use_one_bit_depth():
    train, dark = np.uint16([[[65535]], [[0]]]), np.uint16([[[200]]])
    assert from_arrays(train, [0, 1], dark, [0]).test.images.max() == 0


@pytest.mark.parametrize("shape", [(2, 5), (2, 3, 5), (2, 3, 8, 8)])
@pytest.mark.parametrize("dtype", [np.float64, jnp.bfloat16])
def test_floats_are_features_with_unchanged_values(shape, dtype):
    x = np.random.default_rng(0).normal(0, 1000, shape).astype(dtype)
    features = from_arrays(x, [0, 1], x, [0, 1]).train.images
    np.testing.assert_array_equal(features, x.astype(np.float32), strict=True)


def test_rank_2_integers_are_features():
    features = from_arrays([[-3, 900], [0, 1]], [0, 1], [[1, 2]], [0]).train.images
    np.testing.assert_array_equal(features, np.int32([[-3, 900], [0, 1]]), strict=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y_test": [0, 1, 10, 0, 0, 0, 0]}, "y_test: label 10 at index 2 is out of range"),
        ({"y_train": GRAY.y_train - 1}, "y_train: label -1 .* expected 0 to"),
        ({"y_train": GRAY.y_train + 2**40}, "out of range"),
        ({"y_train": GRAY.y_train + 0.5}, "not an integer"),
        ({"y_train": GRAY.y_train * np.nan}, "not an integer"),
        ({"y_train": np.ones((20, 10))}, "one-hot"),
        ({"y_train": ["a"] * 19 + [None]}, "none missing"),
        ({"y_train": ["a", "b", "", "a"] * 5, "y_test": ["a"] * 7}, "'' at index 2 is empty"),
        ({"y_train": ["a"] * 19 + [np.nan]}, "none missing"),
        ({"y_test": ["cat"] * 7}, "'cat' at index 0 is not a class"),
        ({"y_train": list("bcdefghijk") * 2}, "y_train has names, but y_test has numbers"),
        ({"y_test": [0]}, "x_test has 7 examples, but y_test has 1 labels"),
        ({"x_test": GRAY.x_test[:0], "y_test": []}, "no examples"),
        ({"x_test": GRAY.x_test[:, 1:]}, r"x_test has uint8 examples of shape \(8, 6, 1\)"),
        ({"x_test": GRAY.x_test / 255}, "x_test has float32"),
        ({"x_test": GRAY.x_test * np.nan}, "x_test contains NaN"),
        ({"x_test": GRAY.x_test * 1e300}, "infinite in float32"),
        ({"x_test": GRAY.x_test.astype(int) - 1}, "from 0 to 255"),
        ({"x_test": GRAY.x_test * 1j}, "real numbers"),
        ({"x_test": [[1], [1, 2]]}, "differ in shape"),
        (
            {"y_train": np.array(["café".encode("latin-1")] * 20)},
            "y_train: label .* not valid UTF-8",
        ),
        ({"y_train": [-1, 1] * 10, "y_test": [0] * 7}, "y_test: label '0' .* not a class"),
        ({"x_test": None}, "must be an array"),
    ],
)
def test_invalid_arrays_are_rejected(change, message):
    with pytest.raises(UserError, match=message):
        from_arrays(*GRAY._replace(**change))


@pytest.mark.parametrize("dtype", [np.int8, np.float32])
def test_signed_labels_become_two_classes(dtype):
    x = GRAY.x_train[:3]
    dataset = from_arrays(x, np.array([1, -1, 1], dtype), x[:1], np.array([-1], dtype))
    assert dataset.class_names == ("-1", "1")
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == ([1, 0, 1], [0])


@pytest.mark.parametrize("shape", [(8, 8, 5), (8, 8, 13), (6, 9, 3)])
@pytest.mark.parametrize("axis", [1, -1])
def test_channel_axis_is_inferred(shape, axis):
    data = writers.create_arrays(shape=shape)
    x_train, x_test = (np.moveaxis(x, -1, axis) for x in data[::2])
    writers.assert_arrays_equal(from_arrays(x_train, data.y_train, x_test, data.y_test), data)


@pytest.mark.parametrize("shape", [(8, 8, 8), (8, 12, 6)])
def test_ambiguous_channel_axis_must_be_given(tmp_path, shape):
    data = writers.create_arrays(shape=shape)
    x_train, x_test = (np.moveaxis(x, -1, 1) for x in data[::2])
    stored = data._replace(x_train=x_train, x_test=x_test)
    with pytest.raises(UserError, match=r"x_train is ambiguous.*channel_axis"):
        from_arrays(*stored)
    with pytest.raises(UserError, match="channel_axis must be 1 or -1"):
        from_arrays(*stored, channel_axis=2)
    writers.assert_arrays_equal(from_arrays(*stored, channel_axis=1), data)
    np.savez(tmp_path / "set.npz", **stored._asdict(), channel_axis=1)
    writers.assert_arrays_equal(load(tmp_path), data)
