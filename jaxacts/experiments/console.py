"""Terminal output: a progress bar when interactive, and plain lines that also suit a log file."""

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeRemainingColumn


def make_console(*, quiet: bool = False) -> Console:
    """Returns a console that prints text verbatim, without markup or wrapping."""
    return Console(quiet=quiet, markup=False, emoji=False, highlight=False, soft_wrap=True)


def make_progress(console: Console, *, show_remaining: bool = True) -> Progress:
    columns = Progress.get_default_columns()
    return Progress(
        *(
            column
            for column in columns
            if show_remaining or type(column) is not TimeRemainingColumn
        ),
        MofNCompleteColumn(),
        console=console,
        transient=True,
        refresh_per_second=4,
        disable=console.quiet or not console.is_interactive,
    )


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    """Formats an estimated duration with two or three significant digits.

    >>> format_duration(42.4), format_duration(200), format_duration(9000)
    ('42 s', '3 min', '2.5 h')
    """
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
