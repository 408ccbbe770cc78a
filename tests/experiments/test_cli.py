import dataclasses
import shlex
import sys
from unittest import mock

import numpy as np
import pytest

from jaxacts.experiments import __main__, cli
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.options import format_flag
from jaxacts.experiments.training import RunSettings, Trainer, runs


@pytest.fixture(autouse=True)
def _isolate_process_state(monkeypatch, tmp_path):
    monkeypatch.setattr(cli, "prepare_process", lambda: None)
    monkeypatch.setattr(cli, "install_orbax_log_filter", lambda: None)
    monkeypatch.chdir(tmp_path)


def test_gpt_trains_on_a_text_file_and_loads(tmp_path, capsys):
    (tmp_path / "text.txt").write_text("abcd" * 100)
    options = (
        "--width 0.06 --depth 1 --context-length 4 --epochs 1 --batch-size 2 --activation relu"
    )
    command_line = f"train --model gpt --data text.txt {options} --learning-rate 0.1 --out run"
    assert cli.run_command(command_line.split()) == 0
    assert "Test cross-entropy 0.0" in capsys.readouterr().out
    logits = runs.load_model("run")(np.array([list(b"abc")]))
    assert bytes(logits.argmax(-1)[0].tolist()) == b"bcd"


def test_arguments_map_to_dataclass_fields(capsys):
    command_line = (
        "train --model resnet18 --batch-size 8 --learning-rate 1e-2 --train-size 99 --out o"
    )
    expected = RunSettings(model="resnet18", batch_size=8, learning_rate=0.01, train_size=99)
    assert cli.parse_command(command_line.split()) == cli.Train(expected, "o")
    command_line = "train --batch-size auto --remat --out o"
    assert cli.parse_command(command_line.split()) == cli.Train(
        RunSettings(batch_size="auto", remat=True), "o"
    )
    with pytest.raises(SystemExit):
        cli.parse_command(["train", "--help"])
    help_text = capsys.readouterr().out
    assert all(format_flag(field.name) in help_text for field in dataclasses.fields(RunSettings))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--model resnet", "resnet18"),
        ("--depth 3", "--depth does not apply to --model nin"),
        ("--activation relu:gated=true", "gated=true applies to --model gpt"),
        ("--model gpt --data digits", "neither a text file nor 'python'"),
        ("--recipe Modern", "modern"),
        ("--activation mrelo", "mrelu"),
        ("--activation mrelu:partitoin=3", "partition"),
        ("--activation mrelu:lr_scale=fast", "lr_scale must be a finite number"),
        ("--activation mrelu:lr_scale=-1", "lr_scale must be a finite number of 0 or more"),
        ("--epochs 0", "--epochs must be an integer from 1"),
        ("--batch-size 0", "--batch-size must be an integer, 1 or more"),
        ("--learning-rate nan", "--learning-rate must be a finite number above 0"),
        ("--weight-decay inf", "--weight-decay must be a finite number of 0 or more"),
        ("--width 0", "--width must be a finite number above 0"),
        ("--width 1000", "above 0 and at most 16, got 1000"),
        ("--seed -1", "--seed must be an integer from 0"),
        ("--train-size 5000", "from 1 to 1,437"),
        ("--data no/such/directory", "no/such/directory"),
    ],
)
def test_invalid_option_is_rejected_before_training(
    options, message, capsys, monkeypatch, tmp_path
):
    monkeypatch.delattr(Trainer, "start")
    assert cli.run_command(["train", "--out", "run", *shlex.split(options)]) == 1
    assert message in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_misspelled_choice_in_python_suggests_closest_match():
    with pytest.raises(UserError, match=r"Invalid --model 'resnet'. Did you mean 'resnet18'"):
        RunSettings(model="resnet")


def test_misspelled_flag_suggests_closest_match(capsys):
    assert cli.run_command(["train", "--out", "run", "--epoch-s", "3"]) == 1
    assert "--epochs" in capsys.readouterr().err


def test_evaluate_rejects_directory_without_run(capsys):
    assert cli.run_command(["evaluate", "missing"]) == 1
    assert "holds no run" in capsys.readouterr().err


def test_entry_point_reports_missing_train_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tyro", None)
    with pytest.raises(SystemExit, match=r"(?s)missing: tyro.*jaxacts\[train\]"):
        __main__.main()


@pytest.mark.parametrize(
    ("command_line", "expected_call_count"),
    [("report missing", 0), ("merge missing --out merged", 0), ("evaluate missing", 1)],
)
def test_only_commands_that_use_devices_initialize_the_process(command_line, expected_call_count):
    with mock.patch.object(cli, "prepare_process") as prepare_process:
        assert cli.run_command(command_line.split()) == 1
    assert prepare_process.call_count == expected_call_count
