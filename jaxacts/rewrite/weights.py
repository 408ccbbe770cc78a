"""Identifies the weights of the layer to which an activation belongs."""

import dataclasses
import heapq
from collections.abc import Collection, Hashable, Iterator, Mapping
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

# Argument paths, `Constant`s, and descriptions of slices. It is empty if there is no layer.
type Weights = frozenset[Hashable]

_STATIC_SLICES = ("slice", "split", "unstack")
_DYNAMIC_SLICES = ("dynamic_slice", "gather")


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


class WeightFinder:
    """Finds the weights of the candidates of one trace.

    Args:
        paths: The argument path of each of the graph's inputs.
        activation_outputs: The outputs of all the candidates.
    """

    def __init__(
        self,
        paths: Mapping[Value, KeyPath],
        activation_outputs: Collection[Value],
        sources: Sources,
    ) -> None:
        self._paths, self._activation_outputs, self._sources = paths, activation_outputs, sources

    def find_weights(self, candidate: Candidate) -> tuple[Weights, Hashable]:
        """Returns the weights of its layer, and a key for this evaluation of that layer.

        The layer is the one before it; or the one after it if that is nearer in the call stack, as
        in a pre-activation block, whose input can come from any other layer.
        """
        node, measure = candidate.nodes[-1], self._sources.measure_proximity
        previous, following = self._find_previous_layer(candidate.x), _find_next_layer(candidate.y)
        if following and (
            not previous
            or measure(node, following) > measure(previous, node)
            # In `weights @ columns`, the first layer's operands look exchanged.
            or not (find_weight_operand(previous)[1] or channels.are_axes_consistent(candidate))
        ):
            weights = self._describe_weights(following)
            return weights and weights | {"next layer"}, following
        if not previous:
            return frozenset(), None
        summands = list(_iterate_summands(candidate.x))
        layers = {previous, *filter(None, map(_get_layer, summands))}
        weights = frozenset().union(*map(self._describe_weights, filter(self._has_weights, layers)))
        return weights, (previous, *filter(_is_row_slice, summands))

    def _find_previous_layer(self, x: Value) -> Node | None:
        """Returns the last layer in program order on which `x` depends."""
        if not x.flags & dataflow.AFTER_LAYER:
            return None
        queue, visited = [(0.0, 0, x)], {x}
        while queue:
            value = heapq.heappop(queue)[-1]
            if (layer := _get_layer(value)) and self._has_weights(layer):
                return layer
            for operand in get_predecessors(value):
                if operand.flags & dataflow.AFTER_LAYER and operand not in visited:
                    visited.add(operand)
                    # A value at the boundary of a body is resolved first.
                    index = operand.producer.index if operand.producer else np.inf
                    heapq.heappush(queue, (-index, len(visited), operand))
        return None

    def _has_weights(self, layer: Node) -> bool:
        """False for a product of features, and for the `adjacency @ (x @ weights)` of a graph."""
        side, is_certain = find_weight_operand(layer)
        if side is None or not is_certain or layer.name != "dot_general":
            return side is not None
        features, contracted = (
            layer.inputs[1 - side],
            layer.params["dimension_numbers"][0][1 - side],
        )
        if features in self._activation_outputs or len(features.aval.shape) - 1 in contracted:
            return True
        axis = channels.find_output_axis(features, self._activation_outputs)
        return axis is None or len(features.aval.shape) + axis in contracted

    def _describe_weights(self, layer: Node) -> Weights:
        side = find_weight_operand(layer)[0]
        assert side is not None
        arrays, slices = set[Hashable](), set[Hashable]()
        for value in walk_values([layer.inputs[side]], _list_stored_predecessors):
            if value in self._paths:
                arrays.add(jax.tree_util.keystr(self._paths[value], simple=True, separator="/"))
            elif value.data is not None and value.constant is None:
                arrays.add(Constant.from_array(value.data))
            elif value.producer and value.producer.name in (*_STATIC_SLICES, *_DYNAMIC_SLICES):
                slices.add(_describe_slice(value))
        return frozenset(arrays and arrays | slices)


def are_same_weights(first: Weights, second: Weights, *, compare_constants: bool) -> bool:
    """Compares two traces' weights, whose closed-over arrays can be copies or have been updated."""
    constants = [
        [part for part in parts if isinstance(part, Constant)] for parts in (first, second)
    ]
    if first.difference(constants[0]) != second.difference(constants[1]):
        return False
    if len(constants[0]) != len(constants[1]):
        return False
    return not compare_constants or all(
        any(_are_equal(constant.array, other.array) for other in constants[1])
        for constant in constants[0]
    )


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


def _describe_slice(value: Value) -> Hashable:
    node = value.producer
    assert node is not None
    # The arithmetic on an index tells `weights[i]` from `weights[i + 1]`.
    index_steps = tuple(
        index.constant if index.producer is None else index.producer.name
        for index in walk_values(node.inputs[1:], _list_stored_predecessors)
    )
    position = node.outputs.index(value), node.params.get("start_indices"), index_steps
    return node.inputs[0].aval.shape, value.aval.shape, *position
