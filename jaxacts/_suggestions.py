"""Spelling suggestions for error messages."""

import difflib
from collections.abc import Collection


def find_closest(name: str, choices: Collection[str], cutoff: float = 0.6) -> str | None:
    """Returns the choice most similar to `name`, or None if no similarity reaches `cutoff`."""
    return next(iter(difflib.get_close_matches(name.lower(), choices, 1, cutoff)), None)


def format_suggestion(name: str, choices: Collection[str]) -> str:
    """Returns the sentences that follow the rejection of `name`.

    >>> format_suggestion("mrleu", ["relu", "mrelu"])
    "Did you mean 'mrelu'? Expected one of: relu, mrelu."
    """
    closest = find_closest(name, choices)
    hint = f"Did you mean {closest!r}? " if closest else ""
    return f"{hint}Expected one of: {', '.join(choices)}."
