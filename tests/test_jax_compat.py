"""Each assumption about JAX's internals. After an upgrade of JAX, these tests fail first."""

import contextlib
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name

import jaxacts
from jaxacts import _jax_compat as compat
from jaxacts import rewrite
from tests.rewrite.models import LAYERS, W, X, apply_block, assert_close, perturb, replace_prelu

UPGRADE_FLAGS = ("jax_custom_jvp3", "jax_custom_vjp3", "jax_remat3")


@contextlib.contextmanager
def enable_flags(*flags):
    """Skips the flags that this version of JAX does not have."""
    originals = {flag: jax.config.values[flag] for flag in flags if flag in jax.config.values}
    try:
        for flag in originals:
            jax.config.update(flag, True)
        yield
    finally:
        for flag, value in originals.items():
            jax.config.update(flag, value)


def trace_equation(fn, *args):
    """Returns the last equation of `fn`, its name and its parameters."""
    equation = jax.make_jaxpr(lambda *args: fn(*args))(*args).eqns[-1]
    return equation, *compat.describe_equation(equation)


def list_primitives(jaxpr):
    equations = compat.split_jaxpr(jaxpr)[0].eqns
    return [compat.describe_equation(equation)[0] for equation in equations]


def call_custom_vjp(x):
    function = jax.custom_vjp(lambda x: jax.lax.sin(x))
    function.defvjp(lambda x: (jnp.sin(x), None), lambda _, gradient: (gradient,))
    return function(x)


def test_only_this_module_and_the_kernel_import_internals():
    package = Path(jaxacts.__file__).parent
    pattern = re.compile(r"jax\.(_src|extend|interpreters)|\.source_info|\.debug_info")
    users = {
        p.relative_to(package).parts[0]
        for p in package.rglob("*.py")
        if pattern.search(p.read_text())
    }
    assert users == {"_jax_compat.py", "_piecewise"}


@pytest.mark.parametrize("flags", [(), UPGRADE_FLAGS])
def test_names_and_subprograms_do_not_depend_on_upgrade_flags(flags):
    with enable_flags(*flags):
        _, name, params = trace_equation(jax.nn.relu, X)
        assert name == "custom_jvp_call"
        callee = compat.get_callee(name, params)
        assert compat.get_definition_file(callee).startswith(compat.JAX_DIRECTORY)
        assert trace_equation(lambda x: checkpoint_name(x, "label"), X)[1] == "name"
        policy = jax.checkpoint_policies.dots_saveable
        remat = trace_equation(jax.checkpoint(jax.lax.sin, policy=policy, prevent_cse=False), X)
        assert compat.get_remat_options(remat[2]) == {"policy": policy, "prevent_cse": False}
        custom_vjp = trace_equation(call_custom_vjp, X)
        assert (remat[1], custom_vjp[1]) == ("remat2", "custom_vjp_call")
        for description in (remat, custom_vjp):
            (jaxpr,) = compat.list_subprograms(*description)
            assert compat.is_jaxpr(jaxpr)
            assert "sin" in str(jaxpr)


def test_rewriting_works_under_upgrade_flags():
    def apply_model(x, layers, activations=(jax.nn.relu,) * 2):
        for w, activation in zip(layers, activations, strict=True):
            x = jax.checkpoint(lambda x, w, f=activation: apply_block(x, w, f))(x, w)
        return x.sum()

    with enable_flags(*UPGRADE_FLAGS):
        new_fn, activations = replace_prelu(apply_model, X, LAYERS[:2])
        assert list(activations) == ["apply_block/relu_0", "apply_block/relu_1"]
        activations = perturb(activations)
        actual = jax.jit(jax.grad(new_fn, 1))(activations, X, LAYERS[:2])
    assert_close(actual, jax.jit(jax.grad(apply_model))(X, LAYERS[:2], [*activations.values()]))


def test_site_in_the_upgraded_scan_is_named():
    def apply_model(x, w):
        return jax.lax.scan(lambda h, _: (apply_block(h, w), None), x, length=2)[0]

    with enable_flags("jax_scan3"), pytest.warns(UserWarning, match="relu_0 .* inside Scan3"):
        rewrite.find_activations(apply_model, X, W)


def test_jit_is_a_plain_call_unless_it_has_shardings():
    _, name, params = trace_equation(jax.jit(lambda x: jax.lax.sin(x)), X)
    assert list_primitives(callee := compat.get_callee(name, params)) == ["sin"]
    assert compat.get_definition_file(callee) == __file__
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
    _, name, params = trace_equation(jax.jit(jax.lax.sin, out_shardings=sharding), X)
    assert compat.get_callee(name, params) is None
    assert compat.get_jit_options(params) == {"out_shardings": (sharding,)}


def test_loop_operands_are_split_in_order():
    def scan(constant, carry, xs):
        return jax.lax.scan(lambda c, x: (c + constant + x.sum(), 0), carry, xs, reverse=True)

    def iterate(limit, step, carry):
        return jax.lax.while_loop(lambda c: c.sum() < limit.sum(), lambda c: c + step.sum(), carry)

    def list_sizes(equation, _, params):
        groups = compat.split_loop_operands(params, equation.invars)
        return [[atom.aval.size for atom in group] for group in groups]

    loop = trace_equation(scan, jnp.ones(1), jnp.ones(2), jnp.ones(3))
    assert list_sizes(*loop) == [[], [1], [2], [3]]
    assert compat.get_scan_options(loop[2]) == {"length": 3, "reverse": True, "unroll": 1}
    loop = trace_equation(iterate, jnp.ones(1), jnp.ones(2), jnp.ones(3))
    assert list_sizes(*loop) == [[1], [2], [3], []]
    assert [list_primitives(jaxpr)[-1] for jaxpr in compat.list_subprograms(*loop)] == ["lt", "add"]


def test_platform_switch_differs_from_cond():
    switch = trace_equation(lambda x: jax.lax.platform_dependent(x, cpu=abs, default=jnp.sin), X)
    branch = trace_equation(lambda x: jax.lax.cond(x[0, 0] > 0, abs, jnp.sin, x), X)
    assert [compat.is_platform_switch(params) for *_, params in (switch, branch)] == [True, False]


def test_shard_map_options_are_keywords_of_shard_map():
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    fn = jax.shard_map(
        lambda x: x[::-1], mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P("data")
    )
    options = compat.get_shard_map_options(trace_equation(fn, X)[2])
    np.testing.assert_array_equal(jax.shard_map(lambda x: (x[::-1],), **options)(X)[0], fn(X))


def test_equation_is_bound_with_its_scopes_transforms_and_frames():
    def compute_sine(x):
        with jax.named_scope("layer"):
            return jax.lax.sin(x)

    equation, *_ = trace_equation(compute_sine, X)
    assert_close(compat.bind_equation(equation, X)[0], np.sin(X))
    copy, *_ = trace_equation(
        lambda x: compat.call_in_context(equation, compat.bind_equation, equation, x), X
    )
    assert compat.list_scopes(copy) == ["layer"]
    codes = [code for code, _ in compat.list_frames(copy)]
    assert compute_sine.__code__ in codes
    assert codes[0].co_filename.startswith(compat.JAX_DIRECTORY)
    backward, *_ = trace_equation(jax.vmap(jax.grad(compute_sine)), X[0])
    assert compat.list_transforms(backward) == ["vmap", "transpose", "jvp"]


def test_frames_inside_a_cached_jit_exclude_its_first_caller():
    _, name, params = trace_equation(jax.jit(jax.nn.silu), X)
    (inner, *_) = compat.split_jaxpr(compat.get_callee(name, params))[0].eqns
    assert all(code.co_filename != __file__ for code, _ in compat.list_frames(inner))


def test_only_state_counts_as_a_side_effect():
    reference = jax.new_ref(0.0)
    functions = lambda: jax.debug.print("text"), lambda: jax.ref.addupdate(reference, (), 1.0)
    assert [compat.has_side_effects(jax.make_jaxpr(f)()) for f in functions] == [False, True]


def test_dead_code_is_removed_and_constants_are_separate():
    closed = jax.make_jaxpr(lambda x, y: (jax.lax.cos(y), x @ W)[1])(X, X)
    jaxpr, constants = compat.split_jaxpr(closed)
    assert (len(jaxpr.constvars), len(jaxpr.invars)) == (1, 2)
    np.testing.assert_array_equal(constants[0], W)
    jaxpr, are_used = compat.remove_dead_code(closed)
    assert (list_primitives(jaxpr), are_used[-2:]) == (["dot_general"], [True, False])
    assert compat.remove_dead_code(closed, keep_inputs=True)[1][-2:] == [True, True]


def test_derivative_rule_is_python_code():
    params = trace_equation(jax.nn.relu, X)[2]
    assert [key for key in params if compat.is_python_rule(params[key])] == ["jvp_jaxpr_fun"]
