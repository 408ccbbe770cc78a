"""Times functions in interleaved rounds, so that changes in machine load affect all of them."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import psutil

_SAMPLE_SECONDS = 0.02
_IDLE_POLL_SECONDS = 0.01
_IDLE_TIMEOUT_SECONDS = 0.5


@dataclasses.dataclass
class TimedFunction:
    """A function and its measurements. `run` dispatches the work; `wait` blocks on its result."""

    run: Callable[[], object]
    compile_seconds: float | None = None
    scratch_bytes: int | None = None
    total_bytes: int | None = None
    bytes_moved: int | None = None
    wait: Callable[[Any], object] = jax.block_until_ready
    samples: list[float] = dataclasses.field(default_factory=list)

    @property
    def median_seconds(self) -> float:
        return float(np.median(self.samples))

    @property
    def relative_half_iqr(self) -> float:
        """Half the interquartile range, as a fraction of the median."""
        lower, upper = np.quantile(self.samples, [0.25, 0.75])
        return float(upper - lower) / 2 / self.median_seconds

    def compute_time_ratio(self, other: "TimedFunction") -> float:
        """Returns the median over rounds of `self.samples / other.samples`."""
        return float(np.median(np.divide(self.samples, other.samples)))


type TimedFunctions = Mapping[str, TimedFunction | None]
type Measurements = Mapping[str, TimedFunction]


def get_scratch_limit() -> int:
    """Returns the scratch size in bytes above which a function is skipped."""
    statistics = jax.devices()[0].memory_stats()
    return (statistics["bytes_limit"] if statistics else psutil.virtual_memory().total) // 3


def prepare_jit(function: Callable[..., Any], *args: Any) -> TimedFunction | None:
    """Compiles `function` with `jit`. Returns None if its scratch memory exceeds the limit."""
    function = jax.jit(function)
    start_time = time.perf_counter()
    memory = function.lower(*args).compile().memory_analysis()
    compile_seconds = time.perf_counter() - start_time
    if memory.temp_size_in_bytes > get_scratch_limit():
        return None
    return TimedFunction(lambda: function(*args), compile_seconds, memory.temp_size_in_bytes)


def prepare_eager(function: Callable[..., Any], *args: Any) -> TimedFunction:
    return TimedFunction(lambda: function(*args))


def measure_interleaved(timed_functions: TimedFunctions, round_count: int) -> Measurements:
    """Records one sample per function per round, each from about `_SAMPLE_SECONDS` of calls."""
    functions = {name: function for name, function in timed_functions.items() if function}
    call_counts = {}
    for name, function in functions.items():
        _time_calls(function)  # warmup
        call_counts[name] = int(_SAMPLE_SECONDS / _time_calls(function))
    for _ in range(round_count):
        for name, function in functions.items():
            _wait_until_idle()
            if call_counts[name]:
                _time_calls(function)  # warms the caches
            function.samples.append(_measure_sample(function, max(call_counts[name], 1)))
    # Replacing the closures releases their arrays and makes the results picklable.
    return {name: dataclasses.replace(f, run=object, wait=id) for name, f in functions.items()}


def _wait_until_idle() -> None:
    """Waits for PyTorch's threads, which busy-wait after a call and would skew the next sample."""
    deadline = time.perf_counter() + _IDLE_TIMEOUT_SECONDS
    while time.perf_counter() < deadline:
        start_time = time.process_time()
        time.sleep(_IDLE_POLL_SECONDS)
        if time.process_time() - start_time < _IDLE_POLL_SECONDS / 10:
            return


def _measure_sample(function: TimedFunction, call_count: int) -> float:
    if jax.default_backend() == "cpu":
        return float(np.median([_time_calls(function) for _ in range(call_count)]))
    # Synchronize only once, as a training loop does: it takes about as long as one call.
    return _time_calls(function, call_count) / call_count


def _time_calls(function: TimedFunction, call_count: int = 1) -> float:
    start_time = time.perf_counter()
    for _ in range(call_count - 1):
        function.run()
    function.wait(function.run())
    return time.perf_counter() - start_time
