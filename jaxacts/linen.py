"""The activations as Flax Linen layers.

Every layer is called as `layer(x, deterministic=None)`. Only RReLU reads the keyword; the others
accept it so that all layers are interchangeable.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn.initializers import Initializer

from jaxacts import _parameters
from jaxacts._activations import (
    acon,
    apl,
    bipolar,
    bounded_relu,
    continuous_mrelu,
    grelu,
    mrelu,
    prelu,
    pwlu,
    rational,
    rrelu,
    spline,
    star_relu,
    xielu,
)
from jaxacts._activations.base import Function, Parameterization
from jaxacts._activations.bipolar import Layout
from jaxacts._activations.input_scale import InputScale
from jaxacts._activations.wrappers import list_wrapped_layers, resolve_wrapper_axis
from jaxacts._pickling import PickleMixin
from jaxacts._profiling import add_named_scope
from jaxacts._validation import check_plain_function, make_hashable, normalize_axis

__all__ = [
    "ACON",
    "APL",
    "PWLU",
    "XIELU",
    "Activation",
    "BReLU",
    "Bipolar",
    "BoundedReLU",
    "ContinuousMReLU",
    "Corrected",
    "Elementwise",
    "GReLU",
    "Learnable",
    "MReLU",
    "PReLU",
    "RReLU",
    "Rational",
    "SReLU",
    "Scaled",
    "Spline",
    "StarReLU",
]

# Listed by name, so that the fields of a user's subclass keep their types.
_STATIC_OPTIONS = (
    *("axis", "axis_name", "bounds", "breakpoints", "intervals", "lower", "n", "upper"),
    *("jump_half_width", "jump_relative_half_width"),
    *("coefficient_scale", "degree", "input_scale", "knots", "max_slope", "min_slope"),
)

STATE_COLLECTION = "calibration"
"""The variable collection of a calibrated spline's bounds."""


class Activation(PickleMixin, nn.Module):
    """The base class of all activation layers."""

    def __post_init__(self) -> None:
        for name in _STATIC_OPTIONS:
            if name in vars(self):
                object.__setattr__(self, name, make_hashable(vars(self)[name]))
        self._validate_options()
        super().__post_init__()

    @nn.nowrap
    def _validate_options(self) -> None:
        """Raises at construction if an option is invalid."""

    @nn.nowrap
    def _get_params(self, declarations: dict[str, _parameters.Declaration]) -> dict[str, Array]:
        return {name: self._get_param(name, *rest) for name, rest in declarations.items()}

    @nn.nowrap
    def _get_param(self, name: str, shape: tuple[int, ...], initialize: Any) -> Array:
        if not self.has_variable("params", name):
            return self.param(name, initialize)
        # `self.param` would trace the initializer, and so repeat the fit, on every call.
        value = nn.meta.unbox(self.get_variable("params", name))
        if np.shape(value) != shape:
            raise ValueError(
                f"{'/'.join((*self.path, name))} has shape {np.shape(value)}, but this layer and "
                f"its input require {shape}."
            )
        return value


class Elementwise(Activation):
    """A plain function such as `jax.nn.relu` as a layer, which can be observed and converted."""

    fn: Function

    @add_named_scope
    def __call__(self, x: Array, *, deterministic: bool | None = None) -> Array:
        return self.fn(x)


class BReLU(Activation, kw_only=True):
    """Bipolar ReLU; see `jaxacts.brelu`."""

    axis: int = -1
    layout: Layout = "alternate"
    axis_name: Hashable | None = None

    @nn.nowrap
    def _validate_options(self) -> None:
        bipolar.check_layout(self.layout)

    @add_named_scope
    def __call__(self, x: Array, *, deterministic: bool | None = None) -> Array:
        return bipolar.brelu(x, axis=self.axis, layout=self.layout, axis_name=self.axis_name)


class Bipolar(Activation):
    """Makes a layer bipolar, by default along that layer's `axis`; see `jaxacts.bipolar`."""

    layer: nn.Module
    _: dataclasses.KW_ONLY
    axis: int | None = None
    layout: Layout = "alternate"
    axis_name: Hashable | None = None

    @nn.nowrap
    def _validate_options(self) -> None:
        bipolar.check_layout(self.layout)

    @add_named_scope
    def __call__(self, x: Array, *, deterministic: bool | None = None, **kwargs: Any) -> Array:
        if isinstance(self.layer, Activation):
            kwargs["deterministic"] = deterministic
        return bipolar.bipolar(
            lambda x: self.layer(x, **kwargs),
            axis=resolve_wrapper_axis(self),
            layout=self.layout,
            axis_name=self.axis_name,
        )(x)


class Scaled(Activation):
    """`layer(input_scale * x)`, for any layer or function.

    Attributes:
        input_scale: A positive factor.
        learn_scale: Make the factor a parameter, with `input_scale` as its initial value.
        per_channel: Give each channel a separate learnable factor.
        axis: The channel axis of the input; by default that of `layer`.
        param_dtype: The dtype of a learnable factor.
    """

    layer: Any
    input_scale: float = 1.0
    _: dataclasses.KW_ONLY
    learn_scale: bool = False
    per_channel: bool = False
    axis: int | None = None
    param_dtype: Any = jnp.float32

    @nn.nowrap
    def _validate_options(self) -> None:
        _parameters.declare_params(self.parameterization, None, param_dtype=self.param_dtype)
        self.parameterization.check_slope_limits(
            getattr(list_wrapped_layers(self.layer)[-1], "parameterization", None)
        )
        if self.per_channel and not self.learn_scale:
            raise ValueError("per_channel=True requires learn_scale=True, got learn_scale=False.")
        if not isinstance(self.layer, nn.Module):
            check_plain_function(self.layer, "layer")
            object.__setattr__(self, "layer", Elementwise(self.layer, parent=None))

    @property
    def parameterization(self) -> InputScale:
        """The definition of the scale."""
        return InputScale(self.input_scale, self.learn_scale)

    @nn.compact
    @add_named_scope
    def __call__(self, x: Array, *, deterministic: bool | None = None, **kwargs: Any) -> Array:
        scale, axis = self.parameterization, resolve_wrapper_axis(self)
        num_channels = _count_channels(x, axis, self.per_channel)
        declarations = _parameters.declare_params(scale, num_channels, param_dtype=self.param_dtype)
        if isinstance(self.layer, Activation):
            kwargs["deterministic"] = deterministic
        return self.layer(scale.apply(x, self._get_params(declarations), axis, False), **kwargs)


class BoundedReLU(Activation, kw_only=True):
    """`clip(x, 0, n)`; see `jaxacts.bounded_relu`."""

    n: float = bounded_relu.DEFAULT_BOUND

    @nn.nowrap
    def _validate_options(self) -> None:
        bounded_relu.check_bound(self.n)

    @add_named_scope
    def __call__(self, x: Array, *, deterministic: bool | None = None) -> Array:
        return bounded_relu.bounded_relu(x, self.n)


class RReLU(Activation, kw_only=True):
    """Randomized leaky ReLU; see `jaxacts.rrelu`.

    As with `nn.Dropout`, pass `deterministic` either here or in the call. In training it samples
    from the rng stream named by `rng_collection`.
    """

    lower: float = rrelu.DEFAULT_LOWER
    upper: float = rrelu.DEFAULT_UPPER
    deterministic: bool | None = None
    rng_collection: str = rrelu.DEFAULT_RNG_COLLECTION

    @nn.nowrap
    def _validate_options(self) -> None:
        rrelu.check_slope_range(self.lower, self.upper)

    @add_named_scope
    def __call__(self, x: Array, *, deterministic: bool | None = None) -> Array:
        if deterministic is None and self.deterministic is None:
            raise ValueError(
                "RReLU requires `deterministic`, but it is None in both the constructor and the "
                "call. Pass deterministic=False for training or deterministic=True for evaluation."
            )
        deterministic = nn.merge_param("deterministic", self.deterministic, deterministic)
        key = None if deterministic else self.make_rng(self.rng_collection)
        return rrelu.rrelu(x, key, lower=self.lower, upper=self.upper, deterministic=deterministic)


class Learnable(Activation, kw_only=True):
    """The base class of the layers with parameters, and their common options.

    Attributes:
        per_channel: Give each channel along `axis` separate parameters.
        axis: The channel axis of the input.
        like: A function to which the initial values are fitted by least squares. The default is
            leaky ReLU with slope 0.25, unless the layer states another.
        slope_init: A Flax initializer for the slopes, instead of `like`. Only PReLU, GReLU, SReLU
            and the MReLU layers accept it.
        param_dtype: The dtype of the parameters. The output has the dtype of the input.
        forward_mode: Omit the `custom_vjp`, so that `jvp` and `jacfwd` work.
    """

    per_channel: bool = False
    axis: int = -1
    like: Function | None = None
    slope_init: Initializer | None = None
    param_dtype: Any = jnp.float32
    forward_mode: bool = False

    @nn.nowrap
    def _validate_options(self) -> None:
        self._declare_params(None)

    @property
    def parameterization(self) -> Parameterization:
        """The framework-independent definition: parameter names, initial values and function."""
        raise NotImplementedError

    @nn.nowrap
    def _declare_params(self, num_channels: int | None) -> dict[str, _parameters.Declaration]:
        return _parameters.declare_params(
            self.parameterization, num_channels, self.like, self.slope_init, self.param_dtype
        )

    @nn.compact
    @add_named_scope
    def __call__(self, x: Array, *, deterministic: bool | None = None) -> Array:
        declarations = self._declare_params(_count_channels(x, self.axis, self.per_channel))
        has_param = partial(self.has_variable, "params")
        layer_name = "/".join(self.path) or "this layer"
        _parameters.check_calibrated_flag(self.parameterization, has_param, layer_name)
        if has_param(mrelu.BREAKPOINTS) and not has_param(mrelu.BREAKPOINTS_DIVISOR):
            raise ValueError(
                f"params has no {'/'.join((*self.path, mrelu.BREAKPOINTS_DIVISOR))}. Variables "
                "from jaxacts 0.1.0 need jaxacts.convert.migrate_variables(variables)."
            )
        params = self._get_params(declarations)
        for name, value in _parameters.create_state(self.parameterization).items():
            if not (self.is_initializing() or self.has_variable(STATE_COLLECTION, name)):
                raise ValueError(
                    f"{layer_name} has calibrated=True, but the variables have no {name} in the "
                    f"collection {STATE_COLLECTION!r}. Pass it together with params."
                )
            params[name] = self.variable(STATE_COLLECTION, name, jnp.asarray, value).value
        return self.parameterization.apply(x, params, self.axis, self.forward_mode)


def _count_channels(x: Array, axis: int, per_channel: bool) -> int | None:
    return np.shape(x)[normalize_axis(axis, np.shape(x))] if per_channel else None


class MReLU(Learnable, kw_only=True):
    """Multi-slope ReLU with learnable slopes; see `jaxacts.mrelu` and `Learnable`.

    Attributes:
        breakpoints: The interval boundaries, in increasing order.
        calibrated: Store the breakpoints with the parameters, for `jaxacts.calibration` to set.
        jump_half_width: Selects the jump-aware gradient, with windows of this half-width.
        jump_relative_half_width: Selects it with half-widths relative to the adjacent intervals.

    Examples:
        >>> layer = MReLU(like=jax.nn.relu)
        >>> layer.init(jax.random.key(0), jnp.ones(3))["params"]["activation_slopes"].tolist()
        [0.0, 0.0, 0.0, 0.0, 1.0, 1.0, 1.0, 1.0]
    """

    breakpoints: Sequence[float] = mrelu.DEFAULT_BREAKPOINTS
    calibrated: bool = False
    jump_half_width: float | None = None
    jump_relative_half_width: float | None = None

    @property
    def parameterization(self) -> Parameterization:
        return mrelu.MReLUParameterization(
            self.breakpoints, self.calibrated, self.jump_half_width, self.jump_relative_half_width
        )


class ContinuousMReLU(MReLU, kw_only=True):
    """MReLU without discontinuities; see `jaxacts.continuous_mrelu`, and `MReLU` for options.

    Attributes:
        min_slope: A lower limit on the slope, which holds for any parameter values.
        max_slope: An upper limit.
    """

    min_slope: float | None = None
    max_slope: float | None = None
    # It has no jumps. A `ClassVar` removes an inherited field from the constructor.
    jump_half_width: ClassVar[None] = None  # type: ignore[misc]
    jump_relative_half_width: ClassVar[None] = None  # type: ignore[misc]

    @property
    def parameterization(self) -> Parameterization:
        return continuous_mrelu.ContinuousMReLUParameterization(
            self.breakpoints, self.calibrated, min_slope=self.min_slope, max_slope=self.max_slope
        )


class Corrected(MReLU):
    """`base(x)` plus a zero-initialized continuous MReLU; see `ContinuousMReLU` for options."""

    base: Function
    _: dataclasses.KW_ONLY
    min_slope: float | None = None
    max_slope: float | None = None
    # It has no jumps. See `ContinuousMReLU`.
    jump_half_width: ClassVar[None] = None  # type: ignore[misc]
    jump_relative_half_width: ClassVar[None] = None  # type: ignore[misc]

    @property
    def parameterization(self) -> Parameterization:
        return continuous_mrelu.CorrectedParameterization(
            self.breakpoints,
            self.calibrated,
            base=self.base,
            min_slope=self.min_slope,
            max_slope=self.max_slope,
        )


class Spline(Learnable):
    """`base(x)` plus a B-spline that is initialized to zero; see `jaxacts.spline` and `Learnable`.

    Attributes:
        base: An elementwise function, or None for the B-spline alone.
        knots: The number of uniform knots, the bounds included.
        bounds: The first and last knot.
        degree: From 1 to 5.
        calibrated: Store the bounds in the collection "calibration", for `calibrate` to set.
        min_slope: A lower limit on the whole function's slope, for any parameter values.
        max_slope: An upper limit.
        coefficient_scale: Multiplies the stored coefficients. Under Adam, it scales their learning
            rate.
    """

    base: Function | None = jax.nn.gelu
    _: dataclasses.KW_ONLY
    knots: int = spline.DEFAULT_KNOT_COUNT
    bounds: Sequence[float] = spline.DEFAULT_BOUNDS
    degree: int = spline.DEFAULT_DEGREE
    calibrated: bool = False
    min_slope: float | None = None
    max_slope: float | None = None
    coefficient_scale: float = 1.0

    @property
    def parameterization(self) -> Parameterization:
        return spline.SplineParameterization(
            base=self.base,
            knots=self.knots,
            bounds=self.bounds,
            degree=self.degree,
            calibrated=self.calibrated,
            min_slope=self.min_slope,
            max_slope=self.max_slope,
            coefficient_scale=self.coefficient_scale,
        )


class PReLU(Learnable, kw_only=True):
    """ReLU with a learnable negative slope; see `jaxacts.prelu`."""

    @property
    def parameterization(self) -> Parameterization:
        return prelu.PReLUParameterization()


class GReLU(Learnable, kw_only=True):
    """Generalized ReLU; see `jaxacts.grelu`. The initial interval around 0 is the identity."""

    breakpoints: Sequence[float] = mrelu.DEFAULT_BREAKPOINTS

    @property
    def parameterization(self) -> Parameterization:
        return grelu.GReLUParameterization(self.breakpoints)


class SReLU(GReLU, kw_only=True):
    """S-shaped ReLU: GReLU with two endpoints; see `jaxacts.srelu`."""

    breakpoints: Sequence[float] = grelu.SRELU_ENDPOINTS

    @property
    def parameterization(self) -> Parameterization:
        return grelu.SReLUParameterization(self.breakpoints)


class APL(Learnable, kw_only=True):
    """Adaptive piecewise linear unit, with initial hinges at `breakpoints`; see `jaxacts.apl`."""

    breakpoints: Sequence[float] = mrelu.DEFAULT_BREAKPOINTS

    @property
    def parameterization(self) -> Parameterization:
        return apl.APLParameterization(self.breakpoints)


class PWLU(Learnable, kw_only=True):
    """Piecewise linear unit, initialized to ReLU; see `jaxacts.pwlu`."""

    intervals: int = pwlu.DEFAULT_INTERVAL_COUNT
    bounds: Sequence[float] = pwlu.DEFAULT_BOUNDS

    @property
    def parameterization(self) -> Parameterization:
        return pwlu.PWLUParameterization(self.intervals, self.bounds)


class Rational(Learnable, kw_only=True):
    """A ratio of polynomials of degrees 5 and 4; see `jaxacts.rational`.

    Attributes:
        groups: The number of equal groups of adjacent channels, each with separate coefficients.
    """

    groups: int = 1

    @property
    def parameterization(self) -> Parameterization:
        return rational.RationalParameterization(self.groups)


class StarReLU(Learnable, kw_only=True):
    """Squared ReLU with a learnable scale and bias, initially 1 and 0; see `jaxacts.star_relu`."""

    @property
    def parameterization(self) -> Parameterization:
        return star_relu.StarReLUParameterization()


class XIELU(Learnable, kw_only=True):
    """xIELU, with both coefficients initialized to 0.8; see `jaxacts.xielu`."""

    @property
    def parameterization(self) -> Parameterization:
        return xielu.XIELUParameterization()


class ACON(Learnable, kw_only=True):
    """ACON-C, initialized to SiLU; see `jaxacts.acon`."""

    @property
    def parameterization(self) -> Parameterization:
        return acon.ACONParameterization()
