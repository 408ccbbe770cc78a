"""Latency and throughput benchmarks. Run `python -m benchmarks.speed` in the repository root."""

import dataclasses
import os
import platform
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from typing import Literal, NamedTuple

import jax
import tyro

from benchmarks import accelerator, family, operation, splines, tables, training, workers
from benchmarks.cases import BENCHMARK_CASES, BenchmarkCase
from benchmarks.timing import Measurements
from benchmarks.workers import Job
from benchmarks.workloads import WORKLOADS
from jaxacts.experiments.runtime import process
from jaxacts.experiments.training import Experiment

MODEL_NAMES = ("nin", "resnet18")
TRAINING_BATCH_SIZE = 64
PAGE_FAULT_CASES = ("default", "per channel", "forward")
Part = Literal["operation", "family", "splines", "training", "workloads", "pytorch", "epochs"]
GPU_PARTS = {"workloads", "pytorch", "epochs"}


class TableRow(NamedTuple):
    name: str
    job: Job
    format_measurements: Callable[[Measurements], str]


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """Prints Markdown tables of timings."""

    parts: tuple[Part, ...] = ("operation", "family", "splines", "training")
    """The tables to generate. workloads, pytorch and epochs need a GPU."""
    cases: tuple[str, ...] = ()
    """Names of the cases, activations, models or workloads to run. The default is all of them."""
    rounds: int = 7
    """The number of interleaved samples per function."""
    pytorch: bool = True
    """Include PyTorch, if it is installed."""
    reuse_memory: bool = True
    """Configure glibc to retain freed memory, as the trainer does, which avoids page faults."""
    workers: int = 0
    """The number of processes that compile all cases before timing. 0 runs them in this process."""
    write: bool = False
    """Write the tables to docs/performance.md, and draw the chart."""

    def run(self) -> None:
        self._validate_options()
        initializer = partial(_initialize_process, self.reuse_memory)
        initializer()
        backend = jax.default_backend()
        if (gpu_parts := GPU_PARTS & set(self.parts)) and backend != "gpu":
            raise SystemExit(f"--parts {sorted(gpu_parts)} need a GPU, got backend {backend!r}.")
        row_generators = {
            "operation": self._generate_operation_rows,
            "family": self._generate_family_rows,
            "splines": self._generate_spline_rows,
            "training": self._generate_training_rows,
            "workloads": self._generate_workload_rows,
            "pytorch": self._generate_pytorch_rows,
            "epochs": self._generate_epoch_rows,
        }
        rows_by_part = {part: list(row_generators[part]()) for part in self.parts}
        jobs = [row.job for rows in rows_by_part.values() for row in rows]
        results = workers.run_jobs(jobs, self.workers, initializer)
        for part in filter(rows_by_part.get, self.parts):
            lines = [f"{_format_environment()}\n", tables.format_header(tables.COLUMNS[part])]
            print(*lines, sep="\n")
            measurements_by_row = {}
            for row in rows_by_part[part]:
                measurements_by_row[row.name] = next(results)
                lines.append(row.format_measurements(measurements_by_row[row.name]))
                print(lines[-1], flush=True)
            print()
            if self.write:
                self._write_table(part, "\n".join(lines), measurements_by_row)

    def _validate_options(self) -> None:
        cases = (*BENCHMARK_CASES, *splines.CASES)
        names = {*(case.name for case in cases), *family.NAMES, *MODEL_NAMES, *WORKLOADS}
        if unknown := set(self.cases) - names:
            raise SystemExit(f"Unknown --cases {sorted(unknown)}. Expected any of {sorted(names)}.")
        if self.rounds < 1:
            raise SystemExit(f"--rounds must be at least 1, got {self.rounds}.")
        if self.workers < 0:
            raise SystemExit(f"--workers must be at least 0, got {self.workers}.")
        if self.write and not self._selects_complete_tables():
            raise SystemExit(
                f"--write requires complete tables, got --parts {self.parts} and --cases "
                f"{self.cases}. Expected no --cases, or with --no-reuse-memory, --parts operation "
                f"and --cases {PAGE_FAULT_CASES}."
            )

    def _selects_complete_tables(self) -> bool:
        if self.reuse_memory:
            return not self.cases
        return set(self.parts) <= {"operation"} and self.cases == PAGE_FAULT_CASES

    def _write_table(
        self, part: Part, table: str, measurements_by_row: dict[str, Measurements]
    ) -> None:
        backend, suffix = jax.default_backend(), "" if self.reuse_memory else " with page faults"
        tables.replace_section(tables.PAGE, f"{backend} {part}{suffix}", table)
        if part == "operation" and self.reuse_memory:
            chart_path = tables.PAGE.parent / f"images/speed-{backend}.png"
            tables.draw_chart(measurements_by_row, _describe_hardware(), chart_path)

    def _is_selected(self, name: str) -> bool:
        return not self.cases or name in self.cases

    def _generate_operation_rows(self) -> Iterator[TableRow]:
        for case in BENCHMARK_CASES:
            if self._is_selected(case.name):
                prepare = partial(
                    operation.build_timed_functions, case, include_pytorch=self.pytorch
                )
                job = Job(prepare, self.rounds)
                yield TableRow(case.name, job, partial(tables.format_operation_row, case))

    def _generate_family_rows(self) -> Iterator[TableRow]:
        for name in filter(self._is_selected, family.NAMES):
            job = Job(
                partial(family.build_timed_functions, name, BenchmarkCase("default")), self.rounds
            )
            yield TableRow(
                name, job, partial(tables.format_family_row, name, family.count_intervals(name))
            )

    def _generate_spline_rows(self) -> Iterator[TableRow]:
        for case in splines.CASES:
            if self._is_selected(case.name):
                job = Job(partial(splines.build_timed_functions, case), 2 * self.rounds)
                yield TableRow(case.name, job, partial(tables.format_spline_row, case.name))

    def _generate_training_rows(self) -> Iterator[TableRow]:
        for model in filter(self._is_selected, MODEL_NAMES):
            for width in (0.25, 1.0):
                experiment = Experiment(model=model, width=width, batch_size=TRAINING_BATCH_SIZE)
                prepare = partial(training.build_timed_functions, experiment)
                job = Job(prepare, 2 * self.rounds, compiles_slowly=True)
                name = f"{model}, width {width:g}"
                yield TableRow(
                    name, job, partial(tables.format_training_rows, name, TRAINING_BATCH_SIZE)
                )

    def _generate_workload_rows(self) -> Iterator[TableRow]:
        for name, workload in WORKLOADS.items():
            if workload.device_count == 1 and self._is_selected(name):
                prepare = partial(accelerator.build_timed_functions, workload)
                job = Job(prepare, self.rounds, compiles_slowly=workload.program in MODEL_NAMES)
                yield TableRow(name, job, partial(tables.format_workload_row, name))

    def _generate_pytorch_rows(self) -> Iterator[TableRow]:
        from benchmarks import pytorch_networks

        for model in filter(self._is_selected, MODEL_NAMES):
            for activation in ("ReLU", "MReLU"):
                batch_size, name = WORKLOADS[model].shape[0], f"{model}, {activation}"
                prepare = partial(
                    pytorch_networks.build_timed_functions, model, activation, batch_size
                )
                job = Job(prepare, self.rounds, compiles_slowly=True)
                yield TableRow(name, job, partial(tables.format_time_row, name))

    def _generate_epoch_rows(self) -> Iterator[TableRow]:
        for batch_size, steps_per_dispatch in ((64, 1), (64, None), ("auto", None)):
            experiment = Experiment(model="resnet18", batch_size=batch_size)
            if self._is_selected(experiment.model):
                suffix = ", one step per dispatch" if steps_per_dispatch else ""
                name = f"batch size {batch_size}{suffix}"
                prepare = partial(training.build_timed_epoch, experiment, steps_per_dispatch)
                yield TableRow(
                    name,
                    Job(prepare, 2, compiles_slowly=True),
                    partial(tables.format_time_row, name),
                )


def _initialize_process(reuse_memory: bool) -> None:
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # workers and PyTorch share the GPU
    if reuse_memory:
        process.reuse_freed_memory()
    jax.jit(jax.nn.gelu)(1.0)  # warmup: the first compilation initializes the compiler


def _describe_hardware() -> str:
    if jax.default_backend() != "cpu":
        return jax.devices()[0].device_kind
    return f"{os.cpu_count()} {platform.machine()} cores"


def _format_environment() -> str:
    packages = [name for name in ("jax", "flax", "torch") if find_spec(name)]
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in packages)
    return f"On {_describe_hardware()}, with {versions}:"


if __name__ == "__main__":
    tyro.cli(Benchmark).run()
