"""Benchmarks the train steps and epochs of `jaxacts train`."""

import dataclasses
import time
from functools import partial

import jax
import numpy as np

from benchmarks import baselines, timing
from benchmarks.timing import TimedFunction
from jaxacts import PARTITIONS
from jaxacts.experiments import data
from jaxacts.experiments.training import Activation, Experiment, Trainer


def build_timed_functions(experiment: Experiment) -> timing.TimedFunctions:
    """Prepares one train step on random CIFAR-sized images for each activation."""
    dataset = _create_dataset(2048, 10)
    mrelu = Activation.parse("mrelu")
    baseline = partial(baselines.IMPLEMENTATIONS["compare_all"], breakpoints=PARTITIONS[2], axis=-1)
    activations = {
        "ReLU": Activation.parse("relu"),
        "BReLU": Activation.parse("brelu"),
        "MReLU": mrelu,
        "MReLU per channel": Activation.parse("mrelu:per_channel=true"),
        "plain MReLU": dataclasses.replace(
            mrelu, factory=partial(baselines.Layer, baseline, (0.25,) * 4 + (1.0,) * 4)
        ),
    }

    def prepare_step(activation: Activation) -> TimedFunction:
        model = experiment.build_model(activation, dataset.num_classes)
        trainer = Trainer(model, dataset, experiment, devices=jax.devices()[:1])
        state, batches = trainer.start(), trainer.dispatcher.get_batch_indices(0, 0)
        start_time = time.perf_counter()
        step = trainer.dispatcher.train_step.lower(
            state, trainer.dispatcher.train_split, batches
        ).compile()
        compile_seconds, memory = time.perf_counter() - start_time, step.memory_analysis()

        def run_step() -> object:
            nonlocal state
            state = step(state, trainer.dispatcher.train_split, batches)
            return state

        total_bytes = (
            memory.temp_size_in_bytes + memory.argument_size_in_bytes - dataset.train.images.nbytes
        )
        return TimedFunction(run_step, compile_seconds, memory.temp_size_in_bytes, total_bytes)

    prepare_step(Activation.parse("elu"))  # warmup: the first compilation loads modules
    return {name: prepare_step(activation) for name, activation in activations.items()}


def build_timed_epoch(
    experiment: Experiment,
    steps_per_dispatch: int | None,
    sizes: tuple[int, int] = (50_000, 10_000),
) -> timing.TimedFunctions:
    """Prepares one MReLU epoch with evaluation per call. `sizes` are the train and test sizes."""
    activation = Activation.parse("mrelu")
    model = experiment.build_model(activation, 10)
    trainer = Trainer(
        model, _create_dataset(*sizes), experiment, steps_per_dispatch=steps_per_dispatch
    )
    epochs = trainer.epochs(trainer.start())
    next(epochs)  # warmup, which compiles the steps
    return {"jaxacts": TimedFunction(lambda: next(epochs)[0])}


def _create_dataset(train_size: int, test_size: int) -> data.Dataset:
    images = np.random.default_rng(0).integers(0, 256, (train_size, 32, 32, 3), np.uint8)
    labels = np.arange(train_size) % 10
    return data.from_arrays(images, labels, images[:test_size], labels[:test_size])
