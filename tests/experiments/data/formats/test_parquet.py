import dataclasses
import functools

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jaxacts.experiments.data import load
from jaxacts.experiments.errors import UserError
from tests.experiments.data import dataset_writers as writers
from tests.experiments.data.dataset_writers import GRAY


@pytest.mark.parametrize(
    ("image", "label"), [("image", "label"), ("img", "fine_label"), ("photo", "species")]
)
def test_column_names(tmp_path, image, label):
    dataset = load(writers.write_parquet(tmp_path, GRAY, image=image, label=label))
    writers.assert_arrays_equal(dataset, GRAY)
    assert dataset.class_names == writers.create_class_names()


def test_test_labels_use_training_class_indices(tmp_path):
    writers.write_parquet_shard(tmp_path / "train.parquet", *GRAY[:2], writers.create_class_names())
    reverse = writers.create_class_names()[::-1]
    writers.write_parquet_shard(
        tmp_path / "validation.parquet", GRAY.x_test, 9 - GRAY.y_test, reverse
    )
    writers.assert_arrays_equal(load(tmp_path), GRAY)


@pytest.mark.parametrize(
    "labels", [np.arange(10), np.array(writers.create_class_names())], ids=["int", "str"]
)
def test_without_metadata(tmp_path, labels):
    for split, (x, y) in writers.get_splits(GRAY).items():
        writers.write_parquet_shard(tmp_path / f"{split}-00000-of-00001-4e1f.parquet", x, labels[y])
    writers.assert_arrays_equal(load(tmp_path), GRAY)


def test_error_names_missing_shard(tmp_path):
    (writers.write_parquet(tmp_path, GRAY, shard_count=3) / "train-00001-of-00003.parquet").unlink()
    with pytest.raises(UserError, match=r"train-00001-of-00003\.parquet is missing"):
        load(tmp_path)


def test_error_names_missing_split(tmp_path):
    (writers.write_parquet(tmp_path, GRAY, shard_count=1) / "test-00000-of-00001.parquet").unlink()
    with pytest.raises(UserError, match="no test split"):
        load(tmp_path)


def test_shards_of_two_exports_are_ambiguous(tmp_path):
    writers.write_parquet(tmp_path, GRAY, shard_count=1)
    with pytest.raises(UserError, match="ambiguous"):
        load(writers.write_parquet(tmp_path, GRAY, shard_count=2))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"img": [b""], "label": [-1]}, "label -1 at index 0 is out of range"),
        ({"img": [b"", b""], "label": [1, None]}, "1 rows have no label"),
        ({"img": [{"path": "cat.png"}], "label": [1]}, "row 0, has no image bytes"),
        ({"img": [b"text"], "label": [1]}, "row 0, is not an image"),
        (
            {"text": ["a"], "label": [1]},
            "must have a column named img or image, but has text, label",
        ),
    ],
)
def test_error_names_invalid_row(tmp_path, columns, message):
    directory = writers.write_parquet(tmp_path, GRAY, shard_count=1)
    pq.write_table(pa.table(columns), directory / "test-00000-of-00001.parquet")
    with pytest.raises(UserError, match=rf"test-00000-of-00001\.parquet.*{message}"):
        load(directory)


def write_shards(root, train_paths, test_path="test.parquet", data=GRAY):
    indices = np.array_split(np.arange(len(data.y_train)), len(train_paths))
    for path, rows in zip(train_paths, indices, strict=True):
        writers.write_parquet_shard(root / path, data.x_train[rows], data.y_train[rows])
    writers.write_parquet_shard(root / test_path, data.x_test, data.y_test)
    return root


@pytest.mark.parametrize(
    ("train_paths", "test_path"),
    [
        (["train-00000.parquet", "train-part2.parquet", "train_10.PARQUET"], "test.parquet"),
        (["default/train/0000.parquet", "default/train/0001.parquet"], "default/test/0000.parquet"),
        (["train-part0/0000.parquet", "train-part1/0000.parquet"], "validation/0000.parquet"),
        (["train/train-0-of-2.parquet", "train/train-1-of-2.parquet"], "test/test.parquet"),
    ],
)
def test_every_shard_is_loaded_in_order(tmp_path, train_paths, test_path):
    writers.assert_arrays_equal(load(write_shards(tmp_path, train_paths, test_path)), GRAY)


@pytest.mark.parametrize(
    ("train_paths", "message"),
    [
        (["train.parquet", "train-extra.parquet"], "train-extra.parquet .* would not be loaded"),
        (["train.parquet", "part2.parquet"], "part2.parquet .* would not be loaded"),
        (["train.parquet", "training.parquet"], "ambiguous"),
        (["train.parquet", "train/0000.parquet"], "ambiguous"),
        (["train/0000.parquet", "train/0002.parquet"], "train/0001.parquet is missing"),
    ],
)
def test_no_shard_is_skipped(tmp_path, train_paths, message):
    with pytest.raises(UserError, match=message):
        load(write_shards(tmp_path, train_paths))


def test_other_splits_and_metadata_tables_are_ignored(tmp_path):
    writers.write_parquet_shard(tmp_path / "test_hard-00000-of-00001.parquet", *GRAY[:2])
    pq.write_table(pa.table({"author": ["a"]}), tmp_path / "train_metadata.parquet")
    writers.assert_arrays_equal(load(write_shards(tmp_path, ["train.parquet"])), GRAY)


@pytest.mark.parametrize(
    "columns",
    [
        {"img": [b""], "label": [-1]},
        {"img": [b""], "label": [None]},
        {"img": [b""]},
        {"img": [], "label": []},
    ],
)
def test_validation_split_replaces_unlabeled_test_split(tmp_path, columns):
    pq.write_table(pa.table(columns), tmp_path / "test.parquet")
    writers.assert_arrays_equal(
        load(write_shards(tmp_path, ["train.parquet"], "val.parquet")), GRAY
    )


def test_signed_labels_become_two_classes(tmp_path):
    data = writers.create_arrays(class_count=2, shape=(5, 5, 1))
    signed = data._replace(y_train=2 * data.y_train - 1, y_test=2 * data.y_test - 1)
    writers.assert_arrays_equal(load(write_shards(tmp_path, ["train.parquet"], data=signed)), data)


def test_numeric_test_labels_do_not_index_training_names(tmp_path):
    data = GRAY._replace(y_train=np.array(writers.create_class_names())[GRAY.y_train])
    with pytest.raises(UserError, match=r"has names, but .*test\.parquet has numbers"):
        load(write_shards(tmp_path, ["train.parquet"], data=data))


@pytest.mark.parametrize("format", ["JPEG", "PNG"])
def test_is_jpeg_parquet_survives_sampling(tmp_path, monkeypatch, format):
    encode_image = functools.partial(writers.encode_image, format=format)
    monkeypatch.setattr(writers, "encode_image", encode_image)
    dataset = load(writers.write_parquet(tmp_path, GRAY), image_size=4)
    assert dataset.subset(15, 5).with_validation(2).is_jpeg_parquet == (format == "JPEG")
    toggled = dataclasses.replace(dataset, is_jpeg_parquet=not dataset.is_jpeg_parquet)
    assert toggled.fingerprint() == dataset.fingerprint()
    assert not load(writers.write_class_directories(tmp_path, GRAY)).is_jpeg_parquet
