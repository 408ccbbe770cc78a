"""The framework-independent base classes of activation definitions.

A definition is a frozen dataclass of static options, so it is hashable and can be a static argument
of `jit`. Its fields are the options of its catalog string.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import lru_cache, partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxacts._activations import fitting
from jaxacts._pickling import PickleMixin
from jaxacts._validation import check_increasing

type Function = Callable[[Array], Array]
type Params = Mapping[str, Array]
type InitialParams = dict[str, np.ndarray]

MAX_INTERVAL_COUNT = 1 << 14


@dataclasses.dataclass(frozen=True)
class FixedDefinition:
    """An activation without parameters."""

    def evaluate(self, x: Array, key: Array | None, deterministic: bool | None) -> Array:
        """Applies the activation. Only a stochastic one reads `key` and `deterministic`."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class ElementwiseDefinition(PickleMixin, FixedDefinition):
    fn: Function

    def evaluate(self, x: Array, key: Array | None, deterministic: bool | None) -> Array:
        return self.fn(x)


@dataclasses.dataclass(frozen=True)
class Parameterization:
    """A learnable activation: its parameter names, initial values and forward function.

    A parameter has shape `(n,)`, or `(rows, n)` with a row per channel or group. A subclass sets
    `names`, and implements `evaluate` and at least one of `fit` and `compute_default_params`.
    """

    names: ClassVar[tuple[str, ...]] = ()  # Each has the prefix "activation_".
    supports_slope_init: ClassVar[bool] = False  # Whether the first parameter holds slopes.

    @classmethod
    def get_stored_names(cls) -> tuple[str, ...]:
        """Returns every parameter name that this class stores under any options."""
        return cls.names

    @property
    def trainable_names(self) -> tuple[str, ...]:
        return self.names

    @property
    def layer_name(self) -> str:
        return type(self).__name__.removesuffix("Parameterization")

    def get_row_count(self, num_channels: int | None) -> int | None:
        """Returns the length of the parameters' leading axis, or None if they have none."""
        return num_channels

    def evaluate(self, x: Array, params: Params, **options: Any) -> Array:
        """Applies the activation. `options` are `axis` and `forward_mode`."""
        raise NotImplementedError

    def fit(self, target: fitting.Target) -> list[np.ndarray]:
        """Returns the least-squares fit to `target`, in the order of `trainable_names`."""
        raise ValueError(f"{type(self).__name__} cannot be fitted to a function. Omit like=.")

    def compute_default_params(self) -> list[np.ndarray]:
        """Returns the default initial values, in the order of `trainable_names`."""
        return self.fit(fitting.leaky_relu)

    def compute_breakpoints(self, params: Params) -> Array | np.ndarray:
        """Returns the interval boundaries along the last axis; empty for a smooth activation."""
        return np.zeros(0)

    def get_piece_degree(self) -> int | None:
        """Returns the degree of the polynomials between the breakpoints; None if there are none."""
        return None

    def get_base(self) -> Function | None:
        """Returns the function to which those polynomials are added."""
        return None

    def evaluate_pieces(self, x: Array, params: Params, **options: Any) -> Array:
        """Applies the activation without its base."""
        return self.evaluate(x, params, **options)

    def clip_slopes(self, slopes: Array) -> Array:
        """Returns initial slopes within the slope limits."""
        return slopes

    def get_constants(self) -> InitialParams:
        """Returns the non-trainable values that Flax stores as parameters. Channels share them."""
        return {}

    def get_state(self) -> InitialParams:
        """Returns the values that are stored outside the parameters. Channels share them."""
        return {}

    def get_fixed_arrays(self) -> InitialParams:
        """Returns all that `evaluate` reads beside the trainable parameters."""
        return self.get_constants() | self.get_state()

    def compute_initial_params(self, like: Function | None = None) -> InitialParams:
        """Returns the trainable parameters of one channel: the default, or a fit to `like`."""
        if like is None:
            return dict(zip(self.trainable_names, _get_default_params(self), strict=True))
        target = fitting.as_target(like)
        params = dict(zip(self.trainable_names, self.fit(target), strict=True))
        with jax.core.eval_context():
            arrays = jax.tree.map(np.float32, params | self.get_fixed_arrays())
            points = fitting.select_check_points(np.asarray(self.compute_breakpoints(arrays)))
            values = self.compute_curves(arrays, jnp.float32(points))
        if fitting.is_degenerate(points, target(points), values):
            raise ValueError(
                f"{self.layer_name} cannot be fitted to like={fitting.get_function_name(like)}: "
                "the result has almost none of its nonlinearity. Omit like=, widen any slope "
                "limits, or use a spline, which keeps any function with base=."
            )
        return params

    @partial(jax.jit, static_argnames=("self", "axis", "forward_mode"))
    def apply(self, x: Array, params: Params, axis: int, forward_mode: bool) -> Array:
        """`evaluate` as one compiled program."""
        return self.evaluate(x, params, axis=axis, forward_mode=forward_mode)

    def compute_curves(self, params: Mapping[str, Any], points: Array) -> np.ndarray:
        """Returns the values at 1-D `points`, with shape `(*leading parameter axes, points)`."""
        batch_shape = params[self.trainable_names[0]].shape[:-1]

        def flatten_table(table: Any) -> np.ndarray:
            table = np.expand_dims(table, tuple(range(table.ndim - 1, len(batch_shape))))
            length = table.shape[-1]
            return np.broadcast_to(table, (*batch_shape, length)).reshape(-1, length)

        tables = {name: flatten_table(table) for name, table in params.items()}
        x = jnp.broadcast_to(points, (math.prod(batch_shape), points.size))
        return np.asarray(self.apply(x, tables, 0, False)).reshape(*batch_shape, points.size)


@dataclasses.dataclass(frozen=True)
class BreakpointParameterization(Parameterization):
    """A parameterization with a `breakpoints` option, which is stored as a tuple of floats."""

    breakpoints: Any

    def __post_init__(self) -> None:
        values = np.asarray(self.breakpoints, np.float64)
        if values.ndim != 1:
            raise ValueError(f"A layer's breakpoints must have shape (n,), got {values.shape}.")
        check_interval_count(values.size + 1)
        check_increasing(values)
        object.__setattr__(self, "breakpoints", tuple(values.tolist()))

    def get_piece_degree(self) -> int:
        return 1


def get_calibrated_name(name: str) -> str:
    """Calibrated parameters have a distinct name, so restoring them into another layer fails."""
    return name.replace("activation_", "activation_calibrated_")


def check_interval_count(count: int) -> None:
    if count > MAX_INTERVAL_COUNT:
        raise ValueError(f"A layer takes at most {MAX_INTERVAL_COUNT:,} intervals, got {count:,}.")


def collect_parameter_names(cls: type[Parameterization] = Parameterization) -> set[str]:
    """Returns the stored parameter names of `cls` and all its subclasses."""
    return set(cls.get_stored_names()).union(*map(collect_parameter_names, cls.__subclasses__()))


@lru_cache(maxsize=256)
def _get_default_params(parameterization: Parameterization) -> list[np.ndarray]:
    return parameterization.compute_default_params()
