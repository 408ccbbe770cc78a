"""In-memory training. The subpackage ``runs`` adds an output directory and checkpoints."""

from jaxacts.experiments.runtime.process import prepare_process
from jaxacts.experiments.training.activation import Activation
from jaxacts.experiments.training.callbacks import TensorBoardLogger
from jaxacts.experiments.training.epoch_metrics import EpochMetrics
from jaxacts.experiments.training.options import Experiment, RunSettings, TrainingOptions
from jaxacts.experiments.training.steps import TrainState
from jaxacts.experiments.training.trainer import Diverged, Result, Stopped, Trainer

__all__ = [
    "Activation",
    "Diverged",
    "EpochMetrics",
    "Experiment",
    "Result",
    "RunSettings",
    "Stopped",
    "TensorBoardLogger",
    "TrainState",
    "Trainer",
    "TrainingOptions",
    "prepare_process",
]
