"""Identifies an expression by its values on a grid, for `rewrite` and `convert`."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxacts._activations.base import Function
from jaxacts._recognition.expression import ADDITIVE_OPERATIONS, Expression
from jaxacts._recognition.graph import Graph, create_expression

# The offset avoids kinks, and the large magnitudes detect a bound.
_MAGNITUDES = np.r_[np.linspace(0, 8, 129) + 1 / 97, np.geomspace(10, 6e4, 16)]
POINTS = np.r_[-_MAGNITUDES[::-1], _MAGNITUDES]
# Beyond this magnitude, a handwritten `exp` can overflow.
_MAX_FINITE_MAGNITUDE = 30
_EXACT_FUNCTIONS = (jax.nn.relu, jax.nn.leaky_relu, jax.nn.relu6)
_EXACT_TOLERANCE = 1e-6
# Constants such as 0.7979 are often rounded, and in 16 bits always.
TOLERANCE_BY_ITEMSIZE = {1: 3e-2, 2: 3e-2, 4: 1e-3, 8: 1e-3}
CUSTOM = "custom"  # A rectifier without a common name.
_CENTRAL_POINTS = np.linspace(-4, 4, 65)


def quick_gelu(x: jax.Array) -> jax.Array:
    return x * jax.nn.sigmoid(1.702 * x)


def squared_relu(x: jax.Array) -> jax.Array:
    return jax.nn.relu(x) ** 2


def unit_clamp(x: jax.Array) -> jax.Array:
    return jnp.clip(x, 0, 1)


def exact_gelu(x: jax.Array) -> jax.Array:
    return jax.nn.gelu(x, approximate=False)


RECTIFIERS: dict[Function, str] = {
    getattr(jax.nn, name): name
    for name in (
        *("relu", "relu6", "leaky_relu", "elu", "celu", "selu", "gelu", "silu", "hard_silu"),
        "mish",
    )
} | {quick_gelu: "quick_gelu", squared_relu: "squared_relu"}
# These are often gates or bounds, so they are replaced only on request.
GATES: dict[Function, str] = {
    getattr(jax.nn, name): name
    for name in ("sigmoid", "tanh", "softplus", "hard_sigmoid", "hard_tanh", "soft_sign")
} | {unit_clamp: "unit_clamp"}
_NAMES = RECTIFIERS | GATES
_ELEMENTARY_FUNCTIONS: dict[str, Any] = {
    name: getattr(np, name) for name in ("sin", "cos", "exp", "square")
}


class Match(NamedTuple):
    known: Function  # The member of the list of functions.
    function: Function  # `known` with its fitted argument, such as a leak.
    error: float  # The largest difference on the grid, relative to max(1, |expected|).


def trace_expression(function: Any, rank: int = 2) -> Expression | None:
    """Returns `function` as an expression, or None if it is not elementwise in one array."""
    x = jax.ShapeDtypeStruct((2,) * rank, np.float32)
    # The wrapper keeps JAX from caching on `function`, which may be unhashable.
    jaxpr, y = jax.make_jaxpr(lambda x: function(x), return_shape=True)(x)
    if jaxpr.effects or not isinstance(y, jax.ShapeDtypeStruct):
        return None
    graph = Graph(jaxpr, also_inlined=("remat2", "custom_vjp_call"))
    result = create_expression(graph.inputs[0], graph.outputs[0])
    return result[0] if result and (y.shape, y.dtype) == (x.shape, x.dtype) else None


def match_expression(
    expression: Expression, functions: Sequence[Function], tolerance: float
) -> Match | None:
    """Returns the closest of `functions`, if its error is within `tolerance`.

    Leaky ReLU, ELU, CELU and GELU also match with other arguments.
    """
    actual = expression.evaluate_float64(POINTS)
    is_compared = np.isfinite(actual) | (np.abs(POINTS) < _MAX_FINITE_MAGNITUDE)
    matches = []
    for known in functions:
        is_exact = any(known is function for function in _EXACT_FUNCTIONS)
        for function in _iterate_variants(known, actual):
            if (expected := _sample_function(function)) is None:
                continue
            with np.errstate(invalid="ignore"):
                errors = np.abs(actual - expected) / np.maximum(1, np.abs(expected))
            error = float(errors[is_compared].max())
            # `maximum(x, 1e-12)` is a clamp, and a scaled ReLU is not ReLU.
            if is_exact and (error > _EXACT_TOLERANCE or actual[expected == 0].any()):
                continue
            if error <= tolerance:
                matches.append(Match(known, function, error))
    return min(matches, key=lambda match: round(match.error, 7), default=None)


@lru_cache(maxsize=4096)
def identify_expression(
    expression: Expression, tolerance: float
) -> tuple[str, Function, float] | None:
    """Returns a nonlinear function's name, a function with its values, and the match's error."""
    if all(name in ADDITIVE_OPERATIONS for name, _ in expression.steps):
        return None
    if match := match_expression(expression, list(_NAMES), tolerance):
        # JAX's function has a numerically safe derivative, which a handwritten one may lack.
        is_reusable = match.error < 1e-6 and match.known is not squared_relu
        return _NAMES[match.known], match.function if is_reusable else expression, match.error
    name = _name_unknown_function(expression)
    return (name, expression, 0.0) if name else None


def _name_unknown_function(expression: Expression) -> str | None:
    """Returns None unless the function is finite and nonlinear near 0."""
    x, y = _CENTRAL_POINTS, expression.evaluate_float64(_CENTRAL_POINTS)
    if not (np.isfinite(y).all() and np.abs(y).max() < 1e30):
        return None
    nonlinearity = np.abs(y - np.polyval(np.polyfit(x, y, 1), x)).max()
    near_slope, far_slope = map(float, expression.evaluate_float64(np.array([30, 60])) / [30, 60])
    if far_slope > 0.1 and abs(near_slope - far_slope) < 0.1 * far_slope:
        return CUSTOM if nonlinearity > 0.05 * far_slope else None
    if nonlinearity <= 1e-3 * np.abs(y).max():
        return None
    for name, function in _ELEMENTARY_FUNCTIONS.items():
        if np.allclose(y, function(x)):
            return name
    value_at_one = float(y[x == 1][0])
    is_gaussian = 0 < value_at_one < 1 and np.allclose(y, value_at_one ** (x * x))
    return "gaussian" if is_gaussian else "elementwise"


def _sample_function(function: Function) -> np.ndarray | None:
    expression = trace_expression(function) if isinstance(function, partial) else _trace(function)
    return expression.evaluate_float64(POINTS) if expression else None


_trace = lru_cache(maxsize=256)(trace_expression)


def _iterate_variants(known: Function, actual: np.ndarray) -> Iterator[Function]:
    """Yields `known`, then `known` with the argument that fits the values `actual`."""
    yield known
    leftmost_value = float(actual[0])
    if known is jax.nn.gelu:
        yield exact_gelu
    elif known is jax.nn.leaky_relu:
        # This range excludes ReLU, the identity and `abs`.
        if 0 < (slope := leftmost_value / float(POINTS[0])) < 1:
            yield partial(jax.nn.leaky_relu, negative_slope=slope)
    elif (known is jax.nn.elu or known is jax.nn.celu) and -100 < leftmost_value < -0.01:
        yield partial(known, alpha=-leftmost_value)  # type: ignore[call-arg]
