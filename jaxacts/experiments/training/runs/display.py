"""The lines that a run prints."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from jaxacts import linen, optim
from jaxacts._activations.continuous_mrelu import ContinuousMReLUParameterization
from jaxacts._activations.mrelu import BREAKPOINTS_DIVISOR, MReLUParameterization
from jaxacts._activations.spline import BOUNDS, SplineParameterization
from jaxacts.experiments.tasks import Metric
from jaxacts.experiments.training.activation import Activation
from jaxacts.experiments.training.adapters import Variables
from jaxacts.experiments.training.epoch_metrics import EpochMetrics
from jaxacts.experiments.training.options import RunSettings
from jaxacts.experiments.training.trainer import Trainer

_POINT_COUNT = 9


def describe_run(settings: RunSettings, trainer: Trainer) -> str:
    dataset = trainer.dataset
    shape = "x".join(map(str, dataset.train.images.shape[1:]))
    shape = f"{shape} bytes" if settings.is_text else f"{shape}, in {dataset.num_classes} classes"
    return (
        f"{settings.model} with {settings.activation}: {trainer.parameter_count:,} parameters, "
        f"in {settings.dtype} on {jax.device_count()} x {jax.devices()[0].device_kind}\n"
        f"{dataset.name}: {len(dataset.train):,} training and {len(dataset.test):,} test examples "
        f"of {shape}"
    )


def describe_evaluation(loss: float, value: float, metric: Metric) -> str:
    suffix = "" if metric.key == "loss" else f"  test {metric.name} {metric.format_value(value):>6}"
    return f"test loss {loss:.4f}{suffix}"


def describe_epoch(metrics: EpochMetrics, trainer: Trainer) -> str:
    epochs = trainer.options.epochs
    return (
        f"epoch {metrics.epoch:{len(str(epochs))}}/{epochs}  train loss {metrics.train_loss:.4f}  "
        f"{describe_evaluation(metrics.test_loss, metrics.test_metric, trainer.task.metric)}  "
        f"{metrics.images_per_second:,.0f} examples/s"
    )


def describe_activations(activation: Activation, variables: Variables) -> list[str]:
    """Returns a heading for each activation parameter's name, and its values in each layer."""
    params = traverse_util.flatten_dict(variables["params"])
    is_activation_param = traverse_util.flatten_dict(optim.activation_mask(variables["params"]))
    arrays = params | traverse_util.flatten_dict(variables.get(linen.STATE_COLLECTION, {}))
    layers_by_heading: dict[str, dict[str, np.ndarray]] = {}
    for path in sorted(arrays):
        if is_activation_param.get(path, True) and path[-1] != BREAKPOINTS_DIVISOR:
            siblings = {key[-1]: value for key, value in arrays.items() if key[:-1] == path[:-1]}
            heading, values = _describe_parameter(activation.layer, path[-1], siblings)
            layers_by_heading.setdefault(heading, {})[path[0]] = np.asarray(values)
    lines = []
    for heading, layers in layers_by_heading.items():
        is_per_channel = any(value.ndim > 1 for value in layers.values())
        lines.append(f"Learned {heading}{' (the mean over channels)' * is_per_channel}:")
        for layer, value in layers.items():
            numbers = "".join(f" {x:7.3f}" for x in np.atleast_2d(value).mean(axis=0))
            lines.append(f"  {layer:{max(map(len, layers))}}{numbers}")
    return lines


def _describe_parameter(layer: Any, name: str, arrays: Variables) -> tuple[str, Any]:
    """Returns a heading for the parameter `name` among a layer's `arrays`, and values to print."""
    heading = name.removeprefix("activation_").replace("_", " ")
    definition = getattr(layer, "parameterization", None)
    if definition is None or name != definition.trainable_names[0]:
        return heading, arrays[name]
    if isinstance(definition, SplineParameterization):
        lower, upper = np.asarray(arrays.get(BOUNDS, definition.bounds))
        points = np.linspace(lower, upper, _POINT_COUNT)
        heading = f"function at {_POINT_COUNT} uniformly spaced points between its bounds"
        heading += "" if definition.calibrated else ", {:g} and {:g}".format(*definition.bounds)
        return heading, definition.compute_curves(arrays, jnp.float32(points))
    if isinstance(definition, MReLUParameterization) and not definition.calibrated:
        heading += " around " + ", ".join(f"{x:g}" for x in definition.breakpoints)
    if isinstance(definition, ContinuousMReLUParameterization):
        return heading, definition.compute_slopes(arrays)
    return heading, arrays[name]
