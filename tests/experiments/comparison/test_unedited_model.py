import json
import shutil
import signal

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from scipy import special

from jaxacts.experiments import report
from jaxacts.experiments.comparison import model_fingerprint
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.runtime.signals import Interrupted
from jaxacts.experiments.studies.merging import merge_studies
from jaxacts.experiments.studies.study_directory import StudyDirectory
from jaxacts.experiments.training import Trainer, TrainingOptions, steps_per_dispatch
from jaxacts.experiments.training.dispatchers import ResidentDispatcher
from tests.experiments.comparison.small import (
    DATASET,
    OPTIMIZER,
    Regressor,
    compare_small_regression,
)

CORRECTED = "corrected:base=original"


@pytest.fixture(scope="module", autouse=True)
def skip_report():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(report, "publish_report", lambda *arguments: None)
        yield


@pytest.fixture(scope="module")
def study(tmp_path_factory, skip_report):
    directory = tmp_path_factory.mktemp("study")
    options = {"activations": [CORRECTED, "original"], "frozen_control": True, "seeds": 2}
    return directory, compare_small_regression(directory, **options)


def test_original_is_the_baseline_and_equals_the_frozen_correction(study):
    original, learned, frozen = study[1].rows
    assert (original.activation, frozen.activation) == ("original", f"{CORRECTED}:lr_scale=0")
    assert frozen.metrics == pytest.approx(original.metrics, rel=1e-4)
    assert learned.metrics != pytest.approx(original.metrics, rel=1e-2)
    assert (learned.runs[0].weights, learned.runs[0].activation_parameters) == (33, 8)
    (layer,) = learned.runs[0].layers
    x = np.linspace(*layer.limits, len(layer.curve))
    np.testing.assert_allclose(layer.initial_curve, x * special.ndtr(x), atol=2e-3)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"optimizer": optax.adam(0.01)}, "has changed in its optimizer"),
        (
            {"optimizer": optax.chain(OPTIMIZER, optax.scale_by_schedule(lambda step: step < 9))},
            "changed",
        ),
        ({"loss_fn": lambda outputs, targets: abs(outputs).mean()}, "--loss was None"),
    ],
)
def test_other_optimizer_or_loss_is_rejected(study, change, message):
    with pytest.raises(UserError, match=message):
        compare_small_regression(study[0], **change)


def test_metric_fn_is_identified_by_its_values():
    def probe_threshold(threshold):
        def metric_fn(outputs, targets):
            return np.mean((outputs[:, 0] > threshold) == (targets > 0))

        trainer = Trainer(Regressor(), DATASET, metric_fn=metric_fn, higher_is_better=True)
        return list(model_fingerprint._probe_metric(trainer, np.zeros((2, 1)))["metric_fn"])

    assert probe_threshold(0) == probe_threshold(0) != probe_threshold(-1)


def test_comparison_resumes_inside_a_run(study, tmp_path, monkeypatch):
    epochs, dispatch_steps = [], ResidentDispatcher.dispatch_steps

    def record_epoch(metrics, state, run):
        epochs.append((run.seed, metrics.epoch, int(state.step)))
        if len(epochs) == 2:
            raise RuntimeError("The logger failed.")

    def interrupt_second_step(dispatcher, state, indices, stop_step):
        if stop_step == 2:
            signal.raise_signal(signal.SIGINT)
        return dispatch_steps(dispatcher, state, indices, stop_step)

    monkeypatch.setattr(steps_per_dispatch, "MAX_DISPATCH_BOUND_VALUES", 0)
    monkeypatch.setattr(ResidentDispatcher, "dispatch_steps", interrupt_second_step)
    with pytest.raises(Interrupted):
        compare_small_regression(tmp_path, on_epoch=record_epoch)
    with pytest.raises(RuntimeError, match="The logger failed"):
        compare_small_regression(tmp_path, on_epoch=record_epoch)
    (run,) = compare_small_regression(tmp_path, on_epoch=record_epoch)["original"].runs
    assert epochs == [(0, 1, 4), (0, 2, 8), (0, 3, 12)]
    assert run.metric == pytest.approx(study[1]["original"].runs[0].metric, rel=1e-5)
    assert not (tmp_path / "checkpoints").exists()


def test_weight_decay_is_tuned_with_the_learning_rate(tmp_path):
    grid = {"learning_rates": [1e-6, 0.05], "weight_decays": [0, 15]}

    def create_optimizer(learning_rate, weight_decay):
        return optax.adamw(learning_rate, weight_decay=weight_decay)

    summary = compare_small_regression(tmp_path, optimizer=create_optimizer, **grid)
    assert (summary["original"].learning_rate, summary["original"].weight_decay) == (0.05, 0)
    runs = [run for run in summary.study.runs.values() if run.split == "validation"]
    assert len({run.metric[-1] for run in runs}) == 4


def test_calibrated_spline_keeps_its_bounds_under_weight_decay():
    options = TrainingOptions(epochs=2, batch_size=16, optimizer=optax.adamw(0.1, weight_decay=1))
    text = "spline:base=original:knots=5:calibrated=true"
    trainer = Trainer(Regressor(), DATASET, options, activation=text)
    (initial,) = jax.tree.leaves(trainer.start().variables["replaced_activation_state"])
    variables = trainer.fit().state.variables
    assert initial.tolist() != [-2, 2]
    np.testing.assert_array_equal(*jax.tree.leaves(variables["replaced_activation_state"]), initial)
    assert jax.tree.leaves(variables["params"]["replaced_activations"])[0].any()


def test_scaled_original_is_the_models_own_function():
    model = nn.Sequential([nn.Dense(4), nn.relu, nn.Dense(1)])
    trainer = Trainer(model, DATASET, activation="original:input_scale=3:learn_scale=true")
    state, x = trainer.start(), DATASET.test.images
    expected = Trainer(model, DATASET).predict(state, x)
    np.testing.assert_allclose(trainer.predict(state, x), 3 * expected, rtol=1e-5, atol=1e-6)


def test_table_of_sites_is_printed_once_and_saved(tmp_path, capsys):
    summary = compare_small_regression(
        tmp_path, activations=["original", "relu", "elu"], quiet=False, minutes=1e-9
    )
    (site,) = summary.study.sites
    assert (site.name, site.input, site.call_count) == ("Regressor/gelu_0", "float32[64,8]", 1)
    rows = [line.split() for line in capsys.readouterr().out.splitlines() if site.name in line]
    assert rows == [[site.name, site.input, "1", site.source]]


def test_study_whose_runs_had_other_sites_opens_but_is_not_extended_or_merged(study, tmp_path):
    """It imitates jaxacts 0.2.0, which stored no sites and had one for each call of a layer."""
    directory = shutil.copytree(study[0], tmp_path / "old")
    fields = json.loads((directory / "study.json").read_text())
    del fields["sites"]
    (directory / "study.json").write_text(json.dumps(fields | {"format_version": 3}))
    merge_studies([directory, study[0]], tmp_path / "same sites")
    for file in (directory / "runs").iterdir():
        run = json.loads(file.read_text())
        run["layers"] += [layer | {"name": "Regressor/gelu_1"} for layer in run["layers"]]
        file.write_text(json.dumps(run))
    assert len(StudyDirectory(directory).read().runs) == 6
    message = r"other activations are replaced \(no longer: Regressor/gelu_1; newly: none\)"
    with pytest.raises(UserError, match=message):
        compare_small_regression(directory, assume_same_model=True)
    with pytest.raises(UserError, match=message):
        merge_studies([directory, study[0]], tmp_path / "merged")
