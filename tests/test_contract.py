"""The contract of every activation. It covers each name in the catalog."""

import dataclasses
import re

import chex
import flax.serialization
import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import export

import jaxacts
from jaxacts import _registry, catalog, optim
from tests.contract import (
    NAMES,
    build_apply_and_params,
    create_inner_layer,
    is_bipolar,
    is_learnable,
    with_value_and_vjp,
)
from tests.reference import assert_close, finite_differences, normal

pytestmark = pytest.mark.parametrize("name", NAMES)
SHAPE = (3, 4)
X = normal(SHAPE, scale=3)


def test_dtypes_under_strict_promotion(name):
    apply, params = build_apply_and_params(name, SHAPE, per_channel=True)
    for dtype in (jnp.float16, jnp.bfloat16, jnp.float64):
        with jax.enable_x64(dtype == jnp.float64):
            y, (dparams, dx) = jax.eval_shape(with_value_and_vjp(apply), params, X.astype(dtype))
        assert y.dtype == dx.dtype == dtype
        chex.assert_trees_all_equal_shapes_and_dtypes(dparams, params)
    x_bfloat16 = X.astype(jnp.bfloat16)
    assert_close(apply(params, x_bfloat16), apply(params, x_bfloat16.astype(np.float32)), 0.01)


def test_gradients_match_finite_differences_in_both_modes(name):
    apply, params = build_apply_and_params(name, SHAPE, per_channel=True)
    apply_forward, _ = build_apply_and_params(name, SHAPE, per_channel=True, forward_mode=True)
    with jax.enable_x64():
        flat, unravel = jax.flatten_util.ravel_pytree(jax.tree.map(np.float64, (params, X)))

        def compute_loss(flat, apply=apply):
            return jnp.sin(apply(*unravel(flat))).sum()

        expected = finite_differences(jax.jit(compute_loss), flat)
        assert_close(jax.jit(jax.grad(compute_loss))(flat), expected, 1e-6)
        assert_close(
            jax.jit(jax.jacfwd(lambda f: compute_loss(f, apply_forward)))(flat), expected, 1e-6
        )


def test_vmap_scan_and_checkpoint_match_the_direct_call(name):
    apply, params = build_apply_and_params(name, SHAPE, per_channel=True)

    @jax.jit
    def apply_transformations(params, x):
        gradients = with_value_and_vjp(apply)
        scanned = jax.lax.map(lambda row: with_value_and_vjp(jax.checkpoint(apply))(params, row), x)
        return gradients(params, x), jax.vmap(gradients, (None, 0))(params, x), scanned

    direct, mapped, scanned = apply_transformations(params, X)
    chex.assert_trees_all_close(mapped, scanned, rtol=1e-4, atol=1e-4)
    y, (dparams, dx) = mapped
    summed = y, (jax.tree.map(lambda d: np.sum(np.asarray(d), 0), dparams), dx)
    chex.assert_trees_all_close(summed, direct, rtol=1e-4, atol=1e-4)


def test_nan_propagates_elementwise_and_empty_input_is_supported(name):
    apply, params = build_apply_and_params(name, SHAPE, per_channel=True)
    x = X.copy()
    x[1, :2] = np.nan
    np.testing.assert_array_equal(np.isnan(apply(params, x)), np.isnan(x))
    assert apply(params, X[:0]).shape == (0, 4)


def test_axis_selects_the_channels_when_all_sizes_are_equal(name):
    x = normal((4, 4, 4), scale=3)
    last, params = build_apply_and_params(name, x.shape, per_channel=True)
    first, _ = build_apply_and_params(name, x.shape, per_channel=True, axis=0)
    y = first(params, x)
    assert_close(y, np.moveaxis(last(params, np.moveaxis(x, 0, -1)), -1, 0))
    assert np.allclose(y, last(params, x)) != (is_learnable(name) or is_bipolar(name))


@pytest.mark.parametrize("per_channel", [False, True])
def test_linen_and_nnx_are_identical(name, per_channel):
    apply, params = build_apply_and_params(name, SHAPE, per_channel=per_channel)
    graph, state = nnx.split(catalog.nnx_layer(name, num_channels=4 if per_channel else None))
    options = {"per_channel": per_channel} if is_learnable(name) else {}
    variables = catalog.linen_factory(name, **options)().init(
        jax.random.key(0), X, deterministic=True
    )
    chex.assert_trees_all_equal(nnx.to_pure_dict(state), variables.get("params", {}))

    def apply_nnx(params, x):
        new_state = jax.tree.unflatten(jax.tree.structure(state), jax.tree.leaves(params))
        return nnx.merge(graph, new_state)(x, deterministic=True)

    chex.assert_trees_all_equal(
        with_value_and_vjp(apply_nnx)(params, X), with_value_and_vjp(apply)(params, X)
    )


@pytest.mark.parametrize("per_channel", [False, True])
def test_pytree_and_linen_are_identical(name, per_channel):
    apply, params = build_apply_and_params(name, SHAPE, per_channel=per_channel)
    num_channels = 4 if per_channel else None
    leaves, treedef = jax.tree.flatten(jaxacts.create_activation(name, num_channels=num_channels))
    layer = catalog.nnx_layer(name, num_channels=num_channels)
    chex.assert_trees_all_equal(leaves, jax.tree.leaves(layer))

    def apply_pytree(params, x):
        return jax.tree.unflatten(treedef, jax.tree.leaves(params))(x)

    actual, expected = (with_value_and_vjp(f)(params, X) for f in (apply_pytree, apply))
    chex.assert_trees_all_equal(actual, expected)


def test_catalog_options_are_the_linen_fields(name):
    fields = {field.name: field.default for field in dataclasses.fields(create_inner_layer(name))}
    expected = {key: value for key, value in fields.items() if key not in ("parent", "name", "fn")}
    entry = _registry.ENTRIES[name.removeprefix("bipolar_")]
    assert _registry.get_option_defaults(entry) == expected | entry.kwargs


def test_every_interface_has_a_named_scope(name):
    apply, params = build_apply_and_params(name, SHAPE)
    layer, activation = catalog.nnx_layer(name), jaxacts.create_activation(name)
    scope = f"jaxacts.{type(create_inner_layer(name)).__name__}"
    for function in (
        lambda x: apply(params, x),
        lambda x: layer(x, deterministic=True),
        activation,
    ):
        assert scope in jax.jit(function).lower(X).as_text(debug_info=True)


def test_parameters_are_masked_and_serializable(name):
    _, params = build_apply_and_params(name, SHAPE, per_channel=True)
    paths = [path for path, _ in jax.tree.leaves_with_path(params)]
    assert bool(paths) == is_learnable(name)
    assert all(path[-1].key.startswith("activation_") for path in paths)
    assert all(jax.tree.leaves(optim.activation_mask(params)))
    template = jax.tree.map(np.zeros_like, params)
    restored = flax.serialization.from_bytes(template, flax.serialization.to_bytes(params))
    chex.assert_trees_all_equal(restored, params)


def test_export_with_a_symbolic_batch_keeps_the_gradient(name):
    apply, params = build_apply_and_params(name, SHAPE, per_channel=True)
    x = jax.ShapeDtypeStruct(export.symbolic_shape("batch, 4"), np.float32)
    stored = export.export(jax.jit(apply))(params, x).serialize(vjp_order=1)
    restored = jax.jit(with_value_and_vjp(export.deserialize(stored).call))
    chex.assert_trees_all_close(
        restored(params, X), with_value_and_vjp(apply)(params, X), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_accelerator_lowering_has_no_gather_scatter_sort_or_while(name, platform):
    for per_channel in (False, True):
        apply, params = build_apply_and_params(name, SHAPE, per_channel=per_channel)
        program = export.export(jax.jit(with_value_and_vjp(apply)), platforms=[platform])(params, X)
        operations = set(re.findall(r"stablehlo\.(\w+)", program.mlir_module()))
        assert operations or name == "identity"
        assert not operations & {"gather", "dynamic_gather", "scatter", "sort", "while"}
