"""The package versions and hardware that are recorded with each result."""

import os
import platform
from importlib import metadata
from typing import Any

import jax

_PACKAGES = ("jaxacts", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")


def describe_environment() -> dict[str, Any]:
    """Returns the JSON-serializable fields ``versions`` and ``hardware``."""
    versions = {name: metadata.version(name) for name in _PACKAGES}
    return {
        "versions": {"python": platform.python_version(), **versions},
        "hardware": {
            "backend": jax.default_backend(),
            "device": jax.devices()[0].device_kind,
            "devices": jax.device_count(),
            "processes": jax.process_count(),
            "system": f"{platform.system()} {platform.machine()}",
            "cpu_cores": os.cpu_count(),
        },
    }
