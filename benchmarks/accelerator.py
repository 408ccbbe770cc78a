"""Prepares a workload for timing on one GPU, and counts the bytes that its programs move."""

from concurrent.futures import ThreadPoolExecutor

import jax

from benchmarks import hlo, timing
from benchmarks.workloads import ACTIVATION_SCOPE, Workload, build_program
from jaxacts.experiments.models import MODELS


def build_timed_functions(workload: Workload) -> timing.TimedFunctions:
    """Compiles all implementations in one process, so that they share autotuning results."""

    def build_timed_function(name: str) -> timing.TimedFunction:
        program = build_program(workload, name, jax.devices()[:1])
        arguments = jax.jit(program.create_arguments, out_shardings=program.shardings)()
        if workload.program not in MODELS:  # the large inputs are identical, so share one copy
            arguments = arguments[:1] + shared_inputs.setdefault("arrays", arguments[1:])
        compiled = jax.jit(program.function).lower(*arguments).compile()
        bytes_moved = hlo.count_program(compiled, ACTIVATION_SCOPE).bytes_moved
        return timing.TimedFunction(lambda: compiled(*arguments), bytes_moved=bytes_moved)

    shared_inputs: dict[str, tuple[jax.Array, ...]] = {}
    with ThreadPoolExecutor() as pool:
        names = workload.implementation_names
        return dict(zip(names, pool.map(build_timed_function, names), strict=True))
