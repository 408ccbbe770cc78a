"""``--batch-size auto``: chooses the batch size and the learning rate for the hardware."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxacts.experiments.data import Dataset
from jaxacts.experiments.runtime.distributed import broadcast_from_primary
from jaxacts.experiments.tasks import Task
from jaxacts.experiments.training.adapters import LinenAdapter, ModelAdapter
from jaxacts.experiments.training.forward_pass import ForwardPass
from jaxacts.experiments.training.inputs import get_abstract_batch
from jaxacts.experiments.training.optimizers import OPTIMIZERS
from jaxacts.experiments.training.options import TrainingOptions
from jaxacts.experiments.training.sharding import get_memory_limit

# The batch size that the default learning rates were tuned for, and the choice on a CPU.
BASE_BATCH_SIZE = 64
MAX_EXAMPLES_PER_DEVICE = 512
MIN_STEPS_PER_EPOCH = 20
# The fraction of a device's memory for the layer outputs of one forward pass. The remainder is
# for the backward pass, convolution workspaces, the training state and the dataset.
LAYER_OUTPUT_MEMORY_FRACTION = 0.25


def choose_auto_options(
    options: TrainingOptions,
    adapter: ModelAdapter,
    dataset: Dataset,
    devices: Sequence[Any] | None = None,
    task: Task | None = None,
) -> dict[str, Any]:
    """Returns the option values that ``batch_size="auto"`` stands for; empty for an integer.

    They are ``batch_size`` and, if ``options.learning_rate`` is None, ``learning_rate``. With
    several processes, all must call this function.
    """
    if options.batch_size != "auto":
        return {}
    batch_size = _choose_batch_size(adapter, dataset, devices or jax.devices(), task)
    if options.learning_rate is not None or not isinstance(options.optimizer, str):
        return {"batch_size": batch_size}
    base_rate = options.resolve_defaults().learning_rate
    assert isinstance(base_rate, float)
    learning_rate = base_rate * OPTIMIZERS[options.optimizer].batch_factor(
        batch_size / BASE_BATCH_SIZE
    )
    # Rounded because it appears in file names. An unscaled one stays equal to the default.
    learning_rate = base_rate if batch_size == BASE_BATCH_SIZE else float(f"{learning_rate:.3g}")
    return {"batch_size": batch_size, "learning_rate": learning_rate}


def _choose_batch_size(
    adapter: ModelAdapter, dataset: Dataset, devices: Sequence[Any], task: Task | None
) -> int:
    if devices[0].platform == "cpu":
        return BASE_BATCH_SIZE
    max_for_steps = max(BASE_BATCH_SIZE, len(dataset.train) // MIN_STEPS_PER_EPOCH)
    available_bytes = LAYER_OUTPUT_MEMORY_FRACTION * get_memory_limit(devices)
    max_per_device = min(
        max_for_steps / len(devices),
        available_bytes / _count_bytes_per_example(adapter, dataset, task),
    )
    per_device = MAX_EXAMPLES_PER_DEVICE
    while per_device > max(1, max_per_device):
        per_device //= 2
    # Processes must agree, even if their devices report different memory limits.
    return int(broadcast_from_primary(np.int32(per_device * len(devices))))


def _count_bytes_per_example(adapter: ModelAdapter, dataset: Dataset, task: Task | None) -> float:
    """Returns the size of one input and of every module's output for it, without compiling."""
    if not isinstance(adapter, LinenAdapter):
        return 4 * ForwardPass.trace(adapter, dataset, task or dataset.task).values_per_example

    def capture_outputs(x: Any) -> Any:
        module, args, kwargs = adapter.get_call(x)
        key = jax.random.key(0)
        return module.init(key, *args, mutable=True, capture_intermediates=True, **kwargs)

    x = get_abstract_batch(dataset, 1)
    outputs = jax.eval_shape(capture_outputs, x)["intermediates"]
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves((x, outputs)))
