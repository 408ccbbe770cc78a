"""Shard counts and `shard_map` wrapping for the lowering rules."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.interpreters import mlir
from jax.sharding import AbstractMesh

from jaxacts._piecewise.intervals import Axes


def count_shards(axis_context: Any, mesh: AbstractMesh) -> int:
    """Returns the number of devices over which XLA may partition an array after lowering."""
    if not mesh.empty:
        return math.prod(mesh.shape[name] for name in mesh.auto_axes)
    if isinstance(axis_context, mlir.ShardingContext):
        return axis_context.num_devices
    sizes = axis_context.mesh.shape
    return math.prod(sizes[name] for name in sizes if name not in axis_context.manual_axes)


def map_shards(
    function: Callable[..., Array], operands: Sequence[Any], result: Any, summed_axes: Axes
) -> Callable[..., Array]:
    """Wraps `function` in `shard_map` over an explicit mesh, and all-reduces sharded sums.

    Args:
        function: Maps operands that broadcast against each other along the axes of x.
        operands: Their abstract values. The first is `x`; a table has an extra, unsharded axis.
        result: The abstract value of the result.
        summed_axes: The axes of x that `function` sums over.
    """
    mesh, rank = result.sharding.mesh, operands[0].ndim
    partitions = [
        next(filter(None, (operand.sharding.spec[axis] for operand in operands)), None)
        for axis in range(rank)
    ]

    def get_spec(shape: tuple[int, ...]) -> jax.P:
        pairs = zip(partitions, shape, strict=False)
        return jax.P(*(None if size == 1 else partition for partition, size in pairs))

    in_specs = tuple(get_spec(operand.shape) for operand in operands)
    summed_mesh_axes = tuple(jax.tree.leaves([partitions[axis] for axis in summed_axes]))
    mapped = jax.shard_map(
        lambda *shards: jax.lax.psum(function(*shards), summed_mesh_axes),
        mesh=mesh,
        in_specs=in_specs,
        out_specs=get_spec(result.shape),
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )

    def apply_sharded(*arrays: Array) -> Array:
        shardings = tuple(jax.NamedSharding(mesh, spec) for spec in in_specs)
        return jax.reshard(mapped(*jax.reshard(arrays, shardings)), result.sharding)

    return apply_sharded
