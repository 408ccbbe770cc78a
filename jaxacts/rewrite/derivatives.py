"""Finds the derivatives of a candidate that the traced function computes itself, as with `grad`."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxacts._recognition.graph import Node, Value, create_expression, is_affine, is_floating
from jaxacts.rewrite.candidates import Candidate

# The offset avoids kinks.
_POINTS = np.linspace(-4, 4, 33) + 1 / 97
_STEP = 1e-5


class Derivative(NamedTuple):
    """`nodes` computes `result = tangent * function'(x)`, in forward or reverse mode."""

    tangent: Value
    result: Value
    nodes: list[Node]


def find_derivatives(candidate: Candidate) -> list[Derivative]:
    """Returns every first derivative of `candidate`, or nothing if some use may be missing."""
    below, values, above = (
        candidate.expression.evaluate_float64(_POINTS + offset) for offset in (-_STEP, 0, _STEP)
    )
    expected = (above - below) / (2 * _STEP)
    tolerance = 1e-3 if candidate.y.aval.dtype.itemsize >= 4 else 3e-2
    # The derivative of `exp` cannot be told from a product with its value.
    if candidate.factors or np.allclose(values, expected, tolerance, tolerance):
        return []
    residuals = _list_functions([candidate.x])
    derivatives: dict[Value, Derivative] = {}
    for tangent in dict.fromkeys(_iterate_tangents(residuals)):
        for result in _list_functions([*residuals, tangent])[len(residuals) + 1 :]:
            expression, nodes = create_expression(candidate.x, result, {tangent: 1.0}) or ((), [])
            if expression and np.allclose(
                expression.evaluate_float64(_POINTS), expected, tolerance, tolerance
            ):
                derivatives.setdefault(result, Derivative(tangent, result, nodes))
                break
    members = {node for part in (candidate, *derivatives.values()) for node in part.nodes}
    inner_values = {node.outputs[0] for node in members} - {candidate.y, *derivatives}
    is_closed = all(members.issuperset(v.consumers) and not v.is_output for v in inner_values)
    return list(derivatives.values()) if is_closed else []


def _list_functions(arguments: list[Value]) -> list[Value]:
    """Returns `arguments`, then the values that are elementwise functions of them."""
    functions, members = list(arguments), set(arguments)
    for value in functions:  # The list grows.
        for node in value.consumers:
            is_ready = all(v in members or v.constant is not None for v in node.inputs)
            if node.operation and is_ready and node.outputs[0] not in members:
                members.add(node.outputs[0])
                functions.append(node.outputs[0])
    return functions


def _iterate_tangents(residuals: list[Value]) -> Iterator[Value]:
    """Yields the values that are combined with `residuals`, and those of which they are scaled."""
    nodes = (node for value in residuals for node in value.consumers if node.operation)
    for value in (value for node in nodes for value in node.inputs):
        while value.constant is None and is_floating(value) and value not in residuals:
            yield value
            if not (value.producer and is_affine(value.producer)):
                break
            (value,) = (v for v in value.producer.inputs if v.constant is None)
