"""Compiles the workloads for an H100 and reports their memory traffic. Run `make traffic`.

It needs JAX's CUDA build, and no GPU. Bytes moved are a proxy for time, not a timing.
"""

import dataclasses
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from typing import NamedTuple

import jax
import tyro
from jax.experimental import topologies

from benchmarks import hlo, tables
from benchmarks.workloads import ACTIVATION_SCOPE, WORKLOADS, Workload, build_program

# An H100 SXM5, as XLA's GpuTargetConfigProto.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  thread_dim_limit_x: 1024  thread_dim_limit_y: 1024  thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""
# Autotuning needs a GPU. The counts do not depend on the LLVM and ptxas optimization levels.
_COMPILER_OPTIONS = {
    "xla_gpu_autotune_level": 0,
    "xla_backend_optimization_level": 0,
    "xla_gpu_disable_gpuasm_optimizations": True,
}
COLUMNS = (
    "workload", "bytes: jaxacts", "where", "compare_all", "kernels", "scratch MB",
    "operations per element", "collectives",
)  # fmt: skip


class Traffic(NamedTuple):
    counts: hlo.ProgramCounts
    operations_per_element: float


def compile_for_h100(workload: Workload, implementation: str) -> tuple[jax.stages.Compiled, int]:
    """Returns the compiled program and the number of activation input elements per device."""
    devices = topologies.get_topology_desc(
        "h100", "cuda", target_config=_H100, topology=f"1x1x{workload.device_count}"
    ).devices
    sizes: list[int] = []
    program = build_program(workload, implementation, devices, sizes.append)
    arguments = [
        jax.tree.map(lambda a, s=sharding: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=s), tree)
        for tree, sharding in zip(
            jax.eval_shape(program.create_arguments), program.shardings, strict=True
        )
    ]
    compiled = jax.jit(program.function).lower(*arguments).compile(_COMPILER_OPTIONS)
    mapped_size = workload.shape[0] if workload.vmap else 1
    return compiled, sum(sizes) * mapped_size // workload.device_count


def measure_traffic(workload: Workload, implementation: str) -> Traffic:
    compiled, element_count = compile_for_h100(workload, implementation)
    counts = hlo.count_program(compiled, ACTIVATION_SCOPE)
    return Traffic(counts, counts.operation_count / element_count)


def format_traffic_row(name: str, results: Mapping[str, Traffic]) -> str:
    standard_bytes = results["standard"].counts.bytes_moved
    compared = [results[implementation] for implementation in ("jaxacts", "standard", "where")]
    collectives = results["jaxacts"].counts.collective_bytes
    return tables.row(
        [
            name,
            *(
                f"{results[key].counts.bytes_moved / standard_bytes:.2f}" if key in results else "–"
                for key in ("jaxacts", "where", "compare_all")
            ),
            " / ".join(str(result.counts.kernel_count) for result in compared),
            " / ".join(f"{result.counts.scratch_bytes / 1e6:.0f}" for result in compared),
            " / ".join(f"{result.operations_per_element:.0f}" for result in compared),
            ", ".join(f"{kind} {size:,} B" for kind, size in collectives.items()) or "–",
        ]
    )


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """Prints the memory traffic of the programs compiled for an H100, as a Markdown table."""

    cases: tuple[str, ...] = ()
    """Names of the workloads to compile. The default is all of them."""
    write: bool = False
    """Write the table to docs/performance.md."""

    def run(self) -> None:
        if unknown := set(self.cases) - WORKLOADS.keys():
            raise SystemExit(f"Unknown --cases {sorted(unknown)}. Expected any of {[*WORKLOADS]}.")
        if self.write and self.cases:
            raise SystemExit(f"--write requires the complete table, got --cases {self.cases}.")
        if not any(d.name.endswith("-pjrt") for d in metadata.distributions()):
            raise SystemExit('No PJRT plugin is installed. Run: pip install "jax[cuda13]".')
        jax.config.update("jax_platforms", "cpu")
        lines = [
            f"Compiled for an H100 by JAX {jax.__version__}. Bytes are a proxy for time:\n",
            tables.header(COLUMNS),
        ]
        print(*lines, sep="\n")
        with ThreadPoolExecutor() as pool:
            for name in self.cases or WORKLOADS:
                workload = WORKLOADS[name]
                futures = {
                    implementation: pool.submit(measure_traffic, workload, implementation)
                    for implementation in workload.implementation_names
                }
                lines.append(
                    format_traffic_row(
                        name, {key: future.result() for key, future in futures.items()}
                    )
                )
                print(lines[-1], flush=True)
        if self.write:
            tables.replace_section(tables.PAGE, "h100 traffic", "\n".join(lines))


if __name__ == "__main__":
    tyro.cli(Benchmark).run()
