"""f(x) = k_i · x + c_i on interval i, with a custom VJP that saves only its inputs."""

from collections.abc import Callable, Hashable
from functools import lru_cache, partial, reduce
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero

from jaxacts._implementation import is_reference_selected
from jaxacts._piecewise import generic
from jaxacts._piecewise.primitives import scale_by_interval
from jaxacts._piecewise.registration import make_dummy_column
from jaxacts._piecewise.reverse_only import require_reverse_mode
from jaxacts._validation import (
    align_to_channel_axis,
    as_floating,
    as_table,
    match_sharding,
    promote_to_float32,
)

_scale_uniform = partial(scale_by_interval, uniform=True)


class DerivativeRule(Hashable, Protocol):
    """A hashable replacement for ∂f/∂x that is also piecewise constant."""

    def check_breakpoint_count(self, count: int) -> None:
        """Raises `ValueError` if the rule does not support `count` breakpoints."""

    def compute_derivative(self, slopes: Array, breakpoints: Array) -> tuple[Array, Array]:
        """Returns the breakpoints and the values of ∂f/∂x, as tables of the same rank."""


def _evaluate(
    x: Array,
    slopes: Array,
    intercepts: Array | None,
    breakpoints: Array,
    scale: Callable[..., Array],
) -> Array:
    if intercepts is None:
        return scale(x, breakpoints, x, slopes, dtype=x.dtype, role="input")
    # Add in `slopes.dtype`, so that the result is rounded to `x.dtype` only once.
    y = scale(x, breakpoints, x, slopes, dtype=slopes.dtype, role="input")
    y += scale(x, breakpoints, jnp.ones_like(x), intercepts, dtype=slopes.dtype, role="other")
    return y.astype(x.dtype)


@lru_cache(maxsize=256)
def _build_function(
    rule: DerivativeRule | None, scale: Callable[..., Array]
) -> Callable[..., Array]:
    """Returns `_evaluate` with `scale`, and with the ∂f/∂x of `rule` if there is one."""

    def evaluate(*inputs: Any) -> Array:
        return _evaluate(*inputs, scale)  # type: ignore[call-arg]

    if rule is None:
        return evaluate
    function = jax.custom_jvp(evaluate)

    def compute_jvp(inputs: Any, tangents: Any) -> tuple[Array, Array]:
        x, slopes, _, breakpoints = inputs
        dx, dslopes, *_ = tangents
        y = function(*inputs)  # Not `evaluate`, so that higher derivatives also use `rule`.
        terms = []
        if not isinstance(dx, SymbolicZero):
            edges, table = rule.compute_derivative(slopes, jax.lax.stop_gradient(breakpoints))
            terms.append(scale(x, edges, dx, table, dtype=x.dtype, role="other"))
        if not isinstance(dslopes, SymbolicZero):
            _, term = jax.jvp(lambda k: evaluate(x, k, None, breakpoints), (slopes,), (dslopes,))
            terms.append(term)
        return y, reduce(jnp.add, terms) if terms else jnp.zeros_like(y)

    function.defjvp(compute_jvp, symbolic_zeros=True)
    return function


@lru_cache(maxsize=256)
def _add_custom_vjp(evaluate: Callable[..., Array]) -> Callable[..., Array]:
    def _compute_forward(*inputs: Any) -> tuple[Array, tuple[Any, ...]]:
        # The residuals are only `x`, in its original dtype, and the tables. Calling `evaluate`, not
        # the custom_vjp, lets `jax.hessian` apply forward mode to this rule.
        return evaluate(*inputs), inputs

    def _compute_backward(inputs: tuple[Any, ...], cotangent: Array) -> tuple[Any, ...]:
        *differentiable, breakpoints = inputs
        _, pullback = jax.vjp(lambda *args: evaluate(*args, breakpoints), *differentiable)
        return *pullback(cotangent), None

    function = jax.custom_vjp(lambda *inputs: evaluate(*inputs))
    function.defvjp(_compute_forward, _compute_backward)
    return function


# `jit` makes an eager call one compiled program. Under an outer `jit`, XLA inlines it and
# eliminates unused gradients.
@partial(jax.jit, static_argnames=("axis", "forward_mode", "rule", "uniform"))
def apply_piecewise_linear(
    x: Any,
    slopes: Any,
    intercepts: Any | None,
    breakpoints: Any,
    axis: int,
    forward_mode: bool,
    rule: DerivativeRule | None = None,
    uniform: bool = False,
) -> Array:
    """Validates the table shapes against `x` and evaluates f.

    `intercepts=None` means zero. `rule` replaces ∂f/∂x, and requires `intercepts=None`.
    `uniform` declares that the breakpoints are equidistant.
    """
    assert rule is None or intercepts is None
    x = as_floating(x)
    dtype = promote_to_float32(x).dtype

    def prepare_table(value: Any, name: str, length: int | None = None) -> Array:
        return align_to_channel_axis(as_table(value, name, length), name, x, axis).astype(dtype)

    breakpoints = prepare_table(breakpoints, "breakpoints")
    breakpoint_count = breakpoints.shape[-1]
    if rule is not None:
        rule.check_breakpoint_count(breakpoint_count)
    slopes = prepare_table(
        slopes, f"slopes (for {breakpoint_count} breakpoints)", breakpoint_count + 1
    )
    if intercepts is not None:
        intercepts = prepare_table(
            intercepts, f"intercepts (for {breakpoint_count} breakpoints)", breakpoint_count + 1
        )
    if is_reference_selected():
        tables = (table for table in (slopes, intercepts, breakpoints) if table is not None)
        x = match_sharding(x, *map(make_dummy_column, tables))
        evaluate = _build_function(rule, generic.scale_by_comparison)
        return evaluate(x, slopes, intercepts, breakpoints)
    evaluate = _build_function(rule, _scale_uniform if uniform else scale_by_interval)
    if forward_mode:
        return evaluate(x, slopes, intercepts, breakpoints)
    return _add_custom_vjp(evaluate)(*require_reverse_mode((x, slopes, intercepts, breakpoints)))
