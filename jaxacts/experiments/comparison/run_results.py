"""Assembles the saved result of a run from its trainer, metrics and final state."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jaxacts import calibration, optim
from jaxacts.experiments.runtime.environment import describe_environment
from jaxacts.experiments.studies.results import (
    METRIC_DIGITS,
    LayerProfile,
    RunKey,
    RunResult,
    round_significant,
)
from jaxacts.experiments.training import EpochMetrics, Trainer, TrainState
from jaxacts.experiments.training.activation import CUSTOM_SCOPE
from jaxacts.experiments.training.adapters import Variables

type MeasureExtras = Callable[[Trainer, TrainState], dict[str, Any]]

_BIN_COUNT = 40
_POINT_COUNT = 161
# About 40 CIFAR images, which give each layer tens of thousands of inputs or more.
_SAMPLED_VALUE_COUNT = 2**17
_SAMPLED_TOKEN_COUNT = 2**10
_MAX_SAMPLE_SIZE = 256


def create_run_result(
    key: RunKey,
    trainer: Trainer,
    history: Sequence[EpochMetrics],
    seconds: float,
    weight_count: int | None,
) -> RunResult:
    """An incomplete ``history`` means divergence. ``weight_count`` is None for a built-in model."""
    params = trainer.abstract_state.variables["params"]
    if weight_count is None:
        leaves = zip(*map(jax.tree.leaves, (params, optim.activation_mask(params))), strict=True)
        weight_count = sum(leaf.size for leaf, is_activation in leaves if not is_activation)
    step_times = [trainer.batch_size / epoch.images_per_second for epoch in history]
    return RunResult(
        **key._asdict(),
        train_loss=round_significant([epoch.train_loss for epoch in history]),
        loss=round_significant([epoch.test_loss for epoch in history]),
        metric=round_significant([epoch.test_metric for epoch in history], METRIC_DIGITS),
        diverged_in=len(history) + 1 if len(history) < trainer.options.epochs else None,
        step_seconds=round_significant(min(step_times)) if history else None,
        seconds=round_significant(seconds),
        weights=weight_count,
        activation_parameters=trainer.parameter_count - weight_count,
        environment=describe_environment(),
    )


def profile_layers(trainer: Trainer, state: TrainState, initial: Variables) -> list[LayerProfile]:
    """Observes each activation layer on a fixed sample of the training examples.

    ``initial`` has the variables before training.
    """
    example_size = sum(x[0].size for x in jax.tree.leaves(trainer.sample))
    size = min(_MAX_SAMPLE_SIZE, max(8, _SAMPLED_VALUE_COUNT // example_size))
    if trainer.task.has_token_inputs:  # A token becomes a vector.
        size = max(1, min(size, _SAMPLED_TOKEN_COUNT // example_size))
    sample = trainer.dataset.get_sample(size).images
    variables, scaling = jax.device_get((state.variables, state.scaling))

    def get_initial(observation: calibration.Observation) -> calibration.Observation | None:
        if observation.parameterization is None:
            return None
        params = trainer.adapter.get_layer_params(initial, observation.path)
        values = {name: params[name] for name in observation.parameterization.trainable_names}
        return dataclasses.replace(observation, parameters={**observation.parameters, **values})

    return [
        _profile_layer(name.replace(f"/{CUSTOM_SCOPE}", ""), observation, get_initial(observation))
        for name, observation in trainer.adapter.observe(variables, scaling(sample)).items()
        if not observation.inputs.nonfinite
    ]


def _profile_layer(
    name: str, observation: calibration.Observation, initial: calibration.Observation | None
) -> LayerProfile:
    limits, heights, curves = calibration.compute_profile(
        observation, _BIN_COUNT, _POINT_COUNT, round_significant
    )

    def average_channels(curves: np.ndarray) -> Any:
        return round_significant(np.nan_to_num(curves.reshape(-1, _POINT_COUNT).mean(axis=0)))

    return LayerProfile(
        name,
        list(limits),
        np.rint(1000 * heights / (heights.max() or 1)).astype(int).tolist(),
        average_channels(curves),
        round_significant(np.nan_to_num(observation.output_mean)),
        average_channels(initial.curves(np.linspace(*limits, _POINT_COUNT))) if initial else None,
    )
