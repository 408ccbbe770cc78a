"""Which values of a graph are a network's features, and which scans are over layers.

An activation is a function of features: of values that come from a layer.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from jaxacts import _jax_compat
from jaxacts._recognition.graph import (
    LOOP_PRIMITIVES,
    Graph,
    Node,
    Value,
    get_predecessors,
    is_floating,
)

LINEAR_LAYERS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
LAYOUT_PRIMITIVES = (
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type", "copy"),
    *("sharding_constraint", "reshard", "pvary", "name"),
)
# Transforms, and kernels whose code is not in the jaxpr. They usually implement a layer.
_OPAQUE_LAYERS = ("fft", "ffi_call", "pure_callback", "call_exported", "bcoo_dot_general")
_STATISTICS = frozenset(("sqrt", "rsqrt", "pow", "eq", "ne", "gt", "ge", "lt", "le"))

# The bits of `Value.flags`.
FROM_ARRAY = 1  # It depends on an argument or a closed-over array.
FROM_FLOAT_ARRAY = 2
AFTER_LAYER = 4  # It depends on a linear layer or an embedding.
FEATURES = 8  # It is the output of a layer or a function of one, and not a norm or a mask.
BEFORE_LAYER = 16  # It reaches a linear layer, and not only through a norm or a mask.
ACTIVATION_OUTPUT = 32  # It is set when the sites are located.
LAYER_OUTPUT = AFTER_LAYER | FEATURES


class _Lineage(NamedTuple):
    """The enclosing scans on whose inputs a value depends."""

    scanned: frozenset[Node] = frozenset()  # Through a counter, or a slice of possible weights.
    carried: frozenset[Node] = frozenset()  # Through a floating-point carry.


def analyze_dataflow(graph: Graph) -> set[Node]:
    """Sets the flags of every value. Returns the scans that apply scanned weights to a carry."""
    for value in graph.inputs:
        _mark_array(value)
    _propagate_forward(graph)
    _propagate_backward(graph, False)
    layer_scans: set[Node] = set()
    _find_layer_scans(graph, {}, layer_scans)
    return layer_scans


def is_embedding(node: Node) -> bool:
    """Whether `node` looks up rows of a stored matrix at indices that come from the data."""
    return _is_lookup(node) and len(node.inputs[0].aval.shape) == 2


def _is_lookup(node: Node) -> bool:
    if node.name == "gather":
        if node.params["dimension_numbers"].start_index_map != (0,):
            return False
    elif node.name != "dynamic_slice":
        return False
    table = node.inputs[0]
    is_stored = table.flags & (FROM_FLOAT_ARRAY | FEATURES) == FROM_FLOAT_ARRAY
    return is_stored and len(table.aval.shape) >= 2 and bool(node.inputs[1].flags & FROM_ARRAY)


def walk_values(
    start: Iterable[Value], get_neighbors: Callable[[Value], Iterable[Value]]
) -> Iterator[Value]:
    """Yields `start` and every value that `get_neighbors` leads to, once each."""
    stack, visited = list(start), set()
    while stack:
        if (value := stack.pop()) not in visited:
            visited.add(value)
            yield value
            stack += get_neighbors(value)


def _mark_array(value: Value) -> None:
    value.flags |= FROM_ARRAY | FROM_FLOAT_ARRAY * is_floating(value)


def _propagate_forward(graph: Graph) -> None:
    for node in graph.leaves:
        flags = 0
        for value in node.inputs:
            if value.data is not None and value.constant is None:
                _mark_array(value)
            flags |= value.flags
        if node.bodies:
            _propagate_into_bodies(node)
            continue
        flags = _compute_output_flags(node, flags)
        for value in node.outputs:
            value.flags = flags
        if node.name in ("swap", "addupdate"):  # They write to a reference.
            for reference in walk_values(node.inputs[:1], lambda value: value.origins):
                reference.flags |= flags


def _compute_output_flags(node: Node, flags: int) -> int:
    """Returns the flags of the outputs, given the union of those of the inputs."""
    name = node.name
    if name in LINEAR_LAYERS or name in _OPAQUE_LAYERS:
        return flags | LAYER_OUTPUT if flags & FROM_ARRAY else flags
    if name == "mul":
        return flags | FEATURES if not flags & LAYER_OUTPUT and _is_scale_layer(node) else flags
    if _is_lookup(node):  # The rows of a table with more axes can also be a layer's weights.
        return flags | (LAYER_OUTPUT if is_embedding(node) else FEATURES * (name == "gather"))
    if (operands := _get_feature_operands(node)) is not node.inputs:
        return flags & ~FEATURES | sum(value.flags & FEATURES for value in operands)
    return flags


def _get_feature_operands(node: Node) -> list[Value]:
    """Features end at a mask, a norm or a divisor, as in normalization and step-size control."""
    name = node.name
    if name in _STATISTICS or (name.startswith("reduce_") and not node.outputs[0].aval.shape):
        return []
    return node.inputs[:1] if name == "div" else node.inputs


def _is_scale_layer(product: Node) -> bool:
    """Whether it broadcasts one array over another, as a normalization layer does its scale."""
    lhs, rhs = product.inputs
    if not lhs.flags & rhs.flags & FROM_FLOAT_ARRAY or lhs.aval.shape == rhs.aval.shape:
        return False
    upstream = walk_values(product.inputs, get_predecessors)
    return sum(bool(v.flags & FROM_FLOAT_ARRAY and not get_predecessors(v)) for v in upstream) > 1


def _propagate_into_bodies(node: Node) -> None:
    for body in node.bodies:
        for value in body.inputs:
            for origin in value.origins:
                value.flags |= origin.flags
        _propagate_forward(body)
    while node.name in LOOP_PRIMITIVES and _update_carry(node):
        _propagate_forward(node.bodies[-1])
    for value in node.outputs:
        value.flags = 0
        for origin in value.origins:
            if origin.data is not None and origin.constant is None:
                _mark_array(origin)
            value.flags |= origin.flags


def _update_carry(loop: Node) -> bool:
    """Passes the flags on to the next iteration, and returns whether any has changed."""
    body, operands = loop.bodies[-1], _jax_compat.split_loop_operands(loop.params, loop.inputs)
    carry = body.inputs[len(operands.constants) :][: len(operands.carry)]
    has_changed = False
    for value, output in zip(carry, body.outputs, strict=False):
        has_changed |= bool(output.flags & ~value.flags)
        value.flags |= output.flags
    return has_changed


def _propagate_backward(graph: Graph, are_outputs_before_layer: bool) -> None:
    for value in graph.outputs if are_outputs_before_layer else ():
        value.flags |= BEFORE_LAYER
    for node in reversed(graph.leaves):
        is_before_layer = False
        for value in node.outputs:
            is_before_layer = is_before_layer or bool(value.flags & BEFORE_LAYER)
        has_layer = node.name in LINEAR_LAYERS
        if node.bodies:
            has_layer = any(inner.name in LINEAR_LAYERS for inner in iterate_nested(node))
            is_repeated = has_layer and node.name in LOOP_PRIMITIVES
            for body in node.bodies:
                _propagate_backward(body, is_before_layer or is_repeated)
        if is_before_layer or has_layer:
            for value in _get_feature_operands(node):
                value.flags |= BEFORE_LAYER


def iterate_nested(node: Node) -> Iterator[Node]:
    """Yields `node`, and all the nodes inside it."""
    yield node
    for inner in node.children or (inner for body in node.bodies for inner in body.nodes):
        yield from iterate_nested(inner)


def _find_layer_scans(graph: Graph, lineages: dict[Value, _Lineage], scans: set[Node]) -> None:
    for node in graph.leaves:
        if not (lineages or node.bodies):
            continue
        inputs = [lineages.get(value, _Lineage()) for value in node.inputs]
        for side in (0, 1) if node.name in LINEAR_LAYERS else ():
            if can_be_weights(node, side):
                weights, features = inputs[side], inputs[1 - side]
                scans |= (weights.scanned - weights.carried) & features.carried
        for body in node.bodies:
            inner = {
                value: _merge_lineages(*(lineages.get(v, _Lineage()) for v in value.origins))
                for value in body.inputs
            }
            if node.name == "scan":
                _mark_scan_inputs(node, inner)
            _find_layer_scans(body, inner, scans)
        if any(map(any, inputs)):
            lineages.update(dict.fromkeys(node.outputs, _merge_lineages(*inputs)))


def _mark_scan_inputs(scan: Node, lineages: dict[Value, _Lineage]) -> None:
    inputs = _jax_compat.split_loop_operands(scan.params, scan.bodies[0].inputs)
    for value in (*inputs.carry, *inputs.scanned):
        if is_floating(value) and value in inputs.carry:
            marker = _Lineage(carried=frozenset([scan]))
        elif value.origins[0].flags & AFTER_LAYER:  # Such as the queries of each time step.
            continue
        else:
            marker = _Lineage(scanned=frozenset([scan]))
        lineages[value] = _merge_lineages(lineages[value], marker)


def _merge_lineages(*lineages: _Lineage) -> _Lineage:
    return _Lineage(*(frozenset().union(*sets) for sets in zip(*lineages, strict=True)))


def can_be_weights(layer: Node, side: int) -> bool:
    """Weights are a matrix or a kernel, and are the same for all examples."""
    if layer.name != "dot_general":
        return side == 1
    _, batch_axes = layer.params["dimension_numbers"]
    return len(layer.inputs[side].aval.shape) - len(batch_axes[side]) >= 2


def find_weight_operand(layer: Node) -> tuple[int | None, bool]:
    """Returns the index of a layer's weights among its inputs, and whether that is certain.

    The index is None for a product of features, as in attention.
    """
    if layer.name != "dot_general":
        return int(layer.name in LINEAR_LAYERS), True
    # 0 is stored, 1 depends on a layer, as spectrally normalized weights do, and 2 is features.
    lhs, rhs = (
        bool(value.flags & AFTER_LAYER) + (value.flags & LAYER_OUTPUT == LAYER_OUTPUT)
        for value in layer.inputs
    )
    if lhs != rhs and (lhs, rhs) != (0, 1):
        return int(lhs > rhs), True
    if lhs == 2:
        return None, False
    if can_be_weights(layer, 0) != can_be_weights(layer, 1):
        return int(can_be_weights(layer, 1)), False
    # In a first layer the convention is `x @ weights`. `vmap` keeps the batch axis of `x` first.
    (_, rhs_contracted), _ = layer.params["dimension_numbers"]
    return int(0 in rhs_contracted or "vmap" not in layer.list_transforms()), False
