"""LSUV, checked with float64 NumPy forward passes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxacts
from jaxacts import catalog
from jaxacts.initializers import apply_lsuv

WIDTH = 8
KEY = jax.random.key(0)


def sample_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def init_variables(model, *args):
    """Samples the variables with NumPy, which needs no compilation."""
    rng = np.random.default_rng(1)
    return jax.tree.map(
        lambda leaf: rng.normal(0, 0.3, leaf.shape).astype(leaf.dtype),
        jax.eval_shape(model.init, KEY, *args),
    )


def init_kernel(key, shape, dtype):
    return jnp.asarray(0.3 * sample_normal(*shape, seed=2), dtype)


def create_linear():
    return nnx.Linear(WIDTH, WIDTH, kernel_init=init_kernel, rngs=nnx.Rngs(0))


def get_params(model):
    return nnx.to_pure_dict(nnx.state(model, nnx.Param))


def apply_dense(params, x):
    return x @ np.asarray(params["kernel"], np.float64) + np.asarray(params.get("bias", 0))


def apply_brelu(x):
    return np.where(np.arange(x.shape[-1]) % 2, np.minimum(x, 0), np.maximum(x, 0))


def apply_rnn(input_params, hidden_params, x, activation=apply_brelu):
    """Returns the pre-activations and the outputs for `x` of shape (batch, time, features)."""
    carry, steps = np.zeros_like(x[:, 0]), []
    for x_t in x.swapaxes(0, 1):
        steps.append(apply_dense(input_params, x_t) + apply_dense(hidden_params, carry))
        carry = activation(steps[-1])
    return np.stack(steps, 1), activation(np.stack(steps, 1))


def assert_unit_variance(y, tolerance=0.01):
    assert np.var(y) == pytest.approx(1, abs=tolerance + 1e-4)


def compute_scale(new, old):
    ratios = np.asarray(new["kernel"]) / np.asarray(old["kernel"])
    np.testing.assert_allclose(ratios, ratios.mean(), rtol=1e-5)
    return ratios.mean()


class MLP(nn.Module):
    depth: int = 3
    layer_type: type = nn.Dense

    @nn.compact
    def __call__(self, x, train=False):
        for index in range(self.depth):
            x = jaxacts.brelu(self.layer_type(WIDTH, name=str(index))(x))
            x = x * 2 if train else x
        return x


class StackedRNN(nn.Module):
    depth: int
    width: int = WIDTH
    activation: object = jaxacts.brelu

    @nn.compact
    def __call__(self, x):
        for index in range(self.depth):
            x = nn.RNN(nn.SimpleCell(self.width, self.activation, name=str(index)))(x)
        return x


@pytest.mark.parametrize(
    "layer_type", [nn.Dense, nn.jit(nn.Dense), nn.remat(nn.Dense)], ids=["plain", "jit", "remat"]
)
def test_dense_layers_have_unit_variance_over_all_batches(layer_type):
    model, x = MLP(layer_type=layer_type), sample_normal(32, WIDTH)
    variables = init_variables(model, x)
    snapshot = jax.tree.map(np.copy, variables)
    batches = iter([(x, True), (5 * x + 1, True)])
    result = apply_lsuv(model, batches, variables=variables, tolerance=1e-3)
    jax.tree.map(np.testing.assert_array_equal, variables, snapshot)
    x = np.concatenate([x, 5 * x + 1])
    for name, params in result["params"].items():
        assert_unit_variance(x := apply_dense(params, x), 1e-3)
        assert compute_scale(params, variables["params"][name]) > 0
        np.testing.assert_array_equal(params["bias"], variables["params"][name]["bias"])
        x = 2 * apply_brelu(x)


def test_144_layers_compile_no_more_than_3_layers(caplog):
    x, compilation_counts = sample_normal(32, 32), []
    for depth in (3, 144):
        params = {str(i): {"kernel": 9 * sample_normal(32, 32, seed=i)} for i in range(depth)}
        model = MLP(depth, lambda _, name: nn.Dense(32, use_bias=False, name=name))
        caplog.clear()
        with jax.log_compiles():
            result = apply_lsuv(model, [x], variables={"params": params})
        compilation_counts.append(sum("Compiling" in message for message in caplog.messages))
    assert 0 < compilation_counts[1] <= compilation_counts[0]
    for index in range(144):
        assert_unit_variance(x := apply_dense(result["params"][str(index)], x))
        x = apply_brelu(x)


@pytest.mark.parametrize("framework", ["linen", "nnx"])
def test_convolution_has_unit_variance(framework):
    x = 7 * sample_normal(4, 6, 6, 3)
    if framework == "linen":
        model = nn.Conv(4, (3, 3), padding="VALID")
        params = apply_lsuv(model, [x], variables=init_variables(model, x))["params"]
    else:
        model = nnx.Conv(3, 4, (3, 3), padding="VALID", kernel_init=init_kernel, rngs=nnx.Rngs(0))
        params = get_params(apply_lsuv(model, [x]))
    windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
    y = np.einsum("bhwcij,ijcf->bhwf", windows, params["kernel"]) + np.asarray(params["bias"])
    assert_unit_variance(y)


def test_12_layer_brelu_rnn_has_unit_variance_in_every_layer(caplog):
    width, gain = 32, catalog.gain("brelu")
    x = sample_normal(4, 20, width)

    def sample_kernel(seed):
        return {"kernel": sample_normal(width, width, seed=seed) * np.float32(gain / width**0.5)}

    bias = {"bias": np.zeros(width, np.float32)}
    old = {
        str(i): {"i": sample_kernel(i + 1) | bias, "h": sample_kernel(i + 99)} for i in range(12)
    }
    with jax.log_compiles():
        new = apply_lsuv(StackedRNN(12, width), [x], variables={"params": old})["params"]
    assert sum("Compiling jit(scan)" in message for message in caplog.messages) == 1
    before = after = x
    for name in old:
        _, before = apply_rnn(old[name]["i"], old[name]["h"], before)
        _, after = apply_rnn(new[name]["i"], new[name]["h"], after)
        assert_unit_variance(after)
        input_scale, hidden_scale = (compute_scale(new[name][k], old[name][k]) for k in "ih")
        assert input_scale == pytest.approx(hidden_scale, rel=1e-5)
    assert before.std() > 100


@pytest.mark.parametrize(
    ("activation", "reference", "measured_index"),
    [(jaxacts.brelu, apply_brelu, 1), (nnx.tanh, np.tanh, 0)],
    ids=["brelu_output", "tanh_preactivation"],
)
def test_nnx_rnn_is_copied_and_rescaled(activation, reference, measured_index):
    initializers = {"kernel_init": init_kernel, "recurrent_kernel_init": init_kernel}
    cell = nnx.SimpleCell(WIDTH, WIDTH, activation_fn=activation, rngs=nnx.Rngs(0), **initializers)
    model, x = nnx.RNN(cell), 3 * sample_normal(4, 10, WIDTH)
    snapshot = jax.tree.map(np.copy, get_params(model))
    result = apply_lsuv(model, [x])
    jax.tree.map(np.testing.assert_array_equal, get_params(model), snapshot)
    assert nnx.graphdef(result) == nnx.graphdef(model)
    params = get_params(result)["cell"]
    outputs = apply_rnn(params["dense_i"], params["dense_h"], x, reference)
    assert_unit_variance(outputs[measured_index])


def test_cells_that_differ_in_one_constant_do_not_share_an_executable():
    def create_cell(slope):
        return nn.SimpleCell(WIDTH, lambda x: jnp.maximum(x, slope * x))

    model = nn.Sequential([nn.RNN(create_cell(0.1)), nn.RNN(create_cell(0.7))])
    x = sample_normal(4, 10, WIDTH)
    params = apply_lsuv(model, [x], variables=init_variables(model, x))["params"]
    for slope, layer in zip((0.1, 0.7), params.values(), strict=True):
        cell = layer["cell"]
        _, x = apply_rnn(cell["i"], cell["h"], x, lambda z, s=slope: np.maximum(z, s * z))
        assert_unit_variance(x)


def test_equal_jitted_attributes_are_rescaled_separately():
    layer_type, x = nn.jit(nn.Dense), 3 * sample_normal(32, WIDTH)
    model = nn.Sequential([layer_type(WIDTH), layer_type(WIDTH)])
    for params in apply_lsuv(model, [x], variables=init_variables(model, x))["params"].values():
        assert_unit_variance(x := apply_dense(params, x))


def test_single_step_matches_the_iteration_of_the_bipolar_paper():
    model = nn.SimpleCell(WIDTH, jaxacts.brelu)
    carry, x = sample_normal(64, WIDTH), sample_normal(64, WIDTH, seed=3)
    variables = init_variables(model, carry, x)
    expected = jax.tree.map(np.float64, variables["params"])
    for _ in range(40):
        y = apply_brelu(apply_dense(expected["i"], x) + apply_dense(expected["h"], carry))
        for params in expected.values():
            params["kernel"] /= y.std()
    actual = apply_lsuv(model, [(carry, x)], variables=variables, tolerance=1e-4)["params"]
    for name in "ih":
        np.testing.assert_allclose(actual[name]["kernel"], expected[name]["kernel"], rtol=1e-3)


def test_cell_that_contains_cells_is_rescaled_layer_by_layer():
    class StackCell(nn.RNNCellBase):
        @nn.compact
        def __call__(self, carries, x):
            first, x = nn.SimpleCell(WIDTH, jaxacts.brelu)(carries[0], nn.Dense(WIDTH)(x))
            second, x = nn.SimpleCell(WIDTH, jaxacts.brelu)(carries[1], x)
            return (first, second), x

    model = nn.scan(
        StackCell, variable_broadcast="params", split_rngs={"params": False}, in_axes=1
    )()
    x, carries = sample_normal(4, 10, WIDTH), (np.zeros((4, WIDTH), np.float32),) * 2
    variables = init_variables(model, carries, x)
    params = apply_lsuv(model, [(carries, x)], variables=variables)["params"]
    assert_unit_variance(x := apply_dense(params["Dense_0"], x))
    for name in ("SimpleCell_0", "SimpleCell_1"):
        assert_unit_variance(x := apply_rnn(params[name]["i"], params[name]["h"], x)[1])


@pytest.mark.parametrize(("axis", "reverse"), [(0, False), (1, True)])
def test_each_layer_of_a_linen_scan_has_its_own_scale(axis, reverse):
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return MLP(2, name="mlp")(x), None

    # The length equals the width, so the kernel's shape does not identify the scanned axis.
    model = nn.scan(
        Block,
        variable_axes={"params": axis},
        split_rngs={"params": True},
        length=WIDTH,
        reverse=reverse,
    )()
    x = sample_normal(32, WIDTH)
    stacked = apply_lsuv(model, [(x, None)], variables=init_variables(model, x, None))
    for index in range(WIDTH)[:: -1 if reverse else 1]:
        for layer in stacked["params"]["mlp"].values():
            params = {name: np.take(np.asarray(a), index, axis) for name, a in layer.items()}
            assert_unit_variance(x := apply_dense(params, x))
            x = apply_brelu(x)


def test_each_layer_of_an_nnx_scan_has_its_own_scale():
    class Stack(nnx.Module):
        def __init__(self):
            self.layers = jax.tree.map(lambda a: jnp.stack([a, 5 * a, a / 9]), create_linear())

        def __call__(self, x):
            def apply_layer(x, layer):
                return jaxacts.brelu(layer(x))

            return nnx.scan(apply_layer, out_axes=nnx.Carry)(x, self.layers)

    x = sample_normal(32, WIDTH)
    for kernel in get_params(apply_lsuv(Stack(), [x]))["layers"]["kernel"]:
        assert_unit_variance(x := apply_dense({"kernel": kernel}, x))
        x = apply_brelu(x)


@pytest.mark.parametrize("shared", ["layer", "kernel"])
def test_shared_kernel_has_unit_variance_over_all_calls(shared):
    first, last, x = create_linear(), create_linear(), 3 * sample_normal(32, WIDTH)
    last.kernel = first.kernel
    model = nnx.Sequential(first, create_linear(), first if shared == "layer" else last)
    result = apply_lsuv(model, [x])
    assert result.layers[0].kernel is result.layers[2].kernel
    outputs = [x := apply_dense(get_params(layer), x) for layer in result.layers]
    assert_unit_variance(outputs[::2])
    assert_unit_variance(outputs[1])


def test_attention_projections_have_unit_variance():
    model, x = nn.MultiHeadAttention(2), 4 * sample_normal(4, 6, WIDTH)
    result = apply_lsuv(model, [x], variables=init_variables(model, x))
    params = jax.tree.map(np.asarray, result["params"])
    q, k, v = (
        np.einsum("btf,fhd->bthd", x, params[name]["kernel"]) + params[name]["bias"]
        for name in ("query", "key", "value")
    )
    weights = np.exp(np.einsum("bthd,bshd->bhts", q, k) / np.sqrt(q.shape[-1]))
    weights /= weights.sum(-1, keepdims=True)
    y = np.einsum("bhts,bshd,hdf->btf", weights, v, params["out"]["kernel"])
    for output in (q, k, v, y + params["out"]["bias"]):
        assert_unit_variance(output)


def test_dtype_metadata_and_other_variables_are_preserved():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            kernel_init = nn.with_partitioning(init_kernel, (None, "model"))
            x = nn.Dense(WIDTH, kernel_init=kernel_init, param_dtype=jnp.bfloat16, dtype=x.dtype)(x)
            x = nn.BatchNorm(use_running_average=False)(x)
            return nn.Dense(WIDTH, kernel_init=nn.initializers.zeros)(x)

    x = 5 * sample_normal(32, WIDTH)
    with jax.numpy_dtype_promotion("standard"):  # Flax promotes the bfloat16 parameters.
        old = jax.jit(Model().init)(KEY, x)
        new = apply_lsuv(Model(), [x], variables=old, mutable="batch_stats")
    assert jax.tree.structure(new) == jax.tree.structure(old)
    kernel = new["params"].pop("Dense_0")["kernel"].value
    assert kernel.dtype == jnp.bfloat16
    assert_unit_variance(apply_dense({"kernel": kernel}, x))
    del old["params"]["Dense_0"]
    jax.tree.map(np.testing.assert_array_equal, new, old)


@pytest.mark.parametrize("cell_type", [nn.LSTMCell, nn.OptimizedLSTMCell, nn.GRUCell])
def test_gated_cell_is_rejected(cell_type):
    model, x = nn.RNN(cell_type(WIDTH)), sample_normal(2, 3, WIDTH)
    with pytest.raises(ValueError, match="gated cell 'cell'"):
        apply_lsuv(model, [x], variables=init_variables(model, x))


def test_where_excludes_a_gated_cell():
    initializers = {"kernel_init": init_kernel, "recurrent_kernel_init": init_kernel}
    cell = nnx.GRUCell(WIDTH, WIDTH, rngs=nnx.Rngs(0), **initializers)
    model, x = nnx.Sequential(create_linear(), nnx.RNN(cell)), 3 * sample_normal(2, 3, WIDTH)
    with pytest.raises(ValueError, match="gated cell 'layers/1/cell'"):
        apply_lsuv(model, [x])
    linear, rnn = apply_lsuv(model, [x], where=lambda name: name != "layers/1/cell").layers
    assert_unit_variance(apply_dense(get_params(linear), x))
    jax.tree.map(np.testing.assert_array_equal, get_params(rnn.cell), get_params(cell))


def test_cell_with_a_bounded_output_is_rejected():
    model, x = nn.SimpleCell(WIDTH, nn.hard_tanh), sample_normal(32, WIDTH)
    with pytest.raises(ValueError, match="would saturate"):
        apply_lsuv(model, [(x, x)], variables=init_variables(model, x, x))


def test_weight_normalized_layer_is_rejected():
    model, x = nn.WeightNorm(nn.Dense(WIDTH)), 3 * sample_normal(32, WIDTH)
    variables = init_variables(model, x)
    variables["params"]["layer_instance/kernel/scale"] = np.ones(WIDTH, np.float32)
    with pytest.raises(ValueError, match="No kernel scale gives 'layer_instance'"):
        apply_lsuv(model, [x], variables=variables)


X = sample_normal(32, WIDTH)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"batches": X}, TypeError, "got one array"),
        ({"batches": []}, ValueError, "batches is empty"),
        ({"batches": [X * 0]}, ValueError, "No kernel scale gives '0'"),
        ({"batches": [X * np.nan]}, ValueError, "the last was nan"),
        ({"variables": None}, TypeError, "requires variables="),
        ({"model": jnp.tanh}, TypeError, "must be a Linen or NNX module"),
        ({"tolerance": 0}, ValueError, "tolerance must be"),
        ({"where": "0"}, TypeError, "where must be"),
        ({"where": lambda name: False}, ValueError, "called no dense"),
    ],
)
def test_invalid_argument_is_rejected(arguments, error, message):
    defaults = {"model": MLP(1), "batches": [X], "variables": init_variables(MLP(1), X)}
    with pytest.raises(error, match=message):
        apply_lsuv(**defaults | arguments)
