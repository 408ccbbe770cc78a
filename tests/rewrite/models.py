"""The arrays and the small model of the tests of `rewrite`."""

import functools

import jax
import numpy as np

from jaxacts import rewrite

RNG = np.random.default_rng(0)
X, W, LAYERS = (np.float32(RNG.normal(size=s) / 2) for s in [(8, 6), (6, 6), (3, 6, 6)])
replace_prelu = functools.partial(
    rewrite.replace_activations, activation="prelu:like=original", quiet=True
)
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


def perturb(activations):
    return jax.tree.map(lambda p: p + np.float32(RNG.normal(size=p.shape) / 4), activations)


def apply_block(x, w, activation=jax.nn.relu):
    return activation(x @ w) @ w
