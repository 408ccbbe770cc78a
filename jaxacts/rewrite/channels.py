"""Infers a site's channel axis from the linear layers before and after it.

It need not be the last: `vmap` over `weight @ x` puts the batch there.
"""

import itertools
import math
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from jaxacts._recognition.graph import Node, Value
from jaxacts.rewrite import dataflow
from jaxacts.rewrite.candidates import Candidate

if TYPE_CHECKING:
    from jaxacts.rewrite.sites import LocatedSite

_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")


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


def find_output_axis(value: Value, boundary: Collection[Value]) -> int | None:
    """Returns the axis that the layer before `value` produces, without passing `boundary`."""
    return _find_output_axis(value, boundary)[0]


def _list_possible_axes(candidate: Candidate) -> list[int]:
    produced, is_certain = _find_output_axis(candidate.x, ())
    consumed = None if produced and is_certain else _find_input_axis(candidate.y)
    axes = [axis for axis in dict.fromkeys((produced, consumed)) if axis]
    return axes or [-1 - axis for axis in range(max(len(candidate.x.aval.shape), 1))]


def _find_output_axis(x: Value, boundary: Collection[Value]) -> tuple[int | None, bool]:
    """Returns the feature axis of a preceding layer, and whether its weights are certain."""
    stack, visited = [(x, _create_layout(x))], set()
    while stack:
        value, layout = stack.pop()
        if value in visited or value in boundary or not value.flags & dataflow.AFTER_LAYER:
            continue
        visited.add(value)
        if value.origins or (node := value.producer) is None:
            stack += _iterate_linked(value, layout, value.origins)
        elif node.name in dataflow.LINEAR_LAYERS or dataflow.is_embedding(node):
            index, is_certain = _get_feature_index(node)
            return None if index is None else layout.resolve_axes(value)[index], is_certain
        else:
            for operand in node.inputs[::-1]:
                if new_layout := _follow_node(node, layout, value, operand):
                    stack.append((operand, new_layout))
    return None, False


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
