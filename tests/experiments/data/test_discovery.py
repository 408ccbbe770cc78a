import shutil

import pytest

from jaxacts.experiments.data import load
from jaxacts.experiments.errors import UserError
from tests.experiments.data import dataset_writers as writers
from tests.experiments.data.dataset_writers import COLOR, GRAY


def test_two_datasets_are_ambiguous_at_any_depth_and_in_archives(tmp_path):
    first = writers.write_cifar10_python(tmp_path, COLOR)
    second = writers.archive_directory(writers.write_idx(tmp_path / "FashionMNIST", GRAY), "zip")
    with pytest.raises(UserError, match="ambiguous") as error:
        load(tmp_path)
    assert str(first) in str(error.value)
    assert str(second) in str(error.value)


def test_archive_and_its_extracted_copy_are_one_dataset(tmp_path):
    directory = writers.write_cifar10_python(tmp_path, COLOR)
    shutil.make_archive(str(tmp_path / "cifar-10-python"), "gztar", tmp_path, directory.name)
    writers.assert_arrays_equal(load(tmp_path), COLOR)


def test_archive_of_other_images_is_another_dataset(tmp_path):
    writers.archive_directory(writers.write_class_directories(tmp_path, GRAY), "zip")
    writers.write_class_directories(tmp_path, COLOR)
    with pytest.raises(UserError, match="ambiguous"):
        load(tmp_path)


def test_hugging_face_cache_with_symlinks_loads(tmp_path):
    blobs = writers.write_parquet(tmp_path / "elsewhere", COLOR)
    snapshot = tmp_path / "hub" / "datasets--me--set" / "snapshots" / "0b27" / "plain_text"
    snapshot.mkdir(parents=True)
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(blob)
    writers.assert_arrays_equal(load(tmp_path / "hub"), COLOR)


def test_nested_archive_loads(tmp_path):
    writers.archive_directory(writers.write_cifar10_binary(tmp_path / "download", COLOR), "gztar")
    writers.assert_arrays_equal(
        load(writers.archive_directory(tmp_path / "download", "zip")), COLOR
    )


def test_corrupt_archive_beside_dataset_is_logged(tmp_path, caplog):
    writers.write_npz(tmp_path, GRAY)
    writers.write_file(tmp_path / "other.zip", b"PK")
    writers.assert_arrays_equal(load(tmp_path), GRAY)
    assert "other.zip is truncated or corrupt" in caplog.text


def test_dataset_name_is_derived_from_path(tmp_path):
    assert load(writers.write_parquet(tmp_path / "svhn", GRAY)).name == "svhn"
    assert (
        load(
            writers.archive_directory(writers.write_class_directories(tmp_path, GRAY), "gztar")
        ).name
        == "photos"
    )
    assert load(writers.write_npz(tmp_path, GRAY)).name == "set"
    assert load(writers.write_idx(tmp_path / "MNIST", GRAY)).name == "MNIST"
    assert load(writers.write_cifar10_binary(tmp_path, COLOR)).name == "cifar10"


def test_no_dataset_error_lists_directory_entries(tmp_path):
    writers.write_file(tmp_path / "cats" / "1.png", writers.encode_image(GRAY.x_train[0]))
    with pytest.raises(UserError, match=r"(?s)contains cats/.*train/ and test/"):
        load(tmp_path)


def test_single_file_error_suggests_its_directory(tmp_path):
    with pytest.raises(UserError, match="pass the directory that contains it"):
        load(writers.write_cifar10_binary(tmp_path, COLOR) / "test_batch.bin")
