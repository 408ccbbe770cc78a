"""Runs JAX's own cluster detection. The coordinator, DNS and the metadata server are mocks."""

import os
import socket
import types
from unittest import mock

import jax
import pytest
from jax._src import distributed
from jax._src.clusters import cloud_tpu_cluster, cluster

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.runtime.cluster import initialize_distributed

TPU = {"TPU_ML_PLATFORM": "JAX"}
TPU_WITHOUT_METADATA = TPU | {"TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_ID": "0"}
TPU_METADATA = {"agent-worker-number": "2", "worker-network-endpoints": "a,b,c", "tpu-env": ""}
MANUAL = {
    "JAX_COORDINATOR_ADDRESS": "127.0.0.1:1234",
    "JAX_NUM_PROCESSES": "2",
    "JAX_PROCESS_ID": "1",
}
SLURM = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_NODELIST": "node[1-2]",
    "SLURM_NTASKS": "4",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_TASKS_PER_NODE": "2(x2)",
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
}
OPEN_MPI = {
    "OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1234",
    "OMPI_COMM_WORLD_SIZE": "6",
    "OMPI_COMM_WORLD_RANK": "5",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
}


def simulate_initialization(environ):
    """Returns the state of JAX after `initialize_distributed` runs in `environ`."""
    state, config, is_tpu = distributed.State(), {}, "TPU_ML_PLATFORM" in environ
    get_metadata = mock.Mock(side_effect=lambda key: (TPU_METADATA[key], 200))
    with (
        mock.patch.dict(os.environ, environ, clear=True),
        mock.patch.multiple(distributed, global_state=state, _jax=mock.Mock()),
        mock.patch.object(distributed.xla_bridge, "backends_are_initialized", return_value=False),
        mock.patch.object(distributed.config, "update", config.__setitem__),
        mock.patch.object(jax.config, "update", config.__setitem__),
        mock.patch.object(cluster, "running_in_cloud_tpu_vm", is_tpu),
        mock.patch.multiple(
            cloud_tpu_cluster, running_in_cloud_tpu_vm=is_tpu, get_metadata=get_metadata
        ),
        mock.patch.object(socket, "gethostbyname"),
    ):
        initialize_distributed()
    return types.SimpleNamespace(
        process=(state.process_id, state.num_processes) if state.client else None,
        gpus=config.get("jax_cuda_visible_devices", "all"),
        metadata_query_count=get_metadata.call_count,
    )


@pytest.mark.parametrize(
    "environ",
    [
        {},
        {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"},
        SLURM | {"SLURM_STEP_NUM_TASKS": "1"},
        SLURM | OPEN_MPI | {"OMPI_COMM_WORLD_SIZE": "1"},
        {"TPU_WORKER_HOSTNAMES": "a,b"},
        TPU | {"TPU_WORKER_HOSTNAMES": "localhost"},
        TPU_WITHOUT_METADATA,
    ],
)
def test_single_process_is_not_initialized(environ):
    result = simulate_initialization(environ)
    assert (result.process, result.gpus, result.metadata_query_count) == (None, "all", 0)


@pytest.mark.parametrize(
    ("environ", "process_index", "process_count"),
    [
        (SLURM, 3, 4),
        (OPEN_MPI, 5, 6),
        (SLURM | OPEN_MPI, 5, 6),
        (SLURM | MANUAL, 1, 2),
        (TPU, 2, 3),
        (TPU_WITHOUT_METADATA | {"TPU_WORKER_HOSTNAMES": "a,b"}, 0, 2),
        (
            TPU_WITHOUT_METADATA
            | {"TPU_WORKER_HOSTNAMES": "a", "MEGASCALE_NUM_SLICES": "4", "MEGASCALE_SLICE_ID": "3"},
            3,
            4,
        ),
    ],
)
def test_cluster_is_detected(environ, process_index, process_count):
    assert simulate_initialization(environ).process == (process_index, process_count)


def test_tpu_addresses_file_is_detected(tmp_path):
    (tmp_path / "addresses").write_text("a:8471,b:8471")
    environ = TPU_WITHOUT_METADATA | {"TPU_PROCESS_ADDRESSES_PATH": str(tmp_path / "addresses")}
    assert simulate_initialization(environ).process == (0, 2)


@pytest.mark.parametrize(
    ("environ", "visible_gpus", "expected"),
    [
        (SLURM, "0,1", "1"),
        (SLURM, "4,5,6,7", "2,3"),
        (SLURM, "3", "0"),
        (SLURM, "", "1"),
        (SLURM | {"SLURM_GPUS_PER_TASK": "1"}, "1", "0"),
        (SLURM | {"SLURM_GPUS_PER_TASK": "a100:2"}, "2,3", "0,1"),
        (SLURM | {"SLURM_GPUS_PER_TASK": "2"}, "0,1,2,3", "2,3"),
        (SLURM | {"SLURM_STEP_TASKS_PER_NODE": "1(x4)", "SLURM_LOCALID": "0"}, "0,1", "all"),
        (SLURM | {"SLURM_STEP_TASKS_PER_NODE": "3,1", "SLURM_LOCALID": "0"}, "0,1,2", "0"),
        (SLURM | {"ROCR_VISIBLE_DEVICES": "0,1,2,3"}, "", "2,3"),
        (SLURM | {"JAX_LOCAL_DEVICE_IDS": "0,3"}, "0,1,2,3", "0,3"),
        (OPEN_MPI, "0,1,2,3", "2,3"),
    ],
)
def test_visible_gpus_are_divided_among_local_processes(environ, visible_gpus, expected):
    result = simulate_initialization(environ | {"CUDA_VISIBLE_DEVICES": visible_gpus})
    assert result.gpus == expected


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"JAX_NUM_PROCESSES": "2"}, "JAX_COORDINATOR_ADDRESS=None"),
        (MANUAL | {"JAX_COORDINATOR_ADDRESS": "host"}, "JAX_COORDINATOR_ADDRESS='host'"),
        (MANUAL | {"JAX_PROCESS_ID": "x"}, "JAX_PROCESS_ID='x'"),
        (MANUAL | {"JAX_PROCESS_ID": "2"}, "process_id=2, num_processes=2"),
    ],
)
def test_invalid_manual_configuration_is_rejected(environ, message):
    with pytest.raises(UserError, match=message):
        simulate_initialization(environ)
