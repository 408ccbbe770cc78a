"""A directory of images per class, with or without `train/` and `test/` directories above."""

import dataclasses
import functools
import logging
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxacts.experiments.data import files, image_files, images, limits, splits
from jaxacts.experiments.data.dataset import Dataset, split_indices
from jaxacts.experiments.data.files import Directory, File
from jaxacts.experiments.data.image_files import get_image_directories, has_direct_images
from jaxacts.experiments.data.labels import sort_class_names
from jaxacts.experiments.data.revisions import Revision
from jaxacts.experiments.data.validation import check_files_used
from jaxacts.experiments.errors import UserError

DESCRIPTION = "a directory of images per class, optionally inside train/ and test/"

_TEST_FRACTION = 0.2
_SPLIT_SEED = 0
_IMAGE_DIRECTORY_NAMES = {"images", "imgs", "jpegimages"}
_ANNOTATION_DIRECTORY_NAMES = {"annotations", "labels", "masks", "segmentationclass"}
_UNLABELED_DIRECTORY_NAMES = _IMAGE_DIRECTORY_NAMES | {"unknown", "unlabeled", "unlabelled"}

_logger = logging.getLogger(__name__)


class _Example(NamedTuple):
    file: File
    class_name: str
    subdirectories: tuple[str, ...]  # Between the class directory and the file.


def has_dataset(directory: Directory) -> bool:
    """Returns whether `directory` has split directories. See also `find_unsplit_root`."""
    return bool(_get_split_directories(directory))


def find_unsplit_root(root: Directory) -> Directory | None:
    """Returns the directory at or below `root` that has several image directories, if any."""
    directory = _find_class_parent(root)
    return directory if len(get_image_directories(directory)) > 1 else None


def read_dataset(directory: Directory, image_size: int | None) -> Dataset:
    revisions: set[Revision] = set()
    note = ""
    if children := _get_split_directories(directory) or _get_affixed_split_directories(directory):
        train, test = _list_splits(directory, children, revisions)
    else:
        train, test = _split_examples(directory)
        note = (
            f"The data has no test split, so {len(test):,} of its {len(train) + len(test):,} "
            f"images are held out for testing (stratified by class, seed {_SPLIT_SEED})."
        )
        _logger.warning("%s: %s", directory.path, note)
    limits.check_size(directory.path, example_count=len(train) + len(test))
    if not all(image_files.has_image_suffix(example.file.path) for example in train + test):
        revisions.add(Revision.SKIPPED_FILES)

    class_names = sort_class_names(example.class_name for example in train)
    labels = [_encode_labels(split, class_names) for split in (train, test)]
    readers = [functools.partial(_read_images, split) for split in (train, test)]
    dataset = images.decode_dataset(directory, readers, labels, class_names, image_size, revisions)
    return dataclasses.replace(dataset, note=note)


def _get_split_directories(directory: Directory) -> dict[str, Directory]:
    directories = {
        name: child
        for name, child in directory.directories.items()
        if name.lower() in splits.SPLIT_NAMES and image_files.has_images(child)
    }
    # Among bus/ and car/, a train/ that has no subdirectories is a class.
    if len(directories) == 1 and not get_image_directories(*directories.values()):
        return {}
    return directories


def _get_affixed_split_directories(directory: Directory) -> dict[str, Directory]:
    """Returns splits such as seg_train/ and seg_test/, but not classes such as test_tube/."""
    children = get_image_directories(directory)
    directories = {name: child for name, child in children.items() if splits.find_split_name(name)}
    nested = any(map(get_image_directories, directories.values()))
    return directories if nested or len(directories) == len(children) else {}


def _find_class_parent(directory: Directory, class_names: Collection[str] = ()) -> Directory:
    """Descends while the only image directory is a parent of classes, as in train/images/cat/."""
    while len(children := get_image_directories(directory)) == 1:
        [(name, child)] = children.items()
        is_class = name in class_names or not get_image_directories(child)
        if is_class or has_direct_images(directory):
            break
        directory = child
    return directory


def _list_splits(
    directory: Directory, directories: dict[str, Directory], revisions: set[Revision]
) -> tuple[list[_Example], list[_Example]]:
    """Returns the training and test examples, and adds to `revisions`."""
    train_directory = directories[splits.select_train_split(directory.path, directories)]
    train_root = _find_class_parent(train_directory)
    if train_root is not train_directory:
        revisions.add(Revision.NESTED_CLASSES)
    train = _list_examples(train_root)
    class_names = {name for _, name, _ in train}
    for name, child in directory.directories.items():
        is_extra = name not in directories and splits.find_split_name(name) in splits.TRAIN_NAMES
        if is_extra and not class_names.isdisjoint(child.directories):
            check_files_used((example.file for example in _list_examples(child)), used=())

    def has_labels(split_name: str) -> bool:
        names = get_image_directories(_find_class_parent(directories[split_name], class_names))
        return any(
            name in class_names
            or not (name.lower() in _UNLABELED_DIRECTORY_NAMES or splits.find_split_name(name))
            for name in names
        )

    hint = f" To hold out test images from the training images, pass {train_root.path}."
    test_name = splits.select_test_split(directory.path, directories, has_labels, hint)
    if not has_labels(test_name):
        raise UserError(f"{directories[test_name].path} has no class directories.{hint}")
    test_root = _find_class_parent(directories[test_name], class_names)
    test = _list_examples(test_root)
    _check_class_level(train_root, train, test)
    test_names = {example.class_name for example in test}
    # In train/batch1/cat/ with test/cat/, the test split identifies the level of the classes.
    if (
        test_names.isdisjoint(class_names)
        and all(example.subdirectories for example in train)
        and not any(example.subdirectories for example in test)
        and test_names <= {example.subdirectories[0] for example in train}
    ):
        return [_Example(file, names[0], names[1:]) for file, _, names in train], test
    if unknown := sort_class_names(name for _, name, _ in test if name not in class_names):
        raise UserError(
            f"{test_root.directories[unknown[0]].path} is not a class of the training set: "
            f"{train_root.path} has no images in a directory named {unknown[0]!r}."
        )
    return train, test


def _check_class_level(root: Directory, train: list[_Example], test: list[_Example]) -> None:
    """Raises if subdirectory names could label most test images too, and in a different way."""
    for level in range(max((len(example.subdirectories) for example in test), default=0)):
        pairs = {(name, nested[level]) for _, name, nested in train if level < len(nested)}
        outer_names, inner_names = {name for name, _ in pairs}, {name for _, name in pairs}
        match_count = sum(
            nested[level] in inner_names for *_, nested in test if level < len(nested)
        )
        is_one_to_one = len(pairs) == len(outer_names) == len(inner_names)
        if len(inner_names) > 1 and not is_one_to_one and 2 * match_count > len(test):
            raise UserError(
                f"{root.path} is ambiguous: the classes could be its directories, such as "
                f"{min(outer_names)!r}, or their subdirectories, such as {min(inner_names)!r}. "
                "Put the images directly in one directory per class."
            )


def _split_examples(root: Directory) -> tuple[list[_Example], list[_Example]]:
    """Returns a seeded, stratified split of class directories that have none."""
    classes = get_image_directories(root).values()
    for directory in map(_find_class_parent, classes):
        if len(get_image_directories(directory)) > 1 and not has_direct_images(directory):
            raise UserError(
                f"{root.path} is ambiguous: the classes could be its directories or those of "
                f"{directory.path}. Pass the parent of the class directories or, if they have "
                "subdirectories, put them in train/ and test/."
            )
    examples = _list_examples(root)
    _check_class_level(root, examples, examples)
    labels = _encode_labels(examples, sort_class_names(name for _, name, _ in examples))
    test_size = min(max(1, round(_TEST_FRACTION * len(examples))), len(examples) - len(classes))
    if test_size < 1:
        raise UserError(f"{root.path} has one image per class, so none can be held out to test.")
    train, test = split_indices(labels, test_size, _SPLIT_SEED)
    return [examples[index] for index in train], [examples[index] for index in test]


def _list_examples(root: Directory) -> list[_Example]:
    """Returns the images of `root`, sorted by file name to keep an exported dataset's order."""
    names = {name.lower() for name in get_image_directories(root)}
    if names & _IMAGE_DIRECTORY_NAMES and (annotations := names & _ANNOTATION_DIRECTORY_NAMES):
        raise UserError(
            f"{root.path} has images and their {min(annotations)}, not a directory per class."
        )
    keyed = []
    for path, file in image_files.list_images(root):
        class_name, separator, within_class = path.partition("/")
        if not separator:
            raise UserError(f"{file.path} has no class: move it into a class directory.")
        example = _Example(file, class_name, tuple(within_class.split("/")[:-1]))
        keyed.append((f"{files.make_natural_sort_key(within_class)}\0{path}", example))
    keyed.sort(key=lambda entry: entry[0])
    return [example for _, example in keyed]


def _encode_labels(examples: Sequence[_Example], class_names: Sequence[str]) -> np.ndarray:
    class_indices = {name: index for index, name in enumerate(class_names)}
    return np.array([class_indices[name] for _, name, _ in examples], np.int32)


def _read_images(examples: Sequence[_Example]) -> Iterator[images.EncodedImage]:
    for index in files.sort_by_archive_offset(
        range(len(examples)), lambda index: examples[index].file
    ):
        file = examples[index].file
        yield index, file.path, file.read()
