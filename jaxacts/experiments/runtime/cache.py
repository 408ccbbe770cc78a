"""The location of the cache for downloaded datasets and compiled programs."""

import os
from pathlib import Path

import pooch

CACHE_VARIABLE = "JAXACTS_CACHE"


def get_cache_directory() -> Path:
    """Returns ``$JAXACTS_CACHE`` if it is set, or else the platform's user cache directory."""
    return Path(os.environ.get(CACHE_VARIABLE) or pooch.os_cache("jaxacts")).expanduser()
