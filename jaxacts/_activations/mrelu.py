"""Multi-slope ReLU, and the general piecewise linear function. Both can be discontinuous."""

import dataclasses
from collections.abc import Mapping
from functools import lru_cache
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.dtypes import canonicalize_dtype
from jax.typing import DTypeLike

from jaxacts._activations import fitting
from jaxacts._activations.base import (
    BreakpointParameterization,
    InitialParams,
    Params,
    get_calibrated_name,
)
from jaxacts._activations.jump_gradient import create_jump_windows
from jaxacts._implementation import is_reference_selected
from jaxacts._piecewise import apply_piecewise_linear
from jaxacts._validation import (
    Table,
    as_table,
    broadcast_tables,
    check_increasing,
    promote_to_float32,
    propagate_invalid,
)

PARTITIONS: Mapping[int, tuple[float, ...]] = MappingProxyType(
    {
        1: (-15.0, -7.0, -3.0, 0.0, 3.0, 7.0, 15.0),
        2: (-7.0, -3.0, -1.0, 0.0, 1.0, 3.0, 7.0),
        3: (-3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0),
        4: (-15.0, -7.0, -3.0, 0.0),
        5: (-7.0, -3.0, -1.0, 0.0),
        6: (-3.0, -2.0, -1.0, 0.0),
    }
)
"""The breakpoints that the MReLU paper evaluates, with its numbering. It reports 2 as best."""

DEFAULT_BREAKPOINTS = PARTITIONS[2]

SLOPES = "activation_slopes"
BREAKPOINTS = "activation_breakpoints"
BREAKPOINTS_DIVISOR = "activation_breakpoints_divisor"
INITIAL_DIVISOR = (1.0, 2.0)
CALIBRATION_NAMES = (BREAKPOINTS, BREAKPOINTS_DIVISOR)
# Below this, the float32 updates of weight decay underflow, and the ratio is no longer constant.
_MIN_DIVISOR = 1e-30


def mrelu(
    x: Table,
    slopes: Table,
    breakpoints: Table = PARTITIONS[2],
    *,
    axis: int = -1,
    forward_mode: bool = False,
    jump_half_width: float | None = None,
    jump_relative_half_width: float | None = None,
) -> Array:
    """Multi-slope ReLU: `slopes[i] * x`, for x in interval i.

    The breakpoints split the real line into n intervals, and a value on one belongs to the interval
    on its right. With no intercepts, it is discontinuous where adjacent slopes differ.

    Args:
        x: The input, of any shape. The result has its floating dtype.
        slopes: `(n,)`, shared by all of x, or `(channels, n)`.
        breakpoints: `(n - 1,)` or `(channels, n - 1)`, in increasing order. Their gradient is 0.
        axis: The channel axis of x.
        forward_mode: Omit the `custom_vjp`, so that `jvp` and `jacfwd` work.
        jump_half_width: Selects the jump-aware gradient, with this static half-width h. It adds
            `J / 2h` to ∂f/∂x on `[b - h, b + h)`, for the jump J at each breakpoint b. The values
            and the slopes' gradient do not change. By default, ∂f/∂x is `slopes[i]`.
        jump_relative_half_width: Instead of `jump_half_width`, sets each h to this multiple of the
            length of the shorter nonempty interval adjacent to b.

    Returns:
        An array of x's shape.

    Examples:
        >>> slopes = [0.1, 0.25, 0.5, 1.0, 1.0, 0.5, 0.25, 0.1]
        >>> mrelu([-2.0, 0.5, 1.0, 4.0], slopes).tolist()
        [-1.0, 0.5, 0.5, 1.0]
        >>> jax.grad(mrelu)(1.25, slopes, jump_half_width=0.5).item()  # slope 0.5, jump -0.5
        0.0

    References:
        Liu Hai, Liu Bo and Hu Yu, Multi-Slope Adaptive Convolutional Neural Network Activation
        Function, 2020, DOI 10.3969/j.issn.1674-1579.2020.03.004.
    """
    slopes, breakpoints = validate_breakpoints(slopes, breakpoints)
    windows = create_jump_windows(jump_half_width, jump_relative_half_width)
    return apply_piecewise_linear(x, slopes, None, breakpoints, axis, forward_mode, windows)


def piecewise_linear(
    x: Table,
    slopes: Table,
    intercepts: Table,
    breakpoints: Table,
    *,
    axis: int = -1,
    forward_mode: bool = False,
) -> Array:
    """`slopes[i] * x + intercepts[i]`, for x in interval i.

    Args:
        x: The input, of any shape. The result has its floating dtype.
        slopes: `(n,)` or `(channels, n)`.
        intercepts: `(n,)` or `(channels, n)`.
        breakpoints: `(n - 1,)` or `(channels, n - 1)`, in increasing order. Their gradient is 0;
            breakpoints are trained through intercepts that are computed from them.
        axis: The channel axis of x.
        forward_mode: Omit the `custom_vjp`, so that `jvp` and `jacfwd` work.

    Returns:
        An array of x's shape.

    Examples:
        >>> x = [-3.0, 0.5, 2.0]
        >>> piecewise_linear(x, [0, 1, 0], [-1, 0, 1], [-1, 1]).tolist()  # hard tanh
        [-1.0, 0.5, 1.0]
    """
    slopes, breakpoints = validate_breakpoints(slopes, breakpoints)
    return apply_piecewise_linear(x, slopes, intercepts, breakpoints, axis, forward_mode)


def validate_breakpoints(slopes: Table, breakpoints: Table) -> tuple[Table, Table]:
    """Prepares both tables for `jit`. Invalid breakpoints raise or, if traced, give NaN slopes."""
    if isinstance(breakpoints, tuple) and all(type(value) is float for value in breakpoints):
        array = _to_validated_array(breakpoints, canonicalize_dtype(np.float64))
        # A Pallas kernel may capture scalars, but not arrays.
        return slopes, breakpoints if is_reference_selected() else array
    if not check_increasing(breakpoints):
        slopes = _invalidate_slopes(slopes, breakpoints)
    return slopes, breakpoints


@jax.jit
def _invalidate_slopes(slopes: Table, breakpoints: Table) -> Array:
    breakpoints = as_table(breakpoints, "breakpoints")
    count = breakpoints.shape[-1]
    slopes = as_table(slopes, f"slopes (for {count} breakpoints)", count + 1)
    broadcast_tables(slopes=slopes, breakpoints=breakpoints)  # rejects different channel counts
    return propagate_invalid(slopes, breakpoints)


@lru_cache(maxsize=256)
def _to_validated_array(breakpoints: tuple[float, ...], dtype: DTypeLike) -> np.ndarray:
    check_increasing(breakpoints)
    return np.array(breakpoints, dtype)


def compute_calibrated_breakpoints(stored: Array, divisor: Array) -> Array:
    """`stored / divisor[0]`, with no gradient. Weight decay scales both, so the ratio is constant.

    An L2 penalty under Adam subtracts a constant instead, which changes the ratio of the divisor's
    two entries. Dividing would amplify that drift, so `stored` is then only kept in order.
    """
    arrays = jax.lax.stop_gradient((jnp.asarray(stored), jnp.asarray(divisor)))
    stored, divisor = map(promote_to_float32, arrays)
    first, second = divisor[..., :1], divisor[..., 1:]
    is_scaled = (second == 2 * first) & (first > 0)
    ordered = jax.lax.associative_scan(jnp.maximum, stored, axis=stored.ndim - 1)
    scale = jnp.where(is_scaled, jnp.where(first >= _MIN_DIVISOR, first, 0), 1)
    return jnp.where(is_scaled, stored / scale, ordered)


@dataclasses.dataclass(frozen=True)
class MReLUParameterization(BreakpointParameterization):
    names = (SLOPES,)
    supports_slope_init = True

    breakpoints: Any = DEFAULT_BREAKPOINTS
    calibrated: bool = False
    jump_half_width: float | None = None
    jump_relative_half_width: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if windows := create_jump_windows(self.jump_half_width, self.jump_relative_half_width):
            windows.check_breakpoint_count(len(self.breakpoints))
            object.__setattr__(self, windows.option_name, windows.half_width)

    @classmethod
    def get_stored_names(cls) -> tuple[str, ...]:
        return *cls.names, *map(get_calibrated_name, cls.names), *CALIBRATION_NAMES

    @property
    def trainable_names(self) -> tuple[str, ...]:
        return tuple(map(get_calibrated_name, self.names)) if self.calibrated else self.names

    def evaluate(self, x: Array, params: Params, **options: Any) -> Array:
        slopes = params[self.trainable_names[0]]
        return mrelu(
            x,
            slopes,
            self.compute_breakpoints(params),
            jump_half_width=self.jump_half_width,
            jump_relative_half_width=self.jump_relative_half_width,
            **options,
        )

    def fit(self, target: fitting.Target) -> list[np.ndarray]:
        return [fitting.fit_slopes_through_origin(target, np.array(self.breakpoints))]

    def compute_breakpoints(self, params: Params) -> Array | np.ndarray:
        if not self.calibrated:
            return np.array(self.breakpoints)  # Not traced, so the program has no validity check.
        return compute_calibrated_breakpoints(*(params[name] for name in CALIBRATION_NAMES))

    def get_constants(self) -> InitialParams:
        if not self.calibrated:
            return {}
        return {
            BREAKPOINTS: np.array(self.breakpoints),
            BREAKPOINTS_DIVISOR: np.array(INITIAL_DIVISOR),
        }
