import math

import numpy as np
import pytest
from scipy import stats

from jaxacts.experiments import report
from jaxacts.experiments.comparison import compare_runs
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.studies.merging import merge_studies
from jaxacts.experiments.studies.study_directory import StudyDirectory

LOSSES = {"a": [1.0, 1.4, 0.8, 1.1], "b": [0.9, 1.28, 0.71, 0.99]}


@pytest.fixture(autouse=True)
def skip_report(monkeypatch):
    monkeypatch.setattr(report, "publish_report", lambda *arguments: None)


def yield_epochs(activation, seed):
    for epoch in 2, 1:
        yield {"epoch": epoch, "train_loss": 3.0, "val_loss": epoch * LOSSES[activation][seed]}


def run_comparison(train_fn, output_directory, **options):
    options = {"activations": ["a", "b"], "seeds": 4, "quiet": True} | options
    return compare_runs(train_fn, output_directory, **options)


@pytest.mark.parametrize("train_fn", [yield_epochs, lambda name, seed: LOSSES[name][seed]])
@pytest.mark.parametrize(("higher_is_better", "outcome"), [(None, "better"), (True, "worse")])
def test_confidence_interval_matches_scipy(tmp_path, train_fn, higher_is_better, outcome):
    row = run_comparison(train_fn, tmp_path, higher_is_better=higher_is_better)["b"]
    expected = stats.ttest_rel(LOSSES["b"], LOSSES["a"]).confidence_interval()
    assert row.interval == pytest.approx(expected)
    assert (row.metrics, row.outcome) == (LOSSES["b"], outcome)


@pytest.mark.parametrize(
    ("values", "higher_is_better"),
    [
        ({"loss": 1, "val_mae": 2}, False),
        ({"train_loss": 2, "lr": 1}, None),
        ({"test_loss": 1, "test_accuracy": 2}, True),
        ({"metric": 2, "loss": 1}, None),
    ],
)
def test_metric_is_the_evaluation_value(tmp_path, values, higher_is_better):
    summary = run_comparison(lambda *key: [values], tmp_path, higher_is_better=higher_is_better)
    assert summary["a"].metric == 2


def test_failures_are_recorded_and_only_exceptions_are_retried(tmp_path):
    def train_fn(activation, seed):
        if (activation, seed) == ("a", 1):
            raise MemoryError("out of\nmemory")
        return math.nan if (activation, seed) == ("b", 2) else 1.0

    summary = run_comparison(train_fn, tmp_path)
    first, second = (run.error for row in summary.rows for run in row.runs if run.diverged)
    assert first.startswith("MemoryError at test_custom_loop.py")
    assert first.endswith("out of memory")
    assert second == "metric is nan in epoch 1"
    summary = run_comparison(lambda activation, seed: 2.0, tmp_path)
    assert (summary["a"].metrics, summary["b"].metrics) == ([1, 2, 1, 1], [1, 1, 1])


def test_interrupted_parts_resume_and_merge(tmp_path):
    def interrupt(activation, seed):
        if seed == 1:
            raise KeyboardInterrupt
        return yield_epochs(activation, seed)

    with pytest.raises(KeyboardInterrupt):
        run_comparison(interrupt, tmp_path / "first", seeds=2)
    assert len(StudyDirectory(tmp_path / "first").read().runs) == 2
    run_comparison(yield_epochs, tmp_path / "second", seeds=3, first_seed=1)
    merge_studies([tmp_path / "first", tmp_path / "second"], tmp_path / "all")
    assert run_comparison(interrupt, tmp_path / "all")["b"].metrics == LOSSES["b"]
    for change in {"settings": {"depth": 2}}, {"higher_is_better": True}, {"metric": "other"}:
        with pytest.raises(UserError, match="holds another comparison"):
            run_comparison(interrupt, tmp_path / "all", **change)


def test_failure_before_the_metric_has_a_name_stays_readable(tmp_path):
    def train_fn(activation, seed):
        return yield_epochs(activation, seed + (activation == "a") * 9)

    summary = run_comparison(train_fn, tmp_path)
    assert (summary["a"].diverged, summary["b"].metrics) == (4, LOSSES["b"])


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (None, "must return a number.* got NoneType"),
        (np.ones(3), r"got ndarray\[3\]"),
        ([], "yielded no metrics"),
        ({"mse": 1, "mae": 2}, "Pass the key to compare as metric="),
        ({"psnr": 30}, "requires higher_is_better"),
    ],
)
def test_invalid_result_is_rejected(tmp_path, result, message):
    with pytest.raises(UserError, match=message):
        run_comparison(lambda activation, seed: result, tmp_path)
