"""Process-wide settings. A program applies them explicitly; importing jaxacts never does."""

import ctypes
import platform
from pathlib import Path

import jax

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.runtime.cache import get_cache_directory
from jaxacts.experiments.runtime.cluster import initialize_distributed
from jaxacts.experiments.runtime.distributed import find_processes_without_access

# glibc's M_TRIM_THRESHOLD, M_MMAP_MAX and M_ARENA_MAX.
_MALLOC_OPTIONS = {-1: 2**31 - 1, -4: 0, -8: 1}


def prepare_process() -> None:
    """Configures this process for training. Call it before any JAX computation.

    It configures glibc to reuse freed memory, connects the processes of a multi-host job, and
    enables the persistent compilation cache unless its directory is local to each host.
    """
    reuse_freed_memory()
    initialize_distributed()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        directory = get_cache_directory() / "xla"
        # Only process 0 writes entries. With a host-local cache, it alone would skip compilation.
        if not jax.distributed.is_initialized() or _is_shared_and_writable(directory):
            jax.config.update("jax_compilation_cache_dir", str(directory))


def _is_shared_and_writable(directory: Path) -> bool:
    try:
        return not find_processes_without_access(directory)
    except (OSError, UserError):  # The other processes receive an OSError as a UserError.
        return False


def reuse_freed_memory() -> None:
    """Stops glibc from returning freed memory to the operating system.

    Otherwise each training step on a CPU page-faults its temporary buffers in again.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in _MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
