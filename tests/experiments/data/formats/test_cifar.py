import pickle
import shutil

import numpy as np
import pytest

from jaxacts.experiments.data import load
from jaxacts.experiments.errors import UserError
from tests.experiments.data import dataset_writers as writers
from tests.experiments.data.dataset_writers import COLOR, HUNDRED_CLASSES


@pytest.mark.parametrize(
    "format", [format for format in writers.FORMATS if format.startswith("cifar")]
)
def test_class_names(tmp_path, format):
    write, data = writers.FORMATS[format]
    assert load(write(tmp_path, data)).class_names == writers.create_class_names(
        100 if "100" in format else 10
    )


@pytest.mark.parametrize(
    ("write", "missing"),
    [
        (writers.write_cifar10_binary, "data_batch_3.bin"),
        (writers.write_cifar10_python, "test_batch"),
        (writers.write_cifar100_binary, "test.bin"),
        (writers.write_cifar100_python, "train"),
    ],
)
def test_error_names_missing_batch(tmp_path, write, missing):
    (write(tmp_path, COLOR) / missing).unlink()
    with pytest.raises(UserError, match=f"incomplete: {missing} is missing"):
        load(tmp_path)


@pytest.mark.parametrize("write", [writers.write_cifar10_binary, writers.write_cifar10_python])
def test_error_names_out_of_range_label(tmp_path, write):
    directory = write(tmp_path, COLOR._replace(y_test=np.array([0, 0, 10, 0, 0, 0, 0])))
    with pytest.raises(UserError, match=r"test_batch(\.bin)?: label 10 at index 2 is out of range"):
        load(directory)


def test_python_3_pickles_load(tmp_path):
    directory = writers.write_cifar100_python(
        tmp_path, HUNDRED_CLASSES, lambda batch: pickle.dumps(batch, 2)
    )
    writers.assert_arrays_equal(load(directory), HUNDRED_CLASSES)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"data": np.zeros((1, 3072), np.uint8)}, "no key 'labels'"),
        ({"data": np.zeros((1, 3072), np.uint8), "labels": [1, 2]}, "has 2 labels"),
        ({"data": np.zeros((1, 3072)), "labels": [1]}, "not float64"),
        ([1], "not a dict"),
    ],
)
def test_invalid_pickle_contents_are_rejected(tmp_path, batch, message):
    writers.write_file(
        writers.write_cifar10_python(tmp_path, COLOR) / "test_batch", pickle.dumps(batch)
    )
    with pytest.raises(UserError, match=f"test_batch .*{message}"):
        load(tmp_path)


def test_names_file_with_bom_and_crlf_loads(tmp_path):
    names = ("avión", *writers.create_class_names(9))
    contents = " \r\n".join(["", *names, ""]).encode("utf-8-sig")
    writers.write_file(writers.write_cifar10_binary(tmp_path, COLOR) / "batches.meta.txt", contents)
    assert load(tmp_path).class_names == names


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ("\n".join(["Classes", *writers.create_class_names()]).encode(), "must list 10 classes"),
        ("\n".join(writers.create_class_names()).encode("utf-16"), "is not UTF-8"),
    ],
    ids=["title", "utf-16"],
)
def test_invalid_names_file_is_rejected(tmp_path, contents, message):
    writers.write_file(writers.write_cifar10_binary(tmp_path, COLOR) / "batches.meta.txt", contents)
    with pytest.raises(UserError, match=f"batches.meta.txt {message}"):
        load(tmp_path)


def test_without_a_names_file_classes_are_numbered(tmp_path):
    (writers.write_cifar10_binary(tmp_path, COLOR) / "batches.meta.txt").unlink()
    assert load(tmp_path).class_names == tuple("0123456789")


def test_cifar10_and_cifar100_in_one_directory_are_ambiguous(tmp_path):
    directory = writers.write_cifar10_binary(tmp_path, COLOR)
    shutil.copytree(writers.write_cifar100_binary(tmp_path, COLOR), directory, dirs_exist_ok=True)
    with pytest.raises(UserError, match="ambiguous"):
        load(directory)


def test_extra_batch_is_rejected(tmp_path):
    directory = writers.write_cifar10_binary(tmp_path, COLOR)
    shutil.copy(directory / "data_batch_1.bin", directory / "data_batch_6.bin")
    with pytest.raises(UserError, match=r"data_batch_6\.bin .* would not be loaded"):
        load(directory)
