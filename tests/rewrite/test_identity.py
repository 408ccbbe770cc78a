"""The calls of one layer share an activation, and no other layer uses it."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxacts import rewrite
from tests.rewrite.models import LAYERS, W, X, apply_block, assert_close, perturb, replace_prelu

KEY = jax.random.key(0)
A, B, C = LAYERS
BLUR = np.float32([[[0.25, 0.5, 0.25]]])
SEQUENCE = np.stack([X, -X, 2 * X, X**2])


def count_calls(fn, *args, **options):
    return [site.call_count for site in rewrite.find_activations(fn, *args, **options)]


def apply_layer(x, w):
    return jax.nn.relu(x @ w)


def apply_preactivation(x, w):
    return x + jax.nn.relu(x - x.mean(-1, keepdims=True)) @ w


def apply_columns(x, first, second):
    return second @ jax.nn.relu(first @ x)


def convolve_graph(adjacency, x, layers):
    for w in layers:
        x = jax.nn.relu(adjacency @ (x @ w))
    return x


def unroll_rnn(inputs, a, b, c, activation=jax.nn.relu):
    state = jnp.zeros(inputs.shape[1:])
    for x in inputs:
        state = activation(x @ a + state @ b)
    return state @ c


def unroll_projected_rnn(inputs, a, b):
    state = inputs[0]
    for x in inputs @ a:
        state = jax.nn.relu(state @ b + x)
    return state


def unroll_diagonal_rnn(inputs, a):
    state, projected = 0.0, inputs @ a
    for step in range(len(inputs)):
        state = jax.nn.relu(projected[step] + 0.5 * state)
    return state


def unroll_residual(x, a, b):
    x = x @ a
    for _ in range(3):
        x = jax.nn.relu(x + x @ b)
    return x


def condition_layer(x, w, shared):
    return jax.nn.relu(x @ w + x @ shared)


def blur(x):
    channel_count = x.shape[1]
    kernel = jnp.tile(BLUR, (channel_count, 1, 1))
    return jax.lax.conv_general_dilated(x, kernel, (1,), "SAME", feature_group_count=channel_count)


def apply_operator(operator, x, layers):
    for w in layers:
        x = jax.nn.relu(operator(x @ w))
    return x


def pass_messages(adjacency, x, layers):
    for w in layers:
        x = jax.nn.relu(adjacency @ jax.nn.gelu(x @ w))
    return x


def apply_residual_block(x, a, b):
    return x + apply_layer(jax.nn.standardize(x), a) @ b


OPERATORS = {
    "blur": lambda h: blur(h[None])[0],
    "unsharp mask": lambda h: h + blur(h[None])[0],
    "two hops": lambda h: W @ (W @ h),
    "basis": lambda h: h @ W,
    "conditioning": lambda h: jax.nn.standardize(h) + jnp.asarray(X[:1]) @ W,
}

CASES = {
    **{
        f"shared {name}": ([1] * 3, functools.partial(apply_operator, operator), W, [A, B, C])
        for name, operator in OPERATORS.items()
    },
    "message passing": ([1] * 6, pass_messages, W, A, [A, B, C]),
    "tied weights": ([1, 1], lambda x, w: apply_layer(apply_layer(x, w), w.T), X, W),
    "channel counts": ([1, 1], lambda x, w: [apply_layer(x, w[:, :n]) for n in (2, 4)], X, W),
    "repeated residual block": (
        [3],
        lambda x, a, b, c: functools.reduce(
            lambda h, _: apply_residual_block(h, a, b), "123", x @ c
        ),
        *(X, A, B, C),
    ),
    "two inputs": ([2], lambda x, y, w: apply_layer(x, w) - apply_layer(y, w), X, X, W),
    "two heads": ([1, 1], lambda x, a, b: apply_layer(x, a) - apply_layer(x, b), X, A, B),
    "vectors": ([2], lambda x, y, a, b: [apply_columns(v, a, b) for v in (x, y)], *X[:2], A, B),
    "columns": ([2], lambda x, y, a, b: [apply_columns(v, a, b) for v in (x, y)], X.T, X.T, A, B),
    "heads on columns": ([1, 1], lambda x, a, b: [apply_columns(x, w, w) for w in (a, b)], W, A, B),
    "slices": ([2, 1], lambda x, w: [apply_layer(x, w[i]) for i in (0, 1, 0)], X, LAYERS),
    "iterated slices": ([1] * 3, lambda x, w: functools.reduce(apply_layer, w, x), X, LAYERS),
    "NumPy constants": ([2, 1], lambda x: [apply_layer(x, LAYERS[i]) for i in (0, 1, 0)], X),
    "equal constants": ([1, 1], lambda x: [apply_layer(x, W.copy()) for _ in range(2)], X),
    "traced indices": (
        [2, 1],
        lambda x, w, i: [apply_layer(x, w[index]) for index in (i, i + 1, i)],
        *(X, LAYERS, np.array(0, np.int32)),
    ),
    "quantized": (
        [1, 1],
        lambda x, scale, *tables: [apply_layer(x, scale * jnp.float32(t)) for t in tables],
        *(X, W, np.int8(A), np.int8(B)),
    ),
    "pre-activation": (
        [2, 1],
        lambda x, a, b, c: functools.reduce(apply_preactivation, (b, b, c), x @ a),
        *(X, A, B, C),
    ),
    "one conditioning": (
        [1, 1],
        lambda x, a, b, c: [condition_layer(x, w, c) for w in (a, b)],
        X,
        *LAYERS,
    ),
    "one adjacency": ([1] * 3, convolve_graph, W, A, list(LAYERS)),
    "two graphs": (
        [2, 2],
        lambda a, b, x, w: [convolve_graph(g, x, w) for g in (a, b)],
        A,
        B,
        C,
        [A, B],
    ),
    "time": ([4], unroll_rnn, SEQUENCE, A, B, C),
    "projected time": ([4], unroll_projected_rnn, SEQUENCE, A, B),
    "diagonal recurrence": ([4], unroll_diagonal_rnn, SEQUENCE, A),
    "skip connection": ([3], unroll_residual, X, A, B),
    "halves": ([1, 1], lambda x, w: [jax.nn.relu(h) for h in jnp.split(x @ w, 2, -1)], X, W),
    "slopes": ([1, 1], lambda x, w: [jax.nn.leaky_relu(x @ w, s) for s in (0.1, 0.2)], X, W),
    "remainder": (
        [2],
        lambda x, w: jax.lax.map(lambda r: apply_block(r, w), x, batch_size=3),
        X,
        W,
    ),
    "branches": (
        [2],
        lambda x, w: jax.lax.cond(x[0, 0] > 0, apply_layer, jax.checkpoint(apply_layer), x, w),
        *(X, W),
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_calls_share_a_site_exactly_if_they_share_weights(name):
    expected, fn, *args = CASES[name]
    assert count_calls(fn, *args) == expected
    assert count_calls(fn, *args, share_calls=False) == [1] * sum(expected)


def test_module_that_is_called_twice_computes_one_function():
    class Twins(nn.Module):
        @nn.compact
        def __call__(self, left, right, train=False):
            tower = nn.Sequential([nn.Dense(4), nn.BatchNorm(not train), nn.gelu, nn.Dense(2)])
            first = tower(left)
            return first - tower(right)

    model = Twins()
    variables = model.init(KEY, X, X)
    new_fn, activations = replace_prelu(model.apply, variables, X, X)
    assert list(activations) == ["Twins/Sequential_0/gelu_0"]
    options = {"train": True, "mutable": ["batch_stats"]}
    difference, _ = new_fn(perturb(activations), variables, X, right=X, **options)
    np.testing.assert_array_equal(difference, 0)


def test_equinox_layers_are_told_apart_under_vmap():
    first, second = (eqx.nn.MLP(6, 6, 6, 2, key=key) for key in jax.random.split(KEY))

    def apply_model(first, second, x, y):
        return jax.vmap(first)(x), jax.vmap(second)(x), jax.vmap(first)(y), second(y[0])

    assert count_calls(apply_model, first, second, X, X) == [2] * 4


def test_calls_with_different_channel_axes_are_rejected_per_channel():
    def apply_model(x, a, b):
        return apply_columns(x[0], a, b), jax.vmap(apply_columns, (0, None, None))(x, a, b)

    with pytest.raises(ValueError, match="differ in their channel axis"):
        replace_prelu(apply_model, X, A, B, per_channel=True)


def test_python_loop_over_time_accepts_another_length():
    new_fn, activations = replace_prelu(unroll_rnn, SEQUENCE[:2], A, B, C)
    (activation,) = (activations := perturb(activations)).values()
    expected = unroll_rnn(SEQUENCE, A, B, C, activation)
    assert_close(new_fn(activations, SEQUENCE, A, B, C), expected)
    options = {"share_calls": False, "where": ["unroll_rnn/relu_0", "unroll_rnn/relu_1"]}
    new_fn, activations = replace_prelu(unroll_rnn, SEQUENCE[:2], A, B, C, **options)
    with pytest.raises(ValueError, match="relu_2 is a further call of a replaced layer"):
        new_fn(activations, SEQUENCE, A, B, C)


def test_layer_is_matched_when_its_scope_has_another_counter():
    def apply_model(x, layers, first_id):
        for index, w in enumerate(layers):
            with jax.named_scope(f"dense_{first_id + index}"):
                x = apply_layer(x, w)
        return x

    new_fn, activations = replace_prelu(apply_model, X, [A, B], 0)
    activations = perturb(activations)
    expected = activations["dense_1/relu_0"](activations["dense_0/relu_0"](X @ A) @ B)
    assert_close(new_fn(activations, X, [A, B], 1), expected)


@pytest.mark.parametrize("is_argument", [True, False])
def test_other_head_is_rejected_unless_the_example_calls_it(is_argument):
    def apply_heads(x, names, heads=None):
        return [apply_block(x, (heads or {"a": A, "b": B})[name]) for name in names]

    args = [{"a": A, "b": B}] * is_argument
    new_fn, activations = replace_prelu(apply_heads, X, "a", *args)
    with pytest.raises(ValueError, match="relu_0 is not the example's layer: it has other weights"):
        new_fn(activations, X, "b", *args)
    new_fn, activations = replace_prelu(apply_heads, X, "ab", *args)
    activations = perturb(activations)
    expected = apply_block(X, B, activations["apply_block/relu_1"])
    assert_close(new_fn(activations, X, "b", *args)[0], expected)


@pytest.mark.parametrize(
    ("example", "other"),
    [((X, None), (None, X)), (({"a": X},), ({"b": X},))],
    ids=["None", "dictionary"],
)
def test_closed_over_head_is_rejected_if_the_argument_structure_selects_it(example, other):
    def encode(*inputs):
        ((path, x),) = jax.tree.leaves_with_path(inputs)
        return apply_layer(x, A if jax.tree_util.keystr(path) in ("[0]", "[0]['a']") else B)

    new_fn, activations = replace_prelu(encode, *example)
    with pytest.raises(ValueError, match="it has other weights"):
        new_fn(activations, *other)


def test_other_head_is_rejected_if_it_shares_a_term():
    def apply_head(x, heads, shared, index):
        return condition_layer(x, heads[index], shared)

    new_fn, activations = replace_prelu(apply_head, X, [A, B], C, 0)
    with pytest.raises(ValueError, match="it has other weights"):
        new_fn(activations, X, [A, B], C, 1)


OPTIONAL_TERMS = {
    "weight noise": lambda x, a, b, is_on: x @ (a + b * jax.random.normal(KEY) if is_on else a),
    "condition": lambda x, a, b, is_on: x @ a + x @ b if is_on else x @ a,
    "adapter": lambda x, a, b, is_on: (h := x @ a) + h @ b if is_on else x @ a,
}


@pytest.mark.parametrize("name", OPTIONAL_TERMS)
@pytest.mark.parametrize("is_on", [True, False])
def test_mode_can_add_or_drop_weights(name, is_on):
    def apply_model(x, a, b, is_on, activation=jax.nn.relu):
        return activation(OPTIONAL_TERMS[name](x, a, b, is_on))

    new_fn, activations = replace_prelu(apply_model, X, A, B, is_on)
    (activation,) = (activations := perturb(activations)).values()
    expected = apply_model(X, A, B, not is_on, activation)
    assert_close(new_fn(activations, X, A, B, not is_on), expected)


def test_slice_of_weights_can_depend_on_the_sequence_length():
    def mix_tokens(x, w, activation=jax.nn.relu):
        return activation(x @ w[: x.shape[1], : x.shape[1]])

    new_fn, activations = replace_prelu(mix_tokens, X, W)
    (activation,) = (activations := perturb(activations)).values()
    assert_close(new_fn(activations, X[:, :4], W), mix_tokens(X[:, :4], W, activation))


def resize_layer(x, w):
    return jax.nn.relu(jax.image.resize(x @ w, (2, 5, 7, 6), "linear")) @ w


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (convolve_graph, (X @ X.T, X, [A, B])),
        (lambda g, x, w: apply_layer(g @ apply_layer(g @ x, w[0]), w[1]), (X @ X.T, X, [A, B])),
        (resize_layer, (np.ones((2, 3, 3, 6), np.float32), W)),
        (lambda x, w: apply_layer(x, w / (w[0] @ w[1])), (X, W)),
    ],
    ids=["graph after weights", "graph before weights", "resize", "spectral normalization"],
)
def test_channel_axis_is_that_of_the_weights(fn, args):
    _, activations = replace_prelu(fn, *args, per_channel=True)
    assert {leaf.shape for leaf in jax.tree.leaves(activations)} == {(6, 1)}


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: jax.nn.relu(
            jnp.einsum("dv,vw->dw", jnp.einsum("vc,cd->dv", jnp.tanh(x @ w), w), B)
        ),
        lambda x, w: apply_block(x, (x.ravel() @ jnp.tile(w, (6, 6))).reshape(6, 6)),
    ],
    ids=["two axes", "generated weights"],
)
def test_ambiguous_channel_axis_is_rejected(fn):
    with pytest.raises(ValueError, match="may be -1 or -2"):
        replace_prelu(fn, A, W, per_channel=True)


def test_closed_over_weights_can_be_updated_or_converted_on_each_call():
    state = {"weights": W}

    def apply_model(x, scale):
        return scale * apply_block(x, jnp.asarray(state["weights"].copy()))

    new_fn, activations = replace_prelu(apply_model, X, 1)
    (activation,) = (activations := perturb(activations)).values()
    assert_close(new_fn(activations, X, 2), 2 * apply_block(X, W, activation))
    state["weights"] = A
    assert_close(new_fn(activations, X, 1), apply_block(X, A, activation))


def test_nnx_weights_keep_their_identity_when_an_earlier_argument_changes():
    model = nnx.Sequential(nnx.Linear(6, 6, rngs=nnx.Rngs(0)), nnx.relu)
    new_fn, activations = replace_prelu(lambda xs, model: model(sum(xs)), [X], model)
    assert_close(new_fn(activations, [X, X], model), model(2 * X))
