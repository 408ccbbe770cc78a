"""The reference implementation: the same results from ordinary JAX operations."""

import re

import chex
import flax.linen as nn
import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl

import jaxacts
from jaxacts import linen
from tests import reference
from tests.contract import NAMES, build_apply_and_params, is_learnable, with_value_and_vjp
from tests.reference import FIGURE_4, assert_close, normal

X = normal((5, 4), scale=4)
LEARNABLE_NAMES = list(filter(is_learnable, NAMES))


def find_nonstandard_primitives(function, *args):
    names = set(re.findall(r"= ([a-z_0-9]+)[\[ ]", str(jax.make_jaxpr(function)(*args))))
    names -= {"jit", "custom_jvp_call"}  # `jax.nn.relu` uses both.
    return {name for name in names if not hasattr(jax.lax, f"{name}_p")}


@pytest.mark.parametrize("name", LEARNABLE_NAMES)
def test_results_match_the_default_with_only_standard_primitives(name):
    apply, params = build_apply_and_params(name, X.shape, per_channel=True)
    function = jax.jit(with_value_and_vjp(apply))
    expected = function(params, X)
    with jaxacts.use_reference_implementation():
        assert not find_nonstandard_primitives(apply, params, X)
        assert find_nonstandard_primitives(function, params, X) <= {"add_any"}
        chex.assert_trees_all_close(function(params, X), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["mrelu", "rational"])
def test_custom_primitives_return_after_the_context(name):
    apply, params = build_apply_and_params(name, X.shape, per_channel=True)
    function = jax.jit(with_value_and_vjp(apply))
    with jaxacts.use_reference_implementation():
        function.trace(params, X)
    assert find_nonstandard_primitives(function, params, X) - {"add_any"}


@pytest.mark.parametrize("count", [4, 100])
def test_special_values_and_forward_mode(count):
    breakpoints, slopes = np.linspace(-1, 1, count - 1), np.zeros(count, np.float32)
    slopes[1:-1] = 3
    x = np.float32([-np.inf, np.inf, np.nan, -1, 1])
    with jaxacts.use_reference_implementation():
        y, dy = jax.jvp(lambda x: jaxacts.mrelu(x, slopes, breakpoints), (x,), (np.ones_like(x),))
    np.testing.assert_array_equal(y, [0, 0, np.nan, -3, 0])
    np.testing.assert_array_equal(dy, [0, 0, 0, 3, 0])


def test_mrelu_runs_inside_a_pallas_kernel():
    def kernel(x_ref, slopes_ref, y_ref):
        y_ref[...] = jaxacts.mrelu(x_ref[...], slopes_ref[...])

    x = normal((8, 128), scale=4)
    call = pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)
    with jaxacts.use_reference_implementation():
        assert_close(call(x, FIGURE_4), reference.piecewise(x, FIGURE_4)[0])


@pytest.mark.peer
@pytest.mark.parametrize("name", ["network", *LEARNABLE_NAMES])
def test_onnx_round_trip(name):
    import jax2onnx
    import onnx
    from onnx.reference import ReferenceEvaluator

    if name == "network":
        model = nn.Sequential([nn.Dense(6), linen.MReLU(like=jax.nn.elu), nn.Dense(3)])
        apply, params = model.apply, model.init(jax.random.key(0), X)
    else:
        apply, params = build_apply_and_params(name, X.shape, per_channel=True)
    expected = apply(params, X)
    with jaxacts.use_reference_implementation():
        exported = jax2onnx.to_onnx(lambda x: apply(params, x), [X.shape])
    restored = onnx.load_from_string(exported.SerializeToString())
    onnx.checker.check_model(restored, full_check=True)
    (actual,) = ReferenceEvaluator(restored).run(None, {restored.graph.input[0].name: X})
    assert_close(actual, expected)
