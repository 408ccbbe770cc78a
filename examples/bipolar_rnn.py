"""Compares bipolar and standard activations in a deep plain RNN that predicts the next byte.

As in the bipolar paper, the network has no gates and no normalization, is initialized by LSUV, and
has a skip connection over every four layers. Run it again to resume.
"""

import functools

import flax.linen as nn
import jax
import tyro

import jaxacts
from jaxacts import initializers
from jaxacts.experiments import data as datasets
from jaxacts.experiments.comparison import compare_runs
from jaxacts.experiments.training import Diverged, Trainer, TrainingOptions

ACTIVATIONS = ("relu", "brelu", "elu", "bipolar_elu")
BLOCK_DEPTH = 4
SKIP_SCALE = 0.99


class Block(nn.Module):
    activation: str
    carry_init: nn.initializers.Initializer

    @nn.compact
    def __call__(self, x, _):
        y = x
        for _ in range(BLOCK_DEPTH):
            cell = nn.SimpleCell(
                x.shape[-1],
                jaxacts.create_activation(self.activation),
                kernel_init=nn.initializers.orthogonal(),
                carry_init=self.carry_init,
            )
            y = nn.RNN(cell)(y)
        return y + SKIP_SCALE * x, None


class DeepRNN(nn.Module):
    activation: str
    depth: int
    features: int = 64
    carry_init: nn.initializers.Initializer = nn.initializers.zeros

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(256, self.features, embedding_init=nn.initializers.normal(1.0))(tokens)
        blocks = nn.scan(
            Block,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=self.depth // BLOCK_DEPTH,
        )
        x, _ = blocks(self.activation, self.carry_init)(x, None)
        return nn.Dense(256, kernel_init=nn.initializers.zeros)(x)


def start_with_lsuv(trainer, seed, lsuv_model):
    """Returns the trainer's initial state, with the kernels rescaled on `lsuv_model`."""
    state = trainer.start(seed)
    batch = trainer.scaling(trainer.sample[:32])
    variables = initializers.apply_lsuv(
        lsuv_model, [batch], variables=jax.device_get(state.variables), tolerance=0.05
    )
    return state.replace(variables=trainer.sharding.replicate(variables))


def get_lsuv_model(model):
    return model.clone(carry_init=nn.initializers.normal(1.0))


def train_from(trainer, state):
    """Returns the last epoch's metric, or NaN if training diverges."""
    try:
        return trainer.fit_from(state).history[-1].test_metric
    except Diverged:
        return float("nan")


def main(
    data: str = "python",
    depth: int = 12,
    steps: int = 400,
    learning_rate: float = 0.01,
    seeds: int = 3,
    activations: tuple[str, ...] = ACTIVATIONS,
    out: str = "runs/bipolar-rnn",
):
    """`depth` is a multiple of 4, and `data` a text file or python."""
    if depth <= 0 or depth % BLOCK_DEPTH:
        raise SystemExit(f"--depth must be a positive multiple of {BLOCK_DEPTH}, got {depth}.")
    dataset = datasets.load_text(data, context_length=32)
    dataset = dataset.subset(min(32 * steps, len(dataset.train)), min(2048, len(dataset.test)))
    options = TrainingOptions(epochs=1, batch_size=32, learning_rate=learning_rate)
    get_trainer = functools.cache(lambda name: Trainer(DeepRNN(name, depth), dataset, options))

    def train_fn(activation, seed):
        trainer = get_trainer(activation)
        state = start_with_lsuv(trainer, seed, get_lsuv_model(trainer.model))
        return {"test_loss": train_from(trainer, state)}

    settings = {"data": dataset.fingerprint(), "depth": depth, "learning_rate": learning_rate}
    return compare_runs(
        train_fn, out, activations=activations, seeds=seeds, name="deep RNN", settings=settings
    )


if __name__ == "__main__":
    tyro.cli(main)
