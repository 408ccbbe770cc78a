"""`find_activations` finds every activation, and nothing else."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxacts
from jaxacts.rewrite import find_activations

X = jax.ShapeDtypeStruct((4, 6), np.float32)
W = jax.ShapeDtypeStruct((6, 6), np.float32)


def handwritten_gelu(x):
    return 0.5 * x * (1 + jnp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def normalize(x):
    variance = jnp.maximum(0.0, (x**2).mean(-1, keepdims=True) - x.mean(-1, keepdims=True) ** 2)
    return x * jax.lax.rsqrt(variance + 1e-6)


SPELLINGS = [
    ("relu", jax.nn.relu),
    ("relu", lambda x: jnp.maximum(x, 0)),
    ("relu", lambda x: jnp.where(x > 0, x, 0.0)),
    ("relu", lambda x: x * (x > 0).astype(x.dtype)),
    ("relu", lambda x: (x + abs(x)) / 2),
    ("relu", lambda x: 3 * jax.nn.relu(x + 1) - 2),
    ("leaky_relu", lambda x: jnp.maximum(x, 0.2 * x)),
    ("relu6", lambda x: jnp.clip(x, 0, 6)),
    ("squared_relu", lambda x: jnp.square(jax.nn.relu(x))),
    ("gelu", jax.nn.gelu),
    ("gelu", lambda x: jax.nn.gelu(x, approximate=False)),
    ("gelu", handwritten_gelu),
    ("gelu", lambda x: handwritten_gelu(x.astype(jnp.bfloat16)).astype(x.dtype)),
    ("quick_gelu", lambda x: x * jax.nn.sigmoid(1.702 * x)),
    ("silu", jax.nn.silu),
    ("silu", lambda x: x / (1 + jnp.exp(-x))),
    ("elu", lambda x: jax.nn.elu(x, 0.5)),
    ("selu", jax.nn.selu),
    ("mish", jax.nn.mish),
    ("hard_silu", jax.nn.hard_silu),
    ("custom", lambda x: x * jax.nn.sigmoid(3 * x)),
    ("custom", jax.nn.squareplus),
    ("custom", lambda x: x + jnp.sin(x) ** 2),
]
DISTRACTORS = [
    normalize,
    lambda x: x / (jnp.maximum((x**2).mean() - x.mean() ** 2, 0) + 1e-5) ** 0.5,
    jax.nn.softmax,
    jax.nn.log_softmax,
    lambda x: x * jax.nn.sigmoid(x[::-1]) + jnp.tanh(x[:, ::-1]),
    lambda x: jnp.where(jnp.tri(4, 6, dtype=bool), x, -1e9),
    lambda x: x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12),
    lambda x: jnp.clip(x, -8, 8),
    lambda x: jnp.clip(x, 0, 1),
    lambda x: 30 * jnp.tanh(x / 30),
    lambda x: x * jax.random.uniform(jax.random.key(0), x.shape),
    lambda x: jax.image.resize(x[:, :3], x.shape, "linear"),
    jaxacts.brelu,
    jaxacts.create_activation("corrected"),
]
WRAPPERS = [
    lambda block: block,
    jax.jit,
    jax.checkpoint,
    lambda block: lambda x, w: jax.lax.scan(lambda x, _: (block(x, w), None), x, length=2)[0],
    lambda block: lambda x, w: jax.lax.cond(x.sum() > 0, block, lambda x, w: x, x, w),
    lambda block: lambda x, w: jax.vmap(block, (0, None))(x[None], w)[0],
]


def list_functions(fn, *args, **options):
    return [site.function for site in find_activations(fn, *args, **options)]


@pytest.mark.parametrize(("expected", "activation"), SPELLINGS)
def test_activation_is_found_however_it_is_written(expected, activation):
    assert list_functions(lambda x, w: activation(x @ w) @ w, X, W) == [expected]


@pytest.mark.parametrize("distractor", DISTRACTORS)
def test_other_nonlinearity_is_not_a_site(distractor):
    assert list_functions(lambda x, w: distractor(x @ w) @ w, X, W) == []


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(*map(st.sampled_from, (SPELLINGS, DISTRACTORS, WRAPPERS, WRAPPERS))), max_size=4
    )
)
def test_generated_model_has_exactly_its_known_sites(blocks):
    def apply_model(x, w):
        for (_, activation), distractor, inner, outer in blocks:
            x = outer(inner(lambda x, w, f=activation, g=distractor: f(g(x @ w) @ w) @ w))(x, w)
        return x

    expected = [name for (name, _), *_ in blocks]
    assert list_functions(apply_model, X, W, share_calls=False) == expected


@pytest.mark.parametrize(
    "loss",
    [
        optax.hinge_loss,
        optax.huber_loss,
        optax.sigmoid_binary_cross_entropy,
        optax.softmax_cross_entropy,
        lambda p, y: jnp.maximum(p, 0) - p * y + jnp.log1p(jnp.exp(-abs(p))),
        lambda p, y: jax.nn.relu(1 - p * y) @ y[0],
        lambda p, y: jax.nn.relu(0.2 + (p - y)),
    ],
)
def test_loss_is_not_a_site(loss):
    assert list_functions(lambda x, w: loss(jax.nn.gelu(x @ w) @ w, x).mean(), X, W) == ["gelu"]


def test_last_activation_is_a_site_even_before_a_loss():
    assert list_functions(lambda x, w: ((jax.nn.relu(x @ w) - x) ** 2).sum(), X, W) == ["relu"]


def test_gated_block_has_one_site_and_lstm_gates_only_on_request():
    def apply_swiglu(x, w):
        gate, value = jnp.split(x @ w, 2, axis=-1)
        return (jax.nn.silu(gate) * value) @ w[:3]

    assert [(s.function, s.shape) for s in find_activations(apply_swiglu, X, W)] == [
        ("silu", (4, 3))
    ]
    model, x = nn.RNN(nn.LSTMCell(3)), jax.ShapeDtypeStruct((2, 5, 3), np.float32)
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        variables = jax.eval_shape(model.init, jax.random.key(0), x)
        assert find_activations(model.apply, variables, x) == []
        gates = list_functions(model.apply, variables, x, where="*")
    assert sorted(gates) == 3 * ["sigmoid"] + 2 * ["tanh"]


def test_dropout_scale_is_not_part_of_a_bfloat16_activation():
    def apply_model(x, w):
        return (jax.nn.gelu(x @ w) / 0.98) @ w

    x, w = (jax.ShapeDtypeStruct(a.shape, jnp.bfloat16) for a in (X, W))
    (located,) = jaxacts.rewrite.sites.locate_sites(
        jaxacts.rewrite.tracing.trace_call(apply_model, (x, w), {})
    )
    assert located.candidate.nodes[-1].name == "mul"


def test_site_has_a_readable_name_and_the_callers_line():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return nn.Dense(6)(nn.relu(nn.BatchNorm(True)(nn.relu(nn.Dense(5)(x)))))

    model = nn.Sequential([Block(), Block()])
    variables = jax.eval_shape(model.init, jax.random.key(0), X)
    sites = find_activations(model.apply, variables, X)
    expected = [f"Sequential/layers_{i}/relu_{j}" for i in range(2) for j in range(2)]
    assert [site.name for site in sites] == expected
    line = Block.__call__.__wrapped__.__code__.co_firstlineno + 2
    assert (sites[0].source, sites[0].shape) == (f"{__file__}:{line}", (4, 5))


def test_site_that_cannot_be_replaced_is_reported():
    @jax.custom_vjp
    def apply_block(x, w):
        return jax.nn.relu(x @ w) @ w

    apply_block.defvjp(lambda x, w: (apply_block(x, w), w), lambda w, g: (g, w))
    with pytest.warns(UserWarning, match="apply_block/relu_0 at .*: it is inside custom_vjp"):
        find_activations(apply_block, X, W)
    with pytest.warns(UserWarning, match="relu_0 at .*before differentiating"):
        find_activations(jax.hessian(lambda x, w: ((jax.nn.relu(x @ w) @ w) ** 2).sum()), X, W)
