"""The trainer trains the model that the user wrote, or raises."""

import dataclasses
import enum
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxacts import linen
from jaxacts.experiments import data
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.training import Activation, Trainer, TrainingOptions
from jaxacts.experiments.training.adapters import LinenAdapter

X = np.random.default_rng(0).normal(1, 1, size=(32, 4)).astype(np.float32)
DATASET = data.from_arrays(X, np.arange(32) % 2, X, np.arange(32) % 2)
KEY = jax.random.key(0)


class Mode(enum.Enum):
    FIT = 0
    PREDICT = 1


@dataclasses.dataclass(frozen=True)
class Config:
    deterministic: bool = True


def apply_layers(x, train):
    x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(x)
    return nn.Dense(2)(nn.Dropout(0.5, deterministic=not train)(x))


def apply_handwritten_dropout(module, x, train):
    if train:
        x = x * jax.random.bernoulli(module.make_rng("dropout"), 0.5, x.shape)
    return nn.Dense(2)(x)


def create_model(call, **fields):
    """Returns a module whose compact ``__call__`` is ``call``, with ``fields`` as defaults."""
    namespace = {"__annotations__": dict.fromkeys(fields, object), **fields}
    return type("Model", (nn.Module,), {**namespace, "__call__": nn.compact(call)})()


def compute_outputs(adapter):
    variables = adapter.init(KEY, X)
    return adapter.apply_training(variables, X, KEY), adapter.predict(variables, X)


@functools.cache
def compute_expected_outputs():
    model = create_model(lambda self, x, train: apply_layers(x, train))
    return compute_outputs(LinenAdapter(model, {"train": True}, {"train": False}))


def assert_has_both_modes(adapter):
    (training, logits), (expected, expected_logits) = (
        compute_outputs(adapter),
        compute_expected_outputs(),
    )
    running_mean = training.state["batch_stats"]["BatchNorm_0"]["mean"]
    np.testing.assert_allclose(running_mean, X.mean(axis=0) / 2, rtol=1e-5)
    np.testing.assert_array_equal(training.outputs, expected.outputs)
    np.testing.assert_array_equal(logits, expected_logits)


INFERABLE = {
    "field": create_model(lambda self, x: apply_layers(x, self.train), train=False),
    "field set to training": create_model(lambda self, x: apply_layers(x, self.train), train=True),
    "inverted field": create_model(
        lambda self, x: apply_layers(x, not self.deterministic), deterministic=True
    ),
    "kwargs": create_model(lambda self, x, **kwargs: apply_layers(x, kwargs.get("train", False))),
    "kwargs that default to training": create_model(
        lambda self, x, **kwargs: apply_layers(x, not kwargs.get("deterministic", False))
    ),
    "argument and kwargs": create_model(
        lambda self, x, deterministic, **kwargs: apply_layers(x, kwargs.get("train", False))
    ),
    "mutability": create_model(
        lambda self, x: apply_layers(x, self.has_rng("dropout") and not self.is_initializing())
    ),
}


@pytest.mark.parametrize("name", INFERABLE)
def test_mode_is_inferred(name):
    assert_has_both_modes(Trainer(INFERABLE[name], DATASET).adapter)


# Each model, with the keywords of training and of evaluation.
NOT_INFERABLE = {
    "string": (
        create_model(lambda self, x, mode="eval": apply_layers(x, mode == "train")),
        *({"mode": "train"}, {}),
    ),
    "string that defaults to training": (
        create_model(lambda self, x, mode="train": apply_layers(x, mode == "train")),
        *({}, {"mode": "eval"}),
    ),
    "required string": (
        create_model(lambda self, x, mode: apply_layers(x, mode == "train")),
        *({"mode": "train"}, {"mode": "eval"}),
    ),
    "string under a conventional name": (
        create_model(lambda self, x, training="no": apply_layers(x, training == "yes")),
        *({"training": "yes"}, None),
    ),
    "config": (
        create_model(
            lambda self, x: apply_layers(x, not self.config.deterministic), config=Config()
        ),
        *({"config": Config(deterministic=False)}, None),
    ),
    "argument and string": (
        create_model(lambda self, x, deterministic, mode="eval": apply_layers(x, mode == "train")),
        *({"mode": "train"}, None),
    ),
    "argument and field": (
        create_model(lambda self, x, deterministic: apply_layers(x, self.train), train=False),
        *({"train": True}, None),
    ),
}


@pytest.mark.parametrize("name", NOT_INFERABLE)
def test_other_mode_is_rejected_until_it_is_stated(name):
    model, train_kwargs, eval_kwargs = NOT_INFERABLE[name]
    with pytest.raises(UserError, match="train_kwargs"):
        Trainer(model, DATASET)
    assert_has_both_modes(
        Trainer(model, DATASET, train_kwargs=train_kwargs, eval_kwargs=eval_kwargs).adapter
    )


@pytest.mark.parametrize(
    ("call", "fields", "cause"),
    [
        (lambda m, x, fit=False: apply_handwritten_dropout(m, x, fit), {}, "fit=True"),
        (
            lambda m, x: apply_handwritten_dropout(m, x, m.phase == "train"),
            {"phase": "test"},
            "phase=",
        ),
        (
            lambda m, x, mode=Mode.PREDICT: apply_handwritten_dropout(m, x, mode is Mode.FIT),
            {},
            "FIT",
        ),
        (
            lambda m, x: apply_handwritten_dropout(m, x, not m.c.deterministic),
            {"c": Config()},
            "c.deterministic=False",
        ),
        (lambda m, x: apply_handwritten_dropout(m, x, not m.infer), {"infer": True}, "infer=False"),
        (lambda m, x, mode=None: apply_handwritten_dropout(m, x, mode == "train"), {}, "mode="),
        (
            lambda m, x, **kw: apply_handwritten_dropout(m, x, kw.get("mode") == "train"),
            {},
            "mode=",
        ),
        (lambda m, x: nn.SpectralNorm(nn.Dense(2))(x, update_stats=False), {}, "always in eval"),
        (lambda m, x: apply_layers(x, False), {}, "always in evaluation mode"),
        (lambda m, x: apply_handwritten_dropout(m, x, True), {}, "random numbers in evaluation"),
    ],
)
def test_mode_of_handwritten_dropout_is_detected(call, fields, cause):
    with pytest.raises(UserError, match=f"cannot be inferred: .*{cause}"):
        Trainer(create_model(call, **fields), DATASET)


@pytest.mark.parametrize(
    "call",
    [
        lambda self, x, double=False, kind="dense", **kwargs: nn.Dense(2)(x * (1 + double)),
        lambda self, x: nn.Dense(2)(linen.MReLU()(x, deterministic=True)),
        lambda self, x: nn.Dense(2)(nn.Dropout(0.0, deterministic=True)(x)),
        lambda self, x: nn.Dense(2)(x * self.variable("constants", "c", jnp.ones, ()).value),
    ],
)
def test_model_with_one_mode_is_accepted(call):
    assert Trainer(create_model(call), DATASET).adapter.train_kwargs == {}


def test_layer_that_is_frozen_beside_a_mode_is_accepted():
    def call(self, x, train, freeze=True):
        return apply_layers(nn.BatchNorm(freeze or not train)(x), train)

    assert Trainer(create_model(call), DATASET).adapter.train_kwargs == {"train": True}


@pytest.mark.parametrize("wrap", [lambda y: (y, y.sum()), lambda y: [y], lambda y: {"logits": y}])
def test_output_that_is_not_an_array_is_rejected(wrap):
    with pytest.raises(UserError, match=r"must return one array of logits, got (tuple|list|dict)"):
        Trainer(create_model(lambda self, x: wrap(nn.Dense(2)(x))), DATASET)


@pytest.mark.parametrize(
    ("collection", "options"),
    [("losses", {}), ("aux_loss", {"reduce_fn": jnp.add, "init_fn": lambda: 0.0})],
)
def test_sown_losses_enter_the_gradient(collection, options):
    def call(self, x):
        offset = self.param("offset", nn.initializers.zeros, ())
        self.sow(collection, "pull", 0.1 * (offset - 1) ** 2, **options)
        self.sow(collection, "pull", 0.1 * (offset - 3) ** 2, **options)
        self.sow("intermediates", "ignored", offset**2)
        return nn.Dense(2)(x)

    options_ = TrainingOptions(epochs=100, learning_rate=0.2)
    state, _ = Trainer(create_model(call), DATASET, options_, devices=jax.devices()[:1]).fit()
    assert state.variables["params"]["offset"] == pytest.approx(2, abs=0.02)
    assert list(state.variables) == ["params"]


def test_sown_loss_per_example_is_rejected():
    def call(self, x):
        self.sow("losses", "norm", (x**2).sum(axis=1))
        return nn.Dense(2)(x)

    with pytest.raises(UserError, match=r"sown loss has shape \(32,\).*expected a scalar"):
        Trainer(create_model(call), DATASET)


def test_custom_activation_has_no_weight_decay_and_keeps_the_weights_paired():
    class Network(nn.Module):
        activation: object

        @nn.compact
        def __call__(self, x):
            unused = self.activation()(x) + nn.Dense(4)(x)
            return nn.Dense(2)(x + 0 * unused)

    def train(activation):
        options = TrainingOptions(epochs=2, learning_rate=0.1)
        trainer = Trainer(Network(activation.factory), DATASET, options, devices=jax.devices()[:1])
        return trainer.start().variables["params"], trainer.fit().state.variables["params"]

    initial, final = train(Activation.from_factory(functools.partial(nn.Dense, 4)))
    before, after = (p["CustomActivation_0"]["custom_activation"] for p in (initial, final))
    np.testing.assert_array_equal(after["kernel"], before["kernel"])
    assert np.all(abs(final["Dense_0"]["kernel"]) < abs(initial["Dense_0"]["kernel"]))
    relu_initial, _ = train(Activation.parse("relu"))
    np.testing.assert_array_equal(initial["Dense_1"]["kernel"], relu_initial["Dense_1"]["kernel"])
