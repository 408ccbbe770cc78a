"""A jaxpr as a dataflow graph, with calls inlined and scalar constants folded."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend import core

from jaxacts._recognition.expression import NUMPY_OPERATIONS, Expression, Step

_INLINED_PRIMITIVES = ("jit", "closed_call", "custom_jvp_call")
_IDENTITY_PRIMITIVES = ("convert_element_type", "copy", "pvary")


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array in a graph.

    Attributes:
        data: The value of a literal or a closed-over array; None for a computed one.
        constant: The value of all its elements, if they are equal and known when tracing.
        consumers: The nodes that read it, last first, except inlined calls and dead code.
    """

    aval: Any
    data: Any = None
    constant: Any = None
    producer: "Node | None" = None
    consumers: "list[Node]" = dataclasses.field(default_factory=list)
    is_output: bool = False


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """An equation in a graph.

    Attributes:
        parent: The enclosing call, loop or branch.
        children: For an inlined call, its equations. They share the caller's values.
        bodies: For any other equation with jaxprs, such as `scan`, their graphs.
        operation: For an elementwise equation, its name in an `Expression`.
    """

    equation: core.JaxprEqn
    parent: "Node | None"
    inputs: list[Value]
    outputs: list[Value] = dataclasses.field(default_factory=list)
    children: "list[Node] | None" = None
    bodies: "Sequence[Graph]" = ()
    operation: str | None = None

    @property
    def name(self) -> str:
        return self.equation.primitive.name

    def iterate_ancestors(self) -> "Iterator[Node]":
        """Yields this node, then the enclosing ones from the innermost to the outermost."""
        node: Node | None = self
        while node:
            yield node
            node = node.parent


class Graph:
    """`nodes` has the jaxpr's equations; `leaves` has them with the inlined calls expanded."""

    def __init__(
        self, jaxpr: Any, parent: Node | None = None, also_inlined: Sequence[str] = ()
    ) -> None:
        self._inlined_primitives = (*_INLINED_PRIMITIVES, *also_inlined)
        self.leaves: list[Node] = []
        self.inputs = [Value(variable.aval) for variable in getattr(jaxpr, "jaxpr", jaxpr).invars]
        self.nodes, self.outputs = self._add_jaxpr(jaxpr, self.inputs, parent)
        for value in self.outputs:
            value.is_output = True
        for node in reversed(self.leaves):
            if node.equation.effects or any(v.is_output or v.consumers for v in node.outputs):
                for value in node.inputs:
                    value.consumers.append(node)

    def _add_jaxpr(
        self, closed: Any, inputs: list[Value], parent: Node | None
    ) -> tuple[list[Node], list[Value]]:
        jaxpr = getattr(closed, "jaxpr", closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, data in zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=True):
            values[variable] = Value(variable.aval, data)

        def get_value(atom: Any) -> Value:
            if not isinstance(atom, core.Literal):
                return values[atom]
            aval: Any = atom.aval
            kinds = jnp.floating, jnp.integer, jnp.bool_
            is_scalar = not aval.shape and any(jnp.issubdtype(aval.dtype, k) for k in kinds)
            return Value(atom.aval, atom.val, _to_scalar(atom.val, aval) if is_scalar else None)

        nodes = []
        for equation in jaxpr.eqns:
            node = Node(equation, parent, [get_value(atom) for atom in equation.invars])
            callee = equation.params.get("jaxpr") or equation.params.get("call_jaxpr")
            if node.name in self._inlined_primitives and not _is_identity_rule(node, callee):
                node.children, node.outputs = self._add_jaxpr(callee, node.inputs, node)
            else:
                self._add_leaf(node)
            values.update(zip(equation.outvars, node.outputs, strict=True))
            nodes.append(node)
        return nodes, [get_value(atom) for atom in jaxpr.outvars]

    def _add_leaf(self, node: Node) -> None:
        node.outputs = [Value(variable.aval, producer=node) for variable in node.equation.outvars]
        node.operation = _get_operation(node)
        constants = [value.constant for value in node.inputs]
        if node.operation and None not in constants:
            with np.errstate(all="ignore"):
                result = NUMPY_OPERATIONS[node.operation](*constants, *_get_static_operands(node))
            node.outputs[0].constant = _to_scalar(result, node.outputs[0].aval)
        elif node.name == "broadcast_in_dim":
            node.outputs[0].constant = constants[0]
        elif not node.operation:
            node.bodies = [
                Graph(item, node)
                for value in node.equation.params.values()
                for item in (value if isinstance(value, tuple) else (value,))
                if isinstance(item, core.Jaxpr | core.ClosedJaxpr)
            ]
        self.leaves.append(node)


def create_expression(x: Value, y: Value) -> tuple[Expression, list[Node]] | None:
    """Returns `y` as an elementwise function of `x` and its nodes, or None if it is not one."""
    indices, nodes, steps = {x: 0}, list[Node](), list[Step]()
    stack = [y]
    while stack:
        if (value := stack[-1]) in indices:
            stack.pop()
            continue
        if (node := value.producer) is None or node.operation is None:
            return None
        if missing := [v for v in node.inputs if v.constant is None and v not in indices]:
            stack += missing
            continue
        operands = [indices[v] if v.constant is None else (v.constant,) for v in node.inputs]
        static_operands = [(operand,) for operand in _get_static_operands(node)]
        steps.append((node.operation, (*operands, *static_operands)))
        nodes.append(node)
        indices[value] = len(steps)
    return Expression(tuple(steps)), nodes


def is_floating(value: Value) -> bool:
    return hasattr(value.aval, "dtype") and jnp.issubdtype(value.aval.dtype, jnp.floating)


def _to_scalar(value: Any, aval: Any) -> bool | float:
    return bool(value) if aval.dtype == np.bool_ else float(value)


def _is_identity_rule(node: Node, callee: Any) -> bool:
    """Whether a custom derivative returns an input. Inlining would merge the two values."""
    if not node.name.startswith("custom_"):
        return False
    graph = Graph(callee)
    return not set(graph.inputs).isdisjoint(graph.outputs)


def _get_operation(node: Node) -> str | None:
    if node.name in _IDENTITY_PRIMITIVES:
        is_exact = len(node.inputs) == 1 and (
            is_floating(node.outputs[0]) or node.name != "convert_element_type"
        )
        is_mask = is_floating(node.outputs[0]) and node.inputs[0].aval.dtype == np.bool_
        return None if not is_exact else "to_float" if is_mask else "identity"
    is_binary_select = node.name != "select_n" or len(node.inputs) == 3
    # Integer division truncates.
    is_exact = node.name != "div" or is_floating(node.outputs[0])
    return node.name if node.name in NUMPY_OPERATIONS and is_binary_select and is_exact else None


def _get_static_operands(node: Node) -> tuple[int, ...]:
    return (node.equation.params["y"],) if node.name == "integer_pow" else ()
