"""Recognizes a Python callable as a known activation function, however it is written."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxacts._activations.base import Function
from jaxacts._pickling import is_same_function
from jaxacts._recognition.matching import POINTS, match_expression, trace_expression
from jaxacts._recognition.purity import is_pure

_TOLERANCE = 1e-4
# Beyond this range, the derivative of a handwritten `exp` can overflow.
_DERIVATIVE_POINTS = POINTS[np.abs(POINTS) < 10].astype(np.float32)


def recognize_function(candidate: Any, known_functions: Sequence[Function]) -> Function | None:
    """Returns the member of `known_functions` with the values and derivatives of `candidate`.

    `candidate` can be any object. It is traced only if it is pure, and must be the same elementwise
    function for inputs of any rank.
    """
    if not callable(candidate):
        return None
    unbound = candidate.func if isinstance(candidate, partial) else candidate
    for known in known_functions:
        if candidate is known or is_same_function(unbound, known):
            return known
    # A function of other arguments, such as an initializer, can raise any error.
    ignore_errors = contextlib.suppress(Exception)
    with jax.core.eval_context(), jax.debug_nans(False), jax.debug_infs(False), ignore_errors:
        ranks = range(1, 6) if is_pure(candidate) else ()
        (expression,) = {trace_expression(candidate, rank) for rank in ranks}
        match = expression and match_expression(expression, known_functions, _TOLERANCE)
        if match and _has_same_derivative(candidate, match.function):
            return match.known
    return None


def _has_same_derivative(first: Function, second: Function) -> bool:
    """A custom derivative rule is not part of an expression."""
    actual, expected = (
        jax.grad(lambda x, f=f: jnp.sum(f(x)))(_DERIVATIVE_POINTS) for f in (first, second)
    )
    return np.allclose(actual, expected, rtol=_TOLERANCE, atol=2e-5)
