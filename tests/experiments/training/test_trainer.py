import logging
import re
import time

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest
import scipy.special

from jaxacts.experiments import data
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.training import (
    Activation,
    Diverged,
    RunSettings,
    Stopped,
    Trainer,
    TrainingOptions,
)
from tests.experiments.training.small import create_arrays, create_small_trainer, get_losses


@pytest.fixture(scope="module")
def trainer():
    return create_small_trainer()


@pytest.fixture(scope="module")
def result(trainer):
    return trainer.fit(seed=1)


def get_slopes(state):
    return np.asarray(state.variables["params"]["MReLU_0"]["activation_slopes"])


def test_fit_reduces_loss_and_updates_slopes(trainer, result):
    assert [metrics.epoch for metrics in result.history] == [1, 2, 3]
    assert result.history[-1].train_loss < result.history[0].train_loss
    assert result.history[-1].test_accuracy > 0.7
    assert np.abs(get_slopes(result.state) - get_slopes(trainer.start(1))).max() > 0.01


def test_evaluation_counts_each_example_once_including_partial_batch(trainer, result):
    test, state = trainer.dataset.test, result.state
    assert len(test) % trainer.batch_size
    logits = np.float64(trainer.model.apply(state.variables, state.scaling(test.images), True))
    loss = -scipy.special.log_softmax(logits, axis=1)[np.arange(len(test)), test.labels].mean()
    assert result.history[-1].test_accuracy == np.mean(logits.argmax(axis=1) == test.labels)
    assert result.history[-1].test_loss == pytest.approx(loss, rel=1e-5)


def test_batch_indices_are_unique_and_differ_by_seed_and_epoch(trainer):
    permutations = [
        np.ravel(trainer.dispatcher.get_batch_indices(seed, epoch))
        for seed in (0, 1)
        for epoch in (1, 2)
    ]
    assert all(len(set(permutation)) == 96 for permutation in permutations)
    assert len({tuple(permutation) for permutation in permutations}) == 4


def test_seeds_and_learning_rates_reuse_the_compiled_step(trainer, result, caplog):
    with jax.log_compiles(), caplog.at_level(logging.WARNING):
        same_seed, other_seed = trainer.fit(1), trainer.fit(2)
        other_learning_rate = trainer.fit(1, 0.001)
    assert not caplog.records
    chex.assert_trees_all_equal(same_seed.state, result.state)
    assert get_losses(other_seed.history) != get_losses(result.history)
    assert get_losses(other_learning_rate.history) != get_losses(result.history)


def test_activations_are_paired_by_seed():
    # Both activations compute ReLU, so the losses match only if the random numbers do.
    relu_result = create_small_trainer("relu").fit(5)
    frozen_mrelu_result = create_small_trainer("mrelu:like=relu:lr_scale=0").fit(5)
    np.testing.assert_allclose(
        get_losses(frozen_mrelu_result.history), get_losses(relu_result.history), rtol=1e-4
    )


@pytest.mark.parametrize("device_count", [3, 8])
def test_losses_are_independent_of_device_count(result, device_count):
    sharded = create_small_trainer(device_count=device_count)
    np.testing.assert_allclose(
        get_losses(sharded.fit(1).history), get_losses(result.history), rtol=1e-4
    )
    shard_size = -(-sharded.batch_size // device_count)
    assert (
        f"f32[{shard_size},12]" in sharded.dispatcher.compile_step(sharded.abstract_state).as_text()
    ), "each device computes one shard of the batch"


def test_resume_from_mid_epoch_matches_uninterrupted_run(trainer, result):
    steps = []
    with pytest.raises(Stopped) as stopped:
        list(trainer.epochs(trainer.start(1), should_stop=lambda: 8 in steps, on_step=steps.append))
    assert int(stopped.value.state.step) == 8
    states, history = zip(*trainer.epochs(stopped.value.state), strict=True)
    chex.assert_trees_all_equal(states[-1], result.state)
    assert get_losses(history) == get_losses(result.history[1:])


def test_deadline_raises_stopped(trainer):
    with pytest.raises(Stopped, match="after 0 steps"):
        trainer.fit(deadline=time.monotonic() - 1)


@pytest.mark.parametrize("on_cpu", [True, False])
def test_nonfinite_loss_raises_diverged(trainer, on_cpu, monkeypatch):
    monkeypatch.setattr(trainer.sharding, "on_cpu", on_cpu)
    steps = []
    with pytest.raises(Diverged, match="epoch 1"):
        trainer.fit(learning_rate=1e30, on_step=steps.append)
    # With single-step dispatch, the host reads `state.finite` mid-epoch only on a CPU.
    assert (len(steps) < trainer.steps_per_epoch) == on_cpu


def test_step_has_no_host_transfer_and_donates_state(trainer):
    state, batches = trainer.start(), trainer.dispatcher.get_batch_indices(0, 1)
    with jax.transfer_guard("disallow_explicit"):
        trainer.dispatcher.compile_step(state)(state, trainer.dispatcher.train_split, batches)
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(state.variables["params"]))


class Linear(nn.Module):
    output_count: int = 3

    @nn.compact
    def __call__(self, x):
        return nn.Dense(self.output_count)(x)


@pytest.fixture(scope="module")
def feature_dataset():
    x_train, y_train, x_test, y_test = create_arrays()
    x_train, x_test = ((x.mean(axis=(1, 2)) - 108) / 10 for x in (x_train, x_test))
    return data.from_arrays(x_train, y_train, x_test, y_test)


def test_model_without_mode_trains_on_dataset_smaller_than_batch(feature_dataset):
    options = TrainingOptions(optimizer="sgd", batch_size=1000, epochs=40)
    trainer = Trainer(Linear(), feature_dataset, options, devices=jax.devices()[:1])
    assert trainer.fit().history[-1].test_accuracy > 0.9


def test_trainer_rejects_wrong_logit_count_and_augmentation_of_features(feature_dataset):
    with pytest.raises(UserError, match="label 2 is outside the model's classes"):
        Trainer(Linear(output_count=2), feature_dataset)
    with pytest.raises(UserError, match="flips and crops images"):
        Trainer(Linear(), feature_dataset, TrainingOptions(recipe="modern"))


def create_builtin_trainer(dataset, devices=None, **options):
    settings = RunSettings(**options)
    activation = Activation.parse(settings.activation)
    model = settings.build_model(activation, dataset.num_classes)
    return Trainer(model, dataset, settings, activation=activation, devices=devices)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
@pytest.mark.parametrize("model", ["nin", "resnet18"])
@pytest.mark.slow
def test_the_full_size_train_step_lowers_for_accelerators(model, platform):
    images = np.random.default_rng(0).integers(0, 256, (64, 32, 32, 3), np.uint8)
    labels = np.arange(64) % 10
    dataset = data.from_arrays(images, labels, images, labels)
    trainer = create_builtin_trainer(dataset, model=model, recipe="modern", precision="bfloat16")
    exported = jax.export.export(trainer.dispatcher.train_steps, platforms=[platform])(
        trainer.abstract_state,
        trainer.dispatcher.train_split,
        trainer.dispatcher.get_batch_indices(0, 1),
        np.int32(1),
    )
    assert exported.nr_devices == 8
    program = exported.mlir_module()
    assert set(re.findall(r"stablehlo\.convolution.*-> tensor<.*x(\w+)>", program)) == {"bf16"}
    assert "callback" not in program


@pytest.mark.slow
@pytest.mark.parametrize("activation", ["relu", "brelu", "mrelu"])
@pytest.mark.parametrize("model", ["nin", "resnet18"])
def test_default_recipe_reaches_95_percent_on_digits(model, activation):
    options = {"model": model, "activation": activation, "width": 0.25}
    trainer = create_builtin_trainer(data.load("digits"), jax.devices()[:1], **options)
    assert trainer.fit().history[-1].test_accuracy >= 0.95
