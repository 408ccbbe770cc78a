"""Converts SIGINT and SIGTERM to a stop request that the training loop polls between steps."""

import contextlib
import dataclasses
import signal
import threading
from collections.abc import Iterator

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Interrupted(KeyboardInterrupt):
    """Raised after a graceful shutdown on a signal. ``except Exception`` does not catch it."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@dataclasses.dataclass
class StopRequest:
    """Truthy once a signal has been received."""

    signal_number: int | None = None

    def __bool__(self) -> bool:
        return self.signal_number is not None


@contextlib.contextmanager
def capture_stop_signals() -> Iterator[StopRequest]:
    """Records the first SIGINT or SIGTERM. A second signal goes to the previous handler."""
    request = StopRequest()
    # Only the main thread can install signal handlers.
    signal_numbers = _STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous_handlers = {number: signal.getsignal(number) for number in signal_numbers}

    def restore_handlers() -> None:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def record_signal(number: int, _frame: object) -> None:
        request.signal_number = number
        restore_handlers()

    for number in signal_numbers:
        signal.signal(number, record_signal)
    try:
        yield request
    finally:
        restore_handlers()
