"""Tells a network's activations from the clamps and losses that compute the same functions."""

import enum
from collections.abc import Iterator

from jaxacts._recognition.graph import Node, Value, is_affine, is_floating
from jaxacts.rewrite import dataflow
from jaxacts.rewrite.candidates import Candidate, Kind
from jaxacts.rewrite.dataflow import LAYOUT_PRIMITIVES, LINEAR_LAYERS, walk_values

# The last operation of a linear or normalization layer, or of a split of its output.
_LAYER_PRIMITIVES = (*LINEAR_LAYERS, "add", "mul", "split", "slice", "remat2")
# A loss applies ReLU to a difference or a margin, and a layer does not end in one.
_LOSS_PRIMITIVES = ("sub", "neg", "abs", "reduce_sum", "reduce_max", "reduce_min")
# Dropout, pooling, a normalization, a gate or a skip connection before the next layer.
_CONNECTING_PRIMITIVES = (
    *LAYOUT_PRIMITIVES,
    *("add", "sub", "mul", "select_n", "concatenate", "slice", "pad", "gather", "scatter-add"),
    *("reduce_sum", "reduce_max", "reduce_window_sum", "reduce_window_max", "scatter-max"),
)


class Role(enum.Enum):
    """The value describes it to the user."""

    ACTIVATION = "an activation"
    CLAMP = "its input is not the output of a layer"
    LOSS = "it is used as a loss, a margin or an error estimate"


def find_role(candidate: Candidate) -> Role | None:
    """Returns None for a function that nobody would take for an activation."""
    x, y, kind = candidate.x, candidate.y, candidate.kind
    is_before_layer = y.flags & dataflow.BEFORE_LAYER
    if kind is Kind.OTHER:
        is_after_layer = x.flags & dataflow.LAYER_OUTPUT == dataflow.LAYER_OUTPUT
        is_between_layers = is_after_layer and _is_layer_output(x) and _is_layer_input(y)
        return Role.ACTIVATION if is_between_layers else None
    if kind is not Kind.GATE:
        # A random sample and a table of coordinates are clamped, but are not features.
        if not x.flags & (dataflow.FROM_FLOAT_ARRAY | dataflow.FEATURES) or _is_variance(y):
            return None
        if kind is Kind.CUSTOM and not _is_layer_output(x):
            return None
        producer = _find_producer(x)
        if producer and producer.name == "sub" and producer.inputs[0].constant is not None:
            return Role.LOSS  # The margin of a hinge loss.
    if not is_before_layer and (kind is Kind.CUSTOM or _is_loss(candidate)):
        return Role.LOSS
    is_activation = x.flags & dataflow.FEATURES or _is_hidden_unit(candidate)
    return Role.ACTIVATION if is_activation else Role.CLAMP


def _is_hidden_unit(candidate: Candidate) -> bool:
    """Whether it follows a layer or a bias, and a layer applies its weights to the result."""
    x, y, node = candidate.x, candidate.y, _find_producer(candidate.x)
    terms = node.inputs if node and node.name == "add" else []
    has_bias = sum(bool(term.flags & dataflow.FROM_FLOAT_ARRAY) for term in terms) == 2
    return bool(has_bias or x.flags & dataflow.AFTER_LAYER) and any(
        reader.name in LINEAR_LAYERS
        and dataflow.find_weight_operand(reader)[0] == 1 - reader.inputs.index(y)
        for reader in y.readers
    )


def _find_producer(value: Value) -> Node | None:
    while (node := value.producer) and node.name in LAYOUT_PRIMITIVES:
        value = node.inputs[0]
    return node


def _is_layer_output(value: Value) -> bool:
    node = _find_producer(value)
    return node is None or node.name in _LAYER_PRIMITIVES or bool(node.bodies) or is_affine(node)


def _is_layer_input(y: Value) -> bool:
    def iterate_successors(value: Value) -> Iterator[Value]:
        yield from value.destinations
        for node in value.consumers:
            is_sample = node.name == "mul" and any(map(_is_noise, node.inputs))
            if (node.name in _CONNECTING_PRIMITIVES or is_affine(node)) and not is_sample:
                yield node.outputs[0]

    return bool(y.flags & dataflow.BEFORE_LAYER) and any(
        node.name in LINEAR_LAYERS
        for value in walk_values([y], iterate_successors)
        for node in value.readers
    )


def _is_noise(value: Value) -> bool:
    """Unlike a dropout mask, noise is a floating-point number from the start."""
    if value.constant is not None or value.flags & dataflow.FROM_FLOAT_ARRAY:
        return False
    node = _find_producer(value)
    return node is not None and is_floating(node.outputs[0])


def _is_variance(value: Value, depth: int = 8) -> bool:
    """Detects the clamp of a variance or a squared distance by the square root after it."""
    return any(
        node.name in ("sqrt", "rsqrt")
        or (node.name == "pow" and node.inputs[1].constant in (0.5, -0.5))
        or (
            depth > 0
            and (node.name in LAYOUT_PRIMITIVES or node.name == "add")
            and _is_variance(node.outputs[0], depth - 1)
        )
        for node in value.consumers
    )


def _is_loss(candidate: Candidate) -> bool:
    """Whether a function that no layer follows has a margin or a cross-entropy around it."""
    x, producer = candidate.x, _find_producer(candidate.x)
    if not x.aval.shape and candidate.kind is not Kind.GATE:
        return True
    if producer and (
        producer.name in _LOSS_PRIMITIVES or (producer.name == "add" and is_affine(producer))
    ):
        return True

    def list_successors(value: Value) -> list[Value]:
        nodes = (node for node in value.consumers if node not in candidate.nodes)
        return [node.outputs[0] for node in nodes if node.operation]

    # Cross-entropy adds other functions of the logits to it, element by element. Logging does not.
    other_terms = set(walk_values([x], list_successors))
    return not other_terms.isdisjoint(walk_values([candidate.y], list_successors))
