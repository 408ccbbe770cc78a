"""Starts Python subprocesses on the CPU. Those of a multi-process job use the loopback address."""

import contextlib
import os
import socket
import subprocess
import sys

TIMEOUT_SECONDS = 900

# By default, Gloo listens on the address that the host name resolves to.
_BIND_GLOO_TO_LOOPBACK = (
    "import functools; from jax._src.lib import _jax; _jax.make_gloo_tcp_collectives = "
    "functools.partial(_jax.make_gloo_tcp_collectives, hostname='127.0.0.1')"
)
_EXCLUDED_PREFIXES = ("JAX_", "XLA_", "SLURM_", "OMPI_", "TPU_", "FORCE_COLOR")


def create_job_environments(process_count):
    """Returns the environment variables of each process of a new job."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    return [
        {
            "JAX_COORDINATOR_ADDRESS": address,
            "JAX_COORDINATOR_BIND_ADDRESS": address,
            "JAX_NUM_PROCESSES": str(process_count),
            "JAX_PROCESS_ID": str(process_index),
        }
        for process_index in range(process_count)
    ]


@contextlib.contextmanager
def start_python(source, *arguments, **environ):
    """Yields a process that runs `source`, and kills it at the end of the block."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(_EXCLUDED_PREFIXES) and "_proxy" not in name.lower()
    }
    inherited["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # As in this process, which rounds alike.
    if "JAX_NUM_PROCESSES" in environ:
        source = f"{_BIND_GLOO_TO_LOOPBACK}\n{source}"
    with subprocess.Popen(
        [sys.executable, "-c", source, *arguments],
        env=inherited | {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1"} | environ,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for_exit(process, expected_status=0):
    """Returns the stdout and stderr of `process`, which must exit without a traceback."""
    stdout, stderr = process.communicate(timeout=TIMEOUT_SECONDS)
    assert process.returncode == expected_status, stderr
    assert "Traceback" not in stderr
    return stdout, stderr
