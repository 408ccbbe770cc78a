"""The lines that a run prints."""

import jax
import numpy as np
from flax import traverse_util

from jaxacts import linen, optim
from jaxacts._activations.mrelu import BREAKPOINTS_DIVISOR
from jaxacts.experiments.tasks import Metric
from jaxacts.experiments.training.activation import Activation
from jaxacts.experiments.training.adapters import Variables
from jaxacts.experiments.training.epoch_metrics import EpochMetrics
from jaxacts.experiments.training.options import RunSettings
from jaxacts.experiments.training.trainer import Trainer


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


def describe_activations(activation: Activation, params: Variables) -> list[str]:
    """Returns a heading for each activation parameter's name, and its values in each layer."""
    is_activation_param = traverse_util.flatten_dict(optim.activation_mask(params))
    layers_by_name: dict[str, dict[str, np.ndarray]] = {}
    for path, value in sorted(traverse_util.flatten_dict(params).items()):
        if is_activation_param[path] and path[-1] != BREAKPOINTS_DIVISOR:
            layers_by_name.setdefault(path[-1], {})[path[0]] = np.asarray(value)
    lines = []
    for name, layers in layers_by_name.items():
        note = ""
        if isinstance(activation.layer, linen.MReLU) and not activation.calibrated:
            note += " around " + ", ".join(f"{x:g}" for x in activation.layer.breakpoints)
        if any(value.ndim > 1 for value in layers.values()):
            note += " (the mean over channels)"
        lines.append(f"Learned {name.removeprefix('activation_').replace('_', ' ')}{note}:")
        for layer, value in layers.items():
            numbers = "".join(f" {x:7.3f}" for x in np.atleast_2d(value).mean(axis=0))
            lines.append(f"  {layer:{max(map(len, layers))}}{numbers}")
    return lines
