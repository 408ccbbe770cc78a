"""Tests every implementation of the spline's primitives against SciPy."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxacts
from jaxacts._piecewise import cpu, generic, gpu, spline_primitives
from tests.reference import assert_close, build_spline_basis, normal

BOUNDS = (-4.0, 4.0)


def evaluate_primitives(implementation, x, coefficients, cotangents, degree, axes):
    """Returns the derivatives by x, and the gradient of the coefficients, which are tables."""
    scale = (coefficients.shape[-1] - degree) / (BOUNDS[1] - BOUNDS[0])
    position = (x - BOUNDS[0]) * scale + degree
    padding = [(0, 0)] * x.ndim + [(degree, degree)]
    table, pullback = jax.vjp(lambda c: jnp.pad(c, padding, "edge"), coefficients)
    order = cotangents.shape[-1] - 1
    factors = np.float32(scale ** np.arange(order + 1)).reshape(*[1] * x.ndim, -1)
    options = {"degree": degree, "shard_count": 1}
    derivatives = spline_primitives.evaluate_derivatives(
        implementation, position, table, order=order, **options
    )
    sums = spline_primitives.evaluate_sums(
        implementation, position, cotangents * factors, length=table.shape[-1], axes=axes, **options
    )
    return derivatives * factors, pullback(sums)[0]


def assert_matches_scipy(implementation, shape, axis, knot_count, degree, order):
    x, cotangents = normal(shape, scale=3), normal((*shape, order + 1), 1)
    axes = tuple(a for a in range(x.ndim) if a != axis)
    table_shape = [1 if a in axes else size for a, size in enumerate(shape)]
    coefficients = normal((*table_shape, knot_count + degree - 1), 2)
    evaluate = partial(evaluate_primitives, implementation, degree=degree, axes=axes)
    derivatives, gradient = jax.jit(evaluate)(x, coefficients, cotangents)
    expected_gradient = 0
    for m in range(order + 1):
        basis = build_spline_basis(x, knot_count, degree, BOUNDS, m)
        assert_close(derivatives[..., m], (basis * coefficients).sum(-1), 5e-5)
        expected_gradient += (basis * cotangents[..., m, None]).sum(axes, keepdims=True)
    assert_close(gradient, expected_gradient, 5e-5)


@pytest.mark.parametrize("implementation", [cpu, gpu, generic])
@pytest.mark.parametrize(
    ("shape", "axis", "knot_count", "degree", "order"),
    [
        ((), None, 2, 1, 0),
        ((50, 9), 1, 4, 2, 3),
        ((60, 40), None, 29, 3, 1),
        ((5, 3, 40), 1, 6, 5, 2),
        ((90, 4), 1, 70, 4, 1),  # a gather and a scatter everywhere
    ],
)
def test_primitives_match_scipy(implementation, shape, axis, knot_count, degree, order):
    assert_matches_scipy(implementation, shape, axis, knot_count, degree, order)


@pytest.mark.parametrize(("shape", "axis"), [((1_100_003,), None), ((7, 5, 16_001), 1)])
def test_chunked_scatter_includes_the_remainder(shape, axis):
    assert_matches_scipy(cpu, shape, axis, 22, 1, 0)


def count_scatters(function, platform, *args):
    program = jax.jit(function).trace(*args).lower(lowering_platforms=(platform,)).as_text()
    return len(re.findall(r"stablehlo\.scatter\b\"", program))


def test_nested_derivatives_scatter_once():
    def compute_loss(coefficients, x):
        def differentiate(function):
            return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]

        return differentiate(differentiate(lambda x: jaxacts.spline(x, coefficients)))(x).sum()

    assert count_scatters(jax.grad(compute_loss), "cpu", np.ones(40), np.ones(8)) == 1


@pytest.mark.parametrize(("size", "scatter_count"), [(1 << 18, 0), (1 << 19, 1)])
def test_gpu_scatters_only_with_a_copy_of_the_table_per_thread_of_a_warp(size, scatter_count):
    gradient = jax.grad(lambda coefficients, x: jaxacts.spline(x, coefficients).sum())
    x = jax.ShapeDtypeStruct((size,), np.float32)
    assert count_scatters(gradient, "cuda", np.ones(51), x) == scatter_count


@pytest.mark.parametrize(
    "function",
    [jaxacts.spline, lambda x, heights: jaxacts.pwlu(x, heights, jnp.ones(2), BOUNDS)],
    ids=["spline", "pwlu"],
)
def test_operation_count_does_not_grow_with_the_knot_count(function):
    def count_operations(length):
        gradient = jax.grad(lambda x, table: function(x, table).sum(), (0, 1))
        lowered = jax.jit(gradient).lower(np.ones((256, 256)), np.ones(length))
        return lowered.cost_analysis()["flops"]

    assert count_operations(257) < 1.05 * count_operations(33)


def test_data_parallel_gradient_all_reduces_one_table():
    mesh = jax.make_mesh(
        (8,), ("batch",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu")
    )
    x, coefficients = normal((64, 4096), scale=3), normal(30, 1)
    gradient = jax.jit(jax.grad(lambda c, x: jaxacts.spline(x, c, BOUNDS).sum()))
    arguments = coefficients, jax.device_put(x, jax.NamedSharding(mesh, jax.P("batch")))
    compiled = gradient.lower(*arguments).compile()
    assert_close(compiled(*arguments), build_spline_basis(x, 28, 3, BOUNDS).sum((0, 1)), 1e-4)
    ((sizes, kind),) = re.findall(r"= f32\[([\d,]+)\]\S* (all-\w+)\(", compiled.as_text())
    assert kind == "all-reduce"
    assert np.prod([int(size) for size in sizes.split(",")]) <= 4 * 36
