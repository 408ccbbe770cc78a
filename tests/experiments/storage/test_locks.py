"""Heartbeat locks run on a local directory, with the errors of gcsfs injected."""

import contextlib
import threading
import time
from unittest import mock

import pytest
from etils import epath
from gcsfs.retry import HttpError

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.storage import files, locks

HTTP_ERROR = HttpError({"code": 503, "message": "Service unavailable"})


@pytest.fixture
def lock_file(tmp_path, monkeypatch):
    path = epath.Path(tmp_path) / "lock"
    # Writes to a bucket are atomic.
    monkeypatch.setattr(type(path), "write_text", files.write_text_atomic)
    monkeypatch.setattr(locks, "is_in_bucket", lambda path: True)
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.01)
    return path


@contextlib.contextmanager
def fail_writes(path):
    with mock.patch.object(type(path), "write_text", side_effect=HTTP_ERROR) as write_text:
        yield write_text


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_held_lock_rejects_second_owner_despite_stale_listing_cache(lock_file):
    with locks.acquire_lock(lock_file):
        with (
            mock.patch.object(locks, "HEARTBEAT_SECONDS", 0.25),
            mock.patch.object(type(lock_file), "exists", return_value=False),
            mock.patch.object(type(lock_file), "read_text", side_effect=FileNotFoundError),
            pytest.raises(UserError, match="in progress"),
            locks.acquire_lock(lock_file),
        ):
            pass
        locks.check_lock_held(lock_file.parent)
    assert not lock_file.exists()


def test_stale_lock_is_acquired(lock_file):
    lock_file.write_text("stale")
    with locks.acquire_lock(lock_file):
        assert lock_file.read_text() != "stale"


def test_last_concurrent_writer_acquires_lock(lock_file):
    with (
        mock.patch.object(time, "sleep", side_effect=lambda _: lock_file.write_text("other owner")),
        pytest.raises(UserError, match="in progress"),
        locks.acquire_lock(lock_file),
    ):
        pass
    assert lock_file.read_text() == "other owner"


def test_heartbeat_continues_after_http_errors(lock_file):
    with locks.acquire_lock(lock_file):
        with fail_writes(lock_file) as write_text:
            wait_until(lambda: write_text.call_count >= 5)
            content = lock_file.read_text()
        wait_until(lambda: lock_file.read_text() != content)
        locks.check_lock_held(lock_file.parent)


def test_expired_lock_that_cannot_be_renewed_raises(lock_file):
    with locks.acquire_lock(lock_file), fail_writes(lock_file) as write_text:
        wait_until(lambda: write_text.call_count >= 5)
        with pytest.raises(UserError, match=r"could not be renewed.*Service unavailable"):
            locks.check_lock_held(lock_file.parent)
        write_text.side_effect = None


@pytest.mark.parametrize("is_deleted", [False, True])
def test_lost_lock_raises_and_is_not_modified(lock_file, is_deleted):
    # Without its heartbeat thread, the owner behaves like a suspended process.
    with mock.patch.object(threading, "Thread"), contextlib.ExitStack() as stack:
        stack.enter_context(locks.acquire_lock(lock_file))
        lock_file.write_text("other owner")
        if is_deleted:
            lock_file.unlink()
        time.sleep(4 * locks.HEARTBEAT_SECONDS)
        with pytest.raises(UserError, match="taken over or deleted"):
            locks.check_lock_held(lock_file.parent)
        with pytest.raises(UserError, match="taken over or deleted"):
            stack.close()
    assert not lock_file.exists() if is_deleted else lock_file.read_text() == "other owner"


def test_http_error_during_acquisition_names_lock_file(lock_file):
    with (
        fail_writes(lock_file),
        pytest.raises(UserError, match=r"lock could not be acquired.*503"),
        locks.acquire_lock(lock_file),
    ):
        pass


def test_only_urls_are_buckets():
    assert files.is_in_bucket(epath.Path("gs://bucket/run"))
    assert not files.is_in_bucket(epath.Path("runs/gs"))
