"""Two JAX primitives for a B-spline S on integer knots, each the transpose of the other.

    spline_derivatives(position, table)[..., m] = the derivative of order m of S, for m ≤ order
    spline_sums(position, v)[j]                 = Σ_m Σ v[..., m] · its coefficient of table[j]

Differentiating either one raises its order by 1. A loss with any number of nested derivatives thus
computes the table's gradient in one pass over the positions.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxacts._implementation import is_reference_selected
from jaxacts._piecewise import b_spline, intervals
from jaxacts._piecewise.intervals import Axes
from jaxacts._piecewise.registration import (
    make_dummy_broadcast,
    make_dummy_column,
    make_dummy_sums,
    register_primitive,
    unbroadcast,
)
from jaxacts._validation import match_sharding

_derivatives_p = Primitive("spline_derivatives")
_sums_p = Primitive("spline_sums")


def apply_b_spline(position: Array, table: Array, degree: int) -> Array:
    """Evaluates the spline that `b_spline` defines. Both arrays have the result's dtype."""
    position = match_sharding(position, make_dummy_column(table))
    if is_reference_selected():
        return b_spline.evaluate_by_selects(position, table, degree, 0)
    return _derivatives_p.bind(position, table, degree=degree, order=0).squeeze(-1)


def evaluate_derivatives(
    implementation: ModuleType,
    position: Array,
    table: Array,
    *,
    degree: int,
    order: int,
    shard_count: int,
) -> Array:
    position, _ = jnp.broadcast_arrays(position, make_dummy_column(table))
    evaluate: Callable[..., Array] = b_spline.evaluate_by_selects
    if implementation.prefers_indexing(table.shape[-1], position.size // shard_count):
        evaluate = partial(b_spline.evaluate_by_gather, implementation)
    # Each order reads its own tables. XLA would materialize a gather that two of them share.
    derivatives = [evaluate(position, table, degree, m) for m in range(order + 1)]
    return jnp.stack(jnp.broadcast_arrays(*derivatives), -1)


def evaluate_sums(
    implementation: ModuleType,
    position: Array,
    v: Array,
    *,
    length: int,
    shard_count: int,
    **params: Any,
) -> Array:
    arrays = jnp.broadcast_arrays(position, *jnp.unstack(v, axis=-1))
    is_indexed = implementation.prefers_indexing(length, arrays[0].size // shard_count)
    sum_fn = b_spline.sum_by_scatter if is_indexed else b_spline.sum_by_basis
    return sum_fn(implementation, arrays, length, shard_count=shard_count, **params)


def _make_dummy_derivatives(position: Array, table: Array, *, degree: int, order: int) -> Array:
    return jnp.stack(
        [make_dummy_broadcast(table.dtype, position, make_dummy_column(table))] * (order + 1), -1
    )


def _make_dummy_sums(position: Array, v: Array, *, degree: int, length: int, axes: Axes) -> Array:
    return make_dummy_sums([position], v, axes, length)


def _transpose_derivatives(
    cotangent: Any, position: Array, table: Any, *, degree: int, order: int
) -> list[Any]:
    shape = table.aval.shape
    params = {"degree": degree, "length": shape[-1], "axes": intervals.find_shared_axes(shape)}
    sums = _sums_p.bind(position, ad.instantiate_zeros(cotangent), **params)
    return [None, unbroadcast(table, sums)]


def _transpose_sums(cotangent: Any, position: Array, v: Any, *, degree: int, **_: Any) -> list[Any]:
    table, order = ad.instantiate_zeros(cotangent), v.aval.shape[-1] - 1
    return [None, unbroadcast(v, _derivatives_p.bind(position, table, degree=degree, order=order))]


def _compute_derivatives_jvp(primals: Any, tangents: Any, *, degree: int, order: int) -> Any:
    (position, table), (dposition, dtable) = primals, tangents
    if type(dposition) is ad.Zero:
        return [
            _derivatives_p.bind(position, t, degree=degree, order=order) for t in (table, dtable)
        ]
    values = jnp.unstack(_derivatives_p.bind(*primals, degree=degree, order=order + 1), axis=-1)
    tangent = jnp.stack([value * dposition for value in values[1:]], -1)
    if type(dtable) is not ad.Zero:
        tangent += _derivatives_p.bind(position, dtable, degree=degree, order=order)
    return jnp.stack(values[:-1], -1), tangent


def _compute_position_tangent(dposition: Array, position: Array, v: Array, **params: Any) -> Array:
    products = [value * dposition for value in jnp.unstack(v, axis=-1)]
    return _sums_p.bind(position, jnp.stack([jnp.zeros_like(products[0]), *products], -1), **params)


register_primitive(
    _derivatives_p, evaluate_derivatives, _make_dummy_derivatives, _transpose_derivatives
)
register_primitive(_sums_p, evaluate_sums, _make_dummy_sums, _transpose_sums)
ad.primitive_jvps[_derivatives_p] = _compute_derivatives_jvp
ad.defjvp(
    _sums_p,
    _compute_position_tangent,
    lambda dv, position, _, **params: _sums_p.bind(position, dv, **params),
)
