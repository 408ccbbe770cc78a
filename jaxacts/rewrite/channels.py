"""Infers a site's channel axis from the linear layers before and after it.

It need not be the last: `vmap` over `weight @ x` puts the batch there.
"""

import itertools
import math
from collections.abc import Callable, Collection, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxacts import _jax_compat
from jaxacts._recognition.graph import Node, Value
from jaxacts.rewrite import dataflow
from jaxacts.rewrite.candidates import Candidate

if TYPE_CHECKING:
    from jaxacts.rewrite.sites import LocatedSite

_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")
# Enough for a layer and the resizing of three axes.
_MAX_CONSECUTIVE_LAYERS = 4


class _Layout(NamedTuple):
    """A value's elements are in row-major order of `shape`, whose axes are the site's `axes`.

    `shape` outlasts a reshape, so the axes are known again after the reshape that undoes it.
    """

    shape: tuple[Any, ...]
    axes: tuple[int | None, ...]

    def resolve_axes(self, value: Value) -> tuple[int | None, ...]:
        """Returns the site's axis, if any, for each axis of `value`."""
        if value.aval.shape == self.shape:
            return self.axes
        axes = dict(zip(_list_extents(self.shape), self.axes, strict=True))
        return tuple(axes.get(extent) for extent in _list_extents(value.aval.shape))


def find_channel_axis(located: "LocatedSite", default: int | None = None) -> int:
    """Returns a negative axis. Without `default`, the adjacent layers must determine it."""
    name, channels = located.site.name, set()
    for call in located.calls:
        shape, axes = call.candidate.x.aval.shape, _list_possible_axes(call.candidate)
        if len(axes) != 1 and default is not None:
            return default
        if len(axes) != 1:
            raise ValueError(
                f"The channel axis of {name}, of shape {shape}, may be "
                f"{' or '.join(map(str, axes))}. Add it to the activation string, as in "
                f"'mrelu:axis={axes[0]}'."
            )
        channels.add((axes[0], shape[axes[0]] if shape else 1))
    if len(channels) > 1:
        raise ValueError(
            f"The calls of {name} differ in their channel axis and count: {sorted(channels)}. Use "
            "an activation that all channels share, or pass share_calls=False."
        )
    return channels.pop()[0]


def are_axes_consistent(candidate: Candidate) -> bool:
    """Whether the next layer contracts the axis that the previous one seems to produce."""
    return len(_list_possible_axes(candidate)) == 1


def count_channels(candidate: Candidate) -> int | None:
    """Returns None if the adjacent layers do not determine the channel axis."""
    shape, axes = candidate.x.aval.shape, _list_possible_axes(candidate)
    return shape[axes[0]] if shape and len(axes) == 1 else None


def mixes_channels(layer: Node) -> bool:
    """False for a depthwise convolution, and for a product that keeps its input's channel axis."""
    if layer.name == "conv_general_dilated":
        input_channel_axis = layer.params["dimension_numbers"].rhs_spec[1]
        return bool(layer.inputs[1].aval.shape[input_channel_axis] > 1)
    side = dataflow.find_weight_operand(layer)[0]
    if layer.name != "dot_general" or side is None:
        return True
    features, contracted = layer.inputs[1 - side], layer.params["dimension_numbers"][0][1 - side]
    rank = len(features.aval.shape)
    if rank <= 2 and rank - 1 in contracted:
        return True
    axis = find_output_axis(features, ())
    return axis is None or rank + axis in contracted


def find_output_axis(value: Value, boundary: Collection[Value]) -> int | None:
    """Returns the axis that the layer before `value` produces, without passing `boundary`."""
    found = _find_previous_layer(value, _create_layout(value), boundary.__contains__)
    return _get_output_axis(*found) if found else None


def _list_possible_axes(candidate: Candidate) -> list[int]:
    layers = _list_output_axes(candidate.x)
    # In `adjacency @ (x @ weights)`, the operator on the left does not produce the channels.
    right_layers = {axis: node for axis, node in layers.items() if not _is_left_operator(node)}
    produced = list(right_layers or layers)
    if len(right_layers) == 1:
        (layer,) = right_layers.values()
        # Weights on the left can be the data, if another network generates the right operand.
        is_right_operand = _get_weight_side(layer) != 0 and not _is_einsum(layer)
        if is_right_operand and _get_feature_index(layer)[1]:
            return produced
    consumed = _find_input_axis(candidate.y)
    if consumed in produced:
        return [consumed]
    axes = sorted((axis for axis in (*produced, consumed) if axis), reverse=True)
    return axes or [-1 - axis for axis in range(max(len(candidate.x.aval.shape), 1))]


def _list_output_axes(x: Value) -> dict[int, Node]:
    """Returns the axes of `x` that the layers since the previous activation produce.

    There are several after an operator on another axis, such as a resize.
    """
    layers: dict[int, Node] = {}
    found = _find_previous_layer(x, _create_layout(x), lambda _: False)
    for _ in range(_MAX_CONSECUTIVE_LAYERS):
        if not found:
            break
        layer, layout = found
        if axis := _get_output_axis(layer, layout):
            layers.setdefault(axis, layer)
        if not layers or layer.name != "dot_general" or (side := _get_weight_side(layer)) is None:
            break
        features = layer.inputs[1 - side]
        layout = _follow_product(layer, layout, 1 - side)
        found = _find_previous_layer(features, layout, _is_activation_output)
    return layers


def _is_activation_output(value: Value) -> bool:
    return bool(value.flags & dataflow.ACTIVATION_OUTPUT)


def _is_left_operator(layer: Node) -> bool:
    return _get_weight_side(layer) == 0 and not _is_einsum(layer)


def _is_einsum(layer: Node) -> bool:
    """`einsum` reorders its operands, so their order does not identify the weights."""
    return any(_jax_compat.is_in_einsum(node.equation) for node in layer.iterate_ancestors())


def _get_weight_side(layer: Node) -> int | None:
    return dataflow.find_weight_operand(layer)[0] if layer.name == "dot_general" else 1


def _get_output_axis(layer: Node, layout: _Layout) -> int | None:
    index = _get_feature_index(layer)[0]
    return None if index is None else layout.resolve_axes(layer.outputs[0])[index]


def _follow_product(product: Node, layout: _Layout, side: int) -> _Layout:
    """Returns the layout of an operand. The output has the batch axes, then each one's others."""
    contracted, batch = product.params["dimension_numbers"]
    shape, axes = product.inputs[side].aval.shape, layout.resolve_axes(product.outputs[0])
    others = [i for i in range(len(shape)) if i not in (*contracted[side], *batch[side])]
    start = len(axes) - len(others) if side else len(batch[side])
    by_index = dict(zip(batch[side], axes, strict=False))
    by_index.update(zip(others, axes[start:], strict=False))
    return _Layout(shape, tuple(map(by_index.get, range(len(shape)))))


def _find_previous_layer(
    x: Value, layout: _Layout, is_boundary: Callable[[Value], bool]
) -> tuple[Node, _Layout] | None:
    """Returns a layer before `x`, and the layout of its output."""
    stack, visited = [(x, layout)], set()
    while stack:
        value, layout = stack.pop()
        if value in visited or is_boundary(value) or not value.flags & dataflow.AFTER_LAYER:
            continue
        visited.add(value)
        if value.origins or (node := value.producer) is None:
            stack += _iterate_linked(value, layout, value.origins)
        elif node.name in dataflow.LINEAR_LAYERS or dataflow.is_embedding(node):
            return node, layout
        else:
            operands = node.inputs
            if node.name == "add":  # A branch has a nearer layer than its skip connection.
                operands = sorted(operands, key=lambda operand: len(operand.readers))
            for operand in operands[::-1]:
                if new_layout := _follow_node(node, layout, value, operand):
                    stack.append((operand, new_layout))
    return None


def _get_feature_index(layer: Node) -> tuple[int | None, bool]:
    if layer.name == "conv_general_dilated":
        return layer.params["dimension_numbers"].out_spec[1], True
    if not layer.outputs[0].aval.shape:
        return None, False
    side, is_certain = dataflow.find_weight_operand(layer)
    if layer.name != "dot_general" or side != 0:
        return -1, is_certain
    (lhs_contracted, _), _ = layer.params["dimension_numbers"]
    index = len(layer.inputs[0].aval.shape) - len(lhs_contracted) - 1
    return index if index >= 0 else None, is_certain


def _find_input_axis(y: Value) -> int | None:
    """Returns the axis that a following layer contracts."""
    stack, visited = [(y, _create_layout(y))], set()
    while stack:
        value, layout = stack.pop()
        if value in visited:
            continue
        visited.add(value)
        stack += _iterate_linked(value, layout, value.destinations)
        for node in value.readers[::-1]:
            side, numbers = node.inputs.index(value), node.params.get("dimension_numbers", ())
            if node.name == "dot_general" and len(numbers[0][side]) == 1:
                return layout.resolve_axes(value)[numbers[0][side][0]]
            if node.name == "conv_general_dilated" and side == 0:
                return layout.resolve_axes(value)[numbers.lhs_spec[1]]
            if node.name in dataflow.LINEAR_LAYERS or node.bodies or not node.outputs:
                continue
            if new_layout := _follow_node(node, layout, value, node.outputs[0]):
                stack.append((node.outputs[0], new_layout))
    return None


def _create_layout(value: Value) -> _Layout:
    return _Layout(value.aval.shape, tuple(range(-len(value.aval.shape), 0)))


def _list_extents(shape: tuple[Any, ...]) -> list[tuple[Any, Any]]:
    """A reshape keeps an axis if it keeps its length and the size of the axes before it."""
    return list(itertools.pairwise(math.prod(shape[:index]) for index in range(len(shape) + 1)))


def _iterate_linked(
    source: Value, layout: _Layout, targets: Collection[Value]
) -> Iterator[tuple[Value, _Layout]]:
    """Crosses the boundary of a body, where `scan` adds or removes a leading axis."""
    for target in targets:
        if (shape := getattr(target.aval, "shape", None)) is not None:
            axes = (None,) * len(shape) + layout.resolve_axes(source)
            yield target, _Layout(shape, axes[len(axes) - len(shape) :])


def _follow_node(node: Node, layout: _Layout, source: Value, target: Value) -> _Layout | None:
    """Returns the layout of `target`, on the other side of `node`, or None if it is unknown."""
    shape, new_shape = source.aval.shape, getattr(target.aval, "shape", ())
    is_forward = target in node.outputs
    if node.name in _RESHAPES and math.prod(shape) == math.prod(new_shape):
        return layout
    if node.name != "transpose" and new_shape == shape:
        return layout
    axes = layout.resolve_axes(source)
    if node.name == "transpose":
        order = node.params["permutation"]
        order = order if is_forward else [order.index(axis) for axis in range(len(order))]
        return _Layout(new_shape, tuple(axes[axis] for axis in order))
    if node.name.startswith("reduce_") and "axes" in node.params:
        kept = [i for i in range(len(node.inputs[0].aval.shape)) if i not in node.params["axes"]]
        if is_forward:
            return _Layout(new_shape, tuple(axes[index] for index in kept))
        by_index = dict(zip(kept, axes, strict=True))
        return _Layout(new_shape, tuple(map(by_index.get, range(len(new_shape)))))
    is_aligned = len(new_shape) == len(shape) and node.name != "reshape"
    return _Layout(new_shape, axes) if is_aligned else None
