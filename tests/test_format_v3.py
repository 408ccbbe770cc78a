"""tests/fixtures/v3 was written with JAX 0.11.2, and opens with any later JAX, Flax and jaxacts."""

import json
import shutil

import pytest

from jaxacts.experiments import report
from tests.fixtures.v3 import cases


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    monkeypatch.setattr(report, "publish_report", lambda *arguments: None)


def test_interrupted_study_resumes_inside_its_run(tmp_path):
    directory = shutil.copytree(cases.DIRECTORY / "interrupted_study", tmp_path / "study")
    epochs = []
    summary = cases.compare_regression(
        directory, on_epoch=lambda metrics, state, run: epochs.append((run.seed, metrics.epoch))
    )
    assert epochs == [(1, 2)]
    files = sorted((cases.DIRECTORY / "finished_study/runs").iterdir())
    expected = [json.loads(file.read_text())["metric"][-1] for file in files]
    assert summary["prelu"].metrics == pytest.approx(expected, rel=1e-4)


def test_custom_loop_keeps_its_result_and_retries_its_failure(tmp_path):
    directory = shutil.copytree(cases.DIRECTORY / "custom_loop", tmp_path / "study")
    summary = cases.compare_loop(directory, lambda activation, seed: {"test_loss": 2.0})
    assert [row.runs[0].metric for row in summary.rows] == [[0.5, 0.25], [2.0]]
