"""Finds the elementwise subgraphs that compute an activation function."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxacts._activations.base import Function
from jaxacts._recognition.expression import Expression
from jaxacts._recognition.graph import Graph, Node, Value, create_expression, is_floating
from jaxacts._recognition.matching import match_expression

CUSTOM = "custom"


def quick_gelu(x: jax.Array) -> jax.Array:
    return x * jax.nn.sigmoid(1.702 * x)


def unit_clamp(x: jax.Array) -> jax.Array:
    return jnp.clip(x, 0, 1)


_ACTIVATIONS: dict[Function, str] = {
    getattr(jax.nn, name): name
    for name in (
        *("relu", "leaky_relu", "relu6", "gelu", "silu", "elu", "celu", "selu", "mish"),
        "hard_silu",
    )
} | {quick_gelu: "quick_gelu", lambda x: jax.nn.relu(x) ** 2: "squared_relu"}
# These are often gates or bounds, so they are replaced only on request.
_GATES: dict[Function, str] = {
    getattr(jax.nn, name): name
    for name in ("sigmoid", "tanh", "softplus", "hard_sigmoid", "hard_tanh", "soft_sign")
} | {unit_clamp: "unit_clamp"}
GATE_NAMES = frozenset(_GATES.values())
_NAMES = _ACTIVATIONS | _GATES

_AFFINE_OPERATIONS = ("add", "sub", "neg", "identity")
# Constants such as 0.7979 are often rounded, and in 16 bits always.
_TOLERANCE_BY_ITEMSIZE = {1: 3e-2, 2: 3e-2, 4: 1e-3, 8: 1e-3}
# Bounds the time for a long chain of elementwise operations, such as an unrolled recurrence.
_MAX_CHAIN_LENGTH = 12


class Candidate(NamedTuple):
    """The subgraph `nodes` computes `y = function(x)`, and nothing else reads its inner values."""

    x: Value
    y: Value
    nodes: list[Node]
    name: str
    function: Function
    error: float
    expression: Expression


def find_candidates(graph: Graph) -> list[Candidate]:
    """Returns the largest disjoint matches in `graph`, excluding its bodies, in program order."""
    dominators = _find_dominators(graph)
    matches, custom = [], []
    for y, chain in dominators.items():
        for candidate in _match_subgraphs(y, chain):
            if candidate.name != CUSTOM:
                matches.append(candidate)
            # It excludes a final scale, which may be a dropout's and thus depend on the mode.
            elif not _is_affine(candidate.nodes[-1]) and _has_affine_tail(y, dominators):
                custom.append(candidate)
    # A dropout's scale factor, such as 1 / 0.98, can be within the tolerance of a 16-bit dtype.
    errors: dict[tuple[Value, str], float] = {}
    for match in matches:
        errors[match.x, match.name] = min(errors.get((match.x, match.name), np.inf), match.error)
    matches = [match for match in matches if match.error <= 2 * errors[match.x, match.name] + 1e-7]

    def get_priority(candidate: Candidate) -> tuple[bool, bool, int]:
        # A gate inside an unknown rectifier, as in x * sigmoid(3 * x), is part of that rectifier.
        return candidate.name in GATE_NAMES, candidate.name == CUSTOM, -len(candidate.nodes)

    maximal = _select_disjoint(sorted(matches, key=lambda match: -len(match.nodes)))
    selected = {c.y: c for c in _select_disjoint(sorted([*maximal, *custom], key=get_priority))}
    return [selected[y] for y in dominators if y in selected]


def _is_affine(node: Node) -> bool:
    are_constant = [value.constant is not None for value in node.inputs]
    if node.operation == "div":
        return are_constant[1]
    return node.operation in (*_AFFINE_OPERATIONS, "mul") and are_constant.count(False) == 1


def _has_affine_tail(y: Value, dominators: dict[Value, list[Value]]) -> bool:
    """Whether every elementwise function of `y` that the graph computes is affine."""
    consumers = (node for node in y.consumers if node.outputs and node.outputs[0] in dominators)
    return all(_is_affine(n) and _has_affine_tail(n.outputs[0], dominators) for n in consumers)


def _select_disjoint(candidates: list[Candidate]) -> Iterator[Candidate]:
    used_nodes: set[Node] = set()
    for candidate in candidates:
        if used_nodes.isdisjoint(candidate.nodes):
            used_nodes.update(candidate.nodes)
            yield candidate


def _find_dominators(graph: Graph) -> dict[Value, list[Value]]:
    """Maps each value to those of which it is an elementwise function, the nearest first."""
    dominators: dict[Value, list[Value]] = {}
    for node in graph.leaves:
        if node.operation and node.outputs[0].constant is None:
            first, *others = (
                [value, *dominators.get(value, ())]
                for value in node.inputs
                if value.constant is None
            )
            if common := [value for value in first if all(value in chain for chain in others)]:
                dominators[node.outputs[0]] = common[:_MAX_CHAIN_LENGTH]
    return dominators


def _match_subgraphs(y: Value, dominators: list[Value]) -> Iterator[Candidate]:
    for x in dominators if is_floating(y) else ():
        if not (is_floating(x) and x.aval.shape == y.aval.shape):
            continue
        result = create_expression(x, y)
        assert result is not None
        expression, nodes = result
        itemsize = min(
            node.outputs[0].aval.dtype.itemsize for node in nodes if is_floating(node.outputs[0])
        )
        if not (match := _identify_expression(expression, _TOLERANCE_BY_ITEMSIZE[itemsize])):
            continue
        members = set(nodes)
        inner_values = (node.outputs[0] for node in nodes[:-1])
        if all(members.issuperset(v.consumers) and not v.is_output for v in inner_values):
            yield Candidate(x, y, nodes, *match, expression)


@lru_cache(maxsize=4096)
def _identify_expression(
    expression: Expression, tolerance: float
) -> tuple[str, Function, float] | None:
    """Returns the name, a function with the same values, and the error of the match."""
    if all(name in _AFFINE_OPERATIONS for name, _ in expression.steps):
        return None
    if match := match_expression(expression, list(_NAMES), tolerance):
        name = _NAMES[match.known]
        # JAX's function has a numerically safe derivative, which a handwritten one may lack.
        is_reusable = match.error < 1e-6 and name != "squared_relu"
        return name, match.function if is_reusable else expression, match.error
    return (CUSTOM, expression, 0.0) if _is_rectifier(expression) else None


def _is_rectifier(expression: Expression) -> bool:
    """Whether it is nonlinear near 0, and close to a positive multiple of x for large x."""
    x = np.linspace(-4, 4, 65)
    y = expression.evaluate_float64(x)
    near, far = expression.evaluate_float64(np.array([30.0, 60.0])) / [30, 60]
    if not (np.isfinite(y).all() and far > 0.1 and abs(near - far) < 0.1 * far):
        return False
    return bool(np.abs(y - np.polyval(np.polyfit(x, y, 1), x)).max() > 0.05 * far)
