import numpy as np
import pytest

from jaxacts.experiments.data import load
from jaxacts.experiments.errors import UserError
from tests.experiments.data import dataset_writers as writers
from tests.experiments.data.dataset_writers import GRAY


def write_images(root, *paths):
    for index, path in enumerate(paths):
        writers.write_file(root / path, writers.encode_image(GRAY.x_train[index]))
    return root


@pytest.mark.parametrize("archive_format", [None, "zip", "gztar"])
def test_hidden_and_system_files_are_ignored(tmp_path, caplog, archive_format):
    directory = write_images(
        writers.write_class_directories(tmp_path, GRAY),
        ".DS_Store",
        "__MACOSX/train/class 00/0.png",
        "train/.DS_Store",
        "train/.ipynb_checkpoints/0-checkpoint.png",
        "train/__MACOSX/0.png",
        "train/class 00/._0.png",
        "train/class 00/.ipynb_checkpoints/0-checkpoint.png",
        "train/class 00/Thumbs.db",
        "train/class 00/notes.txt",
    )
    (directory / "train" / "New Folder").mkdir()
    dataset = load(
        writers.archive_directory(directory, archive_format) if archive_format else directory
    )
    writers.assert_arrays_equal(dataset, GRAY)
    assert dataset.class_names == writers.create_class_names()
    assert "Skipped 1 non-image file(s)" in caplog.text


def test_mixed_case_suffixes_and_subdirectories_load(tmp_path):
    paths = "a.JPG", "b.jpeg", "c d.Png", "day 2/e.png"
    write_images(tmp_path, *(f"Train/cat/{path}" for path in paths), "Test/cat/1.png")
    assert len(load(write_images(tmp_path, "Train/dog/1.png")).train) == 5


def test_class_without_test_images_keeps_class_indices(tmp_path):
    write_images(tmp_path, "train/ant/1.png", "train/bee/1.png", "train/cat/1.png", "val/cat/1.png")
    (tmp_path / "val" / "bee").mkdir()
    assert load(tmp_path).test.labels.tolist() == [2]


def test_test_is_preferred_to_val(tmp_path):
    write_images(tmp_path, "train/a/1.png", "train/b/1.png", "val/a/1.png", "test/b/1.png")
    assert load(tmp_path).test.labels.tolist() == [1]


def test_class_names_are_unicode_normalized(tmp_path):
    write_images(
        tmp_path, "train/cr\u00e8me br/1.png", "train/a/1.png", "test/cre\u0300me br/é.png"
    )
    dataset = load(tmp_path)
    assert dataset.class_names[dataset.test.labels[0]] == "cr\u00e8me br"


def test_numbered_directories_sort_by_value(tmp_path):
    data = writers.create_arrays(class_count=12, shape=(5, 5, 1))
    writers.assert_arrays_equal(
        load(writers.write_class_directories(tmp_path, data, list(map(str, range(12))))), data
    )


def test_symlink_cycle_is_not_followed(tmp_path):
    directory = writers.write_class_directories(tmp_path, GRAY)
    (directory / "train" / "class 00" / "up").symlink_to(directory)
    writers.assert_arrays_equal(load(directory), GRAY)


def test_error_names_broken_symlink(tmp_path):
    (
        writers.write_class_directories(tmp_path, GRAY) / "train" / "class 00" / "gone.png"
    ).symlink_to("nowhere")
    with pytest.raises(UserError, match=r"gone\.png cannot be read: No such file"):
        load(tmp_path)


def test_unsupported_image_format_is_rejected(tmp_path):
    writers.write_file(
        writers.write_class_directories(tmp_path, GRAY) / "train" / "class 00" / "IMG.HEIC",
        b"ftypheic",
    )
    with pytest.raises(UserError, match=r"IMG\.HEIC is not an image.*none of PNG, JPEG"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["train/a/1.png"], "no test split"),
        (["test/a/1.png"], "no train split"),
        (["train/a/1.png", "test/a/1.txt"], "no test split"),
        (["train/a/1.png", "test/b/1.png"], "test/b is not a class of the training set"),
        (["train/a/1.png", "test/1.png"], "test has no class directories"),
        (["train/a/1.png", "test/a/1.png", "test/1.png"], "test/1.png has no class"),
        (
            ["train/a/1.png", "training/b/1.png", "test/a/1.png"],
            "train and training are each",
        ),
        (["train/images/1.png", "train/masks/1.png", "test/images/1.png"], "their masks"),
        (["images/a/1.png", "images/b/1.png", "previews/1.png"], "classes could be"),
        (["train_set/1.png", "test_set/1.png"], "train_set/1.png has no class"),
        (["train/a/1.png", "train2/a/1.png", "test/a/1.png"], "train2/a/1.png .* not be loaded"),
        (["a/1.png", "b/1.png"], "one image per class"),
    ],
)
def test_invalid_layouts_are_rejected(tmp_path, paths, message):
    with pytest.raises(UserError, match=message):
        load(write_images(tmp_path, *paths))


@pytest.mark.parametrize(
    ("train_path", "test_path"),
    [("train/images", "test/images"), ("train/a/b", "val"), ("seg_train/seg_train", "seg_test")],
)
def test_parents_of_class_directories_are_not_classes(tmp_path, train_path, test_path):
    source = writers.write_class_directories(tmp_path, GRAY)
    for split_name, path in (("train", train_path), ("test", test_path)):
        (tmp_path / "set" / path).parent.mkdir(parents=True, exist_ok=True)
        (source / split_name).rename(tmp_path / "set" / path)
    dataset = load(tmp_path / "set")
    writers.assert_arrays_equal(dataset, GRAY)
    assert dataset.class_names == writers.create_class_names()


@pytest.mark.parametrize("path", ["test/1.png", "test/unknown/1.png", "test/test/1.png", "test/.x"])
def test_validation_directory_replaces_unlabeled_test_directory(tmp_path, path):
    directory = writers.write_class_directories(tmp_path, GRAY)
    (directory / "test").rename(directory / "val")
    writers.assert_arrays_equal(load(write_images(directory, path)), GRAY)


def test_image_without_a_suffix_is_loaded(tmp_path):
    directory = writers.write_class_directories(tmp_path, GRAY)
    path = next(directory.glob("train/*/7.png"))
    writers.write_file(path.with_suffix(".png.bak"), path.read_bytes())
    path.rename(path.with_suffix(""))
    writers.assert_arrays_equal(load(directory), GRAY)


def test_class_that_is_still_in_an_archive_is_rejected(tmp_path):
    write_images(tmp_path, "train/a/1.png", "train/b/1.png", "train/c/2.png", "test/a/1.png")
    writers.archive_directory(tmp_path / "train" / "c", "zip")
    with pytest.raises(UserError, match=r"c\.zip/.* would not be loaded"):
        load(tmp_path)


@pytest.mark.parametrize("archive_format", [None, "zip"])
def test_unsplit_classes_get_a_seeded_stratified_split(tmp_path, archive_format):
    class_names = ("bus", "test tube", "train")
    labels = np.repeat([0, 1, 2], [20, 10, 5])
    for index, label in enumerate(labels):
        image = writers.encode_image(np.full((4, 4), index, np.uint8))
        writers.write_file(tmp_path / "set" / class_names[label] / f"{index}.png", image)
    path = (
        writers.archive_directory(tmp_path / "set", archive_format)
        if archive_format
        else tmp_path / "set"
    )
    dataset = load(path)
    train_indices, test_indices = dataset.train.images[:, 0, 0, 0], dataset.test.images[:, 0, 0, 0]
    assert dataset.class_names == class_names
    assert sorted([*train_indices, *test_indices]) == list(range(35))
    assert dataset.train.labels.tolist() == labels[train_indices].tolist()
    assert dataset.test.labels.tolist() == labels[test_indices].tolist()
    assert np.bincount(dataset.test.labels).tolist() == [4, 2, 1]
    assert "7 of its 35 images" in dataset.note
    assert load(tmp_path).fingerprint() == dataset.fingerprint()


def test_image_directories_beside_a_dataset_are_not_another_dataset(tmp_path):
    writers.write_npz(write_images(tmp_path, "plots/1.png", "samples/1.png"), GRAY)
    writers.assert_arrays_equal(load(tmp_path), GRAY)


def write_nested(root, train_directories, test_directories):
    paths = [f"train/{name}/{index}.png" for index, name in enumerate(train_directories.split())]
    paths += [f"test/{name}/{index}.png" for index, name in enumerate(test_directories.split())]
    return write_images(root, *paths)


@pytest.mark.parametrize(
    ("train_directories", "test_directories"),
    [
        ("b1/cat b1/dog b2/cat b2/dog", "b1/cat b1/dog b2/cat b2/dog"),
        ("b1/cat b1/dog b2/cat b2/dog", "b1/cat b1/dog"),
        ("b1/cat b1/dog b2/cat b2/dog", "b3/cat b4/dog"),
        ("b1/cat b1/dog b2/cat b2/dog b1", "b1/cat b2/dog b2"),
        ("b1/images/cat b1/images/dog b2/images/cat", "b1/images/cat b2/images/dog"),
        ("b1/cat b2/cat b3/dog", "b1/cat b3/dog"),
        ("pet/cat pet/dog wild/fox", "pet/cat wild/fox"),
    ],
)
def test_two_possible_class_levels_are_rejected(tmp_path, train_directories, test_directories):
    with pytest.raises(UserError, match=r"train is ambiguous.* subdirectories, such as 'cat'"):
        load(write_nested(tmp_path, train_directories, test_directories))


@pytest.mark.parametrize(
    ("train_directories", "test_directories"),
    [
        ("b1/cat b1/dog b2/cat b2/dog", "dog cat"),
        ("b1/cat b1/dog b2/cat b2/dog", "b3/dog b3/cat"),
        ("cat/b1 dog/b1 cat/b2 dog/b2", "dog cat"),
        ("cat/b1 dog/b1 cat/b2 dog/b2", "dog/b3 cat/b4"),
        ("cat/cat dog/dog cat/cat dog/dog", "dog/dog cat/cat"),
        ("cat/images dog/images cat/images dog/images", "dog/images cat/images"),
    ],
)
def test_test_split_identifies_the_class_level(tmp_path, train_directories, test_directories):
    dataset = load(write_nested(tmp_path, train_directories, test_directories))
    assert dataset.class_names == ("cat", "dog")
    for label in (0, 1):
        actual = dataset.train.images[dataset.train.labels == label]
        np.testing.assert_array_equal(actual, GRAY.x_train[label:4:2])
        actual = dataset.test.images[dataset.test.labels == label]
        np.testing.assert_array_equal(actual, GRAY.x_train[[5 - label]])
