"""A rewritten function equals the same function edited by hand."""

import functools
import pickle

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxacts
from jaxacts import calibration, optim, penalties, plots, rewrite
from tests.rewrite.models import LAYERS, W, X, apply_block, assert_close, perturb, replace_prelu
from tests.rewrite.test_find import SPELLINGS

replace_activations = functools.partial(rewrite.replace_activations, quiet=True)


def create_mesh(axis_type):
    return jax.make_mesh((2,), ("data",), (axis_type,))


def apply_custom_jvp(block, x, w):
    function = jax.custom_jvp(lambda x, w: block(x, w))
    function.defjvp(lambda primals, tangents: jax.jvp(block, primals, tangents))
    return function(x, w)


def apply_shard_map(block, x, w):
    specs = {
        "in_specs": (PartitionSpec("data"), PartitionSpec()),
        "out_specs": PartitionSpec("data"),
    }
    return jax.shard_map(block, mesh=create_mesh(AxisType.Auto), **specs)(x, w)


CONTEXTS = {
    "jit": lambda block, x, w: jax.jit(block)(x, w),
    "remat": lambda block, x, w: jax.checkpoint(block)(x, w),
    "vmap": lambda block, x, w: jax.vmap(block, (0, None))(x, w),
    "cond": lambda block, x, w: jax.lax.cond(x[0, 0] > -9, block, jnp.matmul, x, w),
    "scan over time": lambda block, x, w: jax.lax.scan(
        lambda h, x: (block(h + x, w),) * 2, x[0], x, reverse=True
    )[1],
    "shard_map": apply_shard_map,
}


def compute_value_and_gradients(fn, *args):
    return jax.jit(jax.value_and_grad(lambda args: jnp.sin(fn(*args)).sum()))(args)


@pytest.mark.parametrize("name", CONTEXTS)
def test_values_and_gradients_match_a_manual_edit(name):
    def apply_edited(activations, x, w):
        (activation,) = activations.values()
        return CONTEXTS[name](functools.partial(apply_block, activation=activation), x, w)

    new_fn, activations = replace_activations(functools.partial(CONTEXTS[name], apply_block), X, W)
    args = perturb(activations), X[:4], W  # Another batch size than the example's.
    jax.tree.map(
        assert_close, *(compute_value_and_gradients(f, *args) for f in (new_fn, apply_edited))
    )


def test_while_loop_and_custom_jvp_are_entered():
    def apply_model(x, w, block=apply_block):
        x = jax.lax.while_loop(
            lambda c: c[0] < w.shape[0] - 4, lambda c: (c[0] + 1, block(c[1], w)), (0, x)
        )[1]
        return apply_custom_jvp(block, x, w)

    new_fn, activations = replace_activations(apply_model, X, W, activation="elu")
    assert [site.call_count for site in new_fn.sites.values()] == [2]
    expected = apply_model(X, W, functools.partial(apply_block, activation=jax.nn.elu))
    assert_close(new_fn(activations, X, W), expected)


@pytest.mark.parametrize(("_", "activation"), SPELLINGS[5::2])
def test_default_keeps_values_and_forward_mode_derivatives(_, activation):
    fn = functools.partial(apply_block, activation=activation)
    new_fn, activations = replace_activations(fn, jax.ShapeDtypeStruct(X.shape, X.dtype), W)
    activations = pickle.loads(pickle.dumps(activations))

    @jax.jit
    def differentiate_both(x):
        return [
            jax.jvp(lambda x, f=f: f(x, W), (x,), (x,))
            for f in (fn, functools.partial(new_fn, activations))
        ]

    jax.tree.map(assert_close, *differentiate_both(X))


def scan_layers(x, layers):
    return jax.lax.scan(lambda x, w: (jax.checkpoint(apply_block)(x, w), None), x, layers)[0]


def loop_over_layers(x, layers):
    return jax.lax.fori_loop(0, 3, lambda i, x: apply_block(x, jnp.asarray(layers)[i]), x)


@pytest.mark.parametrize("fn", [scan_layers, loop_over_layers])
def test_scan_over_layers_has_stacked_parameters(fn):
    new_fn, activations = replace_activations(fn, X, LAYERS, per_channel=True)
    (stacked,) = (activations := perturb(activations)).values()
    assert stacked.parameters["activation_coefficients"].shape == (3, 6, 131)
    expected = X
    for index, w in enumerate(LAYERS):
        expected = apply_block(expected, w, jax.tree.map(lambda p, i=index: p[i], stacked))
    assert_close(jax.jit(new_fn)(activations, X, LAYERS), expected)


def test_calls_of_a_jitted_function_with_other_weights_have_separate_sites():
    block = jax.jit(apply_block)
    new_fn, activations = replace_activations(
        lambda x, w: block(block(x, w), W), X, W, activation={"*_0": "brelu", "*": "gelu"}
    )
    expected = apply_block(apply_block(X, W, jaxacts.brelu), W, jax.nn.gelu)
    assert_close(new_fn(activations, X, W), expected)


def test_explicitly_sharded_input_keeps_its_sharding():
    with jax.set_mesh(mesh := create_mesh(AxisType.Explicit)):
        x = jax.device_put(X, NamedSharding(mesh, PartitionSpec("data")))
        new_fn, activations = replace_activations(apply_block, x, W)
        y = jax.jit(new_fn)(activations, x, W)
    assert y.sharding.spec[0] == "data"
    assert_close(y, apply_block(X, W))


def test_compiled_step_has_the_operations_of_a_manual_edit():
    new_fn, activations = replace_activations(apply_block, X, W)

    def analyze_cost(fn):
        step = jax.jit(jax.grad(lambda args: (fn(*args) ** 2).sum()))
        return step.lower((activations, X, W)).compile().cost_analysis()

    expected = analyze_cost(lambda activations, x, w: apply_block(x, w, *activations.values()))
    assert analyze_cost(new_fn) == expected


class LinenNetwork(nn.Module):
    @nn.compact
    def __call__(self, x, train=False):
        x = nn.gelu(nn.BatchNorm(not train)(nn.Dense(5)(x)))
        return nn.Dense(2)(nn.Dropout(0.5, deterministic=not train)(x))


def test_linen_model_has_the_same_parameters_in_both_modes():
    model = LinenNetwork()
    variables = model.init(jax.random.key(0), X)
    new_fn, activations = replace_activations(model.apply, variables, X)
    kwargs = {"train": True, "mutable": ["batch_stats"], "rngs": {"dropout": jax.random.key(1)}}
    actual = new_fn(activations, variables, X, **kwargs)
    jax.tree.map(assert_close, actual, model.apply(variables, X, **kwargs))


class NnxNetwork(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.linear, self.norm = nnx.Linear(6, 6, rngs=rngs), nnx.BatchNorm(6, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.linear(self.dropout(nnx.relu(self.norm(self.linear(x)))))


def test_nnx_state_is_updated_by_calls_but_not_by_rewriting():
    model, expected_model = NnxNetwork(), NnxNetwork()
    new_fn, activations = replace_activations(model, X)
    assert list(activations) == ["NnxNetwork/relu_0"]
    for _ in range(2):
        assert_close(new_fn(activations, X), expected_model(X))
    assert_close(model.norm.mean[...], expected_model.norm.mean[...])


def test_nnx_model_as_an_argument_trains_under_nnx_jit():
    model, expected_model = NnxNetwork(), NnxNetwork()
    new_fn, activations = replace_activations(NnxNetwork.__call__, model, X)
    actual = nnx.jit(nnx.grad(lambda model: new_fn(activations, model, X).sum()))(model)
    expected = nnx.jit(nnx.grad(lambda model: model(X).sum()))(expected_model)
    jax.tree.map(assert_close, actual, expected)
    assert_close(model.norm.mean[...], expected_model.norm.mean[...])


def test_channel_axis_of_an_equinox_model_under_vmap():
    model = eqx.nn.MLP(6, 2, 5, 1, key=jax.random.key(0))
    new_fn, activations = replace_activations(
        lambda m, x: jax.vmap(m)(x), model, X, activation="mrelu:like=original", per_channel=True
    )
    (activation,) = (activations := perturb(activations)).values()
    assert activation.parameters["activation_slopes"].shape == (5, 8)
    slopes = activation.parameters["activation_slopes"]
    expected = jax.vmap(lambda x: model.layers[1](jaxacts.mrelu(model.layers[0](x), slopes)))(X[:3])
    assert_close(new_fn(activations, model, X[:3]), expected)


def test_table_reports_each_sites_measured_difference(capsys):
    gelu_block = functools.partial(apply_block, activation=jax.nn.gelu)
    _, activations = rewrite.replace_activations(gelu_block, X, W, activation="prelu:like=original")
    _, row, summary = capsys.readouterr().out.splitlines()
    (activation,), x = activations.values(), np.linspace(-8, 8, 1600, dtype=np.float32)
    assert float(row.split()[4]) == pytest.approx(
        float(abs(activation(x) - jax.nn.gelu(x)).max()), rel=0.05
    )
    expected = float(abs(apply_block(X, W, activation) - gelu_block(X, W)).max())
    assert float(summary.split()[-1]) == pytest.approx(expected, rel=0.05)


def test_mismatched_activations_are_rejected():
    def repeat_block(x, count):
        return functools.reduce(apply_block, LAYERS[:count], x)

    new_fn, activations = replace_activations(repeat_block, X, 1)
    with pytest.raises(ValueError, match=r"lacks the sites \['apply_block/relu_0'\]"):
        new_fn({"other": None}, X, 1)
    with pytest.raises(ValueError, match=r"has shapes .*\(6, 131\).*expected .*\(131,\)"):
        new_fn(replace_activations(repeat_block, X, 1, per_channel=True)[1], X, 1)
    with pytest.raises(ValueError, match="did not reach apply_block/relu_1"):
        new_fn(activations, X, 2)
    with pytest.raises(ValueError, match=r"no replaceable activation.*tanh_0"):
        replace_activations(lambda x: jnp.tanh(x @ W), X)


def test_custom_activation_excludes_the_scale_of_a_dropout():
    def apply_model(x, w, scale):
        return apply_block(x, w, lambda h: h * jax.nn.sigmoid(3 * h) / scale)

    new_fn, activations = replace_activations(apply_model, X, W, 0.5)
    assert_close(new_fn(activations, X, W, 1.0), apply_model(X, W, 1.0))


def test_site_whose_function_changes_is_rejected():
    def apply_model(x, w, slope):
        return apply_block(x, w, functools.partial(jax.nn.leaky_relu, negative_slope=slope))

    new_fn, activations = replace_activations(apply_model, X, W, 0.1)
    with pytest.raises(ValueError, match="its function differs from the example's"):
        new_fn(activations, X, W, 0.5)


def test_surrogate_derivatives_are_kept():
    reverse, straight_through = (
        jax.custom_jvp(lambda x: x),
        jax.custom_jvp(lambda x: jnp.maximum(x, 0)),
    )
    reverse.defjvps(lambda tangent, y, x: -tangent)
    straight_through.defjvps(lambda tangent, y, x: tangent)

    def apply_model(x, w):
        h = apply_block(x, w)
        return apply_block(reverse(h) + 3 * h, w, straight_through)

    with pytest.warns(UserWarning, match="custom_jvp rule may differ"):
        new_fn, activations = replace_activations(apply_model, X, W)
    functions = functools.partial(new_fn, activations), apply_model
    jax.tree.map(assert_close, *(compute_value_and_gradients(f, X, W) for f in functions))


def test_scan_over_time_with_a_matrix_state_shares_its_parameters():
    def apply_linear_attention(x, w):
        def take_step(state, query):
            return state + w, jax.nn.gelu(query @ state) @ w

        return jax.lax.scan(take_step, w, (x @ w).reshape(4, 2, 6))[1]

    assert rewrite.find_activations(apply_linear_attention, X, W)[0].stack_shape == ()
    _, activations = replace_activations(apply_linear_attention, X, W, stack_scans=True)
    assert [leaf.shape for leaf in jax.tree.leaves(activations)] == [(4, 51)]


def test_channel_axis_follows_the_preceding_layer_or_is_ambiguous():
    convolution = eqx.nn.Conv2d(1, 3, 3, key=jax.random.key(0))

    def apply_model(layer, images):
        return jax.vmap(lambda image: jax.nn.relu(layer(image)).ravel())(images)

    images = jax.ShapeDtypeStruct((2, 1, 7, 7), np.float32)
    _, activations = replace_activations(apply_model, convolution, images, per_channel=True)
    assert [(a.axis, a.num_channels) for a in activations.values()] == [(-3, 3)]
    with pytest.raises(ValueError, match="may be -1 or -2"):
        replace_activations(
            lambda w, x: w @ jax.nn.gelu(w @ x), W, X.T, activation="rational:groups=3"
        )


def test_example_is_not_donated_or_mutated():
    x, counter = jnp.asarray(X), jax.new_ref(0)
    replace_activations(jax.jit(lambda x: apply_block(x, W), donate_argnums=0), x)
    assert not x.is_deleted()

    def count_calls(x):
        counter[...] += 1
        return apply_block(x, W)

    replace_activations(count_calls, x)
    assert counter[...] == 0


def test_helpers_and_export_accept_a_rewritten_function():
    new_fn, initial = replace_activations(scan_layers, X, LAYERS)
    optimizer, params = optim.train_only(optax.sgd(0.1)), (initial, LAYERS)
    gradients = jax.grad(lambda p: new_fn(p[0], X, p[1]).sum() + penalties.jumps(p[0]))(params)
    activations, layers = optax.apply_updates(
        params, optimizer.update(gradients, optimizer.init(params))[0]
    )
    np.testing.assert_array_equal(layers, LAYERS)

    (observation,) = calibration.observe(new_fn, [(X, LAYERS)], variables=activations).values()
    assert observation.inputs.count == 3 * X.size
    (ax,) = plots.learned(new_fn, [(X, LAYERS)], variables=activations).axes
    x, y = next(line for line in ax.lines if line.get_label() == "initial").get_data()
    assert_close(y, np.maximum(x, 0))
    exported = jax.export.export(jax.jit(functools.partial(new_fn, activations)))(X, LAYERS)
    assert_close(exported.call(X, LAYERS), new_fn(activations, X, LAYERS))


def test_finished_rows_of_a_mapped_while_loop_stay():
    def iterate(row, w, activation=jax.nn.relu):
        def take_step(carry):
            return carry[0] + 1, apply_block(carry[1], w, activation)

        return jax.lax.while_loop(lambda carry: carry[0] < 4 * row[0], take_step, (0.0, row))

    new_fn, activations = replace_prelu(jax.vmap(iterate, (0, None)), X, W)
    (activation,) = (activations := perturb(activations)).values()
    expected = jax.vmap(lambda row: iterate(row, W, activation))(X)
    assert len(set(expected[0].tolist())) > 1
    jax.tree.map(assert_close, new_fn(activations, X, W), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_shardings_of_an_inner_jit_are_kept(axis_type):
    rows, whole = (NamedSharding(create_mesh(axis_type), jax.P(*axes)) for axes in (["data"], []))
    fn = jax.jit(apply_block, in_shardings=(whole, None), out_shardings=rows)
    new_fn, activations = replace_prelu(fn, X, W)
    (activation,) = (activations := perturb(activations)).values()
    y = jax.jit(new_fn)(activations, X, W)
    assert y.sharding.is_equivalent_to(rows, 2)
    assert_close(y, apply_block(X, W, activation))


def test_activation_trains_inside_auto_axes():
    def apply_model(x, w, *activation):
        return jax.sharding.auto_axes(apply_block, out_sharding=jax.P("data"))(x, w, *activation)

    with jax.set_mesh(create_mesh(AxisType.Explicit)):
        x, w = jax.device_put((X, W), (jax.P("data"), jax.P()))
        new_fn, activations = replace_prelu(apply_model, x, w)
        args = perturb(activations), x, w
        actual = compute_value_and_gradients(new_fn, *args)
        expected = compute_value_and_gradients(
            lambda a, x, w: apply_model(x, w, *a.values()), *args
        )
    jax.tree.map(assert_close, actual, expected)


def test_custom_jvp_with_a_key_and_an_integer_is_entered():
    def drop_units(h, key, count, activation=jax.nn.relu):
        return activation(h) * jax.random.uniform(key, h.shape) * count.astype(h.dtype)

    function = jax.custom_jvp(lambda *args: drop_units(*args))
    function.defjvp(lambda p, t: jax.jvp(lambda h: drop_units(h, *p[1:]), p[:1], t[:1]))
    args = jax.random.key(1), jnp.array(2)
    new_fn, activations = replace_prelu(lambda x, *args: function(x @ W, *args) @ W, X, *args)
    (activation,) = (activations := perturb(activations)).values()
    assert_close(new_fn(activations, X, *args), drop_units(X @ W, *args, activation) @ W)


def test_nnx_reference_variables_are_updated_in_place():
    with nnx.var_defaults(ref=True):
        model = NnxNetwork()
    expected_model = NnxNetwork()
    new_fn, activations = replace_prelu(NnxNetwork.__call__, model, X)
    for call in (new_fn, jax.jit(new_fn)):
        assert_close(call(activations, model, X), expected_model(X))
        assert_close(model.norm.mean[...], expected_model.norm.mean[...])
    assert isinstance(model.norm.mean.get_raw_value(), jax.Ref)


@pytest.mark.parametrize("activation", [jax.nn.relu, jax.nn.squareplus])
def test_long_chains_of_operations_need_no_recursion(activation):
    def apply_chain(x):
        return functools.reduce(lambda x, _: jax.lax.neg(x), range(1100), x)

    def apply_model(x, w):
        return apply_chain(activation(apply_chain(x @ w) + x)) @ w

    x = jax.ShapeDtypeStruct(X.shape, X.dtype)
    _, activations = replace_prelu(apply_model, x, W, per_channel=True)
    assert [(a.axis, a.num_channels) for a in activations.values()] == [(-1, 6)]


def normalize_groups(x, shape):
    groups = x.reshape(shape)
    return jax.nn.standardize(groups).reshape(x.shape)


@pytest.mark.parametrize(
    "normalize",
    [
        eqx.nn.GroupNorm(2, 4),
        functools.partial(normalize_groups, shape=(2, -1)),
        jax.checkpoint(functools.partial(normalize_groups, shape=(2, 2, -1))),
    ],
)
def test_channel_axis_is_first_after_a_channels_first_group_norm(normalize):
    convolution = eqx.nn.Conv2d(1, 4, 3, key=jax.random.key(0))
    model = jax.vmap(lambda image: jax.nn.relu(normalize(convolution(image))))
    images = jax.ShapeDtypeStruct((4, 1, 6, 6), np.float32)  # Every axis has length 4.
    _, activations = replace_prelu(model, images, per_channel=True)
    assert [(a.axis, a.num_channels) for a in activations.values()] == [(-3, 4)]


def test_channel_axis_comes_from_the_layer_after_pooling_or_must_be_given():
    def apply_model(x, w, head):
        return head(jax.nn.relu((x @ w).reshape(8, 3, 2)), w)

    _, activations = replace_prelu(
        apply_model, X, W, lambda h, w: h.mean(2) @ w[:3], per_channel=True
    )
    assert [activation.axis for activation in activations.values()] == [-2]
    with pytest.raises(ValueError, match="may be -1 or -2 or -3"):
        replace_prelu(apply_model, X, W, lambda h, w: h, per_channel=True)
