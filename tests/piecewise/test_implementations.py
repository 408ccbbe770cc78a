"""Tests every registered implementation against the same NumPy reference."""

import re
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxacts
from jaxacts._piecewise import cpu, generic, gpu, intervals, primitives, registration
from tests import reference
from tests.reference import PARTITION_2, assert_close, normal


def sum_by_scatter(implementation, x, breakpoints, u, v, axes):
    return generic.sum_by_scatter(implementation.scatter, [x, u, v], breakpoints, axes, 1)


IMPLEMENTATIONS = {
    module.__name__.rpartition(".")[2]: module for module in registration.IMPLEMENTATIONS.values()
}
SUM_FUNCTIONS = {
    "scatter": partial(sum_by_scatter, generic),
    "interleaved": partial(sum_by_scatter, gpu),
    "chunked": partial(sum_by_scatter, cpu),
    **{
        name: partial(primitives.evaluate_sum, module, role="input", shard_count=1)
        for name, module in IMPLEMENTATIONS.items()
    },
}
SPECIAL_VALUES = np.array([-np.inf, np.inf, np.nan, -0.0, 0.0, 1e-30, -1e-30], np.float32)
parametrize_sum_functions = pytest.mark.parametrize(
    "function", SUM_FUNCTIONS.values(), ids=SUM_FUNCTIONS
)
parametrize_implementation_sums = pytest.mark.parametrize(
    "function", [SUM_FUNCTIONS[name] for name in IMPLEMENTATIONS], ids=IMPLEMENTATIONS
)
parametrize_implementations = pytest.mark.parametrize(
    "implementation", IMPLEMENTATIONS.values(), ids=IMPLEMENTATIONS
)


def align_table(table, rank, axis):
    table = np.asarray(table, np.float32)
    return np.expand_dims(table, [a for a in range(rank) if a != axis or table.ndim == 1])


def compute_sums(function, x, cotangent, breakpoints, axis):
    """Returns the sums of `x * cotangent`: shape `(n,)` if `axis` is None, else `(channels, n)`."""
    axes = tuple(a for a in range(x.ndim) if a != axis)
    with jax.default_device(jax.devices("cpu" if function is SUM_FUNCTIONS["cpu"] else None)[0]):
        result = jax.jit(function, static_argnames="axes")(
            x, align_table(breakpoints, x.ndim, axis), x, cotangent, axes=axes
        )
    return np.asarray(result).squeeze(axes)


@parametrize_sum_functions
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((), None),
        ((40_009,), None),  # one long row and its remainder
        ((7, 5, 3), None),
        ((301, 5, 3), None),  # rows too short to fill a vector
        ((4, 70, 67), None),  # more than a block
        ((131, 29, 5), 2),  # few channels: blocks and their remainder
        ((67, 37), 1),  # strips, of which the last overlaps
        ((3, 500, 3), 1),  # too few rows for strips
        ((30, 5, 6, 7), 1),
        ((437, 25, 2), 1),  # strips, with a short summed axis after the channels
        ((1, 5), 1),
    ],
)
def test_sums_match_reference(function, shape, axis):
    x, cotangent = normal(shape, scale=4), normal(shape, 1)
    breakpoints = PARTITION_2
    if axis is not None:
        breakpoints = np.sort(normal((shape[axis], 7), 2, scale=3))
    slopes = np.ones((*breakpoints.shape[:-1], 8))
    expected = reference.piecewise(x, slopes, breakpoints, axis=axis, cotangent=cotangent)[2]
    assert_close(compute_sums(function, x, cotangent, breakpoints, axis), expected)


@parametrize_implementation_sums
@pytest.mark.parametrize(
    ("shape", "axis", "interval_count"),
    [
        ((2048, 33), None, 1),
        ((2048, 33), None, 35),  # on a GPU, two passes over rows
        ((32, 8, 4200), 2, 9),  # strips with no remainder
        ((70, 4000), 1, 2),  # a column reduction
        ((7, 43, 340, 3), 2, 3),  # a remainder, and a short summed axis after the channels
        ((600, 61), None, 65),  # a binary search, and a scatter into three copies of the table
    ],
)
def test_sums_of_large_inputs_match_reference(function, shape, axis, interval_count):
    x, cotangent = normal(shape, scale=4), normal(shape, 1)
    channels = () if axis is None else (shape[axis],)
    breakpoints = np.sort(normal((*channels, interval_count - 1), 2, scale=3))
    x.flat[: SPECIAL_VALUES.size] = SPECIAL_VALUES
    slopes = np.ones((*channels, interval_count))
    expected = reference.piecewise(x, slopes, breakpoints, axis=axis, cotangent=cotangent)[2]
    assert_close(compute_sums(function, x, cotangent, breakpoints, axis), expected)


@parametrize_implementations
@pytest.mark.parametrize(("shape", "axis"), [((70, 67), None), ((131, 37), 1), ((3, 5, 40), 1)])
def test_sum_terms_matches_numpy(implementation, shape, axis):
    def compute_terms(arrays, columns):
        return [arrays[0] * columns[0], arrays[0] ** 2 + columns[1]]

    x, axes = normal(shape), tuple(a for a in range(len(shape)) if a != axis)
    table = align_table(normal((2,) if axis is None else (shape[axis], 2), 1), x.ndim, axis)
    sum_terms = partial(implementation.sum_terms, compute_terms, axes=axes, shard_count=1)
    terms = compute_terms([x.astype(np.float64)], np.moveaxis(table, -1, 0))
    assert_close(jax.jit(sum_terms)([x], table), np.stack(terms, -1).sum(axes, keepdims=True))


@parametrize_sum_functions
@pytest.mark.parametrize("axis", [None, 1])
def test_special_value_affects_only_the_sum_of_its_interval(function, axis):
    for special_value in [*SPECIAL_VALUES, *PARTITION_2]:
        x = normal((400, 16), scale=4)
        x[3, 2] = special_value
        slopes = np.ones(8 if axis is None else (16, 8))
        expected = reference.piecewise(x, slopes)[2]
        assert_close(compute_sums(function, x, np.ones_like(x), PARTITION_2, axis), expected)


@parametrize_sum_functions
@pytest.mark.parametrize(("shape", "axis"), [((4_000_037,), None), ((500_009, 8), 1)])
@pytest.mark.slow
def test_sums_over_millions_of_bfloat16_elements_are_accurate(function, shape, axis):
    if function is SUM_FUNCTIONS["gpu"] and axis is None and jax.default_backend() == "cpu":
        pytest.skip("A GPU adds a long row as a tree, and a CPU sequentially.")
    x = normal(shape, scale=4, dtype=jnp.bfloat16)
    cotangent = np.abs(normal(shape, 1, dtype=jnp.bfloat16))  # one sign, so that errors accumulate
    slopes = np.ones(8 if axis is None else (8, 8))
    expected = reference.piecewise(x, slopes, cotangent=cotangent)[2]
    np.testing.assert_allclose(
        compute_sums(function, x, cotangent, PARTITION_2, axis), expected, rtol=3e-6
    )


@parametrize_implementations
@pytest.mark.parametrize("role", ["input", "cotangent"])
@pytest.mark.parametrize(
    ("shape", "axis", "interval_count"),
    [
        ((50, 40), None, 8),
        ((300, 40), 1, 8),
        ((1501, 3), 1, 8),
        ((9, 200, 3), 1, 8),
        ((50, 4), 1, 65),
    ],
)
def test_scale_matches_reference(implementation, role, shape, axis, interval_count):
    x, cotangent = normal(shape, scale=4), normal(shape, 1)
    channels = () if axis is None else (shape[axis],)
    slopes = normal((*channels, interval_count), 2)
    breakpoints = np.sort(normal((*channels, interval_count - 1), 3, scale=3))
    scale = partial(
        primitives.evaluate_scale, implementation, role=role, dtype=np.float32, shard_count=1
    )
    tables = [align_table(table, x.ndim, axis) for table in (breakpoints, slopes)]
    actual = jax.jit(scale)(x, tables[0], x if role == "input" else cotangent, tables[1])
    y, dx, *_ = reference.piecewise(x, slopes, breakpoints, axis=axis, cotangent=cotangent)
    assert_close(actual, y if role == "input" else dx, 1e-7)


@parametrize_implementations
def test_bfloat16_comparison_with_float32_breakpoints_is_exact(implementation):
    x = np.arange(1 << 16, dtype=np.uint16).view(jnp.bfloat16)
    x_float32 = x.astype(np.float32)
    is_normal = ~(np.abs(x_float32) < np.finfo(np.float32).tiny) | (
        x_float32 == 0
    )  # CPUs flush subnormals
    x, x_float32 = x[is_normal], x_float32[is_normal]
    breakpoints = np.float32([-3.4e38, -1.001, -1, -0.999, -0.0, 1e-20, 0.999, 1, 1.001, 3.4e38])
    expected = np.searchsorted(breakpoints, x_float32, side="right")
    ones, indices = np.ones_like(x), np.arange(11, dtype=np.float32)[None]
    for role in ("cotangent", "other"):
        options = {"role": role, "shard_count": 1}
        scale = jax.jit(partial(implementation.scale, dtype=np.float32, **options))
        np.testing.assert_array_equal(scale(x, breakpoints[None], ones, indices), expected)
    compute_histogram = jax.jit(partial(implementation.sum_by_interval, axes=(0,), **options))
    np.testing.assert_array_equal(
        compute_histogram(x, breakpoints[None], ones, ones)[0], np.bincount(expected)
    )


@parametrize_implementations
@pytest.mark.parametrize(
    ("shape", "axis", "spec"),
    [
        ((64, 16, 16, 160), 3, jax.P(("a", "b"))),
        ((64, 16, 16, 160), 3, jax.P(None, "a", None, "b")),
        ((2, 2056, 640), 2, jax.P("a", "b")),  # not a multiple of the device count, and a remainder
        ((64, 16, 16, 160), None, jax.P(("a", "b"))),
        ((64, 20_000), None, jax.P("a", "b")),
        ((16, 24, 32, 32), 1, jax.P("a", "b")),
        ((12, 100, 32), 1, jax.P(None, "a", "b")),
        ((100, 14, 14, 40), 3, jax.P("a")),  # no summed axis is a multiple of the device count
    ],
    ids=str,
)
def test_collectives_on_automatic_mesh_are_table_sized(implementation, shape, axis, spec):
    types = (jax.sharding.AxisType.Auto,) * 2
    mesh = jax.make_mesh((2, 4), ("a", "b"), types, devices=jax.devices("cpu"))
    x, cotangent = normal(shape, scale=4), normal(shape, 1)
    axes = tuple(a for a in range(x.ndim) if a != axis)

    def compute_table(x, cotangent):
        table = jnp.asarray(align_table(PARTITION_2, x.ndim, axis))
        return implementation.sum_by_interval(
            x, table, x, cotangent, axes=axes, role="input", shard_count=8
        )

    arguments = jax.device_put((x, cotangent), jax.NamedSharding(mesh, spec))
    compiled = jax.jit(compute_table).lower(*arguments).compile()
    slopes = np.ones(8 if axis is None else (shape[axis], 8))
    expected = reference.piecewise(x, slopes, axis=axis, cotangent=cotangent)[2]
    assert_close(np.squeeze(compiled(*arguments)), expected)
    pattern = r"= (.*?) (all-\w+|collective-permute)\("
    collectives = re.findall(pattern, compiled.as_text())
    assert collectives
    for result, kind in collectives:
        # Shared slopes with sharded channels gather one table per device.
        assert kind == "all-reduce" or (kind == "all-gather" and axis is None and spec[-1] == "b")
        for sizes in re.findall(r"\[([\d,]+)\]", result):
            assert np.prod([int(size) for size in sizes.split(",")]) <= max(expected.size, 8 * 8)


@pytest.mark.parametrize("breakpoints", [PARTITION_2, [-0.0], [0.0, 0.0, 1.0], []])
def test_select_entries_and_search_indices_match_searchsorted(breakpoints):
    breakpoints = np.array(breakpoints, np.float32)
    nonzero = breakpoints[breakpoints != 0]  # XLA flushes the subnormal neighbors of zero
    x = np.r_[
        SPECIAL_VALUES,
        -SPECIAL_VALUES,
        breakpoints,
        np.nextafter(nonzero, -9),
        np.nextafter(nonzero, 9),
    ]
    expected = np.searchsorted(breakpoints, x, side="right")
    actual = intervals.select_entries(
        lambda b: x < b, list(breakpoints), range(breakpoints.size + 1)
    )
    np.testing.assert_array_equal(intervals.search_indices(jnp.asarray(x), breakpoints), expected)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("slopes_shape", [(8,), (96, 8)])
def test_gradient_scratch_memory_is_bounded(slopes_shape):
    def compute_value_and_vjp(x, slopes, cotangent):
        y, pullback = jax.vjp(jaxacts.mrelu, x, slopes)
        return y, pullback(cotangent)

    x = jax.ShapeDtypeStruct((128, 32, 32, 96), jnp.float32)
    compiled = jax.jit(compute_value_and_vjp).lower(x, jnp.ones(slopes_shape), x).compile()
    max_fraction = 0.51 if len(slopes_shape) == 2 else 0.02
    assert compiled.memory_analysis().temp_size_in_bytes <= max_fraction * 4 * x.size


@pytest.mark.parametrize("slopes_shape", [(8,), (96, 8)])
@pytest.mark.parametrize("mesh_type", [None, "Auto", "Explicit"])
@pytest.mark.parametrize("platform", ["cuda", "cpu", "tpu"])
def test_lowered_program_is_platform_specific_on_any_mesh(platform, mesh_type, slopes_shape):
    sharding = None
    if mesh_type:
        types = (jax.sharding.AxisType[mesh_type],)
        mesh = jax.make_mesh((8,), ("batch",), types, devices=jax.devices("cpu"))
        sharding = jax.NamedSharding(mesh, jax.P("batch"))
    x = jax.ShapeDtypeStruct((128, 32, 32, 96), np.float32, sharding=sharding)
    gradient = jax.jit(jax.grad(lambda k, x: jaxacts.mrelu(x, k).sum()))
    traced = gradient.trace(jax.ShapeDtypeStruct(slopes_shape, np.float32), x)
    program = traced.lower(lowering_platforms=(platform,)).as_text()
    assert (":8 = stablehlo.reduce" in program) == (platform != "tpu")
    assert ("optimization_barrier" in program) == (platform == "cuda" and len(slopes_shape) == 2)
    # On an explicit mesh, the sums are lowered with the shape of one shard.
    assert ("16x32x32x96" in program.replace("8x16x32", "")) == (mesh_type == "Explicit")


@pytest.mark.parametrize("platform", registration.IMPLEMENTATIONS)
@pytest.mark.parametrize(("interval_count", "call_count"), [(64, 1), (65, 0)])
def test_lowering_calls_registered_implementation_up_to_64_intervals(
    platform, interval_count, call_count
):
    implementation = registration.IMPLEMENTATIONS[platform]
    x, breakpoints = np.ones(3, np.float32), np.arange(interval_count - 1, dtype=np.float32)[None]
    traced = jax.jit(partial(primitives.sum_by_interval, axes=(0,))).trace(x, breakpoints, x, x)
    with mock.patch.object(
        implementation, "sum_by_interval", return_value=np.zeros((1, interval_count), np.float32)
    ) as sum_mock:
        traced.lower(lowering_platforms=(platform or "unregistered",))
    assert sum_mock.call_count == call_count


@pytest.mark.parametrize(("implementation", "expected"), [(cpu, 1), (gpu, 5)])
def test_adjacent_elements_update_different_copies_on_gpu_only(implementation, expected):
    x, breakpoints = np.ones(1 << 16, np.float32), np.arange(64, dtype=np.float32)[None]
    jaxpr = jax.make_jaxpr(lambda: sum_by_scatter(implementation, x, breakpoints, x, x, (0,)))()
    (scatter,) = (equation for equation in jaxpr.eqns if equation.primitive.name == "scatter-add")
    program = jaxpr.jaxpr.replace(outvars=[scatter.invars[1]])
    (indices,) = jax.core.eval_jaxpr(program, jaxpr.consts)
    assert np.unique(indices[:32]).size == expected


@parametrize_implementations
@pytest.mark.parametrize("interval_count", [30, 258])
def test_uniform_intervals_match_searchsorted(implementation, interval_count):
    bounds = np.float32([[-3, 3], [0.1, 0.7], [-1e4, 5], [2, 2]])
    breakpoints = np.linspace(*bounds.T, interval_count - 1, axis=1, dtype=np.float32)
    nonzero = np.where(breakpoints == 0, 1, breakpoints)  # XLA flushes subnormal numbers
    neighbors = [np.nextafter(nonzero, np.float32(limit)) for limit in (-np.inf, np.inf)]
    x = np.concatenate([np.tile(SPECIAL_VALUES, (4, 1)), breakpoints, *neighbors], 1)
    expected = np.stack(list(map(partial(np.searchsorted, side="right"), breakpoints, x)))
    options = {"role": "other", "shard_count": 1, "uniform": True}
    arguments = x, breakpoints[:, None], np.ones_like(x)
    scale = partial(primitives.evaluate_scale, implementation, dtype=np.float32, **options)
    indices = np.arange(interval_count, dtype=np.float32)[None, None]
    np.testing.assert_array_equal(jax.jit(scale)(*arguments, indices), expected)
    count = partial(primitives.evaluate_sum, implementation, axes=(1,), **options)
    histograms = [np.bincount(row, minlength=interval_count) for row in expected]
    np.testing.assert_array_equal(jax.jit(count)(*arguments, np.ones_like(x))[:, 0], histograms)


def test_vjp_residuals_are_only_x_in_its_dtype_and_tables():
    x = jnp.ones((64, 32), jnp.bfloat16)
    _, pullback = jax.vjp(jaxacts.piecewise_linear, x, jnp.ones(8), jnp.ones(8), PARTITION_2)
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pullback)) < x.nbytes + 256


def test_gradient_with_frozen_slopes_has_no_additions():
    def count_gradient_additions(argnums):
        gradient = jax.grad(
            lambda x, k, cotangent: jnp.vdot(jaxacts.mrelu(x, k), cotangent), argnums
        )
        x = jnp.ones((64, 64))
        return jax.jit(gradient).lower(x, jnp.ones(8), x).compile().as_text().count(" add(")

    assert count_gradient_additions(0) == 0 < count_gradient_additions((0, 1))


@pytest.mark.parametrize("interval_count", [2, 5, 8, 18])
def test_cpu_running_sums_are_vectorized(interval_count, tmp_path):
    def sum_products(x, cotangent):
        breakpoints = np.linspace(-3, 3, interval_count - 1, dtype=np.float32)[None, None]
        return SUM_FUNCTIONS["cpu"](x, breakpoints, x, cotangent, axes=(0, 1))

    x = jax.device_put(np.ones((64, 256), np.float32), jax.devices("cpu")[0])
    dump_options = {"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": "llvm"}
    jax.jit(sum_products).lower(x, x).compile(dump_options)
    kernels = [file.read_text() for file in tmp_path.rglob("*with-opt.ll")]
    additions = [re.findall(r"fadd reassoc [a-z ]*<\d+ x float>", code) for code in kernels]
    assert max(map(len, additions)) >= interval_count
