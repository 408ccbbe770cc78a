"""Only activations are replaced, and each of them is replaced or named in a warning."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.ode import odeint
from jax.extend.core import Primitive

from jaxacts import rewrite
from tests.rewrite.models import LAYERS, W, X, apply_block, assert_close, perturb, replace_prelu

A, B, _ = LAYERS
TOKENS = np.arange(6)


def list_functions(fn, *args, **options):
    return [site.function for site in rewrite.find_activations(fn, *args, **options)]


def clamp(x):
    return jnp.maximum(x, 0)


def normalize_spectrum(w):
    vector = w.T @ (w @ jnp.ones(6))
    return w / (vector @ vector)


def solve_adaptively(state, w):
    def take_step(carry):
        state, time, step = carry
        update = step * apply_block(state, w, jax.nn.gelu)
        error = jnp.sqrt(jnp.mean(jnp.square(update / (1e-3 + jnp.abs(state)))))
        factor = jnp.clip(0.9 * error**-0.2, 0.2, 6)
        return state + update, time + step, jnp.clip(clamp(step * factor), 0, 1)

    return jax.lax.while_loop(lambda carry: carry[1] < 1, take_step, (state, 0.0, 0.1))[0]


NON_ACTIVATIONS = {
    "weights": lambda x, w: x @ clamp(w),
    "softplus of weights": lambda x, w: x @ jax.nn.softplus(w),
    "masked weights": lambda x, w: x @ clamp(w * np.tri(6, dtype=np.float32)),
    "normalized weights": lambda x, w: x @ clamp(w * jax.lax.rsqrt((w * w).sum(0, keepdims=True))),
    "spectral weights": lambda x, w: x @ clamp(normalize_spectrum(w)),
    "scanned weights": lambda x, w: jax.lax.scan(lambda h, w: (h @ clamp(w), 0), x, w[None])[0],
    "indexed weights": lambda x, w: jax.lax.fori_loop(0, 1, lambda i, h: h @ clamp(w[None][i]), x),
    "weights in remat": lambda x, w: jax.checkpoint(lambda h, w: h @ clamp(w))(x @ w, w),
    "inputs": lambda x, w: clamp(x) @ w,
    "standardized inputs": lambda x, w: clamp((x - X[:1]) / X[1:2]) @ w,
    "columns of inputs": lambda x, w: jnp.log1p(clamp(x[:, TOKENS[::-1]])) @ w,
    "sine of inputs": lambda x, w: jnp.sin(x) @ w,
    "attention": lambda x, w: jax.nn.softmax((x @ w) @ x.T) @ x,
    "layer norm": lambda x, w: jax.nn.standardize(x @ w) @ w,
    "cross-entropy": lambda x, w: optax.sigmoid_binary_cross_entropy(x @ w, x),
    "scale of noise": lambda x, w: (
        (jnp.exp(x @ w) * jax.random.normal(jax.random.key(0), x.shape)) @ w
    ),
    "absolute error": lambda x, w: jnp.abs(x @ w + x),
}


@pytest.mark.parametrize("name", NON_ACTIVATIONS)
def test_no_pattern_selects_what_is_no_activation(name):
    assert list_functions(NON_ACTIVATIONS[name], X, W, where="*") == []


@pytest.mark.parametrize("fn", [solve_adaptively, jax.vmap(solve_adaptively, (0, None))])
def test_step_size_controller_is_no_site(fn):
    assert list_functions(fn, X, W, where="*") == ["gelu"]


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w, tokens: w[tokens],
        lambda x, w, tokens: w[tokens[0]],
        lambda x, w, tokens: jax.nn.one_hot(tokens, 6) @ w,
        lambda x, w, tokens: jax.nn.standardize(x) * w[:1] + w[1:2],
        lambda x, w, tokens: x[0, 0] * w[0] + w[1],
        lambda x, w, tokens: 0.5 * w[0] + w[1],
        lambda x, w, tokens: w.reshape(6, 2, 3)[tokens].reshape(6, 6),
        lambda x, w, tokens: jnp.fft.irfft(jnp.fft.rfft(x) ** 2),
        lambda x, w, tokens: jnp.where(x @ w > 0, 1.0, -1.0) * w[:1],
        lambda x, w, tokens: ((x @ w) ** 2).mean(0) ** 0.5 - w[0],
        lambda x, w, tokens: jax.lax.scan(lambda h, _: (h @ w, h), x, length=2)[1],
    ],
)
def test_activation_follows_any_kind_of_layer(layer):
    assert list_functions(lambda x, w, t: clamp(layer(x, w, t)) @ w, X, W, TOKENS) == ["relu"]


@pytest.mark.parametrize("pool", [lambda h: h.mean(0), lambda h: jax.ops.segment_sum(h, TOKENS, 6)])
def test_sine_before_pooling_is_a_site_on_request(pool):
    assert list_functions(lambda x, w: pool(jnp.sin(x @ w)) @ w, A, W, where="*") == ["sin"]


@pytest.mark.parametrize("function", [rewrite.find_activations, replace_prelu])
def test_entry_of_where_that_matches_no_site_is_rejected(function):
    with pytest.raises(ValueError, match=r"no activation for \['\*gelu\*'\] in where.*/relu_0"):
        function(apply_block, X, W, where=["apply_block/relu_0", "*gelu*"])


def test_clamp_keeps_its_index_is_listed_and_can_be_selected_by_name(capsys):
    def apply_model(x, a, b):
        return clamp(clamp(x) @ a) @ b

    _, activations = replace_prelu(apply_model, X, A, B, quiet=False)
    assert list(activations) == ["clamp/relu_1"]
    assert "clamp/relu_0 at test_roles.py" in capsys.readouterr().out.splitlines()[-1]
    new_fn, activations = replace_prelu(apply_model, X, A, B, where=["*relu_1", "clamp/relu_0"])
    activations = perturb(activations)
    first, second = activations["clamp/relu_0"], activations["clamp/relu_1"]
    assert_close(new_fn(activations, X, A, B), second(first(X) @ A) @ B)
    with pytest.raises(ValueError, match=r"relu_0 at .*: its input is not the output of a layer"):
        replace_prelu(lambda x, w: clamp(x) @ w, X, W)


@pytest.mark.parametrize(
    ("expected", "function"),
    [
        ("sin", lambda h: jnp.sin(30 * h)),
        ("cos", jnp.cos),
        ("gaussian", lambda h: jnp.exp(-((2 * h) ** 2) / 2)),
        ("elementwise", lambda h: jnp.cos(h) * jnp.exp(-h * h)),
    ],
)
def test_other_elementwise_function_is_one_site_on_request(expected, function):
    fn = functools.partial(apply_block, activation=function)
    assert list_functions(fn, X, W) == []
    new_fn, activations = replace_prelu(fn, X, W, where="*", activation="corrected:base=original")
    assert list(activations) == [f"{expected}_0" if expected != "cos" else "apply_block/cos_0"]
    assert_close(new_fn(activations, X, W), fn(X, W))


@pytest.mark.parametrize(
    ("expected", "gate"),
    [
        ("silu", lambda a, b: a * b * jax.nn.sigmoid(a)),
        ("silu", lambda a, b: jax.nn.sigmoid(a) * (b * a)),
        ("silu", lambda a, b: a * b / (1 + jnp.exp(-a))),
        ("gelu", lambda a, b: 0.5 * a * b * (1 + jax.lax.erf(a / 2**0.5))),
        ("relu", lambda a, b: (a > 0).astype(a.dtype) * b * a),
    ],
)
def test_gate_is_replaced_in_any_order_of_its_factors(expected, gate):
    new_fn, activations = replace_prelu(lambda x, a, b: gate(x @ a, x @ b) @ a, X, A, B)
    assert list(activations) == [f"{expected}_0"]
    (activation,) = (activations := perturb(activations)).values()
    assert_close(new_fn(activations, X, A, B), (activation(X @ A) * (X @ B)) @ A)


@pytest.mark.parametrize(
    "log",
    [
        lambda h: (jnp.where(mask := h > 0, h, 0), mask.sum()),
        lambda h: (h * (gate := jax.nn.sigmoid(h)), gate),
        lambda h: (jax.nn.relu(h), (h**2).mean()),
    ],
)
@pytest.mark.parametrize("following", [W, None])
def test_activation_is_replaced_and_its_logged_values_stay(log, following):
    def apply_model(x, w):
        y, statistic = log(x @ w)
        return y if following is None else y @ following, statistic

    new_fn, activations = replace_prelu(apply_model, X, W)
    (activation,) = (activations := perturb(activations)).values()
    y, statistic = new_fn(activations, X, W)
    assert_close(y, activation(X @ W) @ (np.eye(6, dtype=np.float32) if following is None else W))
    assert_close(statistic, log(X @ W)[1])


@pytest.mark.parametrize(
    ("name", "activation"),
    [
        ("prelu", lambda h, a: nn.PReLU().apply({"params": {"negative_slope": a[0, 0]}}, h)),
        ("prelu", lambda h, a: jax.nn.relu(h) + -a * jax.nn.relu(-h)),
        ("prelu", lambda h, a: jnp.maximum(h, a * h)),
        ("parametric", lambda h, a: h * jax.nn.sigmoid(a * h)),
    ],
)
def test_activation_with_parameters_is_named_in_a_warning(name, activation):
    with pytest.warns(UserWarning, match=f"{name}_0 at .*parameters of its own. Use a jaxacts"):
        functions = list_functions(lambda x, w, a: activation(x @ w, a) @ w, X, W, W[:1])
    assert functions == [name]


def compute_energy(x, a, b, first, second):
    return (second(first(x @ a) @ b) @ a).sum()


DIFFERENTIATIONS = {
    "grad": lambda energy, x: (energy(x), jax.grad(energy)(x)),
    "jvp": lambda energy, x: jax.jvp(energy, (x,), (x * x,)),
    "vmap": lambda energy, x: jax.vmap(jax.value_and_grad(jax.jit(energy)))(x),
}


@pytest.mark.parametrize("name", DIFFERENTIATIONS)
@pytest.mark.parametrize(
    "functions",
    [
        (jax.nn.silu, jax.nn.relu),
        (jax.nn.gelu, jnp.tanh),
        (jnp.sin, jax.nn.sigmoid),
        (jax.nn.celu, jax.nn.hard_silu),
    ],
)
def test_first_derivative_in_the_function_follows_the_new_activation(name, functions):
    def predict(x, a, b, functions=functions):
        return DIFFERENTIATIONS[name](lambda x: compute_energy(x, a, b, *functions), x)

    new_fn, activations = replace_prelu(predict, X, A, B, where="*", activation="acon")
    activations = perturb(activations)
    replacements = [activations[name] for name in new_fn.sites]
    actual, expected = jax.jit(
        lambda x: (new_fn(activations, x, A, B), predict(x, A, B, replacements))
    )(X)
    jax.tree.map(assert_close, actual, expected)


def differentiate_scan(energy):
    return jax.grad(lambda x: jax.lax.scan(lambda x, _: (x, energy(x)), x, length=2)[1].sum())


@pytest.mark.parametrize("differentiate", [jax.hessian, differentiate_scan])
def test_layer_with_a_derivative_that_cannot_follow_stays_in_every_call(differentiate):
    def predict(x, a, b):
        def energy(x):
            return apply_block(x, a, jax.nn.gelu).sum()

        return energy(x), differentiate(energy)(x), apply_block(x, b)

    with pytest.warns(UserWarning, match="gelu_0 at .*before differentiating"):
        new_fn, activations = replace_prelu(predict, X[0], A, B)
    assert list(activations) == ["apply_block/relu_0"]
    assert_close(new_fn(perturb(activations), X[0], A, B)[0], predict(X[0], A, B)[0])


def call_future_primitive(block, x, w):
    primitive = Primitive("future_call")
    primitive.def_abstract_eval(lambda x, w, **params: x)
    return primitive.bind(x, w, programs=(("forward", jax.make_jaxpr(block)(x, w)),))


def find_root(block, x, w):
    def solve(residual, z):
        return jax.lax.while_loop(lambda z: abs(residual(z)).max() > 1, residual, z)

    return jax.lax.custom_root(lambda z: block(z, w) - x, x, solve, lambda _, y: y)


def solve_linear_system(block, x, w):
    return jax.lax.custom_linear_solve(lambda v: v, x, lambda _, b: block(b, w))


def solve_ode(block, x, w):
    return odeint(lambda state, _, w: block(state, w), x, jnp.arange(2.0), w)


@pytest.mark.parametrize("call", [call_future_primitive, find_root, solve_linear_system, solve_ode])
@pytest.mark.parametrize("activation", [jax.nn.relu, jnp.tanh])
def test_error_names_a_site_in_any_subprogram_with_the_remedy(call, activation):
    fn = functools.partial(call, functools.partial(apply_block, activation=activation))
    message = rf"apply_block/{activation.__name__}_0 at .*Rewrite .* vector field of a neural ODE"
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        pytest.raises(ValueError, match=message) as error,
    ):
        replace_prelu(fn, X[0], W)
    assert "selected" not in str(error.value)


def test_exclusions_list_a_clamp_and_an_activation_with_parameters():
    def apply_model(x, w, slopes):
        h = apply_block(clamp(x), w)
        return jnp.maximum(h, slopes * h) @ w

    with pytest.warns(UserWarning, match="prelu_0"):
        new_fn, _ = replace_prelu(apply_model, X, W, W[:1])
    names = [line.split()[0] for line in new_fn.exclusions.splitlines() if line.startswith(" ")]
    assert names == ["apply_model/prelu_0", "clamp/relu_0"]
