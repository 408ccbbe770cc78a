import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import jaxacts
from tests.reference import assert_close


def test_rrelu_samples_a_uniform_slope_for_each_element():
    x, key = -jnp.ones(20_000), jax.random.key(0)
    y, pullback = jax.vjp(lambda x: jaxacts.rrelu(x, key), x)
    assert_close(np.sort(-y), np.linspace(1 / 8, 1 / 3, x.size), 0.01)
    assert_close(pullback(x)[0], y, 0)
    assert_close(jaxacts.rrelu(-x, key), -x, 0)


def test_rrelu_samples_are_independent_across_indices_and_keys():
    def sample_slopes(seed):
        x = -np.ones((64, 32, 64), np.float32)
        return -np.asarray(jaxacts.rrelu(x, jax.random.key(seed), lower=0, upper=1))

    samples = sample_slopes(0)
    assert stats.kstest(samples.ravel(), "uniform").pvalue > 1e-3
    others = [
        sample_slopes(1),
        *(np.roll(samples, 1, axis) for axis in range(3)),
        samples.swapaxes(0, 2),
    ]
    for other in others:
        is_distinct = samples != other  # the transposition preserves the diagonal
        assert is_distinct.mean() > 0.98
        pairs, *_ = np.histogram2d(samples[is_distinct], other[is_distinct], 16, [[0, 1], [0, 1]])
        if other is others[-1]:  # each pair occurs in both orders
            pairs = pairs[np.triu_indices(16, 1)]
        assert stats.chisquare(pairs.ravel()).pvalue > 1e-3
