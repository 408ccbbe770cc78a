"""Compares bipolar and standard activations in a deep network without normalization.

Plots each layer's mean activation at initialization, then trains on the digits dataset.
"""

from collections.abc import Callable
from pathlib import Path

import flax.linen as nn
import jax
import matplotlib.pyplot as plt
import tyro

from jaxacts import calibration, catalog
from jaxacts.experiments import data
from jaxacts.experiments.training import Diverged, Trainer, TrainingOptions

STYLES = {
    "relu": ("#D55E00", "solid"),
    "brelu": ("#D55E00", "dashed"),
    "elu": ("#0072B2", "solid"),
    "bipolar_elu": ("#0072B2", "dashed"),
}


class DeepNetwork(nn.Module):
    activation: Callable[..., nn.Module]
    gain: float
    depth: int

    @nn.compact
    def __call__(self, x):
        x = x.reshape(len(x), -1)
        for layer_index in range(self.depth):
            kernel_init = nn.initializers.orthogonal(self.gain if layer_index else 1.0)
            x = self.activation()(nn.Dense(128, kernel_init=kernel_init)(x))
        return nn.Dense(10)(x)


def main(depth: int = 32, epochs: int = 10, seeds: int = 3, out: Path = Path("bipolar_depth.png")):
    digits = data.load("digits")
    options = TrainingOptions(epochs=epochs, optimizer="sgd", learning_rate=0.003)
    figure, (mean_axes, loss_axes) = plt.subplots(1, 2, figsize=(9, 3.4), layout="constrained")
    for name, (color, linestyle) in STYLES.items():
        model = DeepNetwork(catalog.linen_factory(name), catalog.gain(name), depth)
        trainer = Trainer(model, digits, options)
        initial_state = jax.device_get(trainer.start())
        observations = calibration.observe(
            model, [initial_state.scaling(trainer.sample)], variables=initial_state.variables
        )
        layer_means = [observation.output_mean for observation in observations.values()]
        mean_axes.plot(
            range(1, depth + 1), layer_means, color=color, linestyle=linestyle, label=name
        )

        outcomes = []
        for seed in range(seeds):
            try:
                history = trainer.fit(seed).history
            except Diverged:
                outcomes.append("diverged")
                continue
            train_losses = [epoch.train_loss for epoch in history]
            loss_axes.semilogy(
                range(1, epochs + 1), train_losses, color=color, linestyle=linestyle, alpha=0.7
            )
            outcomes.append(f"{history[-1].test_accuracy:.1%}")
        print(
            f"{name:12} mean activation {sum(layer_means) / depth:+.3f}  test accuracy", *outcomes
        )

    mean_axes.set(xlabel="layer", ylabel="mean activation at initialization")
    loss_axes.set(xlabel="epoch", ylabel="training loss, one line per seed")
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(out, dpi=120)
    print(f"Wrote {out}")


if __name__ == "__main__":
    tyro.cli(main)
