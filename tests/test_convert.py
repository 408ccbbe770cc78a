import collections
import copy
from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import numpy as np
import pytest
from flax import nnx

import jaxacts
import jaxacts.nnx
from jaxacts import convert, linen, optim, rewrite
from tests.reference import assert_close, normal

KEY = jax.random.key(0)
X = normal((16, 4), scale=3)


class Network(nn.Module):
    activation: Callable
    width: int = 6

    @nn.compact
    def __call__(self, x):
        x = self.activation()(nn.BatchNorm(use_running_average=True)(nn.Dense(self.width)(x)))
        return self.activation()(nn.Dense(3)(x))


def create_trained_variables(function):
    model = Network(lambda: function)
    variables = jax.tree.map(lambda p: p + 0.1, model.init(jax.random.key(7), X))
    return variables, model.apply(variables, X)


@pytest.mark.parametrize("old", [nn.relu, nn.leaky_relu])
def test_linen_rectifiers_carry_over_exactly(old):
    variables, expected = create_trained_variables(old)
    model = Network(partial(linen.MReLU, per_channel=True))
    carried, report = convert.carry_over(variables, model, X, like=old)
    np.testing.assert_array_equal(model.apply(carried, X), expected)
    assert list(map(str, report)) == [
        f"MReLU_{i}: MReLU fits like={old.__name__} with max error 0 on [-8, 8]" for i in (0, 1)
    ]


def test_report_has_nonzero_error_for_a_fit_and_zero_for_corrected():
    variables, expected = create_trained_variables(nn.gelu)
    _, report = convert.carry_over(variables, Network(partial(linen.MReLU, like=nn.gelu)), X)
    assert 0.1 < report[0].error < 0.3
    model = Network(partial(linen.Corrected, nn.gelu))
    carried, report = convert.carry_over(variables, model, X)
    assert_close(model.apply(carried, X), expected, 1e-6)
    assert str(report[0]) == "Corrected_0: Corrected fits base=gelu with max error 0 on [-8, 8]"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Network(lambda: nn.relu), r"Nothing was replaced(.|\n)*MReLU\(like=nn.relu\)"),
        (Network(linen.MReLU), "Pass like="),
        (Network(linen.MReLU, width=5), r"Dense_0/kernel has shape \(4, 6\), expected \(4, 5\)"),
        (Network(nn.PReLU), "variables have no params/PReLU_0"),
        (nn.Dense(2), "model has no"),
    ],
)
def test_carry_over_rejects_a_mismatched_model(model, message):
    with pytest.raises(ValueError, match=message):
        convert.carry_over(create_trained_variables(nn.relu)[0], model, X)


@pytest.fixture
def model():
    class Model(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.stack = nnx.Sequential(
                nnx.Linear(4, 6, rngs=rngs), nnx.relu, nnx.Linear(6, 3, rngs=rngs)
            )
            self.activation = partial(nnx.leaky_relu, negative_slope=0.2)
            self.listed = [nnx.relu, nnx.sigmoid]
            self.named = nnx.Dict({"last": jaxacts.nnx.Elementwise(nnx.relu)})

        def __call__(self, x):
            x = self.stack(self.activation(x))
            return self.listed[0](x) * self.listed[1](x) + self.named["last"](-x)

    return Model()


def test_nnx_rectifiers_are_replaced_exactly_in_attributes_and_containers(model):
    converted, report = convert.replace(model, per_channel=True, example=X)
    assert {r.name: r.error for r in report} == dict.fromkeys(
        ["stack/layers/1", "activation", "listed/0", "named/last"], 0
    )
    np.testing.assert_array_equal(converted(X), model(X))
    assert model.listed[0] is nnx.relu
    gradients = nnx.grad(lambda m: m(X).sum())(converted)
    slope_gradients = [
        g
        for g, is_activation_param in zip(
            *map(jax.tree.leaves, (gradients, optim.activation_mask(gradients))), strict=True
        )
        if is_activation_param
    ]
    assert sorted(g.shape for g in slope_gradients if g.any()) == [(3, 8), (3, 8), (4, 8), (6, 8)]


def test_nnx_corrections_are_exact_for_any_function():
    model = nnx.Sequential(nnx.silu, jax.numpy.sin)
    converted, report = convert.replace(
        model, jaxacts.nnx.Corrected, functions=[nnx.silu, jax.numpy.sin]
    )
    assert [r.error for r in report] == [0, 0]
    assert_close(converted(X), model(X), 1e-6)


def test_error_for_an_inline_activation_shows_the_required_edit():
    with pytest.raises(ValueError, match=r"self\.activation = nnx\.relu"):
        convert.replace(nnx.Sequential(lambda x: 2 * nnx.relu(x)))


def test_replace_rejects_one_attribute_with_two_channel_counts():
    class Model(nnx.Module):
        def __init__(self):
            self.activation = nnx.relu

        def __call__(self, x):
            return self.activation(self.activation(x)[:, :2])

    with pytest.raises(ValueError, match="activation is called with 4 and with 2 channels"):
        convert.replace(Model(), per_channel=True, example=X)


@pytest.mark.parametrize(
    ("layer", "error"),
    [
        (lambda: linen.Bipolar(linen.MReLU()), 8),
        (partial(linen.MReLU, like=nn.leaky_relu), 0.08),
        (partial(linen.Corrected, nn.gelu), 0.17),
    ],
)
def test_report_measures_initial_values_against_the_old_activation(layer, error):
    _, report = convert.carry_over(
        create_trained_variables(nn.relu)[0], Network(layer), X, like=nn.relu
    )
    assert report[0].error == pytest.approx(error, 0.01)


def test_scanned_stack_is_rejected_unless_converted_under_vmap():
    class Stack(nnx.Module):
        def __init__(self):
            def create_block(key):
                return nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(key)), nnx.relu)

            self.blocks = nnx.vmap(create_block)(jax.random.split(KEY, 4))  # depth = width

        def __call__(self, x):
            run = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
            return run(x, self.blocks)

    model = Stack()
    expected = model(X)
    with pytest.raises(ValueError, match=r"nnx\.vmap"):
        convert.replace(model, per_channel=True, example=X)
    layer = partial(jaxacts.nnx.MReLU, calibrated=True)
    model.blocks = nnx.vmap(lambda block: convert.replace(block, layer)[0])(model.blocks)
    assert model.blocks.layers[1].activation_breakpoints.shape == (4, 7)
    assert_close(model(X), expected, 1e-6)


def test_replace_finds_copies_and_lambdas_in_any_container():
    class Model(nnx.Module):
        def __init__(self):
            self.stack = copy.deepcopy(nnx.Sequential(nnx.relu, nnx.silu))
            self.pair = collections.namedtuple("Pair", "gate activation")(nnx.sigmoid, nnx.relu)
            self.ordered = collections.OrderedDict(last=lambda x: nnx.leaky_relu(x, 0.2))
            self.initializer = nnx.initializers.ones

        def __call__(self, x):
            return self.pair.activation(self.stack(x)) * self.pair.gate(x) + self.ordered["last"](x)

    converted, report = convert.replace(Model(), jaxacts.nnx.Corrected)
    assert {replacement.name: replacement.old for replacement in report} == {
        "stack/layers/0": "relu",
        "stack/layers/1": "silu",
        "pair/1": "relu",
        "ordered/last": "leaky_relu",
    }
    assert len(jax.tree.leaves(nnx.state(converted))) == 4
    assert_close(nnx.jit(lambda model: model(X))(converted), Model()(X), 1e-6)


def test_excluded_activations_stay_unchanged():
    model = nnx.Sequential(nnx.relu, lambda x: nnx.gelu(x))
    converted, report = convert.replace(model, exclude=["layers/1"])
    assert list(map(str, report)) == ["layers/0: relu -> MReLU, exact on [-8, 8]"]
    assert converted.layers[1] is model.layers[1]
    with pytest.raises(ValueError, match=r"among \['layers/0', 'layers/1'\], got \['layers/2'\]"):
        convert.replace(model, exclude=["layers/2"])


def test_replace_keeps_forward_mode_unless_it_is_disabled():
    model = nnx.Sequential(nnx.relu)
    _, tangent = jax.jvp(convert.replace(model)[0], (X,), (np.ones_like(X),))
    np.testing.assert_array_equal(tangent, X > 0)
    with pytest.raises(TypeError, match="forward_mode"):
        jax.jvp(convert.replace(model, forward_mode=False)[0], (X,), (X,))


@pytest.mark.parametrize(
    "options", [{"slope_init": nnx.initializers.ones}, {"like": lambda x: x + nnx.relu(x)}]
)
def test_replace_reports_the_error_of_the_initial_values_in_use(options):
    _, (replacement,) = convert.replace(nnx.Sequential(nnx.relu), jaxacts.nnx.Corrected, **options)
    assert replacement.error == pytest.approx(8)  # the correction is x


def test_replace_with_an_example_names_the_inline_calls_that_remain():
    class Mixed(nnx.Module):
        def __init__(self):
            self.linear, self.activation = nnx.Linear(4, 4, rngs=nnx.Rngs(0)), nnx.gelu

        def __call__(self, x):
            return self.linear(nnx.silu(self.linear(self.activation(self.linear(x)))))

    with pytest.warns(UserWarning, match=r"replaces them:\n  silu at .*test_convert.py:\d+$"):
        convert.replace(Mixed(), jaxacts.nnx.Corrected, example=np.ones((2, 4), np.float32))


def test_replace_finds_what_rewrite_finds_and_keeps_functions_that_mrelu_does_not_fit():
    functions = [
        lambda x: jax.numpy.square(nnx.relu(x)),
        lambda x: x * nnx.sigmoid(1.702 * x),
        nnx.tanh,
        nnx.relu,
    ]
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(*(part for f in functions for part in (nnx.Linear(4, 4, rngs=rngs), f)))
    converted, report = convert.replace(model)
    assert [(replacement.old, replacement.new) for replacement in report] == [
        *(("squared_relu", "Corrected"), ("quick_gelu", "Corrected")),
        ("relu", "MReLU"),
    ]
    sites = rewrite.find_activations(model, X)
    assert [site.function for site in sites] == [replacement.old for replacement in report]
    assert_close(converted(X), model(X), 1e-5)


def test_replace_keeps_a_floor_and_a_shifted_softplus():
    bounds = lambda x: jax.numpy.maximum(x, 1e-6), lambda x: nnx.softplus(x + 0.54)
    _, report = convert.replace(nnx.Sequential(nnx.relu, *bounds))
    assert [replacement.name for replacement in report] == ["layers/0"]


def test_spline_takes_the_old_function_as_its_base():
    model, report = convert.replace(
        nnx.Sequential(jax.nn.silu), jaxacts.nnx.Spline, calibrated=True
    )
    x = np.linspace(-8, 8, 9, dtype=np.float32)
    np.testing.assert_allclose(model(x), jax.nn.silu(x), atol=1e-6)
    assert (report[0].new, report[0].error) == ("Spline", 0)


@pytest.mark.parametrize(("input_scale", "error"), [(1, 0), (2, 8)])
def test_carry_over_adds_a_scale_and_measures_its_effect(input_scale, error):
    layer = linen.Scaled(linen.Spline(nn.relu, calibrated=True), input_scale, learn_scale=True)
    x = np.float32([-1, 3])
    variables, (replacement,) = convert.carry_over({}, layer, x, like=nn.relu)
    assert replacement.error == error
    assert layer.apply(variables, x).tolist() == [0, 3 * input_scale]
