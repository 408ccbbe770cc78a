"""A study never returns the results of another model, and accepts the same one anywhere."""

import argparse
import dataclasses
import functools
import json

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxacts import linen
from jaxacts.experiments import data, report
from jaxacts.experiments.comparison import compare, model_fingerprint
from jaxacts.experiments.comparison.model_fingerprint import ReferenceActivation
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.storage.migrations import model_digest
from jaxacts.experiments.studies.merging import merge_studies
from jaxacts.experiments.training import Trainer
from jaxacts.experiments.training.inputs import get_abstract_batch

X = np.random.default_rng(0).normal(size=(32, 4)).astype(np.float32)
DATASET = data.from_arrays(X, np.arange(32) % 2, X, np.arange(32) % 2)


@dataclasses.dataclass(frozen=True)
class Config:
    transform: object = jnp.positive
    initializer: object = nn.initializers.normal(0.5)
    dropout: float = 0.25
    momentum: float = 0.9
    loss_weight: float = 0.1
    dtype: object = None
    share_layer: bool = False
    pass_mode: bool = True


class Network(nn.Module):
    activation: object
    config: Config = Config()

    @nn.compact
    def __call__(self, x, train):
        config, layer = self.config, self.activation()
        x = nn.Dense(4, kernel_init=config.initializer, dtype=config.dtype)(x)
        x = nn.BatchNorm(not train, momentum=config.momentum)(config.transform(x))
        x = layer(x, deterministic=not (train and config.pass_mode))
        x = (layer if config.share_layer else self.activation())(x, deterministic=not train)
        self.sow("losses", "norm", config.loss_weight * (x**2).mean())
        x = nn.Dropout(config.dropout, deterministic=not train)(x)
        return nn.Dense(2, kernel_init=nn.initializers.zeros)(x)


@functools.cache
def compute_fingerprint(**fields):
    trainer = Trainer(Network(ReferenceActivation, Config(**fields)), DATASET)
    return model_fingerprint.compute_fingerprint(trainer)


def move_to_other_versions(fingerprint):
    return dataclasses.replace(fingerprint, programs={"jax 9": "another digest"})


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"initializer": nn.initializers.normal(0.6)}, "initial parameters"),
        ({"transform": jnp.tanh}, "outputs in training"),
        ({"dropout": 0.3}, "outputs in training"),
        ({"share_layer": True}, "outputs in training"),
        ({"pass_mode": False}, "outputs in training"),
        ({"loss_weight": 0.2}, "sown losses"),
        ({"momentum": 0.99}, "state updates"),
        ({"transform": jax.lax.stop_gradient}, "gradients"),
        ({"dtype": jnp.bfloat16}, ""),
        ({"transform": functools.partial(jnp.clip, max=50.0)}, "constants (50)"),
    ],
)
def test_change_is_detected_even_across_library_versions(change, part):
    saved = move_to_other_versions(compute_fingerprint())
    assert part in saved.describe_difference(compute_fingerprint(**change))


TABLE = np.zeros(2000, np.float32)


@pytest.mark.parametrize(
    "create_transform",
    [
        lambda value: lambda x: jnp.clip(x, max=value),
        lambda value: jax.jit(lambda x: x + jnp.asarray(np.insert(TABLE, 1000, value))[:4]),
        lambda value: lambda x: jax.lax.cond(x.max() > 99, lambda: x * value, lambda: x + 0),
    ],
    ids=["scalar", "array", "branch"],
)
def test_constant_that_the_probe_batch_does_not_reach_is_detected(create_transform):
    saved, same, changed = (
        compute_fingerprint(transform=create_transform(x)) for x in (50, 50, 60)
    )
    assert saved == same
    assert saved.describe_difference(changed) in (
        "constants (50, 60)",
        "operations, dtypes or arrays",
    )


def test_names_and_unused_values_do_not_change_the_digest():
    def negate(value):
        _ = jnp.exp(value)
        return -value

    saved, renamed = (jax.jit(function) for function in (lambda x: -x, negate))
    assert compute_fingerprint(transform=saved) == compute_fingerprint(transform=renamed)


def test_host_callback_is_compared_by_its_values():
    def create_transform(scale):
        def transform(x):
            constant = jax.lax.stop_gradient(x)
            return x + jax.pure_callback(lambda x: np.sin(scale * x), constant, constant)

        return transform

    saved, changed = (compute_fingerprint(transform=create_transform(scale)) for scale in (1, 2))
    assert saved.describe_difference(changed) == "outputs in training"


def test_other_versions_are_accepted_once_and_then_compared_exactly():
    current = compute_fingerprint()
    saved = move_to_other_versions(current)
    clipped = compute_fingerprint(transform=lambda x: jnp.maximum(x, -jnp.inf))
    assert saved.describe_difference(current) is saved.describe_difference(clipped) is None
    assert saved.add_programs(current).describe_difference(clipped) is not None


class Scaled(nn.Module):
    activation: object
    config: argparse.Namespace

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(self.activation()(x * self.config.scale))


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    monkeypatch.setattr(report, "publish_report", lambda *arguments: None)


def create_model(scale):
    return lambda activation: Scaled(activation, argparse.Namespace(scale=scale))


def run_comparison(out, model=None, custom=None, **options):
    options = {"activations": ["elu"], "seeds": 1, "epochs": 1, "quiet": True} | options
    own_activations = {"elu": custom} if custom else {}
    model = model or create_model(1)
    return compare(model, DATASET, out, own_activations=own_activations, **options)


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*.json")}


def test_changed_model_or_activation_is_rejected_until_assumed_the_same(tmp_path):
    tanh, sine = (functools.partial(linen.Elementwise, fn) for fn in (jnp.tanh, jnp.sin))
    out, other = tmp_path / "out", tmp_path / "other"
    run_comparison(out, custom=tanh)
    saved = read_files(out)
    with pytest.raises(UserError, match=r"the model has changed in its outputs.*assume_same_model"):
        run_comparison(out, create_model(2), activations=["relu"])
    with pytest.raises(UserError, match="the activation elu has changed"):
        run_comparison(out, custom=sine)
    with pytest.raises(UserError, match="elu names both a catalog activation and a custom one"):
        run_comparison(out)
    run_comparison(other, custom=sine, first_seed=1, minutes=1e-9)
    with pytest.raises(UserError, match="the activation elu has changed"):
        merge_studies([out, other], out)
    assert read_files(out) == saved

    run_comparison(out, create_model(2), sine, assume_same_model=True)
    assert len(run_comparison(out, create_model(2), sine)["elu"].runs) == 1


class WithLoss(nn.Module):
    activation: object

    @nn.compact
    def __call__(self, x):
        self.sow("losses", "norm", x.mean())
        return nn.Dense(2)(self.activation()(x))


class WithModeField(nn.Module):
    activation: object
    train: bool = False

    @nn.compact
    def __call__(self, x):
        return nn.Dense(2)(nn.Dropout(0.5, deterministic=not self.train)(self.activation()(x)))


@pytest.mark.parametrize(
    ("model", "custom", "cause"),
    [
        (WithLoss, None, "The model now trains differently.*ignored its sown losses"),
        (WithModeField, None, r"did not set its mode \(train\)"),
        (create_model(1), nn.PReLU, "The activation elu now trains differently.*as weights"),
    ],
)
def test_version_1_study_whose_training_was_corrected_is_rejected(tmp_path, model, custom, cause):
    run_comparison(tmp_path, model, custom, minutes=1e-9)
    fields = json.loads((tmp_path / "study.json").read_text())
    del fields["fingerprints"], fields["setup"]["model_id"]
    fields["setup"]["settings"]["model_digest"] = model_digest.compute_model_digest(
        model(model_digest.factory), get_abstract_batch(DATASET, 1), {}
    )
    (tmp_path / "study.json").write_text(json.dumps(fields | {"format_version": 1}))
    saved = read_files(tmp_path)
    for assume_same_model in (False, True):
        with pytest.raises(UserError, match=cause):
            run_comparison(tmp_path, model, custom, assume_same_model=assume_same_model)
    assert read_files(tmp_path) == saved
