"""Many intervals: the same values, in memory that is linear in their number."""

import tracemalloc

import jax
import numpy as np
import pytest

import jaxacts
from jaxacts import catalog, linen
from tests import reference
from tests.reference import assert_close, normal

X = np.linspace(-4, 4, 101, dtype=np.float32)
FUNCTIONS = {
    "continuous_mrelu": lambda x, k, b: jaxacts.continuous_mrelu(x, k, b[1:]),
    "grelu": jaxacts.grelu,
    "apl": jaxacts.apl,
}


@pytest.mark.parametrize("function", FUNCTIONS.values(), ids=FUNCTIONS)
def test_scratch_memory_is_linear_in_the_breakpoint_count(function):
    table = jax.ShapeDtypeStruct((2048,), np.float32)
    gradient = jax.jit(jax.grad(lambda k, b: function(X, k, b).sum(), (0, 1)))
    memory = gradient.lower(table, table).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 50 * 4 * table.size


@pytest.mark.parametrize("count", [63, 64])
def test_apl_sorts_its_hinges_by_either_method(count):
    weights, hinges = normal(count), np.round(normal(count, 1, scale=2), 1)  # with ties
    y, pullback = jax.vjp(lambda hinges: jaxacts.apl(X + 0.01, weights, hinges), hinges)
    assert_close(y, reference.apl(X + 0.01, weights, hinges))
    assert_close(pullback(np.ones_like(y))[0], weights * (hinges > X[:, None] + 0.01).sum(0))


@pytest.mark.parametrize("layer_class", [linen.ContinuousMReLU, linen.GReLU, linen.APL, linen.PWLU])
def test_fitting_takes_linear_memory(layer_class):
    count = 1024
    options = {"breakpoints": np.r_[np.linspace(-3, 0, count), 3]}
    if layer_class is linen.PWLU:
        options = {"intervals": count}

    def target(x):
        return jax.nn.elu(x)

    tracemalloc.start()
    try:
        parameterization = layer_class(**options).parameterization
        params = parameterization.compute_initial_params(target)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 50_000 * count  # a dense basis would take 2 MB per interval
    x = X[X >= -3]
    assert_close(parameterization.evaluate(x, jax.tree.map(np.float32, params)), target(x), 1e-4)


@pytest.mark.parametrize(
    ("name", "options"),
    [("pwlu", {"intervals": 100_000}), ("mrelu", {"breakpoints": range(16_384)})],
)
def test_a_layer_rejects_too_many_intervals(name, options):
    with pytest.raises(ValueError, match=r"at most 16,384 intervals, got (100,000|16,385)"):
        catalog.linen_factory(name, **options)
