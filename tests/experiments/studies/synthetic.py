"""Studies with synthetic results, for testing storage, statistics and reports without training."""

import dataclasses

import numpy as np

from jaxacts.experiments.console import make_console
from jaxacts.experiments.studies.config import StudyConfig
from jaxacts.experiments.studies.results import LayerProfile, RunResult
from jaxacts.experiments.studies.study import ActivationPlan, Study
from jaxacts.experiments.studies.study_directory import StudyDirectory
from jaxacts.experiments.tasks.metric import FRACTION, Metric
from jaxacts.experiments.training import Experiment

EPOCHS = 4
LEARNING_RATE = 0.003
ACCURACY = Metric("accuracy", "accuracy", True, FRACTION)
LOSS = Metric("cross-entropy", "loss", False, "nats")


def create_config(metric=ACCURACY, **settings):
    sizes = {"classes": 10, "train": 50_000, "validation": 5000, "test": 10_000}
    settings = {"model": "nin", "width": 0.25, "epochs": EPOCHS, **settings}
    return StudyConfig(
        settings,
        "cifar10",
        "ab" * 32,
        sizes,
        "reduced",
        "The images are JPEG copies.",
        0,
        metric=metric,
    )


def create_run(
    activation,
    seed,
    accuracy,
    *,
    learning_rate=LEARNING_RATE,
    split="test",
    layer_count=0,
    device="cpu",
    step_seconds=0.02,
    weight_decay=None,
):
    """Returns a run with final `accuracy`, or one that diverges in epoch 2 if that is None."""
    progress = 1 - np.linspace(1, 0, EPOCHS) ** 2 / 2
    curve = [0.1] if accuracy is None else (accuracy * progress).tolist()
    losses = [float(-np.log(value)) for value in curve]
    x = np.linspace(-3, 3, 161)
    histogram = np.rint(1000 * np.exp(-(x[2::4] ** 2))).astype(int).tolist()
    hardware = {"backend": "cpu", "device": device, "devices": 1, "system": "Linux", "cpu_cores": 2}
    return RunResult(
        *(activation, learning_rate, seed, split, losses, losses, curve),
        diverged_in=2 if accuracy is None else None,
        step_seconds=step_seconds,
        seconds=1.0,
        weight_decay=weight_decay,
        weights=1000,
        activation_parameters=0 if activation == "relu" else 64,
        environment={"hardware": hardware, "versions": {"jax": "0.10.2"}},
        layers=[
            LayerProfile(
                f"act{i + 1}",
                [-3, 3],
                histogram,
                np.maximum(x, 0.1 * i * x).tolist(),
                0.1 * i,
                initial_curve=None if activation == "relu" else np.maximum(x, 0.25 * x).tolist(),
            )
            for i in range(layer_count if accuracy is not None else 0)
        ],
    )


def create_study(accuracies, *, first_seed=0, layer_count=0, metric=ACCURACY, **options):
    """Returns a study of `{activation: [accuracy per seed]}`. The first key is the baseline."""
    study = Study(
        create_config(metric), next(iter(accuracies)), "test", commands=["jaxacts compare --out x"]
    )
    for name, final_accuracies in accuracies.items():
        seeds = list(range(first_seed, first_seed + len(final_accuracies)))
        study.add_plan(ActivationPlan(name, "test", [LEARNING_RATE], seeds, seeds))
        for seed, accuracy in zip(seeds, final_accuracies, strict=True):
            profile_count = layer_count if seed == first_seed else 0
            add_runs(study, create_run(name, seed, accuracy, layer_count=profile_count, **options))
    return study


def create_custom_loop_study(curves, metric=LOSS):
    """Returns a study of `{activation: [curve per seed]}`. A string is a failed run's error."""
    config = StudyConfig({"model": "mlp", "width": "wide"}, "", "", {}, "", "", 0, metric=metric)
    study = Study(config, next(iter(curves)), "test")
    for name, seed_curves in curves.items():
        seeds = list(range(len(seed_curves)))
        study.add_plan(ActivationPlan(name, "test", [], seeds, seeds))
        for seed, curve in enumerate(seed_curves):
            error = curve if isinstance(curve, str) else None
            run = dataclasses.replace(
                create_run(name, seed, 0.5, learning_rate=None),
                train_loss=[],
                loss=[],
                metric=[] if error else curve,
                diverged_in=1 if error else None,
                error=error,
                step_seconds=None if error or len(curve) == 1 else 2.0,
                weights=None,
                activation_parameters=None,
            )
            add_runs(study, run)
    return study


def set_step_seconds(study, activation, step_seconds):
    runs = [run for run in study.runs.values() if run.activation == activation]
    add_runs(study, *(dataclasses.replace(run, step_seconds=step_seconds) for run in runs))


def add_runs(study, *runs):
    study.runs.update({run.key: run for run in runs})


def save_study(study, path):
    directory = StudyDirectory(path)
    with directory.lock_and_load(directory.validate_contents):
        directory.write_plan(study)
        for run in study.runs.values():
            directory.write_run(study.setup, run)
    return directory


def start_study(output_directory, **options):
    """Creates or resumes a study without training, and returns the job."""
    from jaxacts.experiments.comparison import ComparisonConfig
    from jaxacts.experiments.comparison.api import create_builtin_job

    job = create_builtin_job(
        Experiment(**options), ComparisonConfig(activations=("relu",), seeds=1), output_directory
    )
    job.run(make_console(quiet=True), deadline=0)
    return job
