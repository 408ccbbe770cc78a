"""One process of the job in `test_distributed.py`. It writes the result of each case as JSON."""

import contextlib
import json
import os
import signal
import sys
from pathlib import Path

import jax

from jaxacts.experiments import report
from jaxacts.experiments.comparison import compare_runs
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.runtime.distributed import run_on_primary
from jaxacts.experiments.runtime.signals import Interrupted
from jaxacts.experiments.training import RunSettings, prepare_process, runs
from tests.experiments.comparison.small import compare_small_regression


def get_error_message(function, *arguments):
    try:
        function(*arguments)
    except UserError as error:
        return str(error)
    return None


def configure_cache(directory):
    os.environ["JAXACTS_CACHE"] = str(directory)
    prepare_process()
    return jax.config.jax_compilation_cache_dir


def compare_on_all_hosts(directory, process_index):
    def interrupt_second_host(metrics, state):
        if process_index == 1:
            signal.raise_signal(signal.SIGTERM)

    def train_fn(activation, seed):
        return 1 / (activation == "first" or process_index == 0) + process_index

    report.publish_report = lambda summary, path, console: (path / f"by{process_index}").touch()
    epochs = []
    with contextlib.suppress(Interrupted):
        compare_small_regression(directory / "study", on_epoch=interrupt_second_host)
    summary = compare_small_regression(
        directory / "study", on_epoch=lambda metrics, state: epochs.append(metrics.epoch)
    )
    runs = compare_runs(train_fn, directory / "loop", activations=["first", "second"], seeds=1)
    return {
        "resumed_epochs": epochs,
        "metric": summary["original"].metric,
        "loop": [runs["first"].metric, runs["second"].runs[0].error],
    }


def main(base_directory, process_index):
    local_directory = base_directory / f"host{process_index}"
    shared_directory = base_directory / "shared"
    results = {
        "local_cache": configure_cache(local_directory),
        "unwritable_cache": configure_cache(base_directory / "file"),
        "shared_cache": configure_cache(shared_directory),
    }
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.jit(lambda x: x + 1)(0)

    settings = RunSettings(data=str(local_directory / "dataset.npz"))
    results["local_output"] = get_error_message(runs.train, settings, local_directory / "run")
    results["local_dataset"] = get_error_message(runs.train, settings, shared_directory / "run")
    results |= compare_on_all_hosts(shared_directory, process_index)
    (local_directory / "results.json").write_text(json.dumps(results))

    # Process 0 hosts the coordinator, so it must keep running until process 1 has terminated.
    run_on_primary(lambda: None)
    if process_index == 0:
        signal.pause()
    signal.raise_signal(signal.SIGTERM)
    os._exit(0)  # A normal exit would wait for process 0.


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(os.environ["JAX_PROCESS_ID"]))
