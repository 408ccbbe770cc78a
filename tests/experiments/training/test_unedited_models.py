import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from jaxacts import linen
from jaxacts.experiments import data
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.training import Activation, Trainer, TrainingOptions
from jaxacts.experiments.training.adapters import RewrittenAdapter, create_adapter

X = np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32)
DATASET = data.from_arrays(X[:32], X[:32, :1] ** 2, X[32:], X[32:, :1] ** 2, task="regression")
OPTIONS = TrainingOptions(epochs=2, batch_size=16, learning_rate=0.05)
KEY = jax.random.key(0)


class LinenModel(nn.Module):
    create_activation: object = lambda: nn.gelu

    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train)(nn.Dense(8)(x))
        return nn.Dense(1)(nn.Dropout(0.3)(self.create_activation()(x), not train))


class AuxiliaryLoss(nnx.Variable):
    pass


class NNXModel(nnx.Module):
    def __init__(self, rngs):
        self.hidden, self.head = nnx.Linear(3, 8, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.3, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.norm(self.hidden(x)))
        self.sow(AuxiliaryLoss, "aux_loss", jnp.mean(x**2))
        return self.head(self.dropout(x))


def test_replaced_activation_trains_like_an_edited_model():
    text = "mrelu:partition=3:lr_scale=0.5"
    activation = Activation.parse(text)
    edited = Trainer(LinenModel(activation.factory), DATASET, OPTIONS, activation=activation).fit(1)
    unedited = Trainer(LinenModel(), DATASET, OPTIONS, activation=text).fit(1)
    assert unedited.history[-1].test_loss == pytest.approx(edited.history[-1].test_loss, rel=1e-4)


def test_nnx_adapter_matches_the_module_in_both_modes():
    adapter, model = create_adapter(NNXModel, X), NNXModel(nnx.Rngs(KEY))
    variables = jax.jit(adapter.init)(KEY, X)
    apply_training = jax.jit(adapter.apply_training)
    first, second = (apply_training(variables, X, jax.random.key(seed)) for seed in (1, 2))
    _, sown = nnx.capture(model, AuxiliaryLoss)(X)
    np.testing.assert_allclose(first.sown_loss, sown["aux_loss"].get_value()[0], rtol=1e-5)
    assert not np.allclose(first.outputs, second.outputs)
    model.eval()
    expected, _ = nnx.capture(model, AuxiliaryLoss)(X)
    np.testing.assert_allclose(adapter.predict(variables | first.state, X), expected, atol=1e-5)


def test_nnx_seeds_stay_paired_after_replacement():
    losses = [
        Trainer(NNXModel, DATASET, OPTIONS, activation=text).fit(1).history[-1].test_loss
        for text in ("original", "mrelu:like=original:lr_scale=0")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


class StackedNNXModel(nnx.Module):
    def __init__(self, rngs):
        create_layers = nnx.vmap(lambda rngs: NNXBlock(rngs))
        self.layers = create_layers(rngs.split(2))

    def __call__(self, x):
        return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)


class NNXBlock(nnx.Module):
    def __init__(self, rngs):
        self.linear, self.dropout = nnx.Linear(3, 3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.dropout(nnx.gelu(self.linear(x)))


def test_scanned_nnx_layers_get_separate_activations():
    base = create_adapter(StackedNNXModel, X)
    adapter = RewrittenAdapter(base, X, Activation.parse("prelu"), None)
    variables, output = adapter.trace_training(X)
    assert [x.shape for x in jax.tree.leaves(variables)] == [(2, 3), (2, 3, 3), (2, 1)]
    assert output.outputs.shape == X.shape


class ScannedModel(nn.Module):
    @nn.compact
    def __call__(self, x):
        def apply_layer(x, kernel):
            return nn.relu(x @ kernel), None

        return jax.lax.scan(apply_layer, x, self.param("kernels", nn.initializers.ones, (2, 3, 3)))[
            0
        ]


class Scale(nn.Module):
    initial: float = 1.0

    @nn.compact
    def __call__(self, x):
        return x * self.param("scale", nn.initializers.constant(self.initial), x.shape[-1:])


def test_custom_layer_gets_its_options_and_parameters_per_scanned_layer():
    activation = Activation.from_factory(Scale, "scale:initial=2.0:lr_scale=0.1")
    adapter = RewrittenAdapter(create_adapter(ScannedModel(), X), X, activation, None)
    variables = jax.jit(adapter.init)(KEY, X)
    assert [x.shape for x in jax.tree.leaves(variables)] == [(2, 3, 3), (2, 3)]
    expected = 4 * X @ np.ones((3, 3)) @ np.ones((3, 3))
    np.testing.assert_allclose(jax.jit(adapter.predict)(variables, X), expected, atol=1e-5)
    assert activation.lr_scale == 0.1


def test_rrelu_is_random_in_training_only():
    adapter = RewrittenAdapter(
        create_adapter(ScannedModel(), X), X, Activation.parse("rrelu"), None
    )
    variables, x = adapter.init(KEY, X), -np.ones((4, 3), np.float32)
    assert np.ptp(jax.jit(adapter.apply_training)(variables, x, KEY).outputs) > 0
    mean_slope = (linen.RReLU.lower + linen.RReLU.upper) / 2
    np.testing.assert_allclose(adapter.predict(variables, x), -9 * mean_slope**2, rtol=1e-6)


class UnconventionalMode(NNXBlock):
    def __call__(self, x, enable_dropout=False):
        return self.dropout(self.linear(x), deterministic=not enable_dropout)[:, 0]


class RandomInEvaluation(NNXBlock):
    def __call__(self, x):
        return self.dropout(self.linear(x), deterministic=False)[:, 0]


def test_optimizer_with_a_fixed_label_tree_is_explained():
    labels = dict.fromkeys(["Dense_0", "Dense_1", "BatchNorm_0"], "all")
    options = TrainingOptions(optimizer=optax.partition({"all": optax.sgd(0.1)}, labels))
    with pytest.raises(UserError, match="labels and masks must be functions"):
        Trainer(LinenModel(), DATASET, options, activation="prelu")


class TwoInputs(nn.Module):
    @nn.compact
    def __call__(self, first, second):
        return nn.Dense(1)(first) - second


@pytest.mark.parametrize("x", [(X, X[:, :1]), {"second": X[:, :1], "first": X}])
def test_pytree_inputs_are_unpacked_into_arguments(x):
    adapter = create_adapter(TwoInputs(), x)
    variables = jax.tree.map(np.zeros_like, adapter.init(KEY, x))
    np.testing.assert_array_equal(adapter.predict(variables, x), -X[:, :1])


@pytest.mark.parametrize(
    ("model", "activation", "message"),
    [
        (nn.Dense(1), "mrelu", "Dense has no replaceable activation"),
        (LinenModel(lambda: nn.tanh), "mrelu", r"tanh_0\. .*where='\*'"),
        (LinenModel(), "mrelu:calibrated=true", "calibrated=true is not supported"),
        (NNXModel(nnx.Rngs(0)), None, r"lambda rngs: NNXModel\(..., rngs=rngs\)"),
        (UnconventionalMode, None, "enable_dropout changes its use of state or random numbers"),
        (RandomInEvaluation, None, "draws random numbers in evaluation"),
        (lambda rngs: 3, None, "must return a callable NNX module"),
    ],
)
def test_unusable_model_is_rejected(model, activation, message):
    with pytest.raises(UserError, match=message):
        Trainer(model, DATASET, activation=activation)
