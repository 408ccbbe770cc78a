import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special
from sklearn.metrics import r2_score

from jaxacts.experiments import data
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.tasks import TASKS
from jaxacts.experiments.training import Diverged, Trainer, TrainingOptions
from jaxacts.experiments.training.adapters.modes import unpack_inputs

RNG = np.random.default_rng(0)
X = RNG.normal(size=(70, 3)).astype(np.float32)
Y = X @ np.float32([1, -2, 0.5])
TOKENS = RNG.integers(7, size=(70, 6))
OPTIONS = TrainingOptions(epochs=2, batch_size=8)


def split_arrays(x, y, task):
    train, test = (jax.tree.map(lambda a, s=s: a[s], (x, y)) for s in (slice(48), slice(48, None)))
    return data.from_arrays(*train, *test, task=task)


class Bigram(nn.Module):
    vocabulary_size: int = 7

    @nn.compact
    def __call__(self, tokens):
        return nn.Dense(7)(nn.Embed(self.vocabulary_size, 4)(tokens))


def test_regression_matches_a_plain_optax_loop():
    dataset, optimizer = split_arrays(X, Y, "regression"), optax.adamw(0.05, weight_decay=0.3)
    options = TrainingOptions(epochs=2, batch_size=8, optimizer=optimizer)
    trainer = Trainer(nn.Dense(1), dataset, options)
    params = jax.device_get(trainer.start(3).variables["params"])
    optimizer_state = optimizer.init(params)

    @jax.jit
    def take_step(params, optimizer_state, x, y):
        gradients = jax.grad(lambda p: jnp.mean((x @ p["kernel"][:, 0] + p["bias"] - y) ** 2))
        updates, optimizer_state = optimizer.update(gradients(params), optimizer_state, params)
        return optax.apply_updates(params, updates), optimizer_state

    for indices in np.concatenate(
        [trainer.dispatcher.get_batch_indices(3, epoch) for epoch in (1, 2)]
    ):
        params, optimizer_state = take_step(params, optimizer_state, X[indices], Y[indices])
    params = jax.device_get(params)
    errors = np.float64(X[48:]) @ np.float64(params["kernel"])[:, 0] + params["bias"][0] - Y[48:]

    states = []
    _, history = trainer.fit(3, on_epoch=lambda metrics, state: states.append(state))
    assert history[-1].test_metric == pytest.approx(np.mean(errors**2), rel=1e-5)
    assert (history[-1].test_loss, history[-1].test_accuracy) == (history[-1].test_metric, None)
    assert [int(state.step) for state in states] == [6, 12]


def test_masked_positions_have_no_loss_and_no_gradient():
    mask = np.arange(6) < RNG.integers(1, 7, size=(70, 1))
    targets = np.roll(TOKENS, 1)
    datasets = (
        split_arrays({"tokens": TOKENS, "mask": mask}, np.where(mask, targets, 99), "sequence"),
        split_arrays(TOKENS, np.where(mask, targets, -100), "sequence"),
    )
    losses = []
    for dataset in datasets:
        trainer = Trainer(Bigram(), dataset, OPTIONS)
        state, history = trainer.fit()
        losses.append(history[-1].test_metric)
    log_probabilities = special.log_softmax(np.float64(trainer.predict(state, TOKENS[48:])), -1)
    expected = -np.take_along_axis(log_probabilities, targets[48:, :, None], -1)[mask[48:]].mean()
    assert losses == pytest.approx([expected] * 2, rel=1e-5)


MASK = TOKENS > 1


@pytest.mark.parametrize(
    "inputs",
    [
        {"attention_mask": MASK.astype(int)},
        {"mask": MASK[:, None, None]},
        {"mask": ~MASK, "loss_mask": MASK},
        (TOKENS, MASK),
    ],
)
def test_padding_mask_is_found(inputs):
    np.testing.assert_array_equal(TASKS["sequence"].get_mask(inputs, TOKENS), MASK)


def test_ambiguous_padding_mask_is_rejected():
    with pytest.raises(UserError, match="unknown which of its values marks padding"):
        TASKS["sequence"].validate_targets(np.ones(7), {"padding_mask": MASK}, TOKENS)
    with pytest.raises(UserError, match="Name it 'attention_mask' for the model"):
        unpack_inputs(MaskedModel(), {"tokens": TOKENS, "mask": MASK})


class MaskedModel(nn.Module):
    def __call__(self, tokens, attention_mask=None):
        return tokens


def test_label_smoothing_matches_optax():
    logits, labels = RNG.normal(size=(5, 7)).astype(np.float32), TOKENS[:5, 0]
    expected = optax.softmax_cross_entropy(logits, optax.smooth_labels(np.eye(7)[labels], 0.2))
    actual = TASKS["classification"].compute_loss(logits, None, labels, 0.2)
    np.testing.assert_allclose(actual, expected.mean(), rtol=1e-6)


def test_custom_metric_receives_the_whole_split():
    trainer = Trainer(
        *(nn.Dense(1), split_arrays(X, {"y": Y}, "custom"), OPTIONS),
        loss_fn=lambda outputs, targets: jnp.abs(outputs[:, 0] - targets["y"]).mean(),
        metric_fn=lambda y_true, y_pred: r2_score(y_true["y"], y_pred),
        higher_is_better=True,
    )
    state, history = trainer.fit()
    predictions = np.float64(trainer.predict(state, X[48:]))[:, 0]
    assert history[-1].test_loss == pytest.approx(np.abs(predictions - Y[48:]).mean(), rel=1e-5)
    assert history[-1].test_metric == pytest.approx(r2_score(Y[48:], predictions), rel=1e-5)

    trainer.task.metric_fn = lambda outputs, targets: np.nan
    with pytest.raises(Diverged, match="metric_fn returned nan"):
        trainer.fit()


REGRESSION = split_arrays(X, Y, "regression")
PADDED = split_arrays(TOKENS, np.where(TOKENS, TOKENS, -100), "sequence")
SEQUENCE = split_arrays(TOKENS, TOKENS, "sequence")


@pytest.mark.parametrize(
    ("model", "dataset", "keywords", "message"),
    [
        (nn.Dense(2), REGRESSION, {}, r"shape \(48, 2\), but the targets have shape \(48,\)"),
        (nn.Dense(1), REGRESSION, {"loss_fn": lambda a, b: a[:, 0] - b}, "must return a .* scalar"),
        (nn.Dense(1), REGRESSION, {"metric_fn": r2_score}, "requires higher_is_better"),
        (nn.Dense(1), REGRESSION, {"higher_is_better": True}, "contradicts the metric"),
        (nn.Dense(1), REGRESSION, {"options": TrainingOptions(label_smoothing=0.1)}, "smoothing"),
        (nn.Dense(1), split_arrays(X, Y, "custom"), {}, "requires loss_fn"),
        (nn.Dense(1), REGRESSION, {"loss_fn": lambda a, b: ((a - b) ** 2).mean()}, "broadcasts"),
        (
            Bigram(),
            PADDED,
            {"loss_fn": lambda a, b: a.mean()},
            "padding, which loss_fn would count",
        ),
        (
            Bigram(),
            split_arrays(TOKENS, TOKENS + 1, "sequence"),
            {"loss_fn": lambda a, b: a.mean()},
            "target token 7",
        ),
        (Bigram(6), SEQUENCE, {}, "input token 6 is outside the model's vocabulary"),
        (Bigram(), split_arrays(TOKENS - 1, TOKENS, "sequence"), {}, "input token -1 is outside"),
        (Bigram(), split_arrays(TOKENS, TOKENS + 1, "sequence"), {}, "target token 7 is outside"),
        (Bigram(), split_arrays(TOKENS, TOKENS - 1, "sequence"), {}, "target token -1 is outside"),
        (Bigram(), split_arrays(TOKENS, TOKENS[:, 1:], "sequence"), {}, r"shape \(48, 5, N\)"),
    ],
)
def test_mismatch_of_model_and_task_is_rejected(model, dataset, keywords, message):
    with pytest.raises(UserError, match=message):
        Trainer(model, dataset, **keywords)


@pytest.mark.parametrize(
    ("x", "y", "task", "message"),
    [
        (X, np.where(Y > 1, np.nan, Y), "regression", "y_train contains NaN"),
        (TOKENS, TOKENS / 2, "sequence", "y_train must contain integer tokens"),
        (TOKENS, TOKENS[:, 0], "sequence", r"must have shape \(examples, positions\)"),
        ({"a": X, "b": X[:60]}, Y, "regression", r"x_test\['b'\] has 12 examples"),
        (X, {"y": Y}, "regression", "y_train must be one array"),
        (X, Y, "regresion", "Did you mean 'regression'"),
    ],
)
def test_invalid_arrays_are_rejected(x, y, task, message):
    with pytest.raises(UserError, match=message):
        split_arrays(x, y, task)


def test_integer_features_stay_integers_and_keep_their_stored_fingerprint():
    integers, floats = (split_arrays(x, Y > 0, "classification") for x in (TOKENS, TOKENS * 1.0))
    assert integers.train.images.dtype == np.int32
    assert integers.fingerprint() == floats.fingerprint()
