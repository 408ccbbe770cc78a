"""A comparison of an unedited model that takes little time to compile."""

import flax.linen as nn
import numpy as np
import optax

from jaxacts.experiments import data
from jaxacts.experiments.comparison import compare

X = np.random.default_rng(0).normal(size=(96, 2)).astype(np.float32)
Y = X[:, 0] * X[:, 1]
DATASET = data.from_arrays(X[:64], Y[:64], X[64:], Y[64:], task="regression")
OPTIMIZER = optax.chain(optax.clip_by_global_norm(0.1), optax.adam(0.03))


class Regressor(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.Dense(1)(nn.gelu(nn.Dense(8)(x)))


def compare_small_regression(output_directory, **options):
    defaults = {"activations": ["original"], "seeds": 1, "epochs": 3, "batch_size": 16}
    defaults |= {"optimizer": OPTIMIZER, "quiet": True}
    return compare(Regressor(), DATASET, output_directory, **defaults | options)
