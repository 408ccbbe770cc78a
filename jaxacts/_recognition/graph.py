"""A jaxpr as a dataflow graph, with calls inlined and scalar constants folded."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxacts import _jax_compat
from jaxacts._recognition.expression import NUMPY_OPERATIONS, Expression, Step, is_affine_operation

LOOP_PRIMITIVES = ("scan", "while")
_IDENTITY_PRIMITIVES = ("convert_element_type", "copy", "pvary")
_SCALAR_TYPES = (jnp.floating, jnp.integer, jnp.bool_)
_node_counter = itertools.count()


@dataclasses.dataclass(eq=False, slots=True)
class Value:
    """An array in a graph.

    Attributes:
        data: The value of a literal or a closed-over array; None for a computed one.
        constant: The value of all its elements, if they are equal and known when tracing.
        consumers: The nodes that read it, last first, except inlined calls and dead code.
        dead_consumers: The dead code that reads it.
        origins: For a body's input, the operands that it comes from; for the output of an equation
            with bodies, their outputs.
        destinations: The values that have it among their `origins`.
        flags: The result of a dataflow analysis.
    """

    aval: Any
    data: Any = None
    constant: Any = None
    producer: "Node | None" = None
    consumers: "list[Node]" = dataclasses.field(default_factory=list)
    is_output: bool = False
    dead_consumers: "tuple[Node, ...]" = ()
    origins: "Sequence[Value]" = ()
    destinations: "tuple[Value, ...]" = ()
    flags: int = 0

    @property
    def readers(self) -> "tuple[Node, ...]":
        """Its consumers, including dead code such as a forward pass whose gradient is used."""
        return *self.consumers, *self.dead_consumers


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    """An equation in a graph.

    Attributes:
        index: It increases in program order.
        parent: The enclosing call, loop or branch.
        children: For an inlined call, its equations. They share the caller's values.
        bodies: For any other equation with jaxprs, such as `scan`, their graphs.
        operation: For an elementwise equation, its name in an `Expression`.
    """

    equation: _jax_compat.JaxprEqn
    name: str
    params: _jax_compat.Params
    index: int
    parent: "Node | None"
    inputs: list[Value]
    outputs: Sequence[Value] = ()
    children: "list[Node] | None" = None
    bodies: "Sequence[Graph]" = ()
    operation: str | None = None

    def iterate_ancestors(self) -> "Iterator[Node]":
        """Yields this node, then the enclosing ones from the innermost to the outermost."""
        node: Node | None = self
        while node:
            yield node
            node = node.parent

    def list_transforms(self) -> list[str]:
        """Returns the transformations, such as "vmap", that apply to this node."""
        equations = (node.equation for node in self.iterate_ancestors())
        return [name for equation in equations for name in _jax_compat.list_transforms(equation)]


class Graph:
    """`nodes` has the jaxpr's equations; `leaves` has them with the inlined calls expanded."""

    def __init__(
        self, jaxpr: Any, parent: Node | None = None, also_inlined: Sequence[str] = ()
    ) -> None:
        self._also_inlined = also_inlined
        self.leaves: list[Node] = []
        self.inputs = [Value(var.aval) for var in _jax_compat.split_jaxpr(jaxpr)[0].invars]
        self.nodes, self.outputs = self._add_jaxpr(jaxpr, self.inputs, parent)
        for value in self.outputs:
            value.is_output = True
        for node in reversed(self.leaves):
            if any(v.consumers or v.is_output for v in node.outputs) or node.equation.effects:
                for value in node.inputs:
                    value.consumers.append(node)
            else:
                for value in node.inputs:
                    value.dead_consumers += (node,)

    def _add_jaxpr(
        self, closed: Any, inputs: list[Value], parent: Node | None
    ) -> tuple[list[Node], list[Value]]:
        jaxpr, constants = _jax_compat.split_jaxpr(closed)
        values = dict(zip(jaxpr.invars, inputs, strict=True))
        for variable, data in zip(jaxpr.constvars, constants, strict=True):
            values[variable] = Value(variable.aval, data)

        def get_value(atom: Any) -> Value:
            if not isinstance(atom, _jax_compat.Literal):
                return values[atom]
            aval: Any = atom.aval
            is_scalar = not aval.shape and _is_subtype(aval.dtype, _SCALAR_TYPES)
            return Value(atom.aval, atom.val, _to_scalar(atom.val, aval) if is_scalar else None)

        nodes = []
        for equation in jaxpr.eqns:
            name, params = _jax_compat.describe_equation(equation)
            operands = list(map(get_value, equation.invars))
            node = Node(equation, name, params, next(_node_counter), parent, operands)
            callee = _jax_compat.get_callee(name, params)
            if name in self._also_inlined:
                (callee,) = _jax_compat.list_subprograms(equation, name, params)
            if callee and not _is_identity_rule(node, callee):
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
            jaxprs = _jax_compat.list_subprograms(node.equation, node.name, node.params)
            if jaxprs:
                node.bodies = [Graph(jaxpr, node) for jaxpr in jaxprs]
                _link_bodies(node)
        self.leaves.append(node)


def _link_bodies(node: Node) -> None:
    """Sets the origins of the values at the boundaries of the bodies."""
    operands = [node.inputs[node.name == "cond" :]] * len(node.bodies)
    if node.name == "while":
        loop = _jax_compat.split_loop_operands(node.params, node.inputs)
        operands = [[*loop.condition_constants, *loop.carry], [*loop.constants, *loop.carry]]
    for body, values in zip(node.bodies, operands, strict=True):
        _link_values(values, body.inputs)
    for body in node.bodies[node.name == "while" :]:
        # A kernel returns nothing, and writes to the references among its inputs.
        _link_values(body.outputs or body.inputs, node.outputs)


def _link_values(origins: Sequence[Value], destinations: Sequence[Value]) -> None:
    """Links them in order; or all to all, if an unknown primitive has different counts."""
    is_aligned = len(origins) == len(destinations)
    pairs = zip(origins, destinations, strict=True)
    for origin, destination in pairs if is_aligned else itertools.product(origins, destinations):
        destination.origins = (*destination.origins, origin)
        origin.destinations += (destination,)


def get_predecessors(value: Value) -> Sequence[Value]:
    """Returns the values from which `value` is computed, across the boundaries of bodies."""
    return value.origins or (value.producer.inputs if value.producer else ())


def create_expression(
    x: Value, y: Value, substitutes: Mapping[Value, float] | None = None
) -> tuple[Expression, list[Node]] | None:
    """Returns `y` as an elementwise function of `x` and its nodes, or None if it is not one.

    The keys of `substitutes` count as constants with the given values.
    """
    substitutes = substitutes or {}
    indices, nodes, steps = {x: 0}, list[Node](), list[Step]()
    stack = [y]
    while stack:
        if (value := stack[-1]) in indices:
            stack.pop()
            continue
        if (node := value.producer) is None or node.operation is None:
            return None
        pairs = [(v, substitutes.get(v, v.constant)) for v in node.inputs]
        if missing := [v for v, constant in pairs if constant is None and v not in indices]:
            stack += missing
            continue
        operands = [indices[v] if constant is None else (constant,) for v, constant in pairs]
        static_operands = [(operand,) for operand in _get_static_operands(node)]
        steps.append((node.operation, (*operands, *static_operands)))
        nodes.append(node)
        indices[value] = len(steps)
    return Expression(tuple(steps)), nodes


def is_floating(value: Value) -> bool:
    return _is_subtype(getattr(value.aval, "dtype", None), (jnp.floating,))


def is_affine(node: Node) -> bool:
    """Whether `node` only scales or shifts one value by a constant."""
    return is_affine_operation(node.operation, [v.constant is not None for v in node.inputs])


@cache
def _is_subtype(dtype: Any, types: tuple[Any, ...]) -> bool:
    return dtype is not None and any(jnp.issubdtype(dtype, supertype) for supertype in types)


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
    return (node.params["y"],) if node.name == "integer_pow" else ()
