"""Helpers for the layers that wrap another one in their attribute `layer`: Bipolar and Scaled."""

from typing import Any


def list_wrapped_layers(layer: Any) -> list[Any]:
    """Returns `layer` and the layers inside it, the outermost first."""
    return [layer, *list_wrapped_layers(layer.layer)] if hasattr(layer, "layer") else [layer]


def resolve_wrapper_axis(wrapper: Any) -> int:
    """Returns the axis of the outermost of `wrapper` and its layers that sets one, or -1."""
    axes = (getattr(layer, "axis", None) for layer in list_wrapped_layers(wrapper))
    return next((axis for axis in axes if axis is not None), -1)
