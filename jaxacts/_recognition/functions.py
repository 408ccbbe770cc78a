"""Recognizes a Python callable as a known activation function, however it is written."""

import contextlib
import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxacts._activations.base import Function
from jaxacts._pickling import get_wrapped_function, is_jax_wrapper, is_same_function
from jaxacts._recognition.matching import (
    POINTS,
    TOLERANCE_BY_ITEMSIZE,
    match_expression,
    trace_expression,
)

_TOLERANCE = TOLERANCE_BY_ITEMSIZE[4]
# Beyond this range, the derivative of a handwritten `exp` can overflow.
_DERIVATIVE_POINTS = POINTS[np.abs(POINTS) < 10].astype(np.float32)


def recognize_function(candidate: Any, known_functions: Sequence[Function]) -> Function | None:
    """Returns the member of `known_functions` with the values and derivatives of `candidate`.

    `candidate` can be any object. It is traced only if it is a plain function or a partial of one,
    and must be the same elementwise function for inputs of any rank.
    """
    if not callable(candidate):
        return None
    unbound = candidate.func if isinstance(candidate, partial) else candidate
    for known in known_functions:
        if candidate is known or is_same_function(unbound, known):
            return known
    if not _is_plain_function(candidate):
        return None
    # A function of other arguments, such as an initializer, can raise any error.
    ignore_errors = contextlib.suppress(Exception)
    with jax.core.eval_context(), jax.debug_nans(False), jax.debug_infs(False), ignore_errors:
        (expression,) = {trace_expression(candidate, rank) for rank in range(1, 6)}
        if not (expression and _has_same_derivative(candidate, expression)):
            return None
        if match := match_expression(expression, known_functions, _TOLERANCE):
            return match.known
    return None


def _is_plain_function(function: Any) -> bool:
    """A method or a callable object can have state, and a captured array can be a parameter."""
    captured: list[Any] = []
    while isinstance(function, partial) or is_jax_wrapper(function):
        if isinstance(function, partial):
            captured += [function.args, function.keywords]
            function = function.func
        else:
            function = get_wrapped_function(function)
    if not inspect.isfunction(function):
        return isinstance(function, jnp.ufunc)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable is unassigned.
            captured.append(cell.cell_contents)
    leaves = jax.tree.leaves([*captured, function.__defaults__, function.__kwdefaults__])
    return not any(isinstance(leaf, jax.Array | jax.Ref) for leaf in leaves)


def _has_same_derivative(first: Function, second: Function) -> bool:
    """A custom derivative rule is not part of an expression."""
    actual, expected = (
        jax.grad(lambda x, f=f: jnp.sum(f(x)))(_DERIVATIVE_POINTS) for f in (first, second)
    )
    return np.allclose(actual, expected, rtol=1e-4, atol=2e-5)
