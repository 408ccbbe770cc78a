"""A model and a dataset that compile and train in about a second."""

from collections.abc import Callable

import flax.linen as nn
import jax
import numpy as np

from jaxacts.experiments import data
from jaxacts.experiments.training import Activation, Trainer, TrainingOptions

OPTIONS = {"epochs": 3, "batch_size": 16, "learning_rate": 0.02, "recipe": "modern"}


class SmallModel(nn.Module):
    """A custom model with mutable state (batch normalization) and randomness (dropout)."""

    activation: Callable

    @nn.compact
    def __call__(self, x, deterministic):
        x = nn.Dense(12, use_bias=False)(x.reshape(len(x), -1))
        x = nn.BatchNorm(deterministic, momentum=0.5)(x)
        x = self.activation()(x, deterministic=deterministic)
        return nn.Dense(3)(nn.Dropout(0.2, deterministic=deterministic)(x))


def create_arrays(seed=0):
    """Returns 100 training and 37 test images. The label is the index of the brightest channel."""
    rng = np.random.default_rng(seed)
    labels = np.arange(137) % 3
    images = rng.integers(0, 200, (137, 8, 8, 3)) + 25 * np.eye(3)[labels][:, None, None]
    images = images.astype(np.uint8)
    return images[:100], labels[:100], images[100:], labels[100:]


def create_small_trainer(activation="mrelu", device_count=1, steps_per_dispatch=1, **options):
    activation = Activation.parse(activation)
    return Trainer(
        SmallModel(activation.factory),
        data.from_arrays(*create_arrays()),
        TrainingOptions(**OPTIONS | options),
        activation=activation,
        devices=jax.devices()[:device_count],
        steps_per_dispatch=steps_per_dispatch,
    )


def get_losses(history):
    return [(metrics.train_loss, metrics.test_loss) for metrics in history]
