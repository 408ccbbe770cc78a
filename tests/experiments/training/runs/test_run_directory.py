import dataclasses
import json

import pytest

from jaxacts.experiments import data
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.training import RunSettings
from jaxacts.experiments.training.runs.run_directory import RunDirectory, RunMetadata
from tests.experiments.training.small import create_arrays


def create_metadata(data_seed=0, **settings):
    return RunMetadata.create(RunSettings(**settings), data.from_arrays(*create_arrays(data_seed)))


def lock_and_release(path, metadata):
    with RunDirectory(path).lock_for_run(metadata):
        pass


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def get_rejection_message(directory, metadata):
    """Returns the `UserError` message, and asserts that no file in `directory` changed."""
    files_before = read_files(directory)
    with pytest.raises(UserError) as error:
        lock_and_release(directory, metadata)
    assert read_files(directory) == files_before
    return str(error.value)


def test_metadata_has_settings_versions_hardware_and_format_version(tmp_path):
    metadata = create_metadata(width=0.5)
    lock_and_release(tmp_path / "new" / "résumé 1", metadata)
    assert RunDirectory(tmp_path / "new" / "résumé 1").read() == metadata
    saved = json.loads((tmp_path / "new" / "résumé 1" / "run.json").read_text())
    assert saved["format_version"] == 2
    assert saved["settings"]["learning_rate"] == 0.003
    assert saved["starts"][0]["hardware"]["devices"] == 8
    assert {"jax", "jaxacts"} < saved["starts"][0]["versions"].keys()


def test_different_settings_are_rejected_with_option_names(tmp_path):
    lock_and_release(tmp_path, create_metadata())
    message = get_rejection_message(tmp_path, create_metadata(batch_size=8, activation="relu"))
    assert "--batch-size was 64, and is now 8; --activation was mrelu, and is now relu." in message


def test_different_dataset_at_same_path_is_rejected(tmp_path):
    lock_and_release(tmp_path, create_metadata())
    assert "images or labels differ" in get_rejection_message(
        tmp_path, create_metadata(data_seed=1)
    )


def test_moved_dataset_and_explicit_default_resume_same_run(tmp_path):
    initial = create_metadata(data="original")
    lock_and_release(tmp_path, initial)
    resumed = dataclasses.replace(
        create_metadata(data="moved", learning_rate=0.003), starts=[{"time": "t"}]
    )
    directory = RunDirectory(tmp_path)
    with directory.lock_for_run(resumed):
        directory.add_start(resumed)
    assert directory.read().settings.data.endswith("/moved")
    assert directory.read().starts == [*initial.starts, *resumed.starts]


@pytest.mark.parametrize("name", ["notes.txt", "metrics.jsonl", "checkpoints/1/x", ".env"])
def test_directory_with_unrelated_files_is_rejected(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("user content")
    assert f"not a run's ({name.split('/')[0]})" in get_rejection_message(
        tmp_path, create_metadata()
    )


@pytest.mark.parametrize("text", ["", "[]", "3", '{"lr": 1}', '{"format": "other"}', "\xff"])
def test_run_json_with_unknown_format_is_rejected(tmp_path, text):
    (tmp_path / "run.json").write_text(text, encoding="latin-1")
    assert "not written by jaxacts" in get_rejection_message(tmp_path, create_metadata())


def test_unsupported_format_version_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text('{"format": "jaxacts run", "format_version": 3}')
    assert "format version 3" in get_rejection_message(tmp_path, create_metadata())


def test_output_path_that_is_a_file_is_rejected(tmp_path):
    (tmp_path / "out").write_text("user content")
    with pytest.raises(UserError, match="is a file"):
        lock_and_release(tmp_path / "out", create_metadata())


def test_os_metadata_and_stale_temporary_files_are_ignored(tmp_path):
    for name in (".DS_Store", ".run.lock", ".run.partial"):
        (tmp_path / name).write_text("{")
    lock_and_release(tmp_path, create_metadata())
    assert RunDirectory(tmp_path).read().settings.model == "nin"
