import csv
import shlex

import numpy as np
import pytest
from etils import epath
from rich.console import Console

from jaxacts.experiments import cli, data
from jaxacts.experiments.comparison.job import Job
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.paper import page, presets, reproduce
from jaxacts.experiments.studies.study_directory import StudyDirectory
from jaxacts.experiments.training import Activation
from tests.experiments.studies import synthetic


def run_reproduce(directory, *arguments):
    path_arguments = ["--data", str(directory), "--out", str(directory / "out")]
    cli.parse_command(["reproduce", *arguments, "--scale", "smoke", *path_arguments])()


@pytest.fixture
def data_directory(tmp_path):
    """Contains the digits dataset under the names cifar10 and cifar100."""
    digits = data.load("digits")
    for name in ("cifar10", "cifar100"):
        (tmp_path / name).mkdir()
        np.savez(
            tmp_path / name / "dataset.npz",
            x_train=digits.train.images,
            y_train=digits.train.labels,
            x_test=digits.test.images,
            y_test=digits.test.labels,
        )
    return tmp_path


def test_preset_activations_are_valid():
    for name in {name for preset in presets.PRESETS.values() for name in preset.activations}:
        assert Activation.parse(name).gain > 0


def test_published_margins_match_paper():
    margins = [round(row["mrelu"] - row["relu"], 2) for row in presets.PUBLISHED.values()]
    assert margins == [1.69, 4.06, 0.37, 1.32]


@pytest.mark.slow
def test_reproduce_trains_and_renders_figures_1_and_2(data_directory, capsys):
    run_reproduce(data_directory, "figure1", "figure2")
    study = StudyDirectory(data_directory / "out/features").read()
    relu, mrelu = (run.extras for run in sorted(study.runs.values(), key=lambda run: run.key)[::-1])
    np.testing.assert_array_equal(relu["activation_map"], np.maximum(relu["feature_map"], 0))
    assert relu["limits"][0] == 0 < relu["zero_share"]
    assert mrelu["limits"][0] < 0
    for extras in (relu, mrelu):
        assert sum(extras["shares"]) + extras["zero_share"] == pytest.approx(1, abs=0.01)
    assert study.setup.scale == "smoke"
    assert cli.parse_command(shlex.split(study.commands[0])[1:]).experiment.width == 1 / 32
    for file in ("figure1.svg", "figure2.svg", "features/report.html"):
        assert "Smoke scale" in (data_directory / "out" / file).read_text("utf-8")
    assert max(file.stat().st_size for file in data_directory.glob("out/features/runs/*")) < 30_000

    capsys.readouterr()
    run_reproduce(data_directory, "figure1", "--estimate")
    assert capsys.readouterr().out == "Nothing is left to train.\n"


def test_headline_scale_prints_its_estimate_before_a_time_budget(
    data_directory, monkeypatch, capsys
):
    planned = []

    def record_job(job, console, deadline):
        planned.append((job.task.options, list(job.activations), len(job.list_pending())))
        raise InterruptedError

    monkeypatch.setattr(reproduce, "measure_run_seconds", lambda trainer: (20.0, 40.0))
    monkeypatch.setattr(Job, "run", record_job)
    paths = ["--data", str(data_directory), "--out", str(data_directory / "out")]
    with pytest.raises(InterruptedError):
        cli.parse_command(["reproduce", "--scale", "headline", "--minutes", "25", *paths])()
    ((options, activations, run_count),) = planned
    assert (options.width, activations, run_count) == (1, ["relu", "mrelu", "mrelu:lr_scale=0"], 15)
    # Two networks, each with 15 runs and 3 compilations.
    assert "In total, about 22 min." in capsys.readouterr().out


def test_tables_separate_measured_and_published_accuracies(tmp_path):
    accuracies = {"relu": [0.5, 0.6], "mrelu": [0.7, None], "brelu": [0.4, 0.5]}
    synthetic.save_study(synthetic.create_study(accuracies), tmp_path / "nin-cifar10")
    synthetic.save_study(synthetic.create_study({"mrelu:start=2.0": [0.5]}), tmp_path / "starts")
    page.publish_page(epath.Path(tmp_path), ["table3", "figure3", "figure4"], "reduced", Console())
    published, measured = csv.DictReader((tmp_path / "table3.csv").read_text().splitlines())
    columns = ("relu", "elu", "mrelu", "brelu")
    assert [published[name] for name in columns] == ["86.27", "86.76", "87.96", ""]
    assert [measured[name] for name in columns] == ["55.0", "", "diverged", "45.0"]
    assert measured["scale"].startswith("Reduced scale")
    assert "This is not the paper&#39;s experiment" in (tmp_path / "paper.html").read_text("utf-8")
    assert sorted(file.stem for file in tmp_path.glob("*.svg")) == ["figure3", "figure4", "figure6"]


def test_reproduce_rejects_invalid_arguments_before_training(data_directory):
    with pytest.raises(UserError, match="Unknown item 'table5'"):
        run_reproduce(data_directory, "table5")
    (data_directory / "out").mkdir()
    (user_file := data_directory / "out/paper.html").write_text("draft")
    with pytest.raises(UserError, match=r"not a reproduction's \(paper.html\)"):
        run_reproduce(data_directory, "figure4")
    assert user_file.read_text() == "draft"
    user_file.rename(data_directory / "out/reproduction.json")
    synthetic.save_study(
        synthetic.create_study({"relu": [0.5]}), data_directory / "out/nin-cifar100"
    )
    with pytest.raises(UserError, match="holds another comparison"):
        run_reproduce(data_directory, "table3")
    assert not (data_directory / "out/nin-cifar10").exists()


@pytest.mark.slow
def test_smoke_scale_writes_all_tables_and_figures(data_directory, capsys):
    run_reproduce(data_directory, "figure6", "--estimate")
    assert "starts: 8 runs" in capsys.readouterr().out
    run_reproduce(data_directory)
    item_names = {
        file.stem for file in (data_directory / "out").iterdir() if file.suffix in (".svg", ".csv")
    }
    assert item_names == presets.ITEMS.keys()
