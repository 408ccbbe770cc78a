"""Regularization terms for MReLU's slopes and a spline's coefficients, to add to a loss.

Each takes an array of them, or a pytree of parameters, over whose layers it sums. Channels and
the layers of a scanned stack are averaged, so one coefficient suits shared and per-channel slopes.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxacts import _introspection
from jaxacts._activations import mrelu, spline
from jaxacts._activations.base import get_calibrated_name
from jaxacts._activations.continuous_mrelu import CONTINUOUS_SLOPES
from jaxacts._parameters import get_parameter_name
from jaxacts._validation import (
    Table,
    as_floating,
    check_increasing,
    promote_to_float32,
    propagate_invalid,
)

__all__ = ["jumps", "roughness", "total_variation"]

_MRELU_NAMES = (mrelu.SLOPES, get_calibrated_name(mrelu.SLOPES))
_CONTINUOUS_NAMES = (CONTINUOUS_SLOPES, get_calibrated_name(CONTINUOUS_SLOPES))
_SPLINE_NAMES = (spline.COEFFICIENTS, get_calibrated_name(spline.COEFFICIENTS))


def roughness(coefficients: Any) -> Array:
    """Σ (c[i + 1] - 2 c[i] + c[i - 1])², which favors a B-spline with little curvature.

    For knots at distance h, it is approximately h³ times the integral of the B-spline's squared
    second derivative. It reads the stored coefficients, before `coefficient_scale` and any
    reflection at a slope limit.

    Examples:
        >>> float(roughness(jnp.array([0.0, 1.0, 2.0, 0.0])))
        9.0

    References:
        Eilers and Marx, Flexible Smoothing with B-splines and Penalties, 1996.
    """
    layers = _group_layers(coefficients, "coefficients", _SPLINE_NAMES).values()
    tables = (_as_table(layer[name]) for layer in layers for name in _SPLINE_NAMES if name in layer)
    return sum((jnp.square(jnp.diff(table, 2)).sum(-1).mean() for table in tables), jnp.zeros(()))


def total_variation(slopes: Any) -> Array:
    """Σ |k[i + 1] - k[i]|, which favors few distinct slopes.

    The slopes of a spline are the differences of its adjacent coefficients.

    Examples:
        >>> float(total_variation(jnp.array([0.0, 0.25, 1.0, 0.5])))
        1.5
    """
    tables = [table for table, _ in _iterate_slopes(slopes, _MRELU_NAMES + _CONTINUOUS_NAMES)]
    tables += [jnp.diff(table) for table, _ in _iterate_slopes(slopes, _SPLINE_NAMES)]
    return sum((_compute_mean_l1_norm(jnp.diff(table)) for table in tables), jnp.zeros(()))


def jumps(slopes: Any, breakpoints: Table = mrelu.DEFAULT_BREAKPOINTS) -> Array:
    """Σ |(k[i + 1] - k[i]) · b[i]|, the total height of MReLU's discontinuities.

    `breakpoints` applies only to arrays and uncalibrated Linen parameters. NNX layers, calibrated
    layers and results of `create_activation` store theirs. Continuous layers are skipped.

    Examples:
        >>> float(jumps(jnp.array([0.0, 1.0, 0.5]), (0.0, 3.0)))
        1.5
    """
    check_increasing(breakpoints)
    total = jnp.zeros(())
    for table, stored in _iterate_slopes(slopes, _MRELU_NAMES):
        points = jnp.asarray(breakpoints if stored is None else stored, table.dtype)
        if points.shape[-1] != table.shape[-1] - 1:
            raise ValueError(
                f"{table.shape[-1]} slopes need {table.shape[-1] - 1} breakpoints, got "
                f"{points.shape[-1]}. Pass the layer's breakpoints."
            )
        points = jnp.expand_dims(points, range(points.ndim - 1, table.ndim - 1))
        points = jax.lax.stop_gradient(points)
        total += _compute_mean_l1_norm(jnp.diff(table) * propagate_invalid(points, points))
    return total


def _compute_mean_l1_norm(steps: Array) -> Array:
    # The derivative of `abs` at 0 is 1, which would separate equal slopes.
    return (jnp.sign(steps) * steps).sum(-1).mean()


def _as_table(value: Any) -> Array:
    return promote_to_float32(as_floating(value))


def _group_layers(tree: Any, argument: str, names: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    """Returns each layer's parameters. An array is the parameter `names[0]` of a single layer."""
    if isinstance(tree, Array | np.ndarray):
        return {"": {names[0]: as_floating(tree, argument)}}
    layers: dict[str, dict[str, Any]] = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        layers.setdefault(_get_layer_key(path), {})[get_parameter_name(path)] = leaf
    if not any(name in layer for layer in layers.values() for name in names):
        raise ValueError(
            f"{argument} must be an array, or a pytree with one of {', '.join(names)}."
        )
    return layers


def _iterate_slopes(tree: Any, names: tuple[str, ...]) -> Iterator[tuple[Array, Table | None]]:
    """Yields each parameter with one of these names, and its breakpoints if `tree` stores them."""
    layers = _group_layers(tree, "slopes", _MRELU_NAMES + _CONTINUOUS_NAMES + _SPLINE_NAMES)
    static_breakpoints = {
        _get_layer_key(path): values
        for adapter in _introspection.get_active_adapters()
        for path, values in adapter.find_static_breakpoints(tree)
    }
    for key, layer in layers.items():
        breakpoints = static_breakpoints.get(key)
        if mrelu.BREAKPOINTS in layer:
            breakpoints = mrelu.compute_calibrated_breakpoints(
                layer[mrelu.BREAKPOINTS],
                layer.get(mrelu.BREAKPOINTS_DIVISOR, mrelu.INITIAL_DIVISOR),
            )
        for name in filter(layer.__contains__, names):
            yield _as_table(layer[name]), breakpoints


def _get_layer_key(parameter_path: jax.tree_util.KeyPath) -> str:
    """A string that is the same for all parameters of one layer, and differs between layers."""
    name = str(get_parameter_name(parameter_path))
    return jax.tree_util.keystr(parameter_path).rpartition(name)[0]
