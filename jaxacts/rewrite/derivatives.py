"""Finds the derivatives of a candidate that the traced function computes itself, as with `grad`."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from jaxacts._jax_compat import Frame
from jaxacts._recognition.graph import Node, Value, create_expression, is_affine, is_floating
from jaxacts._recognition.matching import TOLERANCE_BY_ITEMSIZE
from jaxacts.rewrite.candidates import Candidate
from jaxacts.rewrite.sources import find_defining_frame

# The offset avoids kinks.
_POINTS = np.linspace(-4, 4, 33) + 1 / 97
_STEP = 1e-5


class Derivative(NamedTuple):
    """`nodes` computes `result = tangent * function'(x)`, in forward or reverse mode."""

    tangent: Value
    result: Value
    nodes: list[Node]


def pair_with_derivatives(candidates: list[Candidate]) -> list[tuple[Candidate, list[Derivative]]]:
    """Omits the candidates that are part of another's derivative, as sigmoid is of softplus's."""
    derivatives: dict[Value, list[Derivative]] = {}
    residuals: set[tuple[Frame | None, Value]] = set()
    for candidate in sorted(candidates, key=lambda candidate: candidate.kind):
        if not (order := candidate.nodes[-1].list_transforms().count("jvp")):
            derivatives[candidate.y] = []
            continue
        first_derivatives = _find_derivatives(candidate) if order == 1 else []
        frame = find_defining_frame(candidate.nodes[-1])
        if first_derivatives or (frame, candidate.y) not in residuals:
            derivatives[candidate.y] = first_derivatives
            residuals.update((frame, value) for value in _list_functions([candidate.x]))
    return [(c, derivatives[c.y]) for c in candidates if c.y in derivatives]


def is_differentiated(candidate: Candidate) -> bool:
    """JAX 0.11 moves loop-invariant code out of a `scan` without a trace of its transformations."""
    if "jvp" in candidate.nodes[-1].list_transforms():
        return True
    residuals = (value for value in _list_functions([candidate.x])[1:] if value is not candidate.y)
    scans = (node for value in residuals for node in value.consumers if node.name == "scan")
    return any("transpose" in scan.list_transforms() for scan in scans)


def _find_derivatives(candidate: Candidate) -> list[Derivative]:
    """Returns every first derivative of `candidate`, or nothing if one may be missing."""
    x, y = candidate.x, candidate.y
    below, values, above = (
        candidate.expression.evaluate_float64(_POINTS + offset) for offset in (-_STEP, 0, _STEP)
    )
    tolerance = TOLERANCE_BY_ITEMSIZE[y.aval.dtype.itemsize]
    is_derivative = partial(np.allclose, b=(above - below) / (2 * _STEP), rtol=0, atol=tolerance)
    # The derivative of `exp` cannot be told from a product with its value.
    if candidate.factors or is_derivative(values):
        return []
    residuals, derivatives = _list_functions([x]), dict[Value, Derivative]()
    for tangent in dict.fromkeys(_iterate_tangents(residuals)):
        copies = dict.fromkeys(_list_copies(tangent), 1.0)
        products = _list_functions([*residuals, *copies])[len(residuals) + len(copies) :]
        # A term can equal the whole by chance, as exp(min(x, 0)) does for CELU.
        for result in reversed(products):
            expression, nodes = create_expression(x, result, copies) or (None, [])
            if expression and is_derivative(expression.evaluate_float64(_POINTS)):
                if all(is_affine(n) or n.outputs[0] not in products for n in result.consumers):
                    derivatives.setdefault(result, Derivative(tangent, result, nodes))
                break
    # Any other use of a function of x can be a part of a derivative that was not found.
    members = {node for derivative in derivatives.values() for node in derivative.nodes}
    members.update(value.producer for value in residuals[1:] if value.producer)
    inner_values = {node.outputs[0] for node in members} - {*_list_functions([y]), *derivatives}
    is_closed = all(members.issuperset(v.consumers) and not v.is_output for v in inner_values)
    return list(derivatives.values()) if is_closed else []


def _list_copies(value: Value) -> list[Value]:
    """`vmap` broadcasts an unmapped tangent once for each use."""
    if not (node := value.producer) or node.name != "broadcast_in_dim":
        return [value]
    others = node.inputs[0].readers
    return [n.outputs[0] for n in others if n.name == node.name and n.params == node.params]


def _list_functions(arguments: list[Value]) -> list[Value]:
    """Returns `arguments`, then the values that are elementwise functions of them."""
    functions, members = list(arguments), set(arguments)
    for value in functions:  # The list grows.
        for node in value.readers:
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
