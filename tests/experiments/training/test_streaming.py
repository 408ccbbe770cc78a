import dataclasses
import itertools

import flax.linen as nn
import numpy as np
import pytest

from jaxacts.experiments import data
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.training import Stopped, Trainer, TrainingOptions, sharding

X = np.random.default_rng(0).normal(size=(61, 3)).astype(np.float32)
Y = (X[:, 0] > 0).astype(int)
DATASET = data.from_arrays(X[:48], Y[:48], X[48:], Y[48:])
OPTIONS = TrainingOptions(epochs=3, batch_size=8)
TEST_BATCHES = [(X[48:56], Y[48:56]), (X[56:], Y[56:])]


def shuffle_batches(seed, pass_index):
    order = np.random.default_rng([seed, pass_index + 1]).permutation(48)
    return [(X[indices], Y[indices]) for indices in order.reshape(-1, 8)]


def list_values(history):
    return np.array([dataclasses.astuple(metrics)[:4] for metrics in history])


@pytest.fixture(scope="module")
def expected():
    return list_values(Trainer(nn.Dense(2), DATASET, OPTIONS).fit(5).history)


@pytest.mark.parametrize("dataset", [DATASET, data.from_iterables(shuffle_batches, TEST_BATCHES)])
def test_streamed_run_equals_resident_run_also_when_resumed(dataset, expected, monkeypatch):
    monkeypatch.setattr(sharding, "FALLBACK_MEMORY_BYTES", 1000)
    trainer, calls = Trainer(nn.Dense(2), dataset, OPTIONS), itertools.count()
    assert trainer.is_streaming
    np.testing.assert_allclose(list_values(trainer.fit(5).history), expected, rtol=1e-5)
    with pytest.raises(Stopped) as stopped:
        trainer.fit_from(trainer.start(5), should_stop=lambda: next(calls) == 8)
    resumed = trainer.fit_from(stopped.value.state)
    np.testing.assert_allclose(list_values(resumed.history), expected[1:], rtol=1e-5)


def test_epochs_continue_through_a_longer_iterable():
    batches = shuffle_batches(0, 0)
    split = data.from_iterables(batches, TEST_BATCHES, steps_per_epoch=2).train
    actual = [batch.images for batch in itertools.islice(split.iterate_from(0, 4), 3)]
    np.testing.assert_array_equal(actual, [batches[index][0] for index in (4, 5, 0)])


def test_invalid_label_in_a_later_batch_names_its_cause():
    dataset = data.from_iterables([(X[:8], Y[:8]), (X[:8], Y[:8] + 2)], TEST_BATCHES)
    with pytest.raises(UserError, match="label 3 is outside the model's classes"):
        Trainer(nn.Dense(2), dataset).fit()


UNSEEDED = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (iter(TEST_BATCHES), "train is an iterator"),
        (lambda seed, index: iter(TEST_BATCHES), r"steps_per_epoch, or else len\(train\)"),
        (lambda seed, index: [(UNSEEDED.permutation(X), Y)], "begin with different batches"),
        ([{"x": X, "y": Y}], r"must yield \(inputs, targets\) pairs"),
        ([(X, Y[1:])], "inputs of train has 61 examples"),
    ],
)
def test_invalid_iterable_is_rejected(train, message):
    with pytest.raises(UserError, match=message):
        data.from_iterables(train, TEST_BATCHES)
