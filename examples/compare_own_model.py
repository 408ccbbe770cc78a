"""Compares activations in an unedited Linen model, on a dataset of NumPy arrays.

    python examples/compare_own_model.py

Run it again to resume. Add seeds, activations or learning rates, and only new runs are trained.
"""

import sys

import flax.linen as nn
from sklearn.datasets import make_classification

from jaxacts.experiments import data
from jaxacts.experiments.comparison import compare


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x = nn.relu(nn.Dense(64)(x))
        return nn.Dense(4)(x)


x, y = make_classification(6000, n_informative=12, n_classes=4, random_state=0)
dataset = data.from_arrays(x[:4000], y[:4000], x[4000:], y[4000:], name="clusters")

summary = compare(
    MLP(),
    dataset,
    out=sys.argv[1] if len(sys.argv) > 1 else "runs/own-model",
    activations=["original", "swish", "mrelu", "mrelu:per_channel=true"],
    frozen_control=True,
    seeds=5,
    learning_rates=[0.003, 0.01, 0.03],  # Tuned per activation on a validation split.
    epochs=10,
)
print("MReLU against ReLU:", summary["mrelu"].outcome)
