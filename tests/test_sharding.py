"""The activations under automatic, explicit and manual sharding."""

import contextlib
import re
from functools import cache

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxacts
from tests import reference
from tests.contract import NAMES, build_apply_and_params, with_value_and_vjp
from tests.reference import assert_close, normal

SHAPE = (4, 6, 6)  # With 3 channels per device, a local index would flip the wrong ones.
X = normal(SHAPE, scale=3)
EVERY_AXIS = P("a", "b", "c")
KINDS = ["auto", "explicit", "manual"]


@cache
def get_mesh(kind):
    axis_type = AxisType.Explicit if kind == "explicit" else AxisType.Auto
    return jax.make_mesh((2, 2, 2), ("a", "b", "c"), (axis_type,) * 3, devices=jax.devices("cpu"))


def run_sharded(apply, params, kind, spec, *, per_channel, x=X):
    """Returns the value and gradients, and asserts that the program never gathers x."""
    mesh = get_mesh(kind)
    table_spec = P(spec[-1]) if per_channel and (kind == "manual" or spec == EVERY_AXIS) else P()
    if kind == "manual":
        apply = jax.shard_map(apply, mesh=mesh, in_specs=(table_spec, spec), out_specs=spec)
    with jax.set_mesh(mesh):
        args = jax.device_put(
            (params, x), (NamedSharding(mesh, table_spec), NamedSharding(mesh, spec))
        )
        compiled = jax.jit(with_value_and_vjp(apply)).lower(*args).compile()
        for shapes in re.findall(r"= (.*?) all-(?:gather|to-all)\(", compiled.as_text()):
            assert not re.search(r"\[\d+,[36],[36]\]", shapes)  # Only tables may be gathered.
        return jax.device_get(compiled(*args))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", NAMES)
def test_every_activation_with_every_axis_sharded(name, kind):
    manual = {"axis_name": "c"} if kind == "manual" else {}
    apply, params = build_apply_and_params(name, SHAPE, per_channel=True, **manual)
    expected = jax.jit(
        with_value_and_vjp(build_apply_and_params(name, SHAPE, per_channel=True)[0])
    )(params, X)
    actual = run_sharded(apply, params, kind, EVERY_AXIS, per_channel=True)
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "spec", [P("a", None, None), P(None, "b", None), P(None, None, "c")], ids=str
)
@pytest.mark.parametrize(("count", "per_channel"), [(8, False), (100, False), (100, True)])
def test_kernel_with_one_axis_sharded(kind, spec, count, per_channel):
    rows = (6,) if per_channel else ()
    slopes, breakpoints = normal((*rows, count)), np.sort(normal(count - 1, 1, scale=2))

    def apply(slopes, x):
        return jaxacts.mrelu(x, slopes, breakpoints)

    y, (dslopes, dx) = run_sharded(apply, slopes, kind, spec, per_channel=per_channel)
    expected = reference.piecewise(X, slopes, breakpoints, cotangent=y)
    for actual, expected_array in zip((y, dx, dslopes), expected, strict=False):
        assert_close(actual, expected_array)


@pytest.mark.parametrize("kind", KINDS)
def test_vmap_over_a_sharded_batch(kind):
    def apply(slopes, x):
        return jax.vmap(lambda row: jaxacts.mrelu(row, slopes, forward_mode=True))(x)

    y, (dslopes, _) = run_sharded(apply, reference.FIGURE_4, kind, EVERY_AXIS, per_channel=False)
    assert_close(dslopes, reference.piecewise(X, reference.FIGURE_4, cotangent=y)[2])


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("outer", ["explicit", "manual"])
def test_a_mesh_with_an_automatic_axis_and_another_type(outer, per_channel):
    outer_type = AxisType.Explicit if outer == "explicit" else AxisType.Auto
    mesh = jax.make_mesh(
        (2, 4), ("a", "b"), (outer_type, AxisType.Auto), devices=jax.devices("cpu")
    )
    x, slopes = normal((32, 64, 48), scale=3), normal((48, 8) if per_channel else 8, 1)

    def apply(slopes, x):
        return jaxacts.mrelu(x, slopes)

    if outer == "manual":
        apply = jax.shard_map(
            apply, mesh=mesh, in_specs=(P(), P("a")), out_specs=P("a"), axis_names={"a"}
        )
    with jax.set_mesh(mesh):
        compiled = (
            jax.jit(with_value_and_vjp(apply))
            .lower(slopes, sharded := jax.device_put(x, P("a", "b")))
            .compile()
        )
        y, (dslopes, dx) = compiled(slopes, sharded)
    expected = reference.piecewise(x, slopes, cotangent=y)
    for actual, value in zip((y, dx, dslopes), expected, strict=False):
        assert_close(actual, value)
    for result in re.findall(r"= (.*?) (?:all-\w+|collective-permute)\(", compiled.as_text()):
        for sizes in re.findall(r"\[([\d,]+)\]", result):
            assert np.prod([int(size) for size in sizes.split(",")]) < x.size / 64


@pytest.mark.parametrize("use_reference", [False, True])
@pytest.mark.parametrize("function", [jaxacts.rational, jaxacts.apl])
@pytest.mark.parametrize("sharded_index", [0, 1, 2])
def test_one_argument_sharded_by_channel_on_an_explicit_mesh(
    function, sharded_index, use_reference
):
    args = [normal((4, 6), scale=3), normal((6, 3), 1), normal((6, 3), 2)]
    compute_gradients = jax.value_and_grad(lambda *args: function(*args).sum(), (0, 1, 2))
    expected = jax.jit(compute_gradients)(*args)
    context = jaxacts.use_reference_implementation() if use_reference else contextlib.nullcontext()
    with jax.set_mesh(get_mesh("explicit")), context:
        spec = P("c") if sharded_index else P(None, "c")
        args[sharded_index] = jax.device_put(args[sharded_index], spec)
        actual = jax.device_get(jax.jit(compute_gradients)(*args))
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-3)


def test_halves_are_global_inside_shard_map():
    def apply(_, x):
        return jaxacts.brelu(x, layout="halves", axis_name=("b", "c"))

    x = normal((4, 2, 12))
    y, _ = run_sharded(apply, (), "manual", P("a", None, ("b", "c")), per_channel=False, x=x)
    assert_close(y, np.concatenate([np.minimum(x[..., :6], 0), np.maximum(x[..., 6:], 0)], -1), 0)


@pytest.mark.parametrize("kind", [*KINDS, "unchecked"])
def test_rrelu_samples_differ_between_devices(kind):
    mesh, spec = get_mesh(kind), P("a")
    rrelu = jaxacts.rrelu
    if kind in ("manual", "unchecked"):
        options = {"in_specs": (spec, P()), "out_specs": spec, "check_vma": kind == "manual"}
        rrelu = jax.shard_map(rrelu, mesh=mesh, **options)
    with jax.set_mesh(mesh):
        y = jax.jit(rrelu)(
            jax.device_put(-np.ones(64), NamedSharding(mesh, spec)), jax.random.key(0)
        )
    assert np.unique(y).size == 64
