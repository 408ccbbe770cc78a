"""Identifies the weights of the layer to which an activation belongs."""

import dataclasses
import heapq
import itertools
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from jaxacts._recognition.graph import Node, Value, get_predecessors, is_floating
from jaxacts.rewrite import channels, dataflow
from jaxacts.rewrite.candidates import Candidate
from jaxacts.rewrite.dataflow import LAYER_OUTPUT, LINEAR_LAYERS, find_weight_operand, walk_values
from jaxacts.rewrite.sources import Sources

_STATIC_SLICES = ("slice", "split", "unstack")
_VIEWS = (*_STATIC_SLICES, "dynamic_slice", "gather", "transpose")
# A slice from index 0. It is not traced at all if it has the full length.
_PREFIX_VIEW = "prefix"
# It keeps the search linear in a network without activations between its layers.
_MAX_LAYER_COUNT = 16


@dataclasses.dataclass(frozen=True)
class Constant:
    """A closed-over array, compared by its address. The reference keeps that from being reused."""

    address: Hashable
    array: Any = dataclasses.field(compare=False)

    @classmethod
    def from_array(cls, array: Any) -> "Constant":
        if isinstance(array, jax.Array | jax.Ref):
            return cls(id(array), array)
        view = np.asarray(array)  # Each slice or transposition of a NumPy array is a new object.
        return cls((view.ctypes.data, view.shape, view.strides), view)


@dataclasses.dataclass(frozen=True)
class Weights:
    """The stored arrays of an activation's layers. It is false if there are none.

    Attributes:
        arrays: Argument paths and `Constant`s.
        views: Descriptions of their slices and transpositions.
        is_next_layer: Whether they are applied after the activation.
        alternatives: The weights that it would have in another mode, such as without its branch.
    """

    arrays: frozenset[str | Constant] = frozenset()
    views: frozenset[Hashable] = frozenset()
    is_next_layer: bool = False
    alternatives: "tuple[Weights, ...]" = dataclasses.field(default=(), compare=False)

    def __bool__(self) -> bool:
        return bool(self.arrays)

    def is_compatible(self, other: "Weights", *, compare_constants: bool) -> bool:
        """Whether they can be one layer's in two traces. A mode can add arrays, such as noise."""
        return any(
            first._is_subset(superset, compare_constants)
            for first, second in ((self, other), (other, self))
            for superset in (second, *second.alternatives)
        )

    def _is_subset(self, other: "Weights", compare_constants: bool) -> bool:
        """Closed-over arrays can be copies, or have been updated."""
        constants = [array for array in other.arrays if isinstance(array, Constant)]
        views, other_views = self.views - {_PREFIX_VIEW}, other.views - {_PREFIX_VIEW}
        has_fewer_arrays = len(self.arrays) < len(other.arrays)
        return (
            bool(self) == bool(other)
            and self.is_next_layer == other.is_next_layer
            and (views <= other_views if has_fewer_arrays else views == other_views)
            and all(
                isinstance(array, Constant)
                and any(
                    not compare_constants or _are_equal(array.array, c.array) for c in constants
                )
                for array in self.arrays - other.arrays
            )
        )


class WeightFinder:
    """Finds the weights of the candidates of one trace.

    Args:
        paths: The argument path of each of the graph's inputs.
        candidates: All the candidates of the trace.
    """

    def __init__(
        self, paths: Mapping[Value, KeyPath], candidates: Collection[Candidate], sources: Sources
    ) -> None:
        self._paths, self._sources = paths, sources
        self._activation_inputs = {candidate.x for candidate in candidates}
        self._activation_outputs = {candidate.y for candidate in candidates}

    def find_weights(self, candidate: Candidate) -> tuple[Weights, Hashable]:
        """Returns the weights of its layers, and a key for this evaluation of them.

        They are the layers before it; or the one after it if that is nearer in the call stack, as
        in a pre-activation block, whose input can come from any other layer.
        """
        node, measure = candidate.nodes[-1], self._sources.measure_proximity
        layers = itertools.islice(self._iterate_previous_layers(candidate.x), _MAX_LAYER_COUNT)
        previous, following = next(layers, None), _find_next_layer(candidate.y)
        if following and (not previous or measure(node, following) > measure(previous, node)):
            return self._describe_weights([_get_weights(following)], True), following
        if not previous:
            return Weights(), None
        is_certain = find_weight_operand(previous)[1]
        if following and not (is_certain or channels.are_axes_consistent(candidate)):
            # In `weights @ columns`, the first layer's operands look exchanged.
            operands = [[operand] for operand in previous.inputs]
            return self._describe_weights([_get_weights(following)], True, operands), following
        summands = list(_iterate_summands(candidate.x))
        sums = (value.producer for value in summands if _is_feature_sum(value.producer))
        skips = (term for node in sums if node for term in node.inputs if len(term.readers) > 1)
        skipped = filter(None, (next(self._iterate_previous_layers(v), None) for v in skips))
        weights = self._describe_weights(
            map(_get_weights, (previous, *layers)), False, [[_get_weights(n)] for n in skipped]
        )
        return weights, (previous, *filter(_is_row_slice, summands))

    def _iterate_previous_layers(self, x: Value) -> Iterator[Node]:
        """Yields the layers between the previous activations and `x`, the last first.

        The last alone can be a fixed operator, such as a blur, that different layers share. If it
        does not mix the channels, the search continues to one more layer, even past an activation.
        """
        queue, visited = [(0.0, 0, x)] if x.flags & dataflow.AFTER_LAYER else [], {x}
        has_layer = is_identified = has_left_block = False
        while queue:
            value = heapq.heappop(queue)[-1]
            if value is not x and self._is_block_input(value):
                if is_identified:
                    continue
                has_left_block = True
            operands = get_predecessors(value)
            layer = _get_layer(value)
            if layer and _has_weights(layer) and (has_layer or not self._is_adjacency(layer)):
                yield layer
                has_layer = True
                is_identified = is_identified or has_left_block or channels.mixes_channels(layer)
                operands = [v for v in operands if v is not _get_weights(layer)]
            for operand in operands:
                if operand.flags & dataflow.AFTER_LAYER and operand not in visited:
                    visited.add(operand)
                    # A value at the boundary of a body is resolved first.
                    index = operand.producer.index if operand.producer else np.inf
                    heapq.heappush(queue, (-index, len(visited), operand))

    def _is_block_input(self, value: Value) -> bool:
        """Whether it belongs to an activation, or is a skip connection or a recurrent state."""
        if value in self._activation_outputs or value in self._activation_inputs:
            return True
        if len(readers := value.readers) < 2:
            return False
        is_state = _is_feature_sum(value.producer) and any(n.name in LINEAR_LAYERS for n in readers)
        return is_state or any(map(_is_feature_sum, readers))

    def _is_adjacency(self, layer: Node) -> bool:
        """Whether it applies a square matrix to another axis, as in `adjacency @ (x @ weights)`."""
        side, is_certain = find_weight_operand(layer)
        if side is None or not is_certain or layer.name != "dot_general":
            return False
        features = layer.inputs[1 - side]
        rank, contracted = len(features.aval.shape), layer.params["dimension_numbers"][0][1 - side]
        if rank - 1 in contracted or features.aval.size != layer.outputs[0].aval.size:
            return False
        axis = channels.find_output_axis(features, self._activation_outputs)
        return axis is not None and rank + axis not in contracted

    def _describe_weights(
        self, operands: Iterable[Value], is_next_layer: bool, others: Iterable[list[Value]] = ()
    ) -> Weights:
        arrays, views = set[str | Constant](), set[Hashable]()
        for value in walk_values(operands, _list_stored_predecessors):
            if value in self._paths:
                arrays.add(jax.tree_util.keystr(self._paths[value], simple=True, separator="/"))
            elif value.data is not None and value.constant is None:
                arrays.add(Constant.from_array(value.data))
            elif value.producer and value.producer.name in _VIEWS:
                views.add(_describe_view(value))
        if not arrays:
            return Weights()
        alternatives = tuple(self._describe_weights(other, False) for other in others)
        return Weights(frozenset(arrays), frozenset(views), is_next_layer, alternatives)


def _has_weights(layer: Node) -> bool:
    return find_weight_operand(layer)[0] is not None


def _get_weights(layer: Node) -> Value:
    side = find_weight_operand(layer)[0]
    assert side is not None
    return layer.inputs[side]


def _is_feature_sum(node: Node | None) -> bool:
    if node is None or node.name != "add":
        return False
    return all(term.flags & dataflow.AFTER_LAYER for term in node.inputs)


def _are_equal(first: Any, second: Any) -> bool:
    is_abstract = any(isinstance(x, jax.core.Tracer | jax.Ref) for x in (first, second))
    return first is second or (not is_abstract and np.array_equal(first, second))


def _get_layer(value: Value) -> Node | None:
    node = value.producer
    return node if node and (node.name in LINEAR_LAYERS or dataflow.is_embedding(node)) else None


def _find_next_layer(y: Value) -> Node | None:
    """Returns the first layer in program order whose input, not its weights, depends on `y`."""
    queue: list[tuple[int, int, Node, Value]] = []
    visited, pending = set(), [y] if y.flags & dataflow.BEFORE_LAYER else []
    while True:
        for value in walk_values(pending, lambda value: value.destinations):
            for node in value.readers:
                if node not in visited and not node.bodies:
                    visited.add(node)
                    heapq.heappush(queue, (node.index, len(visited), node, value))
        if not queue:
            return None
        *_, node, value = heapq.heappop(queue)
        if node.name in LINEAR_LAYERS and (side := find_weight_operand(node)[0]) is not None:
            return None if node.inputs[side] is value else node
        pending = [output for output in node.outputs if output.flags & dataflow.BEFORE_LAYER]


def _iterate_summands(x: Value) -> Iterator[Value]:
    """Yields the terms of `x` that have no other use, unlike a skip connection."""

    def list_terms(value: Value) -> list[Value]:
        node = value.producer
        if not (node and (node.name == "add" or node.name in dataflow.LAYOUT_PRIMITIVES)):
            return []
        return [term for term in node.inputs if len(term.readers) == 1]

    return walk_values([x], list_terms)


def _is_row_slice(value: Value) -> bool:
    """Whether it has all channels of some examples or time steps, unlike one gate of several."""
    if not (value.producer and value.producer.name in _STATIC_SLICES):
        return False
    return bool(value.aval.shape[-1:] == value.producer.inputs[0].aval.shape[-1:])


def _list_stored_predecessors(value: Value) -> list[Value]:
    """Omits features, and the random keys of weight noise, which depends on the mode."""
    return [
        operand
        for operand in get_predecessors(value)
        if operand.flags & LAYER_OUTPUT != LAYER_OUTPUT and not _is_key(operand)
    ]


def _is_key(value: Value) -> bool:
    dtype = getattr(value.aval, "dtype", np.float32)
    return not is_floating(value) and jnp.issubdtype(dtype, jax.dtypes.prng_key)


def _describe_view(value: Value) -> Hashable:
    """Omits its shape, which can depend on the batch size or the sequence length."""
    node = value.producer
    assert node is not None
    if node.name == "slice" and not any(node.params["start_indices"]):
        return _PREFIX_VIEW
    # The arithmetic on an index tells `weights[i]` from `weights[i + 1]`.
    index_steps = tuple(
        index.constant if index.producer is None else index.producer.name
        for index in walk_values(node.inputs[1:], _list_stored_predecessors)
    )
    parameters = node.params.get("start_indices"), node.params.get("permutation")
    return len(node.inputs[0].aval.shape), node.outputs.index(value), *parameters, index_steps
