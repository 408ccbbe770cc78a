"""JAX primitives that compute the parameter gradient of a smooth activation f in one pass over x.

    apply_smooth_function(x, table)   = f(x, table)
    apply_partials(x, table, tangent) = Σ_k tangent[k] · ∂f/∂table[k]
    sum_partials(x, table, v)[k]      = Σ v · ∂f/∂table[k]

`apply_partials` is the JVP of `apply_smooth_function` with respect to `table`, and `sum_partials`
is its transpose. Transposing standard operations would give one reduction per parameter, and
materialize their common subexpressions. `apply_smooth_function` is not a `custom_jvp`, because
`jax.experimental.jet` fails on a `custom_jvp` inside `jit`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad

from jaxacts._implementation import is_reference_selected
from jaxacts._piecewise import generic, intervals
from jaxacts._piecewise.intervals import Axes
from jaxacts._piecewise.registration import (
    make_dummy_column,
    make_dummy_sums,
    register_primitive,
    unbroadcast,
)
from jaxacts._validation import match_sharding, promote_to_float32

_function_p = Primitive("apply_smooth_function")
_apply_p = Primitive("apply_partials")
_sum_p = Primitive("sum_partials")


class SmoothFunction(Protocol):
    """A hashable elementwise function of x and the columns of a table, all in one dtype."""

    def evaluate(self, x: Array, columns: list[Array]) -> Array:
        """Returns f."""

    def compute_slope(self, x: Array, columns: list[Array]) -> Array:
        """Returns ∂f/∂x."""

    def compute_partials(self, x: Array, columns: list[Array], factor: Array) -> list[Array]:
        """Returns `factor * ∂f/∂column` for each of `columns`."""


def apply_smooth_function(x: Array, table: Array, function: SmoothFunction) -> Array:
    """Returns `function.evaluate` of `x` and the columns of `table`, in `table.dtype`."""
    x = match_sharding(x, make_dummy_column(table))
    if is_reference_selected():
        return _evaluate_function(x, table, function=function)
    return _function_p.bind(x, table, function=function)


def _evaluate_function(x: Array, table: Array, *, function: SmoothFunction, **_: Any) -> Array:
    return function.evaluate(promote_to_float32(x), intervals.get_columns(table))


def _apply_partials(
    x: Array, table: Array, tangent: Array, *, function: SmoothFunction, **_: Any
) -> Array:
    ones = jnp.ones_like(x, table.dtype)
    partials = function.compute_partials(promote_to_float32(x), intervals.get_columns(table), ones)
    first_term, *other_terms = map(jnp.multiply, partials, intervals.get_columns(tangent))
    return sum(other_terms, first_term)


def _sum_partials(
    implementation: ModuleType,
    x: Array,
    table: Array,
    v: Array,
    *,
    function: SmoothFunction,
    axes: Axes,
    shard_count: int = 1,
) -> Array:
    def compute_terms(arrays: Sequence[Array], columns: list[Array]) -> list[Array]:
        x, v = map(promote_to_float32, arrays)
        return function.compute_partials(x, columns, v)

    x, v, _ = jnp.broadcast_arrays(x, v, make_dummy_column(table))
    return implementation.sum_terms(compute_terms, [x, v], table, axes, shard_count)


def _make_dummy_sum(
    x: Array, table: Array, v: Array, *, function: SmoothFunction, axes: Axes
) -> Array:
    return make_dummy_sums([x, v], table, axes, table.shape[-1])


def _transpose_apply(
    cotangent: Any, x: Array, table: Array, tangent: Any, *, function: SmoothFunction
) -> list[Any]:
    axes = intervals.find_shared_axes(table.shape, tangent.aval.shape)
    sums = _sum_p.bind(x, table, ad.instantiate_zeros(cotangent), function=function, axes=axes)
    return [None, None, unbroadcast(tangent, sums)]


def _transpose_sum(
    cotangent: Any, x: Array, table: Array, v: Any, *, function: SmoothFunction, axes: Axes
) -> list[Any]:
    derivative = _apply_p.bind(x, table, ad.instantiate_zeros(cotangent), function=function)
    return [None, None, unbroadcast(v, derivative)]


def _compute_jvp(evaluate: Callable[..., Array], primals: Any, tangents: Any, **params: Any) -> Any:
    """Computes higher-order derivatives from the standard operations in `evaluate`."""
    tangents = tuple(map(ad.instantiate_zeros, tangents))
    return jax.jvp(partial(evaluate, **params), tuple(primals), tangents)


def _compute_x_tangent(dx: Array, x: Array, table: Array, *, function: SmoothFunction) -> Array:
    return function.compute_slope(
        promote_to_float32(x), intervals.get_columns(table)
    ) * promote_to_float32(dx)


def _compute_table_tangent(dtable: Array, x: Array, table: Array, **params: Any) -> Array:
    return _apply_p.bind(x, table, dtable, **params)


def _ignore_implementation(evaluate: Callable[..., Array]) -> Callable[..., Array]:
    """Adapts an elementwise `evaluate`, which is the same on every platform."""
    return lambda _, *args, **params: evaluate(*args, **params)


register_primitive(
    _function_p, _ignore_implementation(_evaluate_function), _evaluate_function, None
)
register_primitive(
    _apply_p, _ignore_implementation(_apply_partials), _apply_partials, _transpose_apply
)
register_primitive(_sum_p, _sum_partials, _make_dummy_sum, _transpose_sum)
ad.defjvp(_function_p, _compute_x_tangent, _compute_table_tangent)
ad.primitive_jvps[_apply_p] = partial(_compute_jvp, _apply_partials)
ad.primitive_jvps[_sum_p] = partial(_compute_jvp, partial(_sum_partials, generic))
