"""Benchmarks the spline and `pwlu` by knot count, against ReLU and the fastest plain JAX spline."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jaxacts
from benchmarks import timing
from benchmarks.operation import add_gradients

BOUND = 5.0
# Row k has the coefficient of t ** k in the weight of each of four adjacent B-spline coefficients.
_CUBIC_BASIS = np.float32([[1, 4, 1, 0], [-3, 0, 3, 0], [3, -6, 3, 0], [-1, 3, -3, 1]]) / 6


class SplineCase(NamedTuple):
    shape: tuple[int, ...]
    knot_count: int
    per_channel: bool = False
    second_derivative: bool = False

    @property
    def name(self) -> str:
        suffix = ", per channel" * self.per_channel + ", second derivative" * self.second_derivative
        return f"{self.shape}, {self.knot_count} knots{suffix}"


CASES = (
    *(SplineCase((8192, 256), count) for count in (17, 49, 257)),
    *(SplineCase((128, 64), count) for count in (17, 257)),
    SplineCase((81920, 256), 49),
    SplineCase((37, 29, 31, 23), 33),
    SplineCase((8192, 256), 49, per_channel=True),
    *(SplineCase(shape, 49, second_derivative=True) for shape in ((8192, 256), (128, 24))),
)


def evaluate_plain_spline(x: Array, coefficients: Array) -> Array:
    """A cubic B-spline within ±`BOUND`, as one gather of each piece's polynomial."""
    count = coefficients.shape[-1] - 3
    windows = jnp.stack([coefficients[..., j : j + count] for j in range(4)], -1)
    polynomials = (windows @ _CUBIC_BASIS.T).reshape(-1, 4)
    position = jnp.clip((x + BOUND) * (count / (2 * BOUND)), 0, count - 1e-3)
    index, t = position.astype(int), position - jnp.floor(position)
    if coefficients.ndim > 1:
        index += count * jax.lax.broadcasted_iota(int, x.shape, x.ndim - 1)
    rows = polynomials.at[index].get(mode="promise_in_bounds")
    return rows[..., 0] + t * (rows[..., 1] + t * (rows[..., 2] + t * rows[..., 3]))


def _add_second_derivative(function: Callable[..., Array]) -> Callable[..., Array]:
    def differentiate(inner: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda x: jax.jvp(inner, (x,), (jnp.ones_like(x),))[1]

    def evaluate(x: Array, table: Array) -> Array:
        return function(x, table) + differentiate(differentiate(lambda x: function(x, table)))(x)

    return evaluate


def build_timed_functions(case: SplineCase) -> timing.TimedFunctions:
    x, cotangent = jax.random.normal(jax.random.key(0), (2, *case.shape))
    rows = case.shape[-1:] if case.per_channel else ()
    coefficients = jax.random.normal(jax.random.key(1), (*rows, case.knot_count + 2))
    bounds = np.float32([-BOUND, BOUND])
    pwlu = partial(jaxacts.pwlu, outer_slopes=np.ones(2), bounds=bounds, forward_mode=True)
    functions: dict[str, tuple[Any, Array]] = {
        "ReLU": (lambda x, _: jax.nn.relu(x), coefficients),
        "spline": (partial(jaxacts.spline, bounds=bounds, base=None), coefficients),
        "plain": (evaluate_plain_spline, coefficients),
        "pwlu": (pwlu, coefficients[..., 2:]),
    }
    wrap = _add_second_derivative if case.second_derivative else lambda function: function
    return {
        name: timing.prepare_jit(add_gradients(wrap(function)), x, table, cotangent)
        for name, (function, table) in functions.items()
    }
