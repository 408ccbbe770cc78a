"""Two JAX primitives, each the transpose of the other.

    scale_by_interval(x, breakpoints, u, table) = u · table[interval of x]
    sum_by_interval(x, breakpoints, u, v)[i]    = Σ u · v over the x in interval i

Both are linear in each of their last two arguments, so derivatives of any order, in either mode,
use only these two primitives. Each is traced as one jaxpr equation, and its implementation is
selected at lowering, when the platform, the mesh and the shape after `vmap` are constant.
"""

from types import ModuleType
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.typing import DTypeLike

from jaxacts._piecewise import generic, intervals
from jaxacts._piecewise.intervals import Axes, Role
from jaxacts._piecewise.registration import (
    make_dummy_broadcast,
    make_dummy_column,
    make_dummy_sums,
    register_primitive,
    unbroadcast,
)

_scale_p = Primitive("scale_by_interval")
_sum_p = Primitive("sum_by_interval")


def scale_by_interval(
    x: Array,
    breakpoints: Array,
    u: Array,
    table: Array,
    *,
    dtype: DTypeLike,
    role: Role = "other",
    uniform: bool = False,
) -> Array:
    """Returns `u * table[interval of x]` in `dtype`. If `role` is "input", `0 * ±inf` is 0.

    `uniform` declares that the breakpoints are equidistant, which affects only the speed.
    """
    return _scale_p.bind(x, breakpoints, u, table, dtype=dtype, role=role, uniform=uniform)


def sum_by_interval(
    x: Array,
    breakpoints: Array,
    u: Array,
    v: Array,
    *,
    axes: Axes,
    role: Role = "other",
    uniform: bool = False,
) -> Array:
    """Returns the table of `Σ u * v` in `breakpoints.dtype`, with size 1 along `axes`."""
    return _sum_p.bind(x, breakpoints, u, v, axes=axes, role=role, uniform=uniform)


def _uses_indexing(
    implementation: ModuleType, breakpoints: Array, size: int, uniform: bool
) -> bool:
    length = breakpoints.shape[-1] + 1
    return (implementation if uniform else generic).prefers_indexing(length, size)  # type: ignore[no-any-return]


def evaluate_scale(
    implementation: ModuleType,
    x: Array,
    breakpoints: Array,
    u: Array,
    table: Array,
    *,
    role: Role,
    dtype: DTypeLike,
    shard_count: int,
    uniform: bool = False,
) -> Array:
    """Computes `scale_by_interval` with `implementation`, with a gather for a long table."""
    x, u, *_ = jnp.broadcast_arrays(x, u, make_dummy_column(breakpoints), make_dummy_column(table))
    if not _uses_indexing(implementation, breakpoints, x.size // shard_count, uniform):
        return implementation.scale(
            x, breakpoints, u, table, role=role, dtype=dtype, shard_count=shard_count
        )
    indices = intervals.find_indices(x.astype(table.dtype), breakpoints, uniform)
    (entries,) = implementation.gather(
        [table], intervals.compute_row_offsets(table.shape) + indices
    )
    outer_columns = [table[..., 0], table[..., -1]] if role == "input" else None
    return generic.multiply_entries(entries, u, outer_columns).astype(dtype)


def evaluate_sum(
    implementation: ModuleType,
    x: Array,
    breakpoints: Array,
    u: Array,
    v: Array,
    *,
    axes: Axes,
    role: Role,
    shard_count: int,
    uniform: bool = False,
) -> Array:
    """Computes `sum_by_interval` with `implementation`, with a scatter for a long table."""
    x, u, v, _ = jnp.broadcast_arrays(x, u, v, make_dummy_column(breakpoints))
    if not _uses_indexing(implementation, breakpoints, x.size // shard_count, uniform):
        return implementation.sum_by_interval(
            x, breakpoints, u, v, axes=axes, role=role, shard_count=shard_count
        )
    return generic.sum_by_scatter(
        implementation.scatter, [x, u, v], breakpoints, axes, shard_count, uniform
    )


def _make_dummy_scale(
    x: Array, breakpoints: Array, u: Array, table: Array, *, dtype: DTypeLike, **_: Any
) -> Array:
    return make_dummy_broadcast(
        dtype, x, make_dummy_column(breakpoints), u, make_dummy_column(table)
    )


def _make_dummy_sum(
    x: Array, breakpoints: Array, u: Array, v: Array, *, axes: Axes, **_: Any
) -> Array:
    return make_dummy_sums([x, u, v], breakpoints, axes, breakpoints.shape[-1] + 1)


def _transpose_scale(
    cotangent: Any,
    x: Array,
    breakpoints: Array,
    u: Any,
    table: Any,
    *,
    role: Role,
    uniform: bool,
    **_: Any,
) -> list[Any]:
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(u):
        du = scale_by_interval(
            x, breakpoints, cotangent, table, dtype=u.aval.dtype, role="cotangent", uniform=uniform
        )
        return [None, None, unbroadcast(u, du), None]
    axes = intervals.find_shared_axes(breakpoints.shape, table.aval.shape)
    dtable = sum_by_interval(x, breakpoints, u, cotangent, axes=axes, role=role, uniform=uniform)
    return [None, None, None, unbroadcast(table, dtable)]


def _transpose_sum(
    cotangent: Any, x: Array, breakpoints: Array, u: Any, v: Any, *, uniform: bool, **_: Any
) -> list[Any]:
    linear, constant = (u, v) if ad.is_undefined_primal(u) else (v, u)
    table = ad.instantiate_zeros(cotangent)
    scaled = scale_by_interval(
        x, breakpoints, constant, table, dtype=linear.aval.dtype, uniform=uniform
    )
    scaled = unbroadcast(linear, scaled)
    return [None, None, scaled, None] if linear is u else [None, None, None, scaled]


def _define_jvp(primitive: Primitive) -> None:
    def compute_u_tangent(
        du: Array, x: Array, breakpoints: Array, u: Array, last: Array, **params: Any
    ) -> Any:
        return primitive.bind(x, breakpoints, du, last, **params | {"role": "other"})

    def compute_last_tangent(
        dlast: Array, x: Array, breakpoints: Array, u: Array, _: Array, **params: Any
    ) -> Any:
        return primitive.bind(x, breakpoints, u, dlast, **params)

    # `x` and `breakpoints` only select the interval, so their partial derivatives are zero.
    ad.defjvp(primitive, None, None, compute_u_tangent, compute_last_tangent)


register_primitive(_scale_p, evaluate_scale, _make_dummy_scale, _transpose_scale)
register_primitive(_sum_p, evaluate_sum, _make_dummy_sum, _transpose_sum)
_define_jvp(_scale_p)
_define_jvp(_sum_p)
