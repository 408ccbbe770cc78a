"""End-to-end runs in subprocesses, with real signals and a shared compilation cache."""

import contextlib
import dataclasses
import json
import os
import shutil
import signal
import time

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.options import format_arguments
from jaxacts.experiments.storage import locks
from jaxacts.experiments.training import Diverged, RunSettings, Trainer, runs
from jaxacts.experiments.training.dispatchers import ResidentDispatcher
from jaxacts.experiments.training.runs.checkpoints import Checkpoints
from tests.experiments.runtime.subprocesses import (
    TIMEOUT_SECONDS,
    create_job_environments,
    start_python,
    wait_for_exit,
)
from tests.experiments.training.small import create_arrays

EPOCH_COUNT = 14
ENTRY_POINT = "from jaxacts.experiments.__main__ import main; main()"


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("runs")


@pytest.fixture(scope="module")
def settings(base_directory):
    names = ("x_train", "y_train", "x_test", "y_test")
    np.savez(base_directory / "dataset.npz", **dict(zip(names, create_arrays(), strict=True)))
    # Covers batch statistics, dropout, augmentation and activation parameters. Unlike Adam, SGD
    # does not amplify rounding errors.
    return RunSettings(
        model="nin_bn",
        width=0.04,
        data=str(base_directory / "dataset.npz"),
        epochs=EPOCH_COUNT,
        batch_size=32,
        recipe="modern",
        optimizer="sgd",
        learning_rate=0.01,
        activation="prelu",
    )


@pytest.fixture(scope="module")
def start_training(base_directory, settings):
    def start_training(out, prelude="", **environ):
        arguments = ["train", *format_arguments(dataclasses.asdict(settings)), f"--out={out}"]
        cache = {
            "JAXACTS_CACHE": str(base_directory),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        source = f"{prelude}\n{ENTRY_POINT}"
        return stack.enter_context(start_python(source, *arguments, **cache | environ))

    with contextlib.ExitStack() as stack:
        yield start_training


def suspend_when(process, condition):
    """Suspends `process` with SIGSTOP while `condition()` is true."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        if condition():
            process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            if condition():
                return
            process.send_signal(signal.SIGCONT)
        time.sleep(0.005)
    process.kill()
    pytest.fail(f"The condition was never true: {process.communicate()}")


def read_metrics(out):
    """Returns the rows of metrics.jsonl without the nondeterministic `images_per_second`."""
    file = out / "metrics.jsonl"
    rows = [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []
    assert all(row.pop("images_per_second") > 0 for row in rows)
    assert [row["epoch"] for row in rows] == list(range(1, len(rows) + 1))
    return rows


def make_next_epoch_condition(out):
    initial_count = len(read_metrics(out))
    return lambda: len(read_metrics(out)) > initial_count


def send_signal_after_next_epoch(process, out, signal_number):
    suspend_when(process, make_next_epoch_condition(out))
    process.send_signal(signal_number)
    process.send_signal(signal.SIGCONT)


def list_checkpoint_steps(out):
    return sorted(int(path.name) for path in (out / "checkpoints").iterdir() if path.name.isdigit())


def restore_final_state(out):
    with ocp.PyTreeCheckpointer() as checkpointer:
        path = out / "checkpoints" / str(list_checkpoint_steps(out)[-1]) / "state"
        tree = checkpointer.metadata(path).item_metadata.tree
        restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
        return checkpointer.restore(path, restore_args=restore_args)


@pytest.fixture(scope="module")
def uninterrupted_run(base_directory, start_training):
    stdout, stderr = wait_for_exit(start_training(base_directory / "uninterrupted"))
    return base_directory / "uninterrupted", stdout, stderr


@pytest.mark.slow
def test_non_terminal_output_is_plain_text_with_learned_slopes(base_directory, uninterrupted_run):
    out, stdout, stderr = uninterrupted_run
    assert stderr == ""
    assert stdout.isascii()
    assert not {"\x1b", "\r"} & set(stdout)
    assert sum(line.startswith("epoch") for line in stdout.splitlines()) == EPOCH_COUNT
    assert len(read_metrics(out)) == EPOCH_COUNT
    (slope,) = jax.tree.leaves(restore_final_state(out)["variables"]["params"]["act8"])
    assert f"act8{slope.item():8.3f}" in stdout
    assert any((base_directory / "xla").iterdir()), "the compilation cache is empty"


def test_resume_is_bitwise_identical_after_sigterm(
    base_directory, start_training, uninterrupted_run
):
    out = base_directory / "terminated"
    process = start_training(out)
    send_signal_after_next_epoch(process, out, signal.SIGTERM)
    assert wait_for_exit(process, 143)[1].startswith(
        f"Stopped at step {list_checkpoint_steps(out)[-1]} of"
    )
    assert_resumes_to_same_result(start_training, out, uninterrupted_run[0])


def assert_resumes_to_same_result(start_training, out, expected_directory):
    # Simulates a crash between saving a checkpoint and writing metrics.jsonl.
    (out / "metrics.jsonl").write_text("")
    wait_for_exit(start_training(out))
    assert read_metrics(out) == read_metrics(expected_directory)
    chex.assert_trees_all_equal(restore_final_state(out), restore_final_state(expected_directory))
    assert len(list((out / "checkpoints").iterdir())) == 2


@pytest.mark.slow
def test_resume_is_bitwise_identical_after_sigkill_and_disk_full(
    base_directory, settings, start_training, uninterrupted_run
):
    out = base_directory / "interrupted"

    process = start_training(out)
    suspend_when(process, make_next_epoch_condition(out))
    with pytest.raises(UserError, match="in progress"):
        runs.train(settings, out)
    process.kill()
    wait_for_exit(process, -signal.SIGKILL)

    def is_save_in_progress():
        with contextlib.suppress(FileNotFoundError):
            return any(out.glob("checkpoints/*tmp*/state*/*"))

    process, has_new_epoch = start_training(out), make_next_epoch_condition(out)
    suspend_when(process, lambda: has_new_epoch() and is_save_in_progress())
    process.kill()
    wait_for_exit(process, -signal.SIGKILL)
    assert list_checkpoint_steps(out)[-1] == 3 * len(read_metrics(out)), (
        "only the current epoch is lost"
    )
    with pytest.raises(UserError, match=f"of its {EPOCH_COUNT} epochs"):
        runs.load_model(out)

    # A file size limit simulates a full disk.
    steps, rows = list_checkpoint_steps(out), read_metrics(out)
    set_size_limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))"
    # Disables compilation cache writes, which would also fail and print a warning.
    _, stderr = wait_for_exit(
        start_training(out, set_size_limit, JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="inf"), 1
    )
    assert stderr.startswith("error: A checkpoint could not be saved")
    assert len(stderr.splitlines()) == 1, stderr
    assert (list_checkpoint_steps(out), read_metrics(out)) == (steps, rows)
    assert_resumes_to_same_result(start_training, out, uninterrupted_run[0])


@pytest.mark.slow
def test_run_resumes_on_one_device_two_processes_and_eight_devices(
    base_directory, settings, start_training, uninterrupted_run
):
    out = base_directory / "resharded"
    process = start_training(out)
    send_signal_after_next_epoch(process, out, signal.SIGINT)
    assert wait_for_exit(process, 130)[1].startswith(
        f"Stopped at step {list_checkpoint_steps(out)[-1]} of"
    )

    primary, secondary = (start_training(out, **environ) for environ in create_job_environments(2))
    send_signal_after_next_epoch(secondary, out, signal.SIGTERM)
    assert "test accuracy" in wait_for_exit(primary, 143)[0]
    assert "test accuracy" not in wait_for_exit(secondary, 143)[0]
    last_step = list_checkpoint_steps(out)[-1]
    assert len(list(out.glob(f"checkpoints/{last_step}/state/ocdbt.process_*"))) == 2

    state = runs.train(settings, out, quiet=True).state
    assert len(state.step.devices()) == 8
    chex.assert_trees_all_close(read_metrics(out), read_metrics(uninterrupted_run[0]), rtol=1e-3)
    chex.assert_trees_all_close(
        state.variables, restore_final_state(uninterrupted_run[0])["variables"], atol=1e-3
    )
    starts = json.loads((out / "run.json").read_text())["starts"]
    assert [start["hardware"]["devices"] for start in starts] == [1, 2, 8]


def test_load_model_and_evaluate_reproduce_test_accuracy(
    base_directory, settings, uninterrupted_run
):
    out, last_metrics = uninterrupted_run[0], read_metrics(uninterrupted_run[0])[-1]
    *_, images, labels = create_arrays()
    model = runs.load_model(out)
    predictions = np.argmax(np.asarray(model(images)), axis=1)
    assert np.mean(predictions == labels) == last_metrics["test_accuracy"]
    with pytest.raises(UserError, match=r"uint8 array of shape \(N, 8, 8, 3\), got float"):
        model(images / 255)

    moved_dataset = shutil.copy(settings.data, base_directory / "moved.npz")
    assert runs.evaluate(out, str(moved_dataset))[0] == pytest.approx(
        (last_metrics["test_loss"], last_metrics["test_accuracy"]), rel=1e-5
    )
    with pytest.raises(UserError, match="do not match the run's dataset fingerprint"):
        runs.evaluate(out, "digits")


@pytest.fixture
def run_before_last_epoch(uninterrupted_run, tmp_path, monkeypatch):
    """A run directory with one epoch left. Its steps do nothing, to save compilation time."""
    out = shutil.copytree(uninterrupted_run[0], tmp_path / "run")
    shutil.rmtree(out / "checkpoints" / str(list_checkpoint_steps(out)[-1]))

    def increment_step(state, *_):
        return state.replace(step=state.step + 1)

    monkeypatch.setattr(ResidentDispatcher, "compile_step", lambda *arguments: increment_step)
    return out


def test_divergence_keeps_last_finite_checkpoint(
    settings, run_before_last_epoch, uninterrupted_run, monkeypatch
):
    out = run_before_last_epoch

    def run_diverging_step(state, *_):
        return state.replace(step=state.step + 1, finite=np.False_)

    monkeypatch.setattr(ResidentDispatcher, "compile_step", lambda *arguments: run_diverging_step)
    with pytest.raises(
        Diverged, match=rf"(?s)epoch {EPOCH_COUNT}.*checkpoints/{3 * EPOCH_COUNT - 3}"
    ):
        runs.train(settings, out, quiet=True)
    assert list_checkpoint_steps(out) == [3 * EPOCH_COUNT - 3]
    assert read_metrics(out) == read_metrics(uninterrupted_run[0])[:-1]


def test_sigterm_during_last_save_raises_interrupted(settings, run_before_last_epoch, monkeypatch):
    save = Checkpoints.save

    def signal_and_save(*arguments):
        signal.raise_signal(signal.SIGTERM)
        save(*arguments)

    monkeypatch.setattr(Checkpoints, "save", signal_and_save)
    with pytest.raises(runs.Interrupted):
        runs.train(settings, run_before_last_epoch, quiet=True)
    assert len(read_metrics(run_before_last_epoch)) == EPOCH_COUNT


def test_run_saves_nothing_after_losing_its_lock(settings, run_before_last_epoch, monkeypatch):
    out, epochs = run_before_last_epoch, Trainer.epochs

    def lose_lock_and_train(*arguments, **keywords):
        monkeypatch.setattr(locks._Lease, "_read", lambda _: "other owner")
        time.sleep(4 * locks.HEARTBEAT_SECONDS)
        return epochs(*arguments, **keywords)

    monkeypatch.setattr(locks, "is_in_bucket", lambda path: True)
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(Trainer, "epochs", lose_lock_and_train)
    with pytest.raises(UserError, match="taken over"):
        runs.train(settings, out, quiet=True)
    assert list_checkpoint_steps(out) == [3 * EPOCH_COUNT - 3]
    assert len(read_metrics(out)) == EPOCH_COUNT - 1


def test_corrupted_checkpoint_error_names_its_directory(
    base_directory, start_training, uninterrupted_run
):
    out = shutil.copytree(uninterrupted_run[0], base_directory / "corrupted")
    for file in out.glob(f"checkpoints/{3 * EPOCH_COUNT}/state/ocdbt.process_0/d/*"):
        file.write_bytes(b"")
    _, stderr = wait_for_exit(start_training(out), 1)
    assert f"checkpoints/{3 * EPOCH_COUNT} could not be read" in stderr
    assert len(stderr.splitlines()) == 1, stderr


def test_load_model_rejects_checkpoint_with_missing_layer(base_directory, uninterrupted_run):
    out = shutil.copytree(uninterrupted_run[0], base_directory / "renamed")
    index = out / f"checkpoints/{3 * EPOCH_COUNT}/state/_METADATA"
    index.write_text(index.read_text().replace('"key": "act8"', '"key": "act0"'))
    with pytest.raises(UserError, match=r"could not be read.*params/act8"):
        runs.load_model(out)
