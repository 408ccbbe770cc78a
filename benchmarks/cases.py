"""The operation benchmark's cases: a default case, and variations of it."""

import dataclasses
import math

import numpy as np

from jaxacts import PARTITIONS


@dataclasses.dataclass(frozen=True)
class BenchmarkCase:
    name: str
    shape: tuple[int, ...] = (128, 32, 32, 96)
    dtype: str = "float32"
    interval_count: int = 8
    axis: int = -1
    per_channel: bool = False
    gradients: tuple[str, ...] = ("x", "slopes")
    interface: str = "jit"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def breakpoints(self) -> tuple[float, ...]:
        return get_breakpoints(self.interval_count)


def get_breakpoints(interval_count: int) -> tuple[float, ...]:
    breakpoints_by_count = {2: (0.0,), 5: PARTITIONS[5], 8: PARTITIONS[2]}
    if interval_count in breakpoints_by_count:
        return breakpoints_by_count[interval_count]
    return tuple(np.linspace(-7, 7, interval_count - 1).tolist())


_NCHW_SHAPE = (128, 96, 32, 32)
_TRANSFORMER_SHAPE = (8, 512, 3072)
_MLP_SHAPE = (256, 1024)
_TINY_SHAPE = (8, 16)
_PRIME_SHAPE = (37, 59, 61, 97)

BENCHMARK_CASES = (
    BenchmarkCase("default"),
    BenchmarkCase("transformer", _TRANSFORMER_SHAPE),
    BenchmarkCase("MLP", _MLP_SHAPE),
    BenchmarkCase("tiny", _TINY_SHAPE),
    BenchmarkCase("small", (64, 256)),
    BenchmarkCase("primes", _PRIME_SHAPE),
    BenchmarkCase("10x batch", (1280, 32, 32, 96)),
    BenchmarkCase("bf16", dtype="bfloat16"),
    BenchmarkCase("per channel", per_channel=True),
    BenchmarkCase("per channel NCHW", _NCHW_SHAPE, axis=1, per_channel=True),
    BenchmarkCase("per channel primes", _PRIME_SHAPE, per_channel=True),
    BenchmarkCase("per channel bf16", dtype="bfloat16", per_channel=True),
    BenchmarkCase("per channel 3 channels", (1_000_003, 3), per_channel=True),
    BenchmarkCase("per channel 8 rows", (8, 4096), per_channel=True),
    BenchmarkCase("per channel 64 intervals", per_channel=True, interval_count=64),
    *(
        BenchmarkCase(f"{count} intervals", interval_count=count)
        for count in (2, 5, 16, 32, 64, 256)
    ),
    BenchmarkCase("frozen slopes", gradients=("x",)),
    BenchmarkCase("forward", gradients=()),
    BenchmarkCase("forward bf16", dtype="bfloat16", gradients=()),
    BenchmarkCase("forward per channel", per_channel=True, gradients=()),
    BenchmarkCase("eager", interface="eager"),
    BenchmarkCase("eager tiny", _TINY_SHAPE, interface="eager"),
    BenchmarkCase("vmap", interface="vmap"),
    BenchmarkCase("per-example gradients", interface="per_example"),
    BenchmarkCase("Linen", interface="linen"),
    BenchmarkCase("NNX", interface="nnx"),
)
