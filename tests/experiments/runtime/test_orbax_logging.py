import asyncio
import contextlib
import gc
import logging
import sys
import threading
import warnings
from pathlib import Path

import pytest

from jaxacts.experiments.runtime import orbax_logging, process
from tests.experiments.runtime.subprocesses import start_python, wait_for_exit
from tests.experiments.training import failing_checkpoints


def test_failed_checkpoint_prints_only_its_own_error(tmp_path):
    source = Path(failing_checkpoints.__file__).read_text()
    with start_python(source, tmp_path, "4") as child:
        stdout, stderr = wait_for_exit(child)
    assert stderr == ""
    assert stdout.count("could not be saved") == stdout.count("could not be read") == 4
    assert "tensorstore_spec" not in stdout


def test_errors_are_suppressed_only_during_call_and_after_failure(caplog, monkeypatch):
    gc.collect()  # Finalizers of objects from earlier tests must not run during this one.
    unraisable = []
    monkeypatch.setattr(sys, "unraisablehook", unraisable.append)
    monkeypatch.setattr(orbax_logging, "_suppression_enabled", threading.Event())
    for name in ("absl", "asyncio"):
        monkeypatch.setattr(logging.getLogger(name), "filters", [])
    orbax_logging.install_orbax_log_filter()

    class FailingFinalizer:
        def __del__(self):
            raise OSError

    def count_reports():
        caplog.clear()
        unraisable.clear()
        with contextlib.closing(asyncio.new_event_loop()) as loop:
            loop.create_future().set_exception(OSError())  # Logged on deallocation.
        FailingFinalizer()
        return caplog.text.count("never retrieved"), len(unraisable)

    assert count_reports() == (1, 1)
    with orbax_logging.suppress_orbax_task_errors():
        assert count_reports() == (0, 0)
    assert count_reports() == (1, 1)

    with pytest.raises(OSError, match="full"), orbax_logging.suppress_orbax_task_errors():
        raise OSError("full")
    assert count_reports() == (0, 0)
    with orbax_logging.suppress_orbax_task_errors():
        pass
    assert count_reports() == (0, 0)

    with warnings.catch_warnings(record=True) as recorded_warnings:
        warnings.simplefilter("always")
        orbax_logging.install_orbax_log_filter()
        asyncio.sleep(0)
        warnings.warn("overflow", RuntimeWarning, stacklevel=1)
    assert [str(warning.message) for warning in recorded_warnings] == ["overflow"]


def test_prepare_process_leaves_warnings_and_error_reports_unchanged(monkeypatch):
    def get_reporting_state():
        filters = [list(logging.getLogger(name).filters) for name in ("absl", "asyncio")]
        return sys.unraisablehook, list(warnings.filters), filters

    monkeypatch.setattr(process.jax.config, "update", lambda *_: None)
    monkeypatch.setattr(process, "initialize_distributed", lambda: None)
    monkeypatch.setattr(process, "reuse_freed_memory", lambda: None)
    expected = get_reporting_state()
    process.prepare_process()
    assert get_reporting_state() == expected
