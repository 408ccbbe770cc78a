"""Finds the elementwise subgraphs that compute an activation function."""

import enum
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxacts._activations.base import Function
from jaxacts._recognition.expression import Expression
from jaxacts._recognition.graph import Graph, Node, Value, create_expression, is_affine, is_floating
from jaxacts._recognition.matching import (
    CUSTOM,
    GATES,
    RECTIFIERS,
    TOLERANCE_BY_ITEMSIZE,
    identify_expression,
)
from jaxacts.rewrite.dataflow import FEATURES, LAYER_OUTPUT, walk_values

# Maps each value to those of which it is an elementwise function, the nearest first.
type _Dominators = dict[Value, list[Value]]

# Bounds the time for a long chain of elementwise operations, such as an unrolled recurrence.
_MAX_CHAIN_LENGTH = 12
_MAX_NODE_COUNT = 24
# Both signs, because a slope may be negated before it is used.
_PROBE_PARAMETERS = (0.25, -0.25)


class Kind(enum.IntEnum):
    """Of two overlapping candidates, the one whose kind comes first is preferred."""

    RECTIFIER = 0
    CUSTOM = 1  # In x * sigmoid(3 * x), the gate is part of this unknown rectifier.
    GATE = 2
    OTHER = 3  # Such as a sine.


_KINDS = (
    dict.fromkeys(RECTIFIERS.values(), Kind.RECTIFIER)
    | dict.fromkeys(GATES.values(), Kind.GATE)
    | {CUSTOM: Kind.CUSTOM}
)


class Candidate(NamedTuple):
    """The subgraph `nodes` computes `y = function(x)`, times any `factors`.

    Attributes:
        factors: The other factors of a product such as `x * factor * sigmoid(x)`.
        has_parameters: Whether the function also reads arrays, as PReLU reads its slope. `function`
            then has an arbitrary value for them.
    """

    x: Value
    y: Value
    nodes: list[Node]
    name: str
    function: Function
    error: float
    expression: Expression
    kind: Kind
    factors: tuple[Value, ...] = ()
    has_parameters: bool = False


def find_candidates(graph: Graph) -> list[Candidate]:
    """Returns the largest disjoint matches in `graph`, excluding its bodies, in program order."""
    dominators = _find_dominators(graph)
    matches: list[Candidate] = []
    for node in graph.leaves:
        if not (node.operation and is_floating(y := node.outputs[0])):
            continue
        if y in dominators:
            results = [_match_subgraph(x, y, {}) for x in dominators[y]]
        elif y.flags & FEATURES:
            results = [_match_product(y, dominators), _match_parametric(y)]
        else:
            continue
        # A backward pass only repeats the activations of its forward pass.
        if any(results) and "transpose" not in node.list_transforms():
            matches += filter(None, results)
    known = _drop_scaled_copies([c for c in matches if c.kind in (Kind.RECTIFIER, Kind.GATE)])
    maximal = list(
        _select_disjoint(sorted(known, key=lambda c: (_has_used_intermediate(c), -len(c.nodes))))
    )
    known_nodes = {node for candidate in maximal for node in candidate.nodes}
    unknown = [
        c
        for c in matches
        if c.kind in (Kind.CUSTOM, Kind.OTHER)
        and c.nodes[-1] not in known_nodes
        and _is_complete(c, dominators)
    ]
    # Reading the sigmoid inside SiLU does not hide the SiLU, which outranks it below.
    with_used_intermediates = [
        c for c in known if c.kind is Kind.RECTIFIER and _has_used_intermediate(c)
    ]

    def get_priority(c: Candidate) -> tuple[bool, bool, Kind, int]:
        return c.kind >= Kind.GATE, _has_used_intermediate(c), c.kind, -len(c.nodes)

    selected = _select_disjoint(
        sorted([*maximal, *with_used_intermediates, *unknown], key=get_priority)
    )
    return sorted(selected, key=lambda candidate: candidate.nodes[-1].index)


def _find_dominators(graph: Graph) -> _Dominators:
    dominators: _Dominators = {}
    for node in graph.leaves:
        if node.operation and node.outputs[0].constant is None:
            first, *others = (
                [value, *dominators.get(value, ())]
                for value in node.inputs
                if value.constant is None
            )
            for chain in others:
                first = [value for value in first if value in chain]
            if first:
                dominators[node.outputs[0]] = first[:_MAX_CHAIN_LENGTH]
    return dominators


def _match_subgraph(x: Value, y: Value, substitutes: Mapping[Value, float]) -> Candidate | None:
    if not (is_floating(x) and x.aval.shape == y.aval.shape):
        return None
    if not (result := create_expression(x, y, substitutes)):
        return None
    expression, nodes = result
    outputs = (node.outputs[0] for node in nodes)
    itemsize = min(value.aval.dtype.itemsize for value in outputs if is_floating(value))
    if not (match := identify_expression(expression, TOLERANCE_BY_ITEMSIZE[itemsize])):
        return None
    return Candidate(x, y, nodes, *match, expression, _KINDS.get(match[0], Kind.OTHER))


def _match_product(y: Value, dominators: _Dominators) -> Candidate | None:
    """Matches a product in which other factors separate those of a rectifier."""
    factors, pending = list[Value](), [y]
    while pending and len(factors) + len(pending) <= _MAX_CHAIN_LENGTH:
        node = (value := pending.pop()).producer
        is_inner = value is y or len(value.consumers) <= 1
        if node and is_inner and node.name == "mul":
            pending += node.inputs
        elif (
            node
            and is_inner
            and node.name == "div"
            and (is_affine(node) or node.inputs[1] in dominators)
        ):
            pending.append(node.inputs[0])
        elif value.constant is None:
            factors.append(value)
    for x in factors if len(factors) > 1 and not pending else ():
        others = tuple(v for v in factors if v is not x and x not in dominators.get(v, ()))
        match = _match_subgraph(x, y, dict.fromkeys(others, 1.0))
        if match and match.kind < Kind.GATE:
            return match._replace(factors=others)
    return None


def _match_parametric(y: Value) -> Candidate | None:
    """Matches a rectifier in which two functions of x and of stored arrays are combined."""
    frontier, parameters, node_count = {y}, [], 0
    while node_count == 0 or len(frontier) > 1:
        latest = max(frontier, key=lambda value: value.producer.index if value.producer else -1)
        if not (latest.producer and latest.producer.operation) or node_count > _MAX_NODE_COUNT:
            return None
        frontier.remove(latest)
        node_count += 1
        for value in latest.producer.inputs:
            if value.constant is None and is_floating(value) and not value.flags & LAYER_OUTPUT:
                parameters.append(value)
            elif value.constant is None:
                frontier.add(value)
    if node_count == 1 or not frontier:
        return None
    (x,) = frontier
    matches = (_match_subgraph(x, y, dict.fromkeys(parameters, p)) for p in _PROBE_PARAMETERS)
    match = min(filter(None, matches), key=lambda match: match.kind, default=None)
    if not match or match.kind >= Kind.GATE:
        return None
    name = "prelu" if match.name == "leaky_relu" else "parametric"
    return match._replace(name=name, has_parameters=True)


def _drop_scaled_copies(matches: list[Candidate]) -> list[Candidate]:
    """A dropout's scale factor, such as 1 / 0.98, can be within the tolerance of a 16-bit dtype."""
    errors: dict[tuple[Value, str], float] = {}
    for match in matches:
        errors[match.x, match.name] = min(errors.get((match.x, match.name), np.inf), match.error)
    return [match for match in matches if match.error <= 2 * errors[match.x, match.name] + 1e-7]


def _is_complete(candidate: Candidate, dominators: _Dominators) -> bool:
    """Whether an unknown function is used as it is, and not only as a part of a larger one.

    It excludes a final scale, which may be a dropout's and thus depend on the mode; and an initial
    one unless it is a rectifier, so that `sin(30 * x)` is a sine.
    """
    readers = [node for node in candidate.nodes if candidate.x in node.inputs]
    is_prescaled = len(readers) == 1 and is_affine(readers[0])
    if is_affine(candidate.nodes[-1]) or (candidate.kind is Kind.OTHER and is_prescaled):
        return False

    def list_scaled_copies(value: Value) -> list[Value]:
        return [node.outputs[0] for node in value.consumers if is_affine(node)]

    return any(
        value.is_output
        or not value.consumers
        or any(not (node.operation and node.outputs[0] in dominators) for node in value.consumers)
        for value in walk_values([candidate.y], list_scaled_copies)
    )


def _has_used_intermediate(candidate: Candidate) -> bool:
    """Whether its inner values have other uses, such as logging. Those keep the old values."""
    if candidate.factors:
        return True
    if "jvp" in candidate.nodes[-1].list_transforms():
        return False  # Its derivative always reads them.
    members = set(candidate.nodes)
    inner_values = (node.outputs[0] for node in candidate.nodes[:-1])
    return any(v.is_output or not members.issuperset(v.consumers) for v in inner_values)


def _select_disjoint(candidates: list[Candidate]) -> Iterator[Candidate]:
    used_nodes: set[Node] = set()
    for candidate in candidates:
        if used_nodes.isdisjoint(candidate.nodes):
            # `where` can still select the sigmoid of x * sigmoid(beta * x).
            is_replaceable = not (candidate.has_parameters and candidate.kind is Kind.CUSTOM)
            used_nodes.update(candidate.nodes if is_replaceable else candidate.nodes[-1:])
            yield candidate
