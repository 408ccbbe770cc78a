"""Files that jaxacts 0.2.0 wrote (tests/fixtures/release_0_2) still load, resume and extend."""

import functools
import json
import pickle
import shutil

import jax
import numpy as np
import pytest
from flax import nnx, traverse_util

import jaxacts
from jaxacts import catalog
from jaxacts.experiments import cli, report
from tests.fixtures.release_0_2 import cases

LAYERS = json.loads((cases.DIRECTORY / "layers.json").read_text())
EXPECTED = json.loads((cases.DIRECTORY / "expected.json").read_text())
# Other CPUs, device counts and kernels round differently.
assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4)


def load_params(case, initial_params):
    """Returns the saved parameters, after checking their paths and shapes against the layer's."""
    saved = {path: np.float32(value) for path, value in LAYERS[case]["params"].items()}
    params = traverse_util.unflatten_dict(saved, sep="/")
    assert jax.tree.map(np.shape, initial_params) == jax.tree.map(np.shape, params)
    return params


@pytest.mark.parametrize("text", cases.LAYER_TEXTS)
def test_saved_parameters_load_in_every_interface(text):
    name, options = catalog.parse(text)
    linen_layer = catalog.linen_factory(name, **options)()
    variables = jax.eval_shape(linen_layer.init, jax.random.key(0), cases.X)
    params = load_params(f"linen/{text}", variables["params"])
    assert_close(linen_layer.apply({"params": params}, cases.X), LAYERS[f"linen/{text}"]["output"])

    nnx_layer = catalog.nnx_layer(name, num_channels=cases.CHANNEL_COUNT, **options)
    nnx.update(nnx_layer, load_params(f"nnx/{text}", nnx.to_pure_dict(nnx.state(nnx_layer))))
    assert_close(nnx_layer(cases.X), LAYERS[f"nnx/{text}"]["output"])

    initial = jaxacts.create_activation(text, num_channels=cases.CHANNEL_COUNT)
    leaves = jax.tree.leaves(load_params(f"pytree/{text}", initial.parameters))
    pytree = jax.tree.unflatten(jax.tree.structure(initial), leaves)
    assert_close(pytree(cases.X), LAYERS[f"pytree/{text}"]["output"])


def test_pickled_pytrees_load():
    pytrees = pickle.loads((cases.DIRECTORY / "pytrees.pickle").read_bytes())
    assert list(pytrees) == cases.LAYER_TEXTS
    for text, pytree in pytrees.items():
        assert_close(jax.device_put(pytree)(cases.X), LAYERS[f"pytree/{text}"]["output"])


def test_interrupted_run_resumes_to_the_released_result(tmp_path, monkeypatch):
    monkeypatch.setattr(cli, "prepare_process", lambda: None)
    shutil.unpack_archive(cases.DIRECTORY / "interrupted_run.tar.xz", tmp_path, filter="data")
    directory = tmp_path / "interrupted_run"
    assert (directory / "checkpoints" / str(cases.INTERRUPTED_STEP)).is_dir()
    assert cli.run_command([*cases.TRAIN_COMMAND.split(), "--out", str(directory)]) == 0
    rows = map(json.loads, (directory / "metrics.jsonl").read_text().splitlines())
    assert_close([row["train_loss"] for row in rows], EXPECTED["interrupted_run"], rtol=1e-4)


def test_study_of_a_rewritten_model_extends(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "publish_report", lambda *arguments: None)
    directory = shutil.copytree(cases.DIRECTORY / "rewritten_study", tmp_path / "study")
    seeds = set()
    summary = cases.compare_rewritten_model(
        directory, seeds=2, on_epoch=lambda metrics, state, run: seeds.add(run.seed)
    )
    assert seeds == {1}
    for name, expected in EXPECTED["rewritten_study"].items():
        assert_close(summary[name].metrics, expected)
