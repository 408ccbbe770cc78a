import functools
import shutil
import signal
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxacts import linen
from jaxacts.experiments import data, report
from jaxacts.experiments.comparison import ComparisonConfig, compare, duration, job, runner
from jaxacts.experiments.comparison.training_task import TrainingTask
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.runtime.signals import Interrupted
from jaxacts.experiments.studies.study_directory import StudyDirectory
from jaxacts.experiments.training import Activation, Trainer, TrainingOptions


class ScaledTanh(nn.Module):
    """A custom layer that does not depend on jaxacts."""

    @nn.compact
    def __call__(self, x, deterministic):
        return self.param("scale", nn.initializers.ones, (3,)).mean() * jnp.tanh(x)


TRAINING_OPTIONS = {"epochs": 2, "batch_size": 16}
CUSTOM_ACTIVATIONS = {
    "scaled": ScaledTanh,
    "bare_function": jax.nn.mish,
    "custom relu": functools.partial(linen.Elementwise, jax.nn.relu),
    "sqrt": functools.partial(linen.Elementwise, jnp.sqrt),
}


class MLP(nn.Module):
    activation: Callable
    dropout_rate: float = 0.1
    bias_init: Callable = nn.initializers.normal(0.1)
    dtype: type = jnp.float32

    @nn.compact
    def __call__(self, x, train):
        x = self.activation()(nn.Dense(8, dtype=self.dtype)(x), deterministic=not train)
        self.sow("intermediates", "size", x.sum())
        return nn.Dense(2, bias_init=self.bias_init)(
            nn.Dropout(self.dropout_rate, deterministic=not train)(x)
        )


X = np.random.default_rng(0).normal(size=(240, 4))
Y = (X[:, 0] > 0).astype(int)
DATASET = data.from_arrays(X[:160], Y[:160], X[160:], Y[160:])


def run_comparison(output_directory, activations, *, model=MLP, dataset=DATASET, **options):
    options = {"seeds": 2, "learning_rates": [0.03], "quiet": True, **TRAINING_OPTIONS, **options}
    options |= {"activations": activations, "own_activations": CUSTOM_ACTIVATIONS}
    return compare(model, dataset, output_directory, **options)


@pytest.fixture(scope="module", autouse=True)
def cache_trainers_and_skip_report():
    """Reuses compiled programs across tests. The report is tested in tests/experiments/report."""
    create_trainer, trainers = TrainingTask.create_trainer, {}
    compute_fingerprint, fingerprints = job.compute_fingerprint, {}

    def get_trainer(task, activation, split):
        key = repr(activation.layer), type(task.reference.model), repr(task.config), split
        if key not in trainers:
            trainers[key] = create_trainer(task, activation, split)
        return trainers[key]

    def get_fingerprint(trainer):
        key = repr(trainer.model.activation(parent=None))
        if key not in fingerprints:
            fingerprints[key] = compute_fingerprint(trainer)
        return fingerprints[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(TrainingTask, "create_trainer", get_trainer)
        patch.setattr(job, "compute_fingerprint", get_fingerprint)
        patch.setattr(report, "publish_report", lambda *arguments: None)
        yield


@pytest.fixture(scope="module")
def initial_study(tmp_path_factory, cache_trainers_and_skip_report):
    output_directory = tmp_path_factory.mktemp("initial_study")
    summary = run_comparison(output_directory, ["relu", "sqrt", "mrelu", "custom relu"])
    return output_directory, summary


@pytest.fixture
def study_copy(initial_study, tmp_path):
    return shutil.copytree(initial_study[0], tmp_path / "copy")


@pytest.fixture
def started_runs(monkeypatch):
    """Records `(seed, learning_rate, evaluation example count)` for each started run."""
    original_start, started_runs = Trainer.start, []

    def record_start(trainer, seed, learning_rate, weight_decay):
        started_runs.append((seed, learning_rate, len(trainer.dataset.test)))
        return original_start(trainer, seed, learning_rate, weight_decay)

    monkeypatch.setattr(Trainer, "start", record_start)
    return started_runs


@pytest.mark.slow
def test_saved_run_matches_standalone_trainer(initial_study):
    model = MLP(Activation.parse("mrelu").factory)
    state, history = Trainer(model, DATASET, TrainingOptions(**TRAINING_OPTIONS)).fit(0, 0.03)
    saved_run = initial_study[1]["mrelu"].runs[0]
    assert saved_run.metric == pytest.approx([epoch.test_accuracy for epoch in history])
    assert saved_run.train_loss == pytest.approx([epoch.train_loss for epoch in history], rel=1e-3)
    assert (saved_run.weights, saved_run.activation_parameters) == (4 * 8 + 8 + 8 * 2 + 2, 8)

    (layer,) = saved_run.layers
    params = jax.device_get(state.variables["params"])
    slopes, breakpoints = params["MReLU_0"]["activation_slopes"], [-7, -3, -1, 0, 1, 3, 7]

    def reference_mrelu(x):
        return slopes[np.searchsorted(breakpoints, x, side="right")] * x

    x = np.linspace(*layer.limits, len(layer.curve))
    np.testing.assert_allclose(layer.curve, reference_mrelu(x), rtol=1e-3, atol=1e-6)
    inputs = X[:160] @ params["Dense_0"]["kernel"] + params["Dense_0"]["bias"]
    np.testing.assert_allclose(layer.initial_curve, np.maximum(x, x / 4), rtol=1e-3, atol=1e-6)
    assert layer.output_mean == pytest.approx(reference_mrelu(inputs).mean(), rel=1e-3)


def test_runs_are_paired_by_seed(initial_study):
    custom_losses, builtin_losses = (
        [run.train_loss for run in initial_study[1][name].runs] for name in ("custom relu", "relu")
    )
    assert custom_losses == builtin_losses
    assert custom_losses[0] != custom_losses[1]


def test_diverged_activation_is_recorded_and_other_runs_complete(initial_study):
    summary = initial_study[1]
    assert [run.diverged_in for run in summary["sqrt"].runs] == [1, 1]
    assert summary["mrelu"].accuracy > 0.7
    assert summary.pending == 0


def test_compare_accepts_custom_linen_layer(tmp_path):
    (saved_run,) = run_comparison(tmp_path, ["scaled"], seeds=1)["scaled"].runs
    assert (saved_run.diverged, saved_run.activation_parameters, saved_run.layers) == (False, 3, [])


def test_extending_study_trains_only_missing_runs(study_copy, started_runs):
    run_comparison(
        study_copy, ["relu", "sqrt", "mrelu"], learning_rates=np.array([0.03]), epochs=np.int64(2)
    )
    assert started_runs == []
    summary = run_comparison(study_copy, ["mrelu"], seeds=3, baseline="mrelu")
    assert started_runs == [(2, 0.03, 80)]
    assert [(row.activation, len(row.runs)) for row in summary.rows] == [
        *[("mrelu", 3), ("relu", 2), ("sqrt", 2), ("custom relu", 2)]
    ]


def test_learning_rates_are_tuned_on_validation_and_only_best_is_tested(study_copy, started_runs):
    summary = run_comparison(
        study_copy, ["relu"], learning_rates=[1e-6, 0.03], seeds=3, tuning_seeds=1
    )
    assert started_runs == [(0, 1e-6, 16), (0, 0.03, 16), (2, 0.03, 80)]
    assert summary["relu"].learning_rate == 0.03
    run_comparison(study_copy, ["relu"], learning_rates=[1e-6, 1e-5, 0.03], seeds=3, tuning_seeds=1)
    assert started_runs[3:] == [(0, 1e-5, 16)]


def test_validation_study_does_not_evaluate_test_split(tmp_path, started_runs):
    summary = run_comparison(tmp_path, ["relu"], score="validation", learning_rates=[1e-6, 0.03])
    tuning_runs, scored_runs = started_runs[:4], started_runs[4:]
    assert scored_runs == [(0, 0.03, 16), (1, 0.03, 16)]
    assert {(seed, count) for seed, _, count in tuning_runs} == {(2**31, 16), (2**31 + 1, 16)}
    assert {key.split for key in summary.study.runs} == {"validation"}
    assert summary["relu"].runs[0].layers


def test_sigint_saves_completed_runs_and_resume_matches_uninterrupted_study(
    initial_study, tmp_path, monkeypatch
):
    original_start = Trainer.start

    def interrupt_second_run(trainer, seed, learning_rate, weight_decay):
        if seed == 1:
            signal.raise_signal(signal.SIGINT)
        return original_start(trainer, seed, learning_rate, weight_decay)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "start", interrupt_second_run)
        with pytest.raises(Interrupted, match="1 run left"):
            run_comparison(tmp_path, ["relu"])
    assert len(StudyDirectory(tmp_path).read().runs) == 1
    resumed, uninterrupted = run_comparison(tmp_path, ["relu"])["relu"], initial_study[1]["relu"]
    assert [run.train_loss for run in resumed.runs] == [
        run.train_loss for run in uninterrupted.runs
    ]


def test_no_run_finishes_after_the_time_budget(tmp_path, monkeypatch, started_runs):
    class FakeClock:
        """Each run takes 100 seconds."""

        @staticmethod
        def monotonic():
            return 100.0 * len(started_runs)

    for module in (runner, duration):
        monkeypatch.setattr(module, "time", FakeClock)
    summary = run_comparison(tmp_path, ["relu"], seeds=9, minutes=6)
    assert (len(started_runs), len(summary["relu"].runs), summary.pending) == (4, 3, 6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epochs": 3}, "--epochs was 2, and is now 3"),
        ({"dataset": DATASET.subset(100)}, "examples or labels differ"),
        ({"learning_rates": []}, "relu had --learning-rates 0.03, and relu now has 0.003"),
        ({"learning_rates": [0.1, 0.3]}, "Include the saved learning rates"),
    ],
)
def test_compare_rejects_directory_with_different_config(study_copy, change, message):
    with pytest.raises(UserError, match=message):
        run_comparison(study_copy, ["relu"], **change)


@pytest.mark.parametrize(
    ("activations", "options", "message"),
    [
        (["relu", "mrleu"], {}, "Did you mean 'mrelu'"),
        (["mrelu:start=1:partition=3", "mrelu:partition=3: start=1"], {}, "is duplicated"),
        ("relu,mrelu", {}, "a list of 1 to 64 names"),
        (["relu"], {"seeds": 0}, "--seeds must be"),
        (["relu"], {"baseline": "elu"}, "not one of the activations"),
        (["relu"], {"learning_rate": 0.1}, "mutually exclusive"),
        (["relu"], {"learning_rates": [float("nan")]}, "a finite number above 0"),
        (["relu"], {"learning_rates": 0.1}, "a list of"),
        (["relu"], {"epoch": 3}, "Did you mean 'epochs'"),
        (["relu"], {"precision": "bfloat16"}, "your model's dtype"),
        (["bare_function"], {}, "Elementwise"),
        (["relu"], {"recipe": "modern"}, "flips and crops images"),
        (["relu"], {"pixels": "unit"}, "needs uint8 pixels"),
        (["relu"], {"epochs": 2.5}, "--epochs must be an integer"),
        (["relu"], {"score": "validation", "validation_fraction": 0.999}, "validation"),
        (["relu"], {"minutes": 0}, "above 0"),
        (["relu"], {"model": lambda activation: nn.Dense(2)}, "never creates a layer"),
        (["relu"], {"model": MLP(None)}, "MLP raised TypeError"),
        (["relu"], {"where": "*"}, "activations of an unedited model"),
        (["original"], {}, "needs an unedited or built-in model"),
        (["scaled:size=3"], {}, "unexpected keyword argument 'size'"),
        (["relu"], {"optimizer": optax.adam(0.1)}, "used as given"),
        (["relu"], {"optimizer": optax.adam, "weight_decays": [0]}, "needs a weight_decay"),
        (["relu"], {"weight_decay": 0, "weight_decays": [0]}, "mutually exclusive"),
    ],
)
def test_compare_rejects_invalid_arguments_before_writing(tmp_path, activations, options, message):
    with pytest.raises(UserError, match=message):
        run_comparison(tmp_path / "out", activations, **options)
    assert not (tmp_path / "out").exists()


def test_compare_rejects_incompatible_activation_before_training(tmp_path):
    class ModelWithoutMode(nn.Module):
        activation: Callable

        @nn.compact
        def __call__(self, x):
            return nn.Dense(2)(self.activation()(x))

    with pytest.raises(UserError, match=r"Cannot train with rrelu.*deterministic"):
        run_comparison(tmp_path, ["relu", "rrelu"], model=ModelWithoutMode)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("train_size", "expected"), [(None, "full"), (160, "full"), (80, "reduced")]
)
def test_dataset_subset_has_reduced_scale(train_size, expected):
    dataset = DATASET.subset(train_size).subset()
    task = TrainingTask.from_custom_model(MLP, dataset, TrainingOptions(), ComparisonConfig())
    assert task.config.scale == expected


def test_option_missing_from_saved_results_is_read_as_default(study_copy, started_runs):
    for file in study_copy.rglob("*.json"):
        text = file.read_text()
        assert '"pixels":"standard",' in text
        file.write_text(text.replace('"pixels":"standard",', ""))
    run_comparison(study_copy, ["relu"], seeds=3)
    assert [seed for seed, *_ in started_runs] == [2]
    with pytest.raises(UserError, match="--pixels was standard, and is now raw"):
        run_comparison(study_copy, ["relu"], pixels="raw")
