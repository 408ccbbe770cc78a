"""Data parallelism: every device holds the model and the dataset, and one shard of each batch."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxacts.experiments.data import Split
from jaxacts.experiments.runtime.distributed import broadcast_from_primary

# For a backend that reports no memory limit.
FALLBACK_MEMORY_BYTES = 16 * 2**30


class DataParallelSharding:
    """Shardings over ``devices``, which defaults to all devices of all hosts."""

    def __init__(self, devices: Sequence[Any] | None = None) -> None:
        mesh = Mesh(np.array(devices or jax.devices()), ("batch",))
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self.by_batch = NamedSharding(mesh, PartitionSpec("batch"))
        self.on_cpu = mesh.devices.flat[0].platform == "cpu"
        # Compiler options for a program that runs once. On a CPU, optimizing it takes far longer.
        self.run_once_options: Any = {"xla_backend_optimization_level": 0} if self.on_cpu else None

    def replicate[T](self, tree: T) -> T:
        """Copies arrays to every device. They must be equal on every host."""
        return _put_tree(tree, self.replicated)

    def put_batch(self, batch: Split) -> tuple[Any, Any]:
        """Copies each device's shard of the inputs and targets, which every host must have."""
        is_divisible = len(batch) % len(self.by_batch.device_set) == 0
        return _put_tree(
            (batch.images, batch.labels), self.by_batch if is_divisible else self.replicated
        )

    def agree_on_memory_limit(self) -> int:
        """Returns the first process's ``get_memory_limit``. Every process must call this."""
        limit = get_memory_limit(list(self.replicated.device_set))
        return int(broadcast_from_primary(np.int32(limit // 2**20))) * 2**20

    def shard_batch[T](self, tree: T) -> T:
        """Shards the leading axis inside ``jit``. The device count need not divide its length."""
        return jax.lax.with_sharding_constraint(tree, self.by_batch)


def get_memory_limit(devices: Sequence[Any]) -> int:
    """Returns the smallest memory limit in bytes among this process's devices."""
    return min(
        (device.memory_stats() or {}).get("bytes_limit", FALLBACK_MEMORY_BYTES)
        for device in devices
        if device.process_index == jax.process_index()
    )


def _put_tree[T](tree: T, sharding: NamedSharding) -> T:
    def put_array(array: np.ndarray) -> jax.Array:
        # Unlike device_put, this does not gather every host's copy to compare them.
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    return jax.tree.map(lambda leaf: put_array(np.asarray(leaf)), tree)
