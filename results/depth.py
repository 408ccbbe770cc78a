"""Bipolar against standard activations in deep networks without normalization.

    python -m results.depth rnn|cnn DEPTH [--data CIFAR10] [--out DIRECTORY]

Depths 4, 12 and 36 are published. `results/tuning.py` has the seeds and the search rule.
"""

import dataclasses
import functools
from pathlib import Path
from typing import Any, Literal

import flax.linen as nn
import jax
import numpy as np
import tyro

import jaxacts
from examples import bipolar_rnn
from jaxacts.experiments import data as datasets
from jaxacts.experiments.training import Trainer, TrainingOptions, prepare_process
from results.tuning import Protocol


class PlainCNN(nn.Module):
    """3×3 convolutions of 16 channels on 8×8 maps, with no skip connections."""

    activation: str
    depth: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for index in range(self.depth):
            kernel_init = nn.initializers.orthogonal()
            x = nn.Conv(16, (3, 3), strides=1 if index else 2, kernel_init=kernel_init)(x)
            x = jaxacts.create_activation(self.activation)(x)
        return nn.Dense(10, kernel_init=nn.initializers.zeros)(x.reshape(len(x), -1))


def main(
    network: Literal["rnn", "cnn"],
    depth: int,
    /,
    data: str = "cifar10",
    out: Path = Path("results"),
) -> None:
    prepare_process()
    is_rnn = network == "rnn"
    if is_rnn:
        dataset = datasets.load_text("python", context_length=32).subset(12_800 + 2048, 2048)
    else:
        dataset = datasets.load(data, image_size=16).subset(20_000 + 2048, 4096)
    held_out = dataset.with_validation(2048)
    model_class = bipolar_rnn.DeepRNN if is_rnn else PlainCNN
    options = TrainingOptions(epochs=1, batch_size=32)

    @functools.cache
    def get_trainer(activation: str, split: str) -> Trainer:
        test = dataset.test if split == "test" else held_out.test
        model = model_class(activation, depth)
        return Trainer(model, dataclasses.replace(held_out, test=test), options)

    @functools.cache
    def get_initial_state(activation: str, seed: int) -> Any:
        trainer = get_trainer(activation, "validation")
        model = bipolar_rnn.get_lsuv_model(trainer.model) if is_rnn else trainer.model
        return jax.device_get(bipolar_rnn.start_with_lsuv(trainer, seed, model))

    def train(activation: str, learning_rate: float, seed: int, split: str) -> float:
        trainer = get_trainer(activation, split)
        state = get_initial_state(activation, seed).replace(learning_rate=np.float32(learning_rate))
        return float(bipolar_rnn.train_from(trainer, trainer.sharding.replicate(state)))

    protocol = Protocol(
        *(train, out / f"{network}-depth{depth}", "loss" if is_rnn else "accuracy"),
        higher_is_better=not is_rnn,
        settings={"data": dataset.fingerprint()},
    )
    initial = 3e-3 if depth < 12 else 1e-3
    protocol.score({name: protocol.tune(name, initial) for name in bipolar_rnn.ACTIVATIONS})


if __name__ == "__main__":
    tyro.cli(main)
