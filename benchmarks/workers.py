"""Compiles benchmark jobs in parallel, then times them serially so that they do not interfere."""

import gc
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from typing import NamedTuple

from benchmarks import timing
from benchmarks.timing import Measurements, TimedFunctions


class Job(NamedTuple):
    """Functions to time together. A job that `compiles_slowly` gets a dedicated process."""

    prepare: Callable[[], TimedFunctions]
    round_count: int
    compiles_slowly: bool = False


_prepared_jobs: dict[int, tuple[TimedFunctions, int]] = {}


def run_jobs(
    jobs: Sequence[Job], worker_count: int, initializer: Callable[[], object]
) -> Iterator[Measurements]:
    """Yields each job's measurements in order. Each worker process calls `initializer` first.

    If `worker_count` is 0, the jobs run in this process, with one in memory at a time. A job's
    exception is raised only after the measurements of all earlier jobs have been yielded.
    """
    if not worker_count:
        for index, job in enumerate(jobs):
            _prepare_job(index, job)
            yield _measure_job(index)
        return
    fast_job_indices = [index for index, job in enumerate(jobs) if not job.compiles_slowly]
    worker_assignments = [[index] for index, job in enumerate(jobs) if job.compiles_slowly]
    worker_assignments += [
        fast_job_indices[offset::worker_count]
        for offset in range(min(worker_count, len(fast_job_indices)))
    ]
    context = multiprocessing.get_context("spawn")
    pools = {
        ProcessPoolExecutor(1, context, initializer): indices for indices in worker_assignments
    }
    prepare_futures = {
        i: pool.submit(_prepare_job, i, jobs[i]) for pool, indices in pools.items() for i in indices
    }
    wait(prepare_futures.values())
    measure_futures = {}
    for pool, indices in pools.items():
        with pool:  # On exit, the worker process terminates and releases its device memory.
            measure_futures |= {
                i: pool.submit(_measure_job, i)
                for i in indices
                if not prepare_futures[i].exception()
            }
    for index in range(len(jobs)):
        prepare_futures[index].result()
        yield measure_futures[index].result()


def _prepare_job(index: int, job: Job) -> None:
    gc.collect()
    _prepared_jobs[index] = job.prepare(), job.round_count


def _measure_job(index: int) -> Measurements:
    return timing.measure_interleaved(*_prepared_jobs.pop(index))
