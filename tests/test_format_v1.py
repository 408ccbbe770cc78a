"""Files that jaxacts 0.1.0 wrote (tests/fixtures/v1) still load, resume, extend and merge."""

import csv
import functools
import json
import shutil

import jax
import numpy as np
import pytest
from flax import nnx, traverse_util

import jaxacts.linen
import jaxacts.nnx
from jaxacts import convert
from jaxacts.experiments import cli, data, report
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.storage.migrations import model_digest
from jaxacts.experiments.training import runs
from tests.fixtures.v1 import cases

LAYERS = json.loads((cases.DIRECTORY / "layers.json").read_text())
EXPECTED = json.loads((cases.DIRECTORY / "expected.json").read_text())
# Other CPUs, device counts and kernels round differently.
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4)


@pytest.fixture(autouse=True)
def skip_process_setup(monkeypatch):
    monkeypatch.setattr(cli, "prepare_process", lambda: None)


@pytest.fixture
def skip_report(monkeypatch):
    monkeypatch.setattr(report, "publish_report", lambda *arguments: None)


@pytest.fixture
def copy_fixture(tmp_path):
    def copy_directory(name):
        if name.endswith("_run"):
            shutil.unpack_archive(cases.DIRECTORY / f"{name}.tar.xz", tmp_path, filter="data")
        else:
            shutil.copytree(cases.DIRECTORY / name, tmp_path / name)
        return tmp_path / name

    return copy_directory


def run_original_command(directory, *options):
    return cli.run_command(
        [*cases.COMMANDS[directory.name].split(), *options, "--out", str(directory)]
    )


def read_metrics(directory):
    return [json.loads(row) for row in (directory / "metrics.jsonl").read_text().splitlines()]


def read_results(directory):
    return {file.name: json.loads(file.read_text()) for file in (directory / "runs").iterdir()}


def load_params(case, initial_params):
    """Returns the saved parameters, after checking their paths and shapes against the layer's."""
    saved = {path: np.float32(value) for path, value in LAYERS[case]["params"].items()}
    params = convert.migrate_variables(traverse_util.unflatten_dict(saved, sep="/"))
    assert jax.tree.map(np.shape, initial_params) == jax.tree.map(np.shape, params)
    return params


def test_linen_layers_load_saved_parameters():
    for name, layer in cases.build_layers(jaxacts.linen).items():
        initialize = functools.partial(layer.init, deterministic=True)
        variables = jax.eval_shape(initialize, jax.random.key(0), cases.LAYER_INPUT)
        params = load_params(f"linen/{name}", variables.get("params", {}))
        output = layer.apply({"params": params}, cases.LAYER_INPUT, deterministic=True)
        assert_close(output, LAYERS[f"linen/{name}"]["output"], err_msg=name)


def test_nnx_layers_load_saved_parameters():
    for name, layer in cases.build_layers(jaxacts.nnx).items():
        nnx.update(layer, load_params(f"nnx/{name}", nnx.to_pure_dict(nnx.state(layer))))
        output = layer(cases.LAYER_INPUT, deterministic=True)
        assert_close(output, LAYERS[f"nnx/{name}"]["output"], err_msg=name)


def assert_run_matches_release(directory):
    expected, model = EXPECTED[directory.name], runs.load_model(directory)
    for key in ("epoch", "train_loss", "test_loss"):
        actual = [row[key] for row in read_metrics(directory)]
        assert_close(actual, [row[key] for row in expected["metrics"]])
    params = traverse_util.flatten_dict(model.variables["params"], sep="/")
    for path, slopes in expected["slopes"].items():
        assert_close(params[path], slopes)
    images = data.load("digits").subset(train_size=192, test_size=60).test.images[:4]
    assert_close(model(images), expected["logits"], atol=1e-3)


def test_finished_run_loads_and_evaluates(copy_fixture, capsys):
    directory, last_epoch = copy_fixture("finished_run"), EXPECTED["finished_run"]["metrics"][-1]
    assert run_original_command(directory) == 0
    assert "Found 3 of 3 epochs done." in capsys.readouterr().out
    assert_run_matches_release(directory)
    assert cli.run_command(["evaluate", str(directory)]) == 0
    _, _, loss, _, _, accuracy = capsys.readouterr().out.split()
    assert_close(float(loss), last_epoch["test_loss"])
    assert accuracy == f"{last_epoch['test_accuracy']:.2%}"


@pytest.mark.parametrize("name", ["interrupted_run", "interrupted_calibrated_run"])
def test_interrupted_run_resumes_to_the_released_result(name, copy_fixture, capsys):
    directory = copy_fixture(name)
    assert (directory / "checkpoints" / str(cases.INTERRUPTED_STEP)).is_dir()
    for _ in range(2):  # The second command reads the run.json that the first one rewrote.
        assert run_original_command(directory) == 0
        assert "Using --remat\n" in capsys.readouterr().out
    assert_run_matches_release(directory)


def test_interrupted_rrelu_run_resumes(copy_fixture):
    """Its later random draws are not part of the format."""
    directory = copy_fixture("interrupted_rrelu_run")
    (first_epoch,) = read_metrics(directory)
    assert run_original_command(directory) == 0
    assert read_metrics(directory)[0] == first_epoch
    assert [row["epoch"] for row in read_metrics(directory)] == [1, 2, 3]


@pytest.mark.parametrize("name", ["interrupted_run", "builtin_study"])
def test_different_option_is_rejected(name, copy_fixture, capsys):
    assert run_original_command(copy_fixture(name), "--batch-size", "32") == 1
    assert "--batch-size was 64, and is now 32." in capsys.readouterr().err


def assert_extension_matches_release(directory):
    saved, results = read_results(cases.DIRECTORY / directory.name), read_results(directory)
    extension = results.pop("mrelu-lr0.003-seed1-test.json")
    assert results == saved
    assert_close(extension["train_loss"], EXPECTED[directory.name])


def test_builtin_study_resumes_and_extends(copy_fixture, skip_report, capsys):
    directory = copy_fixture("builtin_study")
    assert run_original_command(directory) == 0
    assert "0 runs to train; 2 saved." in capsys.readouterr().out
    assert run_original_command(directory, "--activations", "mrelu", "--seeds", "2") == 0
    assert_extension_matches_release(directory)


def test_model_digest_describes_library_objects_as_the_release_did():
    x = jax.ShapeDtypeStruct((1, 8, 8, 1), np.float32)
    actual = {
        name: model_digest.compute_model_digest(cases.WithField(model_digest.factory, value), x, {})
        for name, value in cases.build_library_objects().items()
    }
    assert actual == json.loads((cases.DIRECTORY / "model_digests.json").read_text())


def test_custom_study_checks_its_digest_once_and_extends(copy_fixture, skip_report):
    directory, renamed = copy_fixture("custom_study"), functools.partial(cases.MLP, name="x")
    with pytest.raises(UserError, match="the model's code, fields or shapes have changed"):
        cases.compare_custom_model(directory, model=renamed)
    cases.compare_custom_model(directory, activations=["mrelu"], seeds=2)
    cases.compare_custom_model(directory, model=renamed)  # It computes the same.
    assert_extension_matches_release(directory)


def test_custom_study_merges_with_a_new_part_once_verified(
    copy_fixture, tmp_path, monkeypatch, capsys
):
    directory, new_part, merged = copy_fixture("custom_study"), tmp_path / "new", tmp_path / "all"
    with monkeypatch.context() as patch:
        patch.setattr(report, "publish_report", lambda *arguments: None)
        cases.compare_custom_model(new_part, activations=["mrelu"], first_seed=1)
        assert cli.run_command(["merge", str(directory), str(new_part), "--out", str(merged)]) == 1
        assert "repeat its compare call" in capsys.readouterr().err
        cases.compare_custom_model(directory)
    assert cli.run_command(["merge", str(directory), str(new_part), "--out", str(merged)]) == 0
    rows = csv.DictReader((merged / "results.csv").read_text().splitlines())
    actual = {(row["activation"], row["seed"]): float(row["test_accuracy"]) for row in rows}
    results = (read_results(directory) | read_results(new_part)).values()
    assert actual == {
        (run["activation"], str(run["seed"])): (run.get("accuracy") or run["metric"])[-1]
        for run in results
    }
    assert len(actual) == 3


def test_builtin_study_merges_into_a_new_directory(copy_fixture, skip_report, tmp_path, capsys):
    directory, merged = copy_fixture("builtin_study"), tmp_path / "merged" / "builtin_study"
    assert cli.run_command(["merge", str(directory), "--out", str(merged)]) == 0
    assert run_original_command(merged) == 0
    assert "0 runs to train; 2 saved." in capsys.readouterr().out
