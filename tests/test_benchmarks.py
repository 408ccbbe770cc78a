"""Tests of the benchmark harness, and that the implementations it compares are equivalent."""

import dataclasses
from functools import partial
from types import SimpleNamespace

import jax
import pytest

import jaxacts
from benchmarks import baselines, hlo, operation, speed, splines, workers
from benchmarks.cases import BenchmarkCase
from benchmarks.timing import TimedFunction
from benchmarks.workloads import WORKLOADS, build_program
from tests import reference


@pytest.mark.parametrize(
    "baseline", baselines.IMPLEMENTATIONS.values(), ids=baselines.IMPLEMENTATIONS
)
@pytest.mark.parametrize("per_channel", [False, True])
def test_baseline_matches_reference_mrelu(baseline, per_channel):
    case = BenchmarkCase("", (4, 5, 6), axis=1, per_channel=per_channel)
    x, slopes, cotangent = operation.create_inputs(case)
    function = operation.add_gradients(partial(baseline, breakpoints=case.breakpoints, axis=1))
    y, gradients = jax.jit(function)(x, slopes, cotangent)
    expected_arrays = reference.piecewise(x, slopes, axis=1, cotangent=cotangent)[:3]
    for actual, expected in zip((y, *gradients), expected_arrays, strict=True):
        reference.assert_close(actual, expected)


@pytest.mark.parametrize("shape", [(9,), (4, 9)])
def test_plain_spline_matches_jaxacts_between_the_bounds(shape):
    x, coefficients = reference.normal((20, 4)), reference.normal(shape, 1)
    expected = jaxacts.spline(x, coefficients, (-splines.BOUND, splines.BOUND), base=None)
    reference.assert_close(jax.jit(splines.evaluate_plain_spline)(x, coefficients), expected)


@pytest.mark.parametrize("worker_count", [0, 2])
def test_run_jobs_yields_measurements_in_order_before_raising(worker_count):
    jobs = [
        workers.Job(
            partial(dict, {name: TimedFunction(object), "skipped": None}), round_count, name == "c"
        )
        for round_count, name in enumerate("abcd", 1)
    ]
    results = workers.run_jobs(
        [*jobs, workers.Job(partial(int, "invalid"), 1)], worker_count, object
    )
    sample_counts = [
        {name: len(function.samples) for name, function in next(results).items()} for _ in jobs
    ]
    assert sample_counts == [{"a": 1}, {"b": 2}, {"c": 3}, {"d": 4}]
    with pytest.raises(ValueError, match="invalid"):
        next(results)


@pytest.mark.parametrize(
    "options",
    [
        {"cases": ("tiny",)},
        {"cases": ("tiny",), "parts": ("operation",), "reuse_memory": False},
        {"cases": speed.PAGE_FAULT_CASES, "reuse_memory": False},
    ],
)
def test_write_rejects_incomplete_tables(options):
    with pytest.raises(SystemExit, match="requires complete tables"):
        speed.Benchmark(write=True, **options).run()


@pytest.mark.parametrize(
    "name",
    [
        "backward, channels first, per channel",
        "norm, 8 devices",
        "norm, grelu",
        "backward, vmap",
        "SwiGLU, per channel",
    ],
)
def test_jaxacts_and_where_workloads_compute_equal_gradients(name):
    workload = WORKLOADS[name]
    workload = dataclasses.replace(workload, shape=(2, 4, 3, 8)[-len(workload.shape) :])
    devices = jax.devices("cpu")[: workload.device_count]

    def compute_outputs(implementation):
        program = build_program(workload, implementation, devices)
        arguments = jax.jit(program.create_arguments, out_shardings=program.shardings)()
        return sorted(jax.tree.leaves(jax.jit(program.function)(*arguments)), key=lambda a: a.shape)

    for actual, expected in zip(compute_outputs("jaxacts"), compute_outputs("where"), strict=True):
        reference.assert_close(actual, expected, 0.02)


HLO_TEXT = """
%fused (a: bf16[4,10], b: f32[40]) -> (bf16[4,10], f32[]) {
  %a = bf16[4,10]{1,0} parameter(0)
  %b = f32[40]{0} parameter(1)
  %head = f32[10]{0} slice(%b), slice={[0:10]}
  %zero = f32[] constant(0)
  %negated = bf16[4,10]{1,0} negate(%a)
  %square = bf16[4,10]{1,0} multiply(%negated, %a), metadata={op_name="jit/marked/mul"}
  %total = f32[] reduce(%head, %zero), dimensions={0}, to_apply=%add
  ROOT %both = (bf16[4,10]{1,0}, f32[]) tuple(%square, %total)
}

ENTRY %main (x: bf16[4,10], y: f32[40]) -> f32[40] {
  %x = bf16[4,10]{1,0} parameter(0)
  %y = f32[40]{0} parameter(1)
  %kernel = (bf16[4,10]{1,0}, f32[]) fusion(%x, %y), kind=kInput, calls=%fused
  %library = pred[7]{0} custom-call(%y, %y), custom_call_target="library"
  %start = f32[40]{0} all-reduce-start(%y), to_apply=%add
  ROOT %done = f32[40]{0} all-reduce-done(%start)
}
"""


@pytest.mark.parametrize(("scope", "operation_count"), [("marked", 40 + 1 + 10), ("absent", 0)])
def test_count_program_matches_manual_counts(scope, operation_count):
    memory = SimpleNamespace(temp_size_in_bytes=5)
    compiled = SimpleNamespace(as_text=lambda: HLO_TEXT, memory_analysis=lambda: memory)
    bytes_moved = (80 + 40 + 80 + 4) + (160 + 7)
    expected = bytes_moved, 2, 5, operation_count, {"all-reduce": 160}
    assert hlo.count_program(compiled, scope) == expected
