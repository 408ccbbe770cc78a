"""Exclusive locks on output directories. The lock of a killed process needs no manual cleanup."""

import contextlib
import os
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
import fsspec
from etils import epath

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.storage.files import is_in_bucket

HEARTBEAT_SECONDS = 5.0

# Another process treats a lock file as stale if it is unchanged for this many heartbeat intervals.
_STALE_INTERVAL_COUNT = 4
# The heartbeat locks that this process holds, by directory.
_leases: dict[str, "_Lease"] = {}


def acquire_lock(path: epath.Path) -> contextlib.AbstractContextManager[None]:
    """Holds the lock file ``path``. Raises ``UserError`` if a running process holds it.

    A lock in a bucket can be lost, so call ``check_lock_held`` before each write.
    """
    return _acquire_heartbeat_lock(path) if is_in_bucket(path) else _acquire_file_lock(path)


def check_lock_held(directory: epath.Path) -> None:
    """Raises ``UserError`` if this process locked ``directory`` and may no longer hold the lock."""
    if lease := _leases.get(os.fspath(directory)):
        lease.check_held()


def _make_locked_error(path: epath.Path) -> UserError:
    return UserError(f"A run is in progress in {path.parent}. Stop it, or choose another --out.")


@contextlib.contextmanager
def _acquire_file_lock(path: epath.Path) -> Iterator[None]:
    try:
        file_lock = filelock.FileLock(path, blocking=False).acquire()
    except filelock.Timeout:
        raise _make_locked_error(path) from None
    with file_lock:
        yield


@contextlib.contextmanager
def _acquire_heartbeat_lock(path: epath.Path) -> Iterator[None]:
    """Holds a lease on ``path``, and renews it from a background thread."""
    lease = _Lease(path, HEARTBEAT_SECONDS)
    lease.acquire()
    released = threading.Event()

    def send_heartbeats() -> None:
        while not released.wait(lease.interval_seconds):
            lease.renew()

    heartbeat_thread = threading.Thread(target=send_heartbeats, daemon=True)
    heartbeat_thread.start()
    _leases[os.fspath(path.parent)] = lease
    try:
        yield
        lease.check_held()
    finally:
        _leases.pop(os.fspath(path.parent), None)
        released.set()
        heartbeat_thread.join()
        lease.release()


class _Lease:
    """A lock for storage without file locks: the owner rewrites the file at a fixed interval.

    A process that finds an existing lock file reads it again after ``_STALE_INTERVAL_COUNT``
    intervals, and treats it as stale if its content is unchanged. No timestamps of different hosts
    are compared, so clock skew has no effect.

    Storage errors are caught as ``Exception``, because those of gcsfs, aiohttp and google-auth have
    no other common base class.
    """

    def __init__(self, path: epath.Path, interval_seconds: float) -> None:
        self.interval_seconds = interval_seconds
        self._path = path
        self._owner_id = uuid.uuid4().hex
        self._mutex = threading.Lock()
        self._expiry_time = 0.0
        self._is_lost = False
        self._renewal_error: Exception | None = None

    def acquire(self) -> None:
        try:
            is_acquired = self._try_acquire()
        except Exception as error:
            raise UserError(f"The lock {self._path} could not be acquired: {error!r}.") from error
        if not is_acquired:
            raise _make_locked_error(self._path)

    def renew(self) -> None:
        """Extends the lease if this process still owns it. ``check_held`` reports any failure."""
        with self._mutex:
            try:
                self._is_lost = self._is_lost or not self._is_owner()
                if not self._is_lost:
                    self._write()
                self._renewal_error = None
            except Exception as error:
                self._renewal_error = error

    def check_held(self) -> None:
        if time.time() > self._expiry_time:
            self.renew()
            if error := self._renewal_error:
                raise UserError(
                    f"The lock {self._path} expired and could not be renewed: {error!r}. "
                    "Run the same command again to resume."
                ) from error
        if self._is_lost:
            raise UserError(
                f"The lock {self._path} was taken over or deleted by another process. "
                f"This process has stopped writing to {self._path.parent}."
            )

    def release(self) -> None:
        with contextlib.suppress(Exception):  # A lock file that remains becomes stale.
            if self._is_owner():
                self._path.unlink()

    def _try_acquire(self) -> bool:
        if content := self._read():
            time.sleep(_STALE_INTERVAL_COUNT * self.interval_seconds)
            if self._read() not in (content, ""):
                return False
        # If several processes write concurrently, the last writer acquires the lock.
        self._write()
        time.sleep(self.interval_seconds)
        return self._is_owner()

    def _is_owner(self) -> bool:
        return self._read().startswith(self._owner_id)

    def _read(self) -> str:
        """Returns the content of the lock file, or "" if it does not exist."""
        # epath's `exists` and `read_text` consult gcsfs's listing cache, which never expires and
        # so misses the changes of other processes. `cat_file` always sends a request.
        filesystem, path = fsspec.url_to_fs(os.fspath(self._path))
        try:
            return filesystem.cat_file(path).decode()
        except FileNotFoundError:
            return ""

    def _write(self) -> None:
        start_time = time.time()  # Unlike `time.monotonic`, it advances during system suspend.
        self._path.write_text(f"{self._owner_id} {uuid.uuid4().hex}")
        # The lease expires one interval before another process can treat it as stale.
        self._expiry_time = start_time + (_STALE_INTERVAL_COUNT - 1) * self.interval_seconds
