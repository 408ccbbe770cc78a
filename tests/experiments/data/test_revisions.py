import dataclasses
import json
import types

import numpy as np
import pytest

from jaxacts.experiments.comparison.options import ComparisonConfig
from jaxacts.experiments.comparison.training_task import TrainingTask
from jaxacts.experiments.data import from_arrays, load
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.training import Experiment, RunSettings
from jaxacts.experiments.training.runs import inference
from jaxacts.experiments.training.runs.run_directory import RunMetadata
from tests.experiments.data import dataset_writers as writers
from tests.experiments.data.dataset_writers import COLOR

CAUSE = "kept only the high byte"


def scale_pixels(scale):
    return COLOR._replace(x_train=scale(COLOR.x_train), x_test=scale(COLOR.x_test))


TEN_BIT = scale_pixels(lambda x: x.astype(np.uint16) * 4)
HIGH_BYTES = scale_pixels(lambda x: x // 64)  # As earlier versions loaded TEN_BIT.


def test_resume_and_evaluate_name_the_loader_change(tmp_path, monkeypatch):
    settings = RunSettings(data=str(writers.write_npz(tmp_path, TEN_BIT)))
    saved = RunMetadata.create(settings, from_arrays(*HIGH_BYTES))
    [difference] = saved.describe_differences(RunMetadata.create(settings, settings.load_data()))
    assert CAUSE in difference
    monkeypatch.setattr(inference, "load_model", lambda _: types.SimpleNamespace(metadata=saved))
    with pytest.raises(UserError, match=CAUSE):
        inference.evaluate(tmp_path)


def test_edited_data_is_not_attributed_to_a_loader_change():
    saved = RunMetadata.create(RunSettings(), from_arrays(*TEN_BIT))
    stored_revisions = json.loads(json.dumps(dataclasses.asdict(saved)))["data_revisions"]
    saved = dataclasses.replace(saved, data_revisions=stored_revisions)
    edited = from_arrays(*TEN_BIT._replace(x_test=TEN_BIT.x_test[::-1]))
    [difference] = saved.describe_differences(RunMetadata.create(RunSettings(), edited))
    assert CAUSE not in difference


def test_study_names_the_loader_change_and_keeps_the_dataset_note():
    saved, current = (
        TrainingTask.from_builtin_model(
            Experiment(batch_size=8),
            dataclasses.replace(from_arrays(*arrays), note="Held out."),
            ComparisonConfig(),
        ).config
        for arrays in (HIGH_BYTES, TEN_BIT)
    )
    [difference] = saved.describe_differences(current)
    assert CAUSE in difference
    assert "Held out." in current.describe()


def test_each_layout_fix_records_its_revision(tmp_path):
    shards = writers.write_parquet(tmp_path, COLOR, shard_count=1)
    assert not load(shards).revisions
    next(shards.glob("train-*")).rename(shards / "train-part1.parquet")
    assert load(shards).revisions == {"skipped_files"}

    nested_names = [f"images/{name}" for name in writers.create_class_names()]
    assert load(writers.write_class_directories(tmp_path, COLOR, nested_names)).revisions == {
        "nested_classes"
    }

    assert from_arrays(*writers.create_arrays(shape=(5, 8, 8))).revisions == {"channel_axis"}
    assert not from_arrays(*writers.create_arrays(shape=(3, 8, 8))).revisions
