"""Infers a site's channel axis from the linear layers before and after it.

It need not be the last: `vmap` over `weight @ x` puts the batch there.
"""

from collections.abc import Iterator

from jaxacts._recognition.graph import Node, Value
from jaxacts.rewrite.dataflow import LINEAR_LAYERS
from jaxacts.rewrite.sites import LocatedSite

# For each axis of a value, the site's corresponding axis, if it has one.
type _Axes = tuple[int | None, ...]

_RESHAPES = ("reshape", "squeeze", "broadcast_in_dim")


def find_channel_axis(located: LocatedSite) -> int:
    """Returns a negative axis. Raises `ValueError` if the two layers suggest different ones."""
    x, y = located.candidate[:2]
    axes = tuple(range(-len(x.aval.shape), 0))
    produced, is_certain = next(_iterate_output_axes(x, axes, set()), (None, False))
    consumed = None if is_certain else next(_iterate_input_axes(y, axes, set()), None)
    if produced and consumed and produced != consumed:
        raise ValueError(
            f"The channel axis of {located.site.name}, of shape {x.aval.shape}, may be {produced} "
            f"or {consumed}. Add it to the activation string, as in 'mrelu:axis={produced}'."
        )
    return produced or consumed or -1


def _iterate_output_axes(
    value: Value, axes: _Axes, visited: set[Value]
) -> Iterator[tuple[int | None, bool]]:
    """Yields the feature axis of each preceding layer, and whether its weights are certain."""
    if (node := value.producer) is None or value in visited:
        return
    visited.add(value)
    if node.name == "conv_general_dilated":
        yield axes[node.equation.params["dimension_numbers"].out_spec[1]], True
    elif node.name == "dot_general":
        yield _get_feature_axis(node, axes)
    elif node.name == "transpose":
        permutation = node.equation.params["permutation"]
        moved = tuple(axes[permutation.index(axis)] for axis in range(len(axes)))
        yield from _iterate_output_axes(node.inputs[0], moved, visited)
    else:
        for operand in node.inputs:
            if (new_axes := _follow_axes(node, axes, value, operand)) is not None:
                yield from _iterate_output_axes(operand, new_axes, visited)


def _get_feature_axis(dot: Node, axes: _Axes) -> tuple[int | None, bool]:
    (lhs_contracted, rhs_contracted), _ = dot.equation.params["dimension_numbers"]
    is_lhs_stored, is_rhs_stored = (not _follows_layer(operand) for operand in dot.inputs)
    is_certain = is_lhs_stored != is_rhs_stored
    # In the first layer either may be the weights. `vmap` keeps the batch axis of `x` first.
    is_mapped = "vmap" in str(dot.equation.source_info.name_stack) and 0 not in rhs_contracted
    if is_lhs_stored if is_certain else is_mapped:
        index = len(dot.inputs[0].aval.shape) - len(lhs_contracted) - 1
        return axes[index] if index >= 0 else None, is_certain
    return axes[-1] if axes else None, is_certain


def _follows_layer(value: Value) -> bool:
    stack, visited = [value], {value}
    while stack:
        if node := stack.pop().producer:
            if node.name in LINEAR_LAYERS:
                return True
            stack += set(node.inputs) - visited
            visited.update(node.inputs)
    return False


def _iterate_input_axes(value: Value, axes: _Axes, visited: set[Value]) -> Iterator[int | None]:
    """Yields the axis that each following layer contracts."""
    for node in value.consumers:
        params, side = node.equation.params, node.inputs.index(value)
        if node.name == "dot_general" and len(params["dimension_numbers"][0][side]) == 1:
            yield axes[params["dimension_numbers"][0][side][0]]
        elif node.name == "conv_general_dilated" and side == 0:
            yield axes[params["dimension_numbers"].lhs_spec[1]]
        elif node.name not in LINEAR_LAYERS and node.outputs and node.outputs[0] not in visited:
            visited.add(output := node.outputs[0])
            new_axes = _follow_axes(node, axes, value, output)
            if node.name == "transpose":
                new_axes = tuple(axes[axis] for axis in params["permutation"])
            if new_axes is not None:
                yield from _iterate_input_axes(output, new_axes, visited)


def _follow_axes(node: Node, axes: _Axes, source: Value, target: Value) -> _Axes | None:
    """Maps the axes of `source` to `target`, or returns None if `node` mixes them."""
    shape, new_shape = source.aval.shape, getattr(target.aval, "shape", ())
    if node.name not in _RESHAPES:
        return axes if len(new_shape) == len(shape) and not node.bodies else None
    if [n for n in shape if n != 1] != [n for n in new_shape if n != 1]:
        return None
    remaining = (axis for axis, length in zip(axes, shape, strict=True) if length != 1)
    return tuple(None if length == 1 else next(remaining) for length in new_shape)
