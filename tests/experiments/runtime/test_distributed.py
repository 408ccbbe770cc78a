"""A job of two processes. Each has its own directory, which represents a host-local disk."""

import contextlib
import json
import signal
import types
from pathlib import Path

import jax
import numpy as np
import pytest

from jaxacts.experiments import report
from jaxacts.experiments.runtime.distributed import is_primary_process
from tests.experiments.comparison.small import compare_small_regression
from tests.experiments.runtime import subprocesses
from tests.experiments.training.small import create_arrays


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    directory = tmp_path_factory.mktemp("job")
    (directory / "file").touch()
    for host in ("host0", "host1"):
        (directory / host / "run").mkdir(parents=True)
    keys = ("x_train", "y_train", "x_test", "y_test")
    np.savez(directory / "host0/dataset.npz", **dict(zip(keys, create_arrays(), strict=True)))
    source = Path(__file__).with_name("multi_process_worker.py").read_text()
    with contextlib.ExitStack() as stack:
        _, secondary = (
            stack.enter_context(subprocesses.start_python(source, directory, **environ))
            for environ in subprocesses.create_job_environments(2)
        )
        _, stderr = secondary.communicate(timeout=subprocesses.TIMEOUT_SECONDS)
    results = [json.loads(file.read_text()) for file in sorted(directory.glob("*/results.json"))]
    assert len(results) == 2, stderr
    return types.SimpleNamespace(directory=directory, results=results, status=secondary.returncode)


def test_sigterm_terminates_process_outside_training_loop(job):
    assert job.status == -signal.SIGTERM


def test_compilation_cache_is_enabled_only_on_shared_storage(job):
    cache_directory = job.directory / "shared/xla"
    for result in job.results:
        assert result["local_cache"] is None
        assert result["unwritable_cache"] is None
        assert result["shared_cache"] == str(cache_directory)
    assert any(cache_directory.glob("jit_*"))


def test_host_local_output_directory_is_rejected_in_every_process(job):
    for result in job.results:
        assert "is not shared by all hosts: processes [1]" in result["local_output"]
    assert list(job.directory.glob("*/run/*")) == []


def test_dataset_missing_on_one_host_raises_in_every_process(job):
    assert "Process 1 failed" in job.results[0]["local_dataset"]
    assert "host1/dataset.npz" in job.results[1]["local_dataset"]


def test_comparison_stops_and_resumes_on_all_hosts(job, tmp_path, monkeypatch):
    monkeypatch.setattr(report, "publish_report", lambda *arguments: None)
    expected = compare_small_regression(tmp_path)["original"].metric
    for result in job.results:
        assert result["resumed_epochs"] == [2, 3]
        assert result["metric"] == pytest.approx(expected, rel=1e-4)
    names = sorted(path.name for path in (job.directory / "shared/study").glob("[!.]*"))
    assert names == ["by0", "runs", "study.json"]


def test_custom_loop_saves_the_first_host_result_and_any_host_failure(job):
    for result in job.results:
        assert result["loop"] == [1, "train_fn raised in process 1"]


def test_is_primary_process_needs_no_backend_in_single_process(monkeypatch):
    monkeypatch.delattr(jax, "process_index")
    assert is_primary_process()
