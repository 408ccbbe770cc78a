import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxacts.experiments.data import from_arrays
from jaxacts.experiments.errors import UserError


def create_indexed_dataset(counts):
    """Returns `counts[c]` examples of each class c. An example's value is its index."""
    labels = np.repeat(np.arange(len(counts)), counts)
    x = np.arange(len(labels), dtype=np.float32)[:, None]
    return from_arrays(x, labels, x, labels)


def get_indices(split):
    return split.images[:, 0].astype(int).tolist()


def test_samples_of_balanced_dataset_are_balanced():
    data = create_indexed_dataset([50] * 10)
    subset, validation = data.subset(100, 20, 0), data.with_validation(70, 0)
    for split, class_size in ((subset.train, 10), (subset.test, 2), (validation.test, 7)):
        assert np.bincount(split.labels).tolist() == [class_size] * 10


def test_samples_keep_class_fractions():
    data = create_indexed_dataset([900, 100])
    assert np.bincount(data.subset(100).train.labels).tolist() == [90, 10]
    assert np.bincount(data.with_validation(100).test.labels).tolist() == [90, 10]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=6), st.integers(0, 99), st.data())
def test_samples_cover_classes_and_splits_are_disjoint(counts, seed, draws):
    data = create_indexed_dataset([*counts, 2])
    size = draws.draw(st.integers(1, len(data.train) - data.num_classes))
    sample = data.subset(size, None, seed).train
    assert len(set(get_indices(sample))) == size
    assert len(set(sample.labels)) == min(size, data.num_classes)
    assert set(get_indices(sample)) < set(get_indices(data.subset(size + 1, None, seed).train))
    np.testing.assert_array_equal(sample.labels, data.train.labels[get_indices(sample)])

    validation = data.with_validation(size, seed)
    assert len(validation.test) == size
    assert sorted(get_indices(validation.train) + get_indices(validation.test)) == get_indices(
        data.train
    )
    assert len(set(validation.train.labels)) == data.num_classes


def test_seed_determines_the_sample():
    data = create_indexed_dataset([50] * 4)
    first, again, other = (data.subset(20, 20, seed).fingerprint() for seed in (1, 1, 2))
    assert first == again != other
    assert data.subset(None, None, 0).train is data.train


@pytest.mark.parametrize("size", [0, -1, 11])
def test_out_of_range_sizes_are_rejected(size):
    with pytest.raises(UserError, match="test_size must be from 1 to 10"):
        create_indexed_dataset([5, 5]).subset(None, size)
    with pytest.raises(UserError, match="validation size must be from 1 to 8"):
        create_indexed_dataset([5, 5]).with_validation(size)


def test_fingerprint_depends_on_arrays_and_shapes_only():
    x, y = np.arange(48).reshape(2, 4, 6), np.array([0, 1])
    variants = [
        (x, y, x, y),
        (x + 1, y, x, y),
        (x, y[::-1], x, y),
        (x, y, x + 1, y),
        (x, y, x, y[::-1]),
        (x.reshape(2, 6, 4), y, x.reshape(2, 6, 4), y),
    ]
    datasets = [from_arrays(*arrays) for arrays in variants]
    assert len({dataset.fingerprint() for dataset in datasets}) == len(variants)
    assert dataclasses.replace(datasets[0], name="other").fingerprint() == datasets[0].fingerprint()
