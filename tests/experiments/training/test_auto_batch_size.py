import json
from types import SimpleNamespace

import flax.linen as nn
import numpy as np
import pytest

from jaxacts.experiments import data, report
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.training import (
    Activation,
    Experiment,
    RunSettings,
    Trainer,
    TrainingOptions,
    auto_batch_size,
    runs,
)
from jaxacts.experiments.training.adapters import LinenAdapter
from jaxacts.experiments.training.auto_batch_size import choose_auto_options
from tests.experiments.studies.synthetic import start_study
from tests.experiments.training.small import create_small_trainer
from tests.fixtures.v1.cases import compare_custom_model

GIB = 2**30


def create_gpus(count=1, memory_bytes=60 * GIB):
    stats = memory_bytes and {"bytes_limit": memory_bytes}
    return [SimpleNamespace(platform="gpu", process_index=0, memory_stats=lambda: stats)] * count


def create_dataset(example_count, shape=(4,)):
    images = np.broadcast_to(np.uint8(0), (example_count, *shape))
    return SimpleNamespace(train=data.Split(images, np.zeros(example_count, np.int32)))


@pytest.mark.parametrize(
    ("devices", "example_count", "options", "expected"),
    [
        (None, 50_000, {}, (64, 0.003)),
        (create_gpus(), 50_000, {}, (512, 0.00849)),
        (create_gpus(memory_bytes=None), 50_000, {}, (512, 0.00849)),
        (create_gpus(3), 50_000, {}, (1536, 0.0147)),
        (create_gpus(8), 1_000_000, {}, (4096, 0.024)),
        (create_gpus(8), 50_000, {}, (2048, 0.017)),
        (create_gpus(), 5120, {}, (256, 0.006)),
        (create_gpus(), 5119, {}, (128, 0.00424)),
        (create_gpus(8), 100, {}, (64, 0.003)),
        (create_gpus(256), 100, {}, (256, 0.006)),
        (create_gpus(), 5119, {"optimizer": "sgd"}, (128, 0.2)),
        (create_gpus(), 50_000, {"optimizer": "sgd"}, (512, 0.4)),
        (create_gpus(), 50_000, {"learning_rate": 0.5}, (512, None)),
        (create_gpus(), 5120, {"model": "resnet18", "width": 0.5}, (256, 0.012)),
    ],
)
def test_auto_options_depend_on_devices_dataset_and_optimizer(
    devices, example_count, options, expected
):
    options = Experiment(batch_size="auto", **options)
    auto_options = choose_auto_options(
        options,
        LinenAdapter.from_named_arguments(nn.Dense(10)),
        create_dataset(example_count),
        devices,
    )
    assert (auto_options["batch_size"], auto_options.get("learning_rate")) == expected


def test_layer_outputs_fit_in_a_quarter_of_the_memory():
    # 4 inputs and 1,020 outputs in float32 take 4 KiB for each example.
    options, model = TrainingOptions(batch_size="auto"), nn.Dense(1020)
    for memory_bytes, expected in [(2**21, 128), (2**21 - 1, 64), (1, 1)]:
        devices = create_gpus(memory_bytes=memory_bytes)
        auto_options = choose_auto_options(
            options, LinenAdapter.from_named_arguments(model), create_dataset(50_000), devices
        )
        assert auto_options["batch_size"] == expected


@pytest.mark.parametrize(
    ("image_size", "options", "expected"),
    [(32, {}, 512), (256, {}, 64), (256, {"remat": True}, 64), (32, {"width": 16}, 256)],
)
def test_large_images_and_wide_networks_get_smaller_batches(image_size, options, expected):
    # In bfloat16, ResNet18's convolutions, normalizations and activations output 3.6 MB at 32×32.
    options = Experiment(model="resnet18", batch_size="auto", precision="bfloat16", **options)
    model = options.build_model(Activation.parse("mrelu"), 10)
    dataset = create_dataset(50_000, (image_size, image_size, 3))
    adapter = LinenAdapter.from_named_arguments(model)
    auto_options = choose_auto_options(options, adapter, dataset, create_gpus())
    assert auto_options["batch_size"] == expected


def test_batch_size_string_other_than_auto_is_rejected():
    with pytest.raises(UserError, match="must be an integer, 1 or more, or auto, got 'large'"):
        TrainingOptions(batch_size="large")


@pytest.fixture
def set_chosen_batch_size(monkeypatch):
    """Returns a function that overrides the batch size selected by `batch_size="auto"`."""
    return lambda batch_size: monkeypatch.setattr(
        auto_batch_size, "_choose_batch_size", lambda *_: batch_size
    )


def test_trainer_uses_auto_options(set_chosen_batch_size):
    set_chosen_batch_size(16)
    trainer = create_small_trainer(batch_size="auto", learning_rate=None)
    assert trainer.dispatcher.get_batch_indices(0, 1).shape == (6, 16)
    assert trainer.start().learning_rate == np.float32(0.0015)


def test_run_resumes_on_different_hardware(tmp_path, set_chosen_batch_size, monkeypatch, capsys):
    def stop_before_training(trainer, seed):
        raise InterruptedError(trainer.batch_size, trainer.options.learning_rate)

    monkeypatch.setattr(Trainer, "start", stop_before_training)
    for batch_size in (256, 64):
        set_chosen_batch_size(batch_size)
        with pytest.raises(InterruptedError) as error:
            runs.train(RunSettings(batch_size="auto", width=0.02), tmp_path)
        assert error.value.args == (256, 0.006)
        assert "Using --batch-size 256 --learning-rate 0.006\n" in capsys.readouterr().out
    settings = json.loads((tmp_path / "run.json").read_text())["settings"]
    assert (settings["batch_size"], settings["learning_rate"]) == (256, 0.006)
    with pytest.raises(UserError, match="--batch-size was 256, and is now 64"):
        runs.train(RunSettings(width=0.02), tmp_path)
    with pytest.raises(UserError, match=r"another run: --learning-rate was 0\.006"):
        runs.train(RunSettings(batch_size="auto", learning_rate=0.1, width=0.02), tmp_path)


def test_builtin_study_resumes_on_different_hardware(tmp_path, set_chosen_batch_size):
    for batch_size in (256, 64):
        set_chosen_batch_size(batch_size)
        job = start_study(tmp_path, batch_size="auto", width=0.02)
        assert [key.learning_rate for key in job.list_pending()] == [0.006]
    (command,) = job.directory.read().commands
    assert "--batch-size 256 --optimizer adamw --learning-rate 0.006 " in command


def test_auto_does_not_replace_an_explicit_stored_batch_size(tmp_path):
    start_study(tmp_path, batch_size=32)
    with pytest.raises(UserError, match="--batch-size was 32, and is now 64"):
        start_study(tmp_path, batch_size="auto")


def test_custom_study_extends_on_different_hardware(tmp_path, set_chosen_batch_size, monkeypatch):
    monkeypatch.setattr(report, "publish_report", lambda *arguments: None)
    options = {"activations": ["relu"], "batch_size": "auto", "epochs": 1}
    set_chosen_batch_size(16)
    compare_custom_model(tmp_path, **options)
    set_chosen_batch_size(64)
    study = compare_custom_model(tmp_path, learning_rates=[0.0015], seeds=2, **options).study
    assert study.setup.settings["batch_size"] == 16
    assert [(key.seed, key.learning_rate) for key in study.runs] == [(0, 0.0015), (1, 0.0015)]
