"""PyTorch implementations of MReLU for the operation benchmark."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch

from benchmarks import baselines
from benchmarks.cases import BENCHMARK_CASES, BenchmarkCase
from benchmarks.timing import TimedFunction

_MAX_WHERE_INTERVAL_COUNT = 16  # a longer chain of `where` takes minutes to compile


def prepare_torch(run: Callable[[], object], device: str) -> TimedFunction:
    """Calls `run` once, which compiles it if it uses `torch.compile`."""
    run()
    return TimedFunction(run, wait=lambda _: torch.cuda.synchronize() if device == "cuda" else None)


def build_timed_functions(
    case: BenchmarkCase, x: np.ndarray, slopes: np.ndarray, cotangent: np.ndarray
) -> dict[str, TimedFunction]:
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    dtype = getattr(torch, case.dtype)
    tensors = {
        "x": torch.tensor(x, dtype=dtype, device=device),
        "slopes": torch.tensor(slopes, device=device),
    }
    cotangent_tensor = torch.tensor(cotangent, dtype=dtype, device=device)
    grad_inputs = [tensors[name].requires_grad_() for name in case.gradients]
    breakpoints = case.breakpoints
    boundaries = torch.tensor(breakpoints, device=device)

    def apply_bucketize(x: Any, slopes: Any) -> Any:
        interval_index = torch.bucketize(x.float(), boundaries, right=True)
        if slopes.ndim == 2:
            channel_index = torch.arange(len(slopes), device=device)
            interval_index = interval_index + case.interval_count * channel_index.reshape(
                baselines.get_channel_shape(x.ndim, case.axis)
            )
        return (slopes.take(interval_index) * x).to(dtype)

    def apply_where_chain(x: Any, slopes: Any) -> Any:
        slope = baselines.select_slopes(torch.where, x, slopes, breakpoints, case.axis)
        return (slope * x).to(dtype)

    def prepare_function(function: Callable[..., Any]) -> TimedFunction:
        def run_once() -> None:
            y = function(*tensors.values())
            if grad_inputs:
                torch.autograd.grad(y, grad_inputs, cotangent_tensor)

        return prepare_torch(run_once, device)

    # Each case recompiles the same function. Above this limit, PyTorch would stop compiling it.
    torch.compiler.config.recompile_limit = len(BENCHMARK_CASES)
    function_to_compile = (
        apply_where_chain if case.interval_count <= _MAX_WHERE_INTERVAL_COUNT else apply_bucketize
    )
    return {
        "torch": prepare_function(apply_bucketize),
        "torch.compile": prepare_function(
            torch.compile(function_to_compile, dynamic=False, fullgraph=True)
        ),
    }
