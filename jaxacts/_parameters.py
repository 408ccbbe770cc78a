"""Parameter shapes, initializers and checks that Linen layers, NNX layers and pytrees share."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn.initializers import Initializer

from jaxacts._activations.base import Function, Parameterization, Params, get_calibrated_name
from jaxacts._activations.mrelu import (
    BREAKPOINTS,
    DEFAULT_BREAKPOINTS,
    SLOPES,
    MReLUParameterization,
)
from jaxacts._pickling import PicklablePartial
from jaxacts._validation import check_plain_function


class Declaration(NamedTuple):
    shape: tuple[int, ...]
    initialize: Callable[[Array | None], Any]  # Takes a random key.


def declare_params(
    parameterization: Parameterization,
    num_channels: int | None,
    like: Function | None = None,
    slope_init: Initializer | None = None,
    param_dtype: Any = jnp.float32,
) -> dict[str, Declaration]:
    """Validates the options, and declares each parameter. `like` is fitted on initialization."""
    if like is not None and slope_init is not None:
        raise ValueError("Pass like= or slope_init=, not both: each sets the initial slopes.")
    check_plain_function(like, "like")
    check_plain_function(slope_init, "slope_init")
    if slope_init is not None and not parameterization.supports_slope_init:
        raise ValueError(
            f"{parameterization.layer_name} has no slopes for slope_init= or start= to set. "
            "Use like=."
        )
    if not jnp.issubdtype(param_dtype, jnp.floating):
        raise ValueError(f"param_dtype must be a floating dtype, got {np.dtype(param_dtype)}.")
    if num_channels is not None and (isinstance(num_channels, float) or num_channels < 0):
        raise ValueError(f"num_channels must be a non-negative integer, got {num_channels}.")
    row_count = parameterization.get_row_count(num_channels)
    get_initial_params = cache(partial(parameterization.compute_initial_params, like))

    def declare_trainable(name: str, length: int) -> Declaration:
        shape = (length,) if row_count is None else (row_count, length)
        if name == parameterization.trainable_names[0] and slope_init is not None:
            # The tree map preserves partitioning metadata.
            clip = partial(jax.tree.map, parameterization.clip_slopes)
            return Declaration(shape, lambda key: clip(slope_init(key, shape, param_dtype)))  # type: ignore[arg-type]
        return Declaration(
            shape, lambda _: _broadcast_value(get_initial_params()[name], shape, param_dtype)
        )

    def declare_constant(value: np.ndarray) -> Declaration:
        return Declaration(value.shape, lambda _: _broadcast_value(value, value.shape, jnp.float32))

    defaults = parameterization.compute_initial_params()
    return {name: declare_trainable(name, value.size) for name, value in defaults.items()} | {
        name: declare_constant(value) for name, value in parameterization.get_constants().items()
    }


def create_state(parameterization: Parameterization) -> dict[str, Array]:
    """Returns the initial values that a layer stores outside its parameters."""
    return {name: jnp.float32(value) for name, value in parameterization.get_state().items()}


def check_calibrated_flag(
    parameterization: Parameterization, is_stored: Callable[[str], bool], layer_name: str
) -> None:
    """`is_stored` returns whether the layer's parameters include a name."""
    names = {BREAKPOINTS, *map(get_calibrated_name, parameterization.names)}
    if not getattr(parameterization, "calibrated", False) and any(map(is_stored, names)):
        raise ValueError(
            f"The parameters of {layer_name} are calibrated, but it has calibrated=False. "
            "Construct it with calibrated=True."
        )


def check_unstacked(params: Params, num_channels: int | None, layer_name: str, hint: str) -> None:
    """Rejects stacked parameters, whose leading axis would be read as the channel axis."""
    shape = np.shape(next(iter(params.values())))
    if len(shape) != (expected_rank := 1 if num_channels is None else 2):
        raise ValueError(
            f"{layer_name} with num_channels={num_channels} expects parameters of rank "
            f"{expected_rank}, got shape {shape}. {hint}"
        )


def get_parameter_name(path: jax.tree_util.KeyPath) -> Any:
    """Returns the last name in `path`, ignoring Flax's metadata boxes and flattened prefixes."""
    for entry in reversed(path):
        if isinstance(entry, jax.tree_util.DictKey):
            return entry.key[-1] if isinstance(entry.key, tuple) else str(entry.key).split("/")[-1]
        if isinstance(entry, jax.tree_util.GetAttrKey) and entry.name not in ("value", "raw_value"):
            return entry.name
    return None


def fitted_slopes(like: Function, breakpoints: Any = DEFAULT_BREAKPOINTS) -> Initializer:
    """Returns MReLU's least-squares fit to a function, as a Flax initializer.

    It gives the same values as `like=`, and `with_partitioning` can wrap it.

    Args:
        like: An elementwise function.
        breakpoints: The layer's breakpoints.

    Returns:
        An initializer for `slope_init=`.

    Examples:
        >>> fitted_slopes(jax.nn.relu, (0.0,))(None, (2,)).tolist()
        [0.0, 1.0]
    """
    slopes = MReLUParameterization(breakpoints).compute_initial_params(like)[SLOPES]
    return PicklablePartial(_initialize_slopes, slopes)


def _initialize_slopes(
    slopes: np.ndarray, key: Any, shape: Any, dtype: Any = jnp.float32, out_sharding: Any = None
) -> Array:
    if shape[-1] != slopes.size:
        raise ValueError(f"The fit has {slopes.size} slopes, but the layer has {shape[-1]}.")
    return _broadcast_value(slopes, shape, dtype)


def _broadcast_value(value: np.ndarray, shape: tuple[int, ...], dtype: Any) -> Array:
    return jnp.asarray(np.broadcast_to(value, shape), dtype)
