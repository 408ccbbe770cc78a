"""Connects the processes of a multi-host job."""

import os
import re
from collections.abc import Mapping
from typing import Any

import jax

from jaxacts.experiments.errors import UserError


def initialize_distributed() -> None:
    """Calls ``jax.distributed.initialize`` if this process is part of a multi-process job.

    Call it before any JAX computation. JAX detects the coordinator address, the process count and
    the process index of Open MPI, Slurm and TPU jobs.
    """
    if jax.distributed.is_initialized():
        return
    arguments = _get_initialize_arguments(os.environ)
    if arguments is None:
        return
    # The service installs a SIGTERM handler that only records the signal, so the process would
    # ignore SIGTERM whenever `capture_stop_signals` is not active.
    jax.config.update("jax_enable_preemption_service", False)
    try:
        jax.distributed.initialize(**arguments)
    except (RuntimeError, ValueError) as error:
        raise UserError(f"Multi-host initialization failed: {error}") from error


def _get_initialize_arguments(environ: Mapping[str, str]) -> dict[str, Any] | None:
    """Returns the keyword arguments of ``jax.distributed.initialize``, or None to skip the call.

    An unconditional call would raise outside a cluster, and would wait for nonexistent processes
    in the interactive shell of a Slurm allocation.
    """
    if "JAX_NUM_PROCESSES" in environ:
        return {
            "coordinator_address": _get_variable(environ, "JAX_COORDINATOR_ADDRESS", r".+:\d+"),
            "num_processes": int(_get_variable(environ, "JAX_NUM_PROCESSES", r"\d+")),
            "process_id": int(_get_variable(environ, "JAX_PROCESS_ID", r"\d+")),
            "cluster_detection_method": "deactivate",
        }
    # Open MPI has priority, as in JAX: under mpirun, Slurm's variables describe MPI's daemons.
    if "OMPI_COMM_WORLD_SIZE" in environ:
        if int(environ["OMPI_COMM_WORLD_SIZE"]) > 1:
            local_index = int(environ["OMPI_COMM_WORLD_LOCAL_RANK"])
            local_count = int(environ["OMPI_COMM_WORLD_LOCAL_SIZE"])
            return {"local_device_ids": _select_gpus(environ, local_index, local_count)}
    # Only srun sets this variable. A batch script is one process, whatever its SLURM_NTASKS.
    elif int(environ.get("SLURM_STEP_NUM_TASKS", "1")) > 1:
        return {"local_device_ids": _select_slurm_gpus(environ)}
    return {} if _may_have_tpu_peers(environ) else None


def _get_variable(environ: Mapping[str, str], name: str, pattern: str) -> str:
    value = environ.get(name)
    if value is None or not re.fullmatch(pattern, value.strip()):
        raise UserError(
            f"Invalid distributed configuration: {name}={value!r}. JAX_COORDINATOR_ADDRESS must be "
            "HOST:PORT; JAX_NUM_PROCESSES and JAX_PROCESS_ID must be non-negative integers."
        )
    return value


def _may_have_tpu_peers(environ: Mapping[str, str]) -> bool:
    """Whether this is a TPU host whose environment does not rule out other hosts."""
    if "TPU_ML_PLATFORM" not in environ:  # Importing JAX sets it if the host has TPU chips.
        return False
    if (
        environ.get("TPU_PROCESS_ADDRESSES_PATH")
        or int(environ.get("MEGASCALE_NUM_SLICES") or 1) > 1
    ):
        return True
    # Given a single worker, JAX would still query the metadata server, despite TPU_SKIP_MDS_QUERY.
    workers = environ.get("TPU_PROCESS_ADDRESSES") or environ.get("TPU_WORKER_HOSTNAMES")
    return "," in workers if workers else "TPU_SKIP_MDS_QUERY" not in environ


def _select_slurm_gpus(environ: Mapping[str, str]) -> list[int] | None:
    # "4(x2),3" means 4, 4 and 3 tasks. Using the maximum gives every task the same GPU count.
    task_counts = re.findall(r"(?:^|,)(\d+)", environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    local_count = max(map(int, task_counts), default=int(environ["SLURM_STEP_NUM_TASKS"]))
    gpus_per_task = re.search(r"\d+$", environ.get("SLURM_GPUS_PER_TASK", ""))  # [TYPE:]COUNT
    gpu_count = int(gpus_per_task[0]) if gpus_per_task else None
    return _select_gpus(environ, int(environ["SLURM_LOCALID"]), local_count, gpu_count)


def _select_gpus(
    environ: Mapping[str, str], local_index: int, local_count: int, gpu_count: int | None = None
) -> list[int] | None:
    """Returns ``local_device_ids`` for process ``local_index`` of the ``local_count`` on its node.

    JAX's default, ``[local_index]``, is out of range if each process sees only its own GPU, and
    leaves GPUs idle if the node has more GPUs than processes.

    Args:
        environ: The environment variables.
        local_index: The index of this process on its node.
        local_count: The number of processes on the node.
        gpu_count: The number of GPUs per process. By default, an equal part of the visible GPUs.

    Returns:
        Indices into the visible GPUs, an empty list for all of them, or None for JAX's default.
    """
    if environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    if local_count == 1:
        return []
    visible_gpus = environ.get("CUDA_VISIBLE_DEVICES") or environ.get("ROCR_VISIBLE_DEVICES")
    if not visible_gpus:
        return None
    visible_count = len(visible_gpus.split(","))
    gpu_count = gpu_count or max(visible_count // local_count, 1)
    # The indices wrap around if the launcher hides the GPUs of the other processes.
    return sorted({(local_index * gpu_count + i) % visible_count for i in range(gpu_count)})
