import contextlib
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

from jaxacts.experiments.data import limits, load
from jaxacts.experiments.errors import UserError
from tests.experiments.data import dataset_writers as writers

SHARED = Path(__file__).parents[4] / "shared" / "data"
FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist.
each_format = pytest.mark.parametrize(
    ("write", "data"), writers.FORMATS.values(), ids=writers.FORMATS
)


@each_format
@pytest.mark.parametrize("archive_format", [None, "zip", "tar", "gztar"])
def test_every_format_loads_the_same_arrays(tmp_path, write, data, archive_format):
    path = write(tmp_path, data)
    if archive_format:
        path = writers.archive_directory(path, archive_format)
    before = sorted(tmp_path.rglob("*"))
    writers.assert_arrays_equal(load(path), data)
    writers.assert_arrays_equal(load(str(tmp_path)), data)
    assert sorted(tmp_path.rglob("*")) == before


def test_every_format_resizes_to_the_same_arrays(tmp_path):
    write_functions = (
        writers.write_cifar10_binary,
        writers.write_parquet,
        writers.write_class_directories,
        writers.write_npz,
    )
    datasets = [load(write(tmp_path, writers.COLOR), image_size=12) for write in write_functions]
    assert datasets[0].train.images.shape == (20, 12, 12, 3)
    assert len({dataset.fingerprint() for dataset in datasets}) == 1


@each_format
def test_error_names_truncated_file(tmp_path, write, data):
    directory = write(tmp_path, data)
    largest = max(filter(Path.is_file, directory.rglob("*")), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[: largest.stat().st_size // 2 + 7])
    with pytest.raises(UserError, match="truncated or corrupt") as error:
        load(directory)
    assert str(largest) in str(error.value)


@each_format
def test_random_corruption_raises_only_user_error(tmp_path, write, data):
    directory = write(tmp_path, data)
    files = sorted(filter(Path.is_file, directory.rglob("*")))
    rng = np.random.default_rng(0)
    for _ in range(25):
        file = files[rng.integers(len(files))]
        original = file.read_bytes()
        corrupt = bytearray(original)
        # Headers and footers are at the two ends.
        corrupt[rng.integers(-200, 200) % len(corrupt)] = rng.integers(256)
        file.write_bytes(corrupt)
        with contextlib.suppress(UserError):
            dataset = load(directory)
            assert dataset.test.labels.max() < dataset.num_classes
        file.write_bytes(original)


@each_format
def test_dataset_over_byte_limit_is_rejected_before_allocation(tmp_path, monkeypatch, write, data):
    directory = write(tmp_path, data)
    monkeypatch.setattr(limits, "MAX_BYTES", data.x_train.nbytes + data.x_test.nbytes - 1)
    monkeypatch.setattr(np, "empty", lambda *_: pytest.fail("allocated"))
    with pytest.raises(UserError, match="over the limit"):
        load(directory)


@each_format
def test_too_many_examples_are_rejected(tmp_path, monkeypatch, write, data):
    monkeypatch.setattr(limits, "MAX_EXAMPLES", len(data.y_train) + len(data.y_test) - 1)
    with pytest.raises(UserError, match="examples, over the limit"):
        load(write(tmp_path, data))


def test_load_allocates_no_second_copy(tmp_path):
    data = writers.create_arrays(shape=(128, 128, 1), train_size=2000)
    np.savez(tmp_path / "set.npz", **data._asdict())
    load(writers.write_npz(tmp_path, writers.GRAY))  # Excludes imports from the peak.
    tracemalloc.start()
    try:
        load(tmp_path / "set.npz")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 1.25 * data.x_train.nbytes


def test_digits_equal_scikit_learn_digits_scaled_to_uint8():
    from sklearn.datasets import load_digits

    digits, original = load("digits"), load_digits()
    images = np.concatenate([digits.train.images, digits.test.images]).reshape(-1, 64)
    labels = np.concatenate([digits.train.labels, digits.test.labels])
    assert (images.dtype, images.max()) == (np.uint8, 255)
    restored = np.column_stack([labels, np.round(images / 255 * 16)])
    expected = np.column_stack([original.target, original.data])
    assert sorted(restored.tolist()) == sorted(expected.tolist())
    assert np.ptp(np.bincount(digits.test.labels)) <= 3


@pytest.mark.parametrize(
    ("name_or_path", "message"),
    [("CIFAR-10", "Did you mean 'cifar10'"), ("no/such/path", "neither a path"), ("", "neither")],
)
def test_unknown_name_is_rejected(name_or_path, message):
    with pytest.raises(UserError, match=message):
        load(name_or_path)


@pytest.mark.parametrize("size", [0, 257])
def test_invalid_image_size_is_rejected(size):
    with pytest.raises(UserError, match="from 1 to 256"):
        load("digits", image_size=size)


def test_directory_with_a_dataset_name_loads_by_path(tmp_path, monkeypatch):
    writers.write_npz(tmp_path / "digits", writers.GRAY)
    monkeypatch.chdir(tmp_path)
    writers.assert_arrays_equal(load("./digits"), writers.GRAY)
    writers.assert_arrays_equal(load(Path("digits")), writers.GRAY)


def test_importing_the_package_imports_no_reader():
    code = "import sys, jaxacts.experiments.data; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"PIL", "pooch", "pyarrow", "sklearn"} & set(modules)


@pytest.mark.skipif(not FASHION_MNIST.is_dir(), reason="needs dataset-fashion-mnist")
def test_real_fashion_mnist():
    data = load(FASHION_MNIST)
    assert data.train.images.shape == (60_000, 28, 28, 1)
    assert np.bincount(data.test.labels).tolist() == [1000] * 10
    assert data.train.images.mean() / 255 == pytest.approx(0.2860, abs=1e-4)
    assert data.class_names[data.train.labels[0]] == "Ankle boot"


@pytest.mark.slow
@pytest.mark.skipif(not SHARED.is_dir(), reason="needs CIFAR in the parquet layout")
@pytest.mark.parametrize(
    ("name", "classes", "first_labels", "mean"),
    [
        ("cifar10", 10, [5, 1, 2, 5, 1, 8, 5, 4], [125.27, 122.93, 113.86]),
        ("cifar100", 100, [50, 11, 20, 57, 19, 87, 57, 44], [129.24, 124.05, 112.43]),
    ],
)
def test_real_cifar(name, classes, first_labels, mean):
    data = load(SHARED / name)
    assert (data.name, data.num_classes, len(data.test)) == (name, classes, 10_000)
    assert data.train.labels[:8].tolist() == first_labels
    np.testing.assert_allclose(data.train.images.mean((0, 1, 2)), mean, atol=0.01)
