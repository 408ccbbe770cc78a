"""Resuming after a default changes. Tests simulate a change by appending to DEFAULT_CHANGES."""

import dataclasses
import json
import shutil

import jax
import numpy as np
import pytest

from jaxacts.experiments import data
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.studies.merging import merge_studies
from jaxacts.experiments.studies.study_directory import StudyDirectory
from jaxacts.experiments.training import Activation, Experiment, RunSettings, stored_settings
from jaxacts.experiments.training.runs.run_directory import RunDirectory, RunMetadata
from tests.experiments.studies.synthetic import start_study
from tests.experiments.training.small import create_arrays
from tests.fixtures.v1 import cases

V1_STUDY_OPTIONS = {"train_size": 192, "test_size": 60, "epochs": 3, "width": 0.04}


@pytest.fixture
def change_default(monkeypatch):
    def append_change(option, previous):
        changes = [*stored_settings.DEFAULT_CHANGES, (option, previous)]
        monkeypatch.setattr(stored_settings, "DEFAULT_CHANGES", changes)

    return append_change


def start_run(output_directory, **options):
    """Creates or resumes a run directory as `runs.train` does, and returns its settings."""
    directory = RunDirectory(output_directory)
    settings = directory.apply_stored_settings(RunSettings(**options))
    metadata = RunMetadata.create(settings, data.from_arrays(*create_arrays()))
    with directory.lock_for_run(metadata):
        directory.add_start(metadata)
    return directory.read().settings


@pytest.mark.parametrize(
    ("activation", "options", "expected"),
    [("mrelu", {}, False), ("mrelu", {"remat": True}, True), ("relu", {"remat": True}, False)],
)
def test_remat_option_rematerializes_learnable_activations(activation, options, expected):
    model = Experiment(width=0.02, **options).build_model(Activation.parse(activation), 10)
    jaxpr = jax.make_jaxpr(model.init)(jax.random.key(0), np.zeros((1, 8, 8, 1), np.float32))
    assert any("remat" in equation.primitive.name for equation in jaxpr.eqns) == expected


@pytest.mark.parametrize("start_or_resume", [start_run, start_study])
def test_new_directory_rejects_a_different_remat(start_or_resume, tmp_path):
    start_or_resume(tmp_path / "on", remat=True)
    with pytest.raises(UserError, match="--remat was True, and is now False"):
        start_or_resume(tmp_path / "on")
    start_or_resume(tmp_path / "off")
    with pytest.raises(UserError, match="--remat was False, and is now True"):
        start_or_resume(tmp_path / "off", remat=True)


def test_run_resumes_with_the_previous_default(tmp_path, change_default):
    start_run(tmp_path / "default", optimizer="sgd", learning_rate=0.05)
    start_run(tmp_path / "explicit", optimizer="sgd", learning_rate=0.07)
    change_default("optimizer", "sgd")
    change_default("learning_rate", lambda settings: {"sgd": 0.05}[settings["optimizer"]])
    change_default("learning_rate", 0.07)  # These directories never had this default.
    for _ in range(2):
        settings = start_run(tmp_path / "default")
        assert (settings.optimizer, settings.learning_rate) == ("sgd", 0.05)
    with pytest.raises(UserError, match=r"--learning-rate was 0\.05, and is now 0\.2"):
        start_run(tmp_path / "default", learning_rate=0.2)
    with pytest.raises(UserError, match=r"--learning-rate was 0\.07"):
        start_run(tmp_path / "explicit")
    assert start_run(tmp_path / "new").optimizer == "adamw"


@pytest.mark.parametrize("start_or_resume", [start_run, start_study])
def test_released_resnet18_resumes_with_its_weight_decay(start_or_resume, tmp_path, monkeypatch):
    def get_weight_decay(name):
        result = start_or_resume(tmp_path / name, model="resnet18")
        options = result.task.options if start_or_resume is start_study else result
        return options.resolve_defaults().weight_decay

    with monkeypatch.context() as patch:
        patch.setattr(stored_settings, "DEFAULT_CHANGES", [])
        start_or_resume(tmp_path / "old", model="resnet18", weight_decay=0.05)
    assert (get_weight_decay("old"), get_weight_decay("new")) == (0.05, 0.25)


def test_study_resumes_with_the_previous_default(tmp_path, change_default):
    start_study(tmp_path, epochs=7, learning_rate=0.05)
    change_default("epochs", 7)
    change_default("learning_rate", 0.05)
    job = start_study(tmp_path)
    assert job.task.options.epochs == 7
    assert [key.learning_rate for key in job.list_pending()] == [0.05]
    with pytest.raises(UserError, match="--epochs was 7, and is now 8"):
        start_study(tmp_path, epochs=8)


def test_version_1_study_merges_with_a_part_without_remat(tmp_path):
    v1_directory = shutil.copytree(cases.DIRECTORY / "builtin_study", tmp_path / "old")
    assert start_study(v1_directory, **V1_STUDY_OPTIONS).task.options.remat
    new_job = start_study(tmp_path / "new", **V1_STUDY_OPTIONS)
    assert not new_job.task.options.remat
    result = next(iter(StudyDirectory(v1_directory).read().runs.values()))
    new_job.directory.write_run(new_job.task.config, dataclasses.replace(result, seed=1))
    for output_directory in (v1_directory, new_job.directory.path):
        merge_studies([v1_directory, new_job.directory.path], output_directory)
        assert len(StudyDirectory(output_directory).read().runs) == 3


def test_option_missing_from_run_is_read_as_default_of_its_version(tmp_path):
    start_run(tmp_path)
    fields = json.loads((tmp_path / "run.json").read_text())
    del fields["defaults_version"], fields["settings"]["remat"], fields["settings"]["pixels"]
    (tmp_path / "run.json").write_text(json.dumps(fields | {"format_version": 1}))
    settings = RunDirectory(tmp_path).read().settings
    assert (settings.remat, settings.pixels) == (True, "standard")
