"""What the surrounding operations say about a candidate: its role and its stacking."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from jaxacts._recognition.graph import Graph, Node, Value, is_floating

LINEAR_LAYERS = ("dot_general", "conv_general_dilated", "ragged_dot_general")
LAYOUT_PRIMITIVES = (
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "convert_element_type", "copy"),
    *("sharding_constraint", "reshard", "pvary", "name"),
)
# The last operation of a linear or normalization layer, or of a split of its output.
_LAYER_PRIMITIVES = (*LINEAR_LAYERS, "add", "mul", "split", "slice", "remat2")
# A loss applies ReLU to a difference or a margin, and a layer does not end in one.
_LOSS_PRIMITIVES = ("sub", "neg", "abs", "reduce_sum", "reduce_max", "reduce_min")


class Lineage(NamedTuple):
    """The enclosing scans on whose inputs a value depends."""

    scanned: frozenset[Node] = frozenset()  # Through a counter, or a slice of possible weights.
    carried: frozenset[Node] = frozenset()  # Through a floating-point carry.


def get_scan_partition(scan: Node) -> tuple[int, int]:
    """Returns the numbers of loop constants and of carries among a scan's inputs."""
    constants, carries, _ = scan.equation.params["ft_in"].unpack()
    return len(constants), len(carries)


class Dataflow:
    """Analyzes a graph and all its bodies, in time linear in their size."""

    def __init__(self, graph: Graph) -> None:
        self._lineages: dict[Value, Lineage] = {}
        self._scans_with_layers: set[Node] = set()
        self._reaches_layer: set[Value] = set()
        self._is_data_dependent: set[Value] = set()
        self._mark_data(graph, [is_floating(value) for value in graph.inputs])
        self._follows_layer: set[Value] = set()
        self._propagate_forward(graph)
        self._propagate_backward(graph, False)

    def is_activation(self, x: Value, y: Value, nodes: list[Node], *, is_known: bool) -> bool:
        """Whether `y = f(x)` is a network's nonlinearity, as opposed to a clamp or a loss."""
        # A random sample and a table of coordinates are clamped, but are not features.
        if x not in self._is_data_dependent or _reaches_square_root(y):
            return False
        if y in self._reaches_layer:
            producer = _find_producer(x)
            if producer and producer.name == "sub" and producer.inputs[0].constant is not None:
                return False  # The margin of a hinge loss.
            return is_known or not producer or producer.name in _LAYER_PRIMITIVES
        # Cross-entropy reads its logits several times.
        return is_known and _is_layer_output(x) and set(nodes).issuperset(x.consumers)

    def is_over_layers(self, scan: Node) -> bool:
        """Whether `scan` applies scanned weights to its carry, unlike a scan over time."""
        return scan in self._scans_with_layers

    def _mark_data(self, graph: Graph, are_inputs_data: list[bool]) -> None:
        """Marks the values that depend on a floating-point argument or a closed-over array."""
        marked = self._is_data_dependent
        marked.update(itertools.compress(graph.inputs, are_inputs_data))
        for node in graph.leaves:
            arrays = (v for v in node.inputs if v.data is not None and v.constant is None)
            marked.update(filter(is_floating, arrays))
            is_data = not marked.isdisjoint(node.inputs)
            for body in node.bodies:
                self._mark_data(body, [is_data and (is_floating(v)) for v in body.inputs])
            if is_data:
                marked.update(node.outputs)

    def _propagate_forward(self, graph: Graph) -> None:
        for node in graph.leaves:
            inputs = [self._lineages.get(value, Lineage()) for value in node.inputs]
            if node.name in LINEAR_LAYERS:
                for side in (0, 1):
                    weights, features = inputs[side], inputs[1 - side]
                    if _can_be_weights(node, side):
                        self._scans_with_layers |= (
                            weights.scanned - weights.carried
                        ) & features.carried
            if node.name in LINEAR_LAYERS or not self._follows_layer.isdisjoint(node.inputs):
                self._follows_layer.update(node.outputs)
            for body in node.bodies:
                # The operands of a branch follow its index, and those of a loop its condition's.
                for value, outer in zip(body.inputs[::-1], node.inputs[::-1], strict=False):
                    self._lineages[value] = self._lineages.get(outer, Lineage())
                    if outer in self._follows_layer:
                        self._follows_layer.add(value)
                if node.name == "scan":
                    self._mark_scan_inputs(node, body)
                self._propagate_forward(body)
                if not self._follows_layer.isdisjoint(body.outputs):
                    self._follows_layer.update(node.outputs)
            if any(map(any, inputs)):
                self._lineages.update(dict.fromkeys(node.outputs, _merge_lineages(inputs)))

    def _mark_scan_inputs(self, scan: Node, body: Graph) -> None:
        constant_count, carry_count = get_scan_partition(scan)
        for index, value in enumerate(body.inputs[constant_count:]):
            if index < carry_count and is_floating(value):
                marker = Lineage(carried=frozenset([scan]))
            elif value in self._follows_layer:  # Such as the queries of each time step.
                continue
            else:
                marker = Lineage(scanned=frozenset([scan]))
            self._lineages[value] = _merge_lineages([self._lineages[value], marker])

    def _propagate_backward(self, graph: Graph, outputs_reach_layer: bool) -> None:
        if outputs_reach_layer:
            self._reaches_layer.update(graph.outputs)
        for node in reversed(graph.leaves):
            reaches_layer = not self._reaches_layer.isdisjoint(node.outputs)
            has_layer = any(inner.name in LINEAR_LAYERS for inner in _iterate_nested(node))
            for body in node.bodies:
                is_loop = node.name in ("scan", "while")
                self._propagate_backward(body, reaches_layer or (is_loop and has_layer))
            if reaches_layer or has_layer:
                self._reaches_layer.update(node.inputs)


def _can_be_weights(layer: Node, side: int) -> bool:
    """Weights are a matrix or a kernel, and are the same for all examples."""
    if layer.name != "dot_general":
        return side == 1
    _, batch_axes = layer.equation.params["dimension_numbers"]
    return len(layer.inputs[side].aval.shape) - len(batch_axes[side]) >= 2


def _merge_lineages(lineages: list[Lineage]) -> Lineage:
    return Lineage(*(frozenset().union(*sets) for sets in zip(*lineages, strict=True)))


def _iterate_nested(node: Node) -> Iterator[Node]:
    yield node
    for body in node.bodies:
        for leaf in body.leaves:
            yield from _iterate_nested(leaf)


def _reaches_square_root(value: Value, depth: int = 8) -> bool:
    """Detects the clamp of a variance or a squared distance."""
    return any(
        node.name in ("sqrt", "rsqrt")
        or (node.name == "pow" and node.inputs[1].constant in (0.5, -0.5))
        or (
            depth > 0
            and (node.name in LAYOUT_PRIMITIVES or node.name == "add")
            and _reaches_square_root(node.outputs[0], depth - 1)
        )
        for node in value.consumers
    )


def _find_producer(value: Value) -> Node | None:
    while (node := value.producer) and node.name in LAYOUT_PRIMITIVES:
        value = node.inputs[0]
    return node


def _is_layer_output(value: Value) -> bool:
    node = _find_producer(value)
    if not value.aval.shape or node is None:
        return bool(value.aval.shape)
    return node.name not in _LOSS_PRIMITIVES and not (node.name == "add" and _has_constant(node))


def _has_constant(node: Node) -> bool:
    return any(value.constant is not None for value in node.inputs)
