import zipfile

import numpy as np
import pytest

from jaxacts.experiments.data import load
from jaxacts.experiments.errors import UserError
from tests.experiments.data import dataset_writers as writers
from tests.experiments.data.dataset_writers import COLOR, GRAY


def save_npz(tmp_path, **arrays):
    np.savez(tmp_path / "set.npz", **arrays)
    return tmp_path / "set.npz"


def test_keras_shapes_with_capitals_and_fortran_order(tmp_path):
    path = save_npz(
        tmp_path,
        X_train=np.asfortranarray(GRAY.x_train[..., 0]),
        y_train=GRAY.y_train[:, None].astype(">i2"),
        X_test=GRAY.x_test[..., 0],
        y_test=GRAY.y_test[:, None],
    )
    writers.assert_arrays_equal(load(path), GRAY)


def test_float_images_keep_their_values_and_get_channels_last(tmp_path):
    x = COLOR.x_train.astype(np.float32) / 255
    planar, y = x.transpose(0, 3, 1, 2), COLOR.y_train
    dataset = load(save_npz(tmp_path, x_train=planar, y_train=y, x_test=planar, y_test=y))
    np.testing.assert_array_equal(dataset.train.images, x, strict=True)


def test_error_names_missing_arrays(tmp_path):
    with pytest.raises(UserError, match=r"set\.npz has no test split.*Add x_test and y_test"):
        load(save_npz(tmp_path, x_train=GRAY.x_train, y_train=GRAY.y_train))


def test_pickled_objects_are_rejected(tmp_path):
    data = GRAY._replace(y_test=GRAY.y_test.astype(object))
    with pytest.raises(UserError, match=r"y_test\.npy is rejected: it contains pickled objects"):
        load(save_npz(tmp_path, **data._asdict()))


def test_header_over_byte_limit_is_rejected(tmp_path):
    path = save_npz(tmp_path, y_train=GRAY.y_train, x_test=GRAY.x_test, y_test=GRAY.y_test)
    header = {"descr": "|u1", "fortran_order": False, "shape": (10**6, 1000, 1000)}
    with zipfile.ZipFile(path, "a") as archive, archive.open("x_train.npy", "w") as member:
        np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(UserError, match=r"set\.npz needs at least 931\.3 GiB"):
        load(path)


@pytest.mark.parametrize(
    "keys",
    [
        ("x_train", "y_train", "x_val", "y_val"),
        ("train_images", "train_labels", "test_images", "test_labels"),
        ("trainX", "trainY", "validX", "validY"),
        ("data_train", "target_train", "data_test", "target_test"),
    ],
)
def test_key_synonyms(tmp_path, keys):
    writers.assert_arrays_equal(
        load(save_npz(tmp_path, **dict(zip(keys, GRAY, strict=True)))), GRAY
    )


@pytest.mark.parametrize("labels", [None, [], [-1] * 3, [np.nan] * 3, [""] * 3])
def test_validation_arrays_replace_unlabeled_test_arrays(tmp_path, labels):
    arrays = dict(zip(("x_train", "y_train", "x_val", "y_val"), GRAY, strict=True))
    arrays |= {"x_test": GRAY.x_train[:3]} | ({} if labels is None else {"y_test": labels})
    writers.assert_arrays_equal(load(save_npz(tmp_path, **arrays)), GRAY)


def test_other_arrays_do_not_replace_keras_arrays(tmp_path):
    x, y = GRAY.x_train[:3], GRAY.y_train[:3]
    others = {"x_val": x, "y_val": y, "train_data": x, "x_train_mean": x}
    writers.assert_arrays_equal(load(save_npz(tmp_path, **GRAY._asdict(), **others)), GRAY)


@pytest.mark.parametrize(
    ("key", "message"), [("X_train", "ambiguous"), ("x_train_2", "would not be loaded")]
)
def test_second_training_array_is_rejected(tmp_path, key, message):
    with pytest.raises(UserError, match=message):
        load(save_npz(tmp_path, **GRAY._asdict(), **{key: GRAY.x_test}))
