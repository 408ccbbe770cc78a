import copy
import math
import types
from functools import partial

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxacts
from jaxacts._recognition.functions import recognize_function
from jaxacts._recognition.matching import squared_relu
from jaxacts.convert import FUNCTIONS

CONFIG = types.SimpleNamespace(slope=0.2)


def compute_gelu(x):
    return 0.5 * x * (1 + jnp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_copies_and_lambdas_are_recognized(function):
    assert recognize_function(copy.deepcopy(function), FUNCTIONS) is function
    expected = jax.nn.elu if function is jax.nn.celu else function  # equal with alpha=1
    assert recognize_function(lambda x: function(x), FUNCTIONS) is expected


@pytest.mark.parametrize(
    ("candidate", "expected"),
    [
        (lambda x: jnp.maximum(x, 0), jax.nn.relu),
        (partial(jnp.maximum, 0), jax.nn.relu),
        (jax.jit(lambda x: x * (x > 0).astype(x.dtype)), jax.nn.relu),
        (jax.checkpoint(jax.nn.relu), jax.nn.relu),
        (jaxacts.bounded_relu, jax.nn.relu6),
        (lambda x: x / (1 + jnp.exp(-x)), jax.nn.silu),
        (compute_gelu, jax.nn.gelu),
        (lambda x: jax.nn.gelu(x, approximate=False), jax.nn.gelu),
        (lambda x: jax.nn.leaky_relu(x, CONFIG.slope), jax.nn.leaky_relu),
        (lambda x: jnp.square(jnp.maximum(x, 0)), squared_relu),
        (lambda x: jax.nn.elu(x, 0.5), jax.nn.elu),
        (lambda x: jax.nn.celu(x, 2.0), jax.nn.celu),
    ],
)
def test_equivalent_expressions_are_recognized(candidate, expected):
    assert recognize_function(candidate, FUNCTIONS) is expected


@pytest.mark.parametrize(
    "candidate",
    [
        "relu",
        jax.nn.sigmoid,
        jax.nn.softmax,
        jnp.abs,
        jaxacts.brelu,
        nnx.initializers.lecun_normal(),
        nnx.initializers.zeros,
        nnx.Linear,
        jax.lax.dot_general,
        lambda x: x,
        lambda x: jax.nn.relu(x) if x.ndim == 2 else jnp.tanh(x),
        lambda x: jnp.clip(x, 0, 100),
        lambda x: (jax.nn.relu(x),),
        lambda x: jax.nn.relu(x).astype(jnp.bfloat16),
        lambda x: jax.nn.relu(x) + 0 * x.mean(),
        lambda x: jax.nn.relu(x) * jnp.arange(x.shape[-1]).clip(1, 1),
        lambda x: x + jax.lax.stop_gradient(jax.nn.relu(x) - x),
    ],
)
def test_other_callables_are_not_recognized(candidate):
    assert recognize_function(candidate, FUNCTIONS) is None


def test_objects_and_functions_that_capture_state_are_not_called():
    calls, rngs, scale = [], nnx.Rngs(0), nnx.Param(jnp.ones(()))

    class Counter:
        def __call__(self, x):
            calls.append(x)
            return jax.nn.relu(x)

    candidates = [
        calls.append,
        Counter(),
        partial(Counter().__call__),
        lambda x: rngs() is None or jax.nn.relu(x),
        lambda x: scale * jax.nn.relu(x),
        partial(jax.jit(lambda scale, x: scale * jax.nn.relu(x)), scale[...]),
    ]
    assert [recognize_function(candidate, FUNCTIONS) for candidate in candidates] == [None] * 6
    assert (calls, rngs.default.count[...]) == ([], 0)


def test_a_known_function_can_be_a_partial_or_impure():
    function = partial(lambda calls, x: calls.append(x) or x, [])
    assert recognize_function(function, [function]) is function


def test_recognition_works_inside_jit():
    def apply_recognized(x):
        return recognize_function(lambda x: jnp.maximum(x, 0), FUNCTIONS)(x)

    assert jax.jit(apply_recognized)(jnp.array([-1.0, 2])).tolist() == [0, 2]
