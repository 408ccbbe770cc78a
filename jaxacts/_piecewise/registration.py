"""Registers the rules common to the primitives: abstract evaluation, batching and lowering.

A primitive's first operand is `x`. The others broadcast against it, and a table has one extra axis.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.typing import DTypeLike

from jaxacts._piecewise import cpu, generic, gpu, partitioning
from jaxacts._piecewise.intervals import Axes

# Maps a lowering platform to its implementation. `None` is the default for all other platforms.
IMPLEMENTATIONS = {"cpu": cpu, "cuda": gpu, None: generic}


def _batch_primitive(
    primitive: Primitive, axis_data: Any, args: Any, dims: Any, **params: Any
) -> tuple[Array, int | None]:
    """Moves the mapped axis to index 0, where unmapped operands broadcast along it."""
    if all(dim is None for dim in dims):
        return primitive.bind(*args, **params), None
    args = [
        a[None] if d is None else jnp.moveaxis(a, d, 0) for a, d in zip(args, dims, strict=True)
    ]
    if "axes" in params:
        params["axes"] = tuple(axis + 1 for axis in params["axes"])
    return primitive.bind(*args, **params), 0


def _lower_primitive(
    evaluate: Callable[..., Array], implementation: ModuleType, ctx: Any, *args: Any, **params: Any
) -> Any:
    (result,) = ctx.avals_out
    mesh = result.sharding.mesh
    if not all(isinstance(size, int) and size for aval in ctx.avals_in for size in aval.shape):
        implementation = generic
    shard_count = partitioning.count_shards(ctx.module_context.axis_context, mesh)
    function: Callable[..., Array] = partial(
        evaluate, implementation, shard_count=shard_count, **params
    )
    if mesh.explicit_axes:
        function = partitioning.map_shards(function, ctx.avals_in, result, params.get("axes", ()))
    return mlir.lower_fun(function, multiple_results=False)(ctx, *args)


def register_primitive(
    primitive: Primitive,
    evaluate: Callable[..., Array],
    abstract_eval_fn: Callable[..., Array],
    transpose: Callable[..., list[Any]] | None,
) -> None:
    """Registers the eager, `jet`, abstract evaluation, transpose, batching and lowering rules.

    Args:
        primitive: The primitive to register them for.
        evaluate: Maps an implementation module, the operands, `shard_count` and the primitive's
            parameters to the result.
        abstract_eval_fn: Maps the operands and parameters to an array with the result's abstract
            value. It is only traced.
        transpose: The transpose rule, or None if the primitive is not linear.
    """
    evaluate_generic = partial(evaluate, generic, shard_count=1)

    def run_eagerly(*args: Array, **params: Any) -> Array:
        with jax.debug_infs(False):  # the implementations use infinite constants
            result = evaluate_generic(*args, **params)
        return result * 1  # makes `jax.debug_infs` check `result`

    primitive.def_impl(run_eagerly)
    jet.jet_rules[primitive] = lambda primals, series, **params: jet.jet(
        partial(evaluate_generic, **params), primals, series, factorial_scaled=False
    )
    primitive.def_abstract_eval(
        lambda *avals, **params: jax.make_jaxpr(partial(abstract_eval_fn, **params))(
            *avals
        ).out_avals[0]
    )
    if transpose:
        ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = partial(_batch_primitive, primitive)
    for platform, implementation in IMPLEMENTATIONS.items():
        rule = partial(_lower_primitive, evaluate, implementation)
        mlir.register_lowering(primitive, rule, platform=platform)


def make_dummy_column(table: Array) -> Array:
    """Returns an array with the abstract value of `table[..., 0]`, even if that axis is empty."""
    return table.sum(-1)


def make_dummy_broadcast(dtype: DTypeLike, *arrays: Array) -> Array:
    """Returns an array with the broadcast shape, sharding and varying mesh axes of `arrays`."""
    return reduce(jnp.add, (array.astype(dtype) for array in arrays))


def unbroadcast(primal: Any, cotangent: Array) -> Array:
    """Sums a cotangent over the array axes and mesh axes that `primal` was broadcast along."""
    broadcast = partial(make_dummy_broadcast, cotangent.dtype, cotangent)
    return jax.linear_transpose(broadcast, primal.aval)(cotangent)[0]


def make_dummy_sums(arrays: Sequence[Array], table: Array, axes: Axes, length: int) -> Array:
    """Returns an array with the abstract value of a table of `length` sums over `axes`."""
    total = make_dummy_broadcast(table.dtype, make_dummy_column(table), *arrays).sum(
        axes, keepdims=True
    )
    return total[..., None] + jnp.zeros((1,) * total.ndim + (length,), total.dtype)
