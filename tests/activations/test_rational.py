import chex
import jax
import numpy as np
import pytest
from jax.test_util import check_grads

import jaxacts
from jaxacts import catalog
from tests import reference
from tests.reference import assert_close, finite_differences, normal


def test_rational_does_not_overflow():
    a, b = [0.1, 0.6, -2, 3, 1.5, 0.25], [1.1, -4, 0.9, 0.35]
    x = np.float32([-3e38, -1e30, -1e9, 1e9, 1e30, 1e38])
    expected = reference.rational(x.astype(float), np.array(a), b)
    np.testing.assert_allclose(jaxacts.rational(x, a, b), expected, rtol=1e-6)
    slope = jax.grad(jaxacts.rational)(1e9, a, b)
    assert float(slope) == pytest.approx(a[-1] / b[-1], rel=1e-4)
    assert jaxacts.rational([-np.inf, np.inf], a, b).tolist() == [-np.inf, np.inf]


@pytest.mark.parametrize("lengths", [(1, 0), (2, 3), (6, 4)])
@pytest.mark.slow
def test_higher_derivatives_of_rational_match_finite_differences(lengths):
    with jax.enable_x64():
        shapes = (5, 2), (2, lengths[0]), lengths[1]
        args = [normal(shape, seed, 2, float) for seed, shape in enumerate(shapes)]
        check_grads(jaxacts.rational, args, order=2, eps=1e-6, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("shape", "channels"), [((70, 300), ()), ((7001, 3), (3,))])
def test_coefficient_gradients_of_rational_over_many_elements(shape, channels):
    x, g = normal(shape, scale=3), normal(shape, 1)
    a, b = normal((*channels, 6), 2), normal((*channels, 4), 3)

    def compute_loss(a, b):
        x_float64 = x.astype(float)
        if not channels:
            return (reference.rational(x_float64, a, b) * g).sum()
        return sum(map(np.vdot, map(reference.rational, x_float64.T, a, b), g.T))

    da, db = jax.vjp(lambda a, b: jaxacts.rational(x, a, b), a, b)[1](g)
    assert_close(da, finite_differences(lambda a: compute_loss(a, b.astype(float)), a), 1e-4)
    assert_close(db, finite_differences(lambda b: compute_loss(a.astype(float), b), b), 1e-4)


def test_grouped_rational_shares_coefficients_between_adjacent_channels():
    x, g, a, b = normal((6, 5), scale=2), normal((6, 5), 1), normal((3, 6), 2), normal((3, 4), 3)
    params = {"activation_numerator": a, "activation_denominator": b}

    def evaluate_definition(a):
        rows = x.astype(float)
        return np.stack([reference.rational(rows[c], a[c // 2], b[c // 2]) for c in range(6)])

    layer = catalog.linen_factory("rational", groups=3, axis=0)()
    y, pullback = jax.vjp(lambda params: layer.apply({"params": params}, x), params)
    assert_close(y, evaluate_definition(a))
    expected = finite_differences(lambda a: (evaluate_definition(a) * g).sum(), a)
    assert_close(pullback(g)[0]["activation_numerator"], expected, 1e-4)

    for activation in (
        jaxacts.create_activation("rational:groups=3:axis=0", num_channels=6),
        catalog.nnx_layer("rational", groups=3, axis=0),
    ):
        leaves, treedef = jax.tree.flatten(activation)
        chex.assert_trees_all_equal_shapes(leaves, [b, a])
        assert_close(jax.tree.unflatten(treedef, [b, a])(x), y)
