"""Compares multi-step dispatch, the default on accelerators, with single-step dispatch."""

import logging
import time

import chex
import jax
import numpy as np
import pytest

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.training import Diverged, Stopped, sharding, steps_per_dispatch
from jaxacts.experiments.training.steps_per_dispatch import choose_steps_per_dispatch
from tests.experiments.training.small import create_small_trainer, get_losses


@pytest.fixture(scope="module")
def expected():
    return create_small_trainer().fit(1)


@pytest.fixture(scope="module")
def trainer():
    """An epoch has 6 steps, so its second dispatch discards 2."""
    return create_small_trainer(steps_per_dispatch=4)


@pytest.fixture(scope="module")
def uninterrupted(trainer):
    return trainer.fit(1)


def assert_results_close(actual, expected):
    chex.assert_trees_all_close(*jax.device_get((actual.state, expected.state)), atol=1e-4)
    np.testing.assert_allclose(get_losses(actual.history), get_losses(expected.history), rtol=1e-4)
    assert actual.history[-1].test_accuracy == expected.history[-1].test_accuracy


def test_result_matches_single_step_dispatch(uninterrupted, expected):
    assert_results_close(uninterrupted, expected)


def test_epoch_in_one_dispatch_on_eight_devices_matches_single_steps(expected):
    sharded = create_small_trainer(device_count=8, steps_per_dispatch=1000)
    assert sharded.steps_per_dispatch == 6
    assert_results_close(sharded.fit(1), expected)
    assert "f32[2,12]" in sharded.dispatcher.compile_step(sharded.abstract_state).as_text(), (
        "the batch is sharded inside the loop"
    )


@pytest.mark.parametrize("stop_step", range(1, 13))
def test_stop_and_resume_at_any_step_without_compiling(trainer, uninterrupted, stop_step, caplog):
    steps = []
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        epochs = trainer.epochs(
            trainer.start(1), should_stop=lambda: stop_step in steps, on_step=steps.append
        )
        with pytest.raises(Stopped, match=f"after {stop_step} steps") as stopped:
            list(epochs)
        resumed = trainer.epochs(stopped.value.state, on_step=steps.append)
        states, history = zip(*resumed, strict=True)
    assert not caplog.records
    assert steps == list(range(1, 19))
    chex.assert_trees_all_equal(states[-1], uninterrupted.state)
    assert get_losses(history) == get_losses(uninterrupted.history[stop_step // 6 :])


def test_epoch_takes_two_dispatches(trainer, monkeypatch):
    dispatch_steps, stop_steps = trainer.dispatcher.dispatch_steps, []

    def record_dispatch(state, batches, stop_step):
        stop_steps.append(stop_step)
        return dispatch_steps(state, batches, stop_step)

    monkeypatch.setattr(trainer.dispatcher, "dispatch_steps", record_dispatch)
    trainer.fit()
    assert stop_steps == [4, 6, 10, 12, 16, 18]


def test_loop_has_a_static_trip_count_and_donates_the_state(trainer):
    program = trainer.dispatcher.compile_step(trainer.abstract_state).as_text()
    assert '"known_trip_count":{"n":"4"}' in program
    state = trainer.start()
    trainer.dispatcher.dispatch_steps(state, trainer.dispatcher.get_batch_indices(0, 1), 4)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state.variables["params"]))


def test_deadline_stops_training(trainer):
    with pytest.raises(Stopped, match="after 0 steps"):
        trainer.fit(deadline=time.monotonic() - 1)


def test_divergence_is_detected_after_one_dispatch(trainer, monkeypatch):
    monkeypatch.setattr(trainer.sharding, "on_cpu", False)
    steps = []
    with pytest.raises(Diverged, match="epoch 1"):
        trainer.fit(learning_rate=1e30, on_step=steps.append)
    assert steps == [1, 2, 3, 4]


def test_discarded_steps_do_not_count_as_divergence(trainer):
    state = trainer.dispatcher.dispatch_steps(
        trainer.start(0, 1e30), trainer.dispatcher.get_batch_indices(0, 1), 1
    )
    assert (int(state.step), bool(state.finite)) == (1, True)


def test_default_is_one_step_only_for_a_large_model_on_a_cpu(monkeypatch):
    assert create_small_trainer(steps_per_dispatch=None).steps_per_dispatch == 6
    monkeypatch.setattr(steps_per_dispatch, "MAX_DISPATCH_BOUND_VALUES", 100)
    assert create_small_trainer(steps_per_dispatch=None).steps_per_dispatch == 1
    initialize = sharding.DataParallelSharding.__init__

    def initialize_as_accelerator(self, devices):
        initialize(self, devices)
        self.on_cpu = False

    monkeypatch.setattr(sharding.DataParallelSharding, "__init__", initialize_as_accelerator)
    assert create_small_trainer(steps_per_dispatch=None).steps_per_dispatch == 6


def test_default_discards_at_most_three_percent_of_an_epoch():
    for step_count in range(1, 2000):
        discarded_count = -step_count % choose_steps_per_dispatch(step_count)
        assert discarded_count <= max(1, 0.03 * step_count)


@pytest.mark.parametrize("value", [0, -1, 2.5])
def test_invalid_steps_per_dispatch_is_rejected(value):
    with pytest.raises(UserError, match="steps_per_dispatch must be an integer, 1 or more"):
        create_small_trainer(steps_per_dispatch=value)
