"""Suppresses the secondary error reports, thousands of lines, of a failed checkpoint operation.

Orbax reads and writes files in asyncio tasks. If one fails, Orbax raises its error and closes the
event loop, and Python reports each pending task when it is garbage collected. Many of these
reports do not identify their source, so they are filtered by time: from the start of the failing
call until the process exits.
"""

import contextlib
import logging
import sys
import threading
import warnings
from collections.abc import Iterator
from typing import Any

_suppression_enabled = threading.Event()


@contextlib.contextmanager
def suppress_orbax_task_errors() -> Iterator[None]:
    """Activates the filter during a call to Orbax, and permanently if the call raises."""
    was_enabled = _suppression_enabled.is_set()
    _suppression_enabled.set()
    yield
    if not was_enabled:
        _suppression_enabled.clear()


def install_orbax_log_filter() -> None:
    """Installs the process-wide filter. For the command line only: it hides user errors too."""
    is_suppressed, previous_hook = _suppression_enabled.is_set, sys.unraisablehook

    def filter_unraisable(unraisable: Any) -> None:
        if not is_suppressed():
            previous_hook(unraisable)

    sys.unraisablehook = filter_unraisable
    logging.getLogger("asyncio").addFilter(lambda record: not is_suppressed())
    # Orbax logs an error from this thread class, and then raises the same error.
    logging.getLogger("absl").addFilter(lambda record: "_SignalingThread" not in str(record.msg))
    # Warning filters accept no predicate, so this one is always active.
    warnings.filterwarnings("ignore", "coroutine '.*' was never awaited", RuntimeWarning)
