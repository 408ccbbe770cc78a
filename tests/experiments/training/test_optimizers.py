import jax
import numpy as np
import pytest

from jaxacts.experiments.training import Experiment
from jaxacts.experiments.training.optimizers import OPTIMIZERS, OptimizerArguments, build_optimizer

SHAPES = {"kernel": (4, 8), "bias": 8, "activation_slopes": (4, 8)}
PARAMS = {name: np.ones(shape, np.float32) for name, shape in SHAPES.items()}


def compute_mean_updates(
    name, gradient, update_count=1, *, weight_decay=0.0, activation_lr_scale=1.0
):
    optimizer = build_optimizer(
        name,
        OptimizerArguments(None, weight_decay),
        step_count=40,
        activation_lr_scale=activation_lr_scale,
    )
    gradients = jax.tree.map(lambda leaf: gradient * leaf, PARAMS)

    def take_step(state, _):
        updates, state = optimizer.update(gradients, state, PARAMS)
        return state, jax.tree.map(lambda leaf: leaf.mean(), updates)

    return jax.jit(
        lambda: jax.lax.scan(take_step, optimizer.init(PARAMS), length=update_count)[1]
    )()


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_weight_decay_applies_only_to_kernels(name):
    updates = compute_mean_updates(name, 0.0, weight_decay=0.1)
    assert updates["kernel"] < 0
    assert updates["bias"] == updates["activation_slopes"] == 0


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_lr_scale_applies_only_to_activation_params(name):
    updates = compute_mean_updates(name, 0.01, activation_lr_scale=10)
    unscaled = compute_mean_updates(name, 0.01)
    for key, factor in {"activation_slopes": 10, "kernel": 1, "bias": 1}.items():
        np.testing.assert_allclose(updates[key], factor * unscaled[key], rtol=1e-5)


def test_schedule_has_linear_warmup_and_decay_with_no_zero_step():
    # Under a constant gradient, Adam's step is the learning rate.
    expected = np.concatenate([np.arange(1, 7) / 7, np.arange(34, 0, -1) / 34])
    np.testing.assert_allclose(
        -compute_mean_updates("adamw", 0.01, 40)["kernel"], expected, rtol=1e-3
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"model": "nin"}, 0.003),
        ({"model": "nin", "optimizer": "sgd"}, 0.1),
        ({"model": "nin", "optimizer": "muon", "width": 0.125}, 0.018),
        ({"model": "gpt", "width": 0.5}, 0.01),
        ({"model": "resnet18"}, 0.003),
        ({"model": "resnet18", "width": 0.25}, 0.012),
        ({"model": "resnet18", "width": 0.125}, 0.024),
        ({"model": "resnet18", "width": 0.01}, 0.024),
        ({"model": "resnet18", "optimizer": "sgd"}, 0.2),
        ({"model": "resnet18", "learning_rate": 0.5}, 0.5),
    ],
)
def test_default_learning_rate_depends_on_model_and_optimizer(options, expected):
    assert Experiment(**options).resolve_defaults().learning_rate == expected


def test_muon_orthogonalizes_hidden_kernels_only():
    gradient = np.random.default_rng(0).normal(size=(2, 3, 4, 6)).astype(np.float32)
    gradient[..., 0] *= 10
    gradients = {name: {"kernel": gradient} for name in ("conv", "classifier")}
    optimizer = build_optimizer("muon", OptimizerArguments(), step_count=1, schedule=lambda _: 1.0)
    updates = jax.jit(lambda g: optimizer.update(g, optimizer.init(g), g)[0])(gradients)
    singular_values = np.linalg.svdvals(np.reshape(updates["conv"]["kernel"], (24, 6)))
    # Five Newton-Schulz iterations bring each singular value within about 30% of 1.
    np.testing.assert_allclose(singular_values / (0.2 * np.sqrt(24)), 1, atol=0.35)
    assert np.vdot(updates["conv"]["kernel"], gradient) < 0
    np.testing.assert_array_equal(np.sign(updates["classifier"]["kernel"]), -np.sign(gradient))
    assert np.ptp(np.abs(updates["classifier"]["kernel"])) < 1e-3
