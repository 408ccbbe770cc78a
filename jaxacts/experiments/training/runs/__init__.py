"""Resumable training runs, with checkpoints in a local directory or a bucket."""

from jaxacts.experiments.runtime.signals import Interrupted
from jaxacts.experiments.training.runs.inference import TrainedModel, evaluate, load_model
from jaxacts.experiments.training.runs.run import train

__all__ = ["Interrupted", "TrainedModel", "evaluate", "load_model", "train"]
