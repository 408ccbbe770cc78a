"""The activations as Flax NNX layers.

They are those of `jaxacts.linen`, with `num_channels` instead of `per_channel`. Values and
gradients are identical. Each accepts `rngs`, so that all are interchangeable; only RReLU and a
random `slope_init` use it.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypedDict, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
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
from jaxacts._validation import check_plain_function, make_hashable

__all__ = [
    "ACON",
    "APL",
    "PWLU",
    "XIELU",
    "Activation",
    "BReLU",
    "Bipolar",
    "BoundedReLU",
    "Calibration",
    "ContinuousMReLU",
    "Corrected",
    "Elementwise",
    "GReLU",
    "Learnable",
    "LearnableOptions",
    "MReLU",
    "PReLU",
    "RReLU",
    "Rational",
    "SReLU",
    "Scaled",
    "Spline",
    "StarReLU",
]

_STACK_HINT = "A layer that is called under nnx.scan or nnx.vmap must be created under one too."


class Calibration(nnx.Variable[Array]):
    """The variable type of a calibrated spline's bounds, which are not parameters."""


class Activation(PickleMixin, nnx.Module):
    """The base class of all activation layers."""

    # Maps (input, output) to the output to return. `calibration.observe` sets it on a copy.
    _hook: Callable[[Array, Array], Array] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "__call__" in vars(cls):  # NNX has no equivalent of Linen's `intercept_methods`.
            cls.__call__ = _add_hook(vars(cls)["__call__"])  # type: ignore[method-assign]


def _add_hook(call: Callable[..., Array]) -> Callable[..., Array]:
    @functools.wraps(call)
    def call_with_hook(layer: Any, /, *args: Any, **kwargs: Any) -> Array:
        y = call(layer, *args, **kwargs)
        # The second test skips a call through `super()`, so that the hook runs once.
        if layer._hook is None or type(layer).__call__ is not call_with_hook:
            return y
        return layer._hook(args[0] if args else kwargs["x"], y)

    return call_with_hook


class Elementwise(Activation):
    """A plain function such as `jax.nn.relu` as a layer, which can be observed."""

    def __init__(self, fn: Function, *, rngs: nnx.Rngs | None = None) -> None:
        self.fn = fn

    @add_named_scope
    def __call__(self, x: Array, *, deterministic: bool | None = None) -> Array:
        return self.fn(x)


class BReLU(Activation):
    """Bipolar ReLU; see `jaxacts.brelu`."""

    def __init__(
        self,
        *,
        axis: int = -1,
        layout: Layout = "alternate",
        axis_name: Hashable | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        bipolar.check_layout(layout)
        self.axis, self.layout, self.axis_name = make_hashable((axis, layout, axis_name))

    @add_named_scope
    def __call__(self, x: Array, *, deterministic: bool | None = None) -> Array:
        return bipolar.brelu(x, axis=self.axis, layout=self.layout, axis_name=self.axis_name)


class Bipolar(Activation):
    """Makes a layer bipolar, by default along that layer's `axis`; see `jaxacts.bipolar`."""

    def __init__(
        self,
        layer: Callable[..., Array],
        *,
        axis: int | None = None,
        layout: Layout = "alternate",
        axis_name: Hashable | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        bipolar.check_layout(layout)
        self.layer = layer
        self.axis, self.layout, self.axis_name = make_hashable((axis, layout, axis_name))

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

    Args:
        layer: The activation.
        input_scale: A positive factor.
        learn_scale: Make the factor a parameter, with `input_scale` as its initial value.
        num_channels: Give each of this many channels a separate learnable factor.
        axis: The channel axis of the input; by default that of `layer`.
        param_dtype: The dtype of a learnable factor.
    """

    def __init__(
        self,
        layer: Callable[..., Array],
        input_scale: float = 1.0,
        *,
        learn_scale: bool = False,
        num_channels: int | None = None,
        axis: int | None = None,
        param_dtype: Any = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        if not isinstance(layer, nnx.Module):
            check_plain_function(layer, "layer")
            layer = Elementwise(layer)
        self.layer, self.parameterization = layer, InputScale(input_scale, learn_scale)
        self.parameterization.check_slope_limits(
            getattr(list_wrapped_layers(layer)[-1], "parameterization", None)
        )
        self.num_channels, self.axis = make_hashable((num_channels, axis))
        declarations = _parameters.declare_params(
            self.parameterization, self.num_channels, param_dtype=param_dtype
        )
        for name, declaration in declarations.items():
            setattr(self, name, nnx.Param(declaration.initialize(None)))

    def parameters(self) -> dict[str, Array]:
        """Returns the learnable factor by name, if there is one."""
        return {name: getattr(self, name)[...] for name in self.parameterization.trainable_names}

    @add_named_scope
    def __call__(self, x: Array, *, deterministic: bool | None = None, **kwargs: Any) -> Array:
        if params := self.parameters():
            _parameters.check_unstacked(params, self.num_channels, "Scaled", _STACK_HINT)
        if isinstance(self.layer, Activation):
            kwargs["deterministic"] = deterministic
        x = self.parameterization.apply(x, params, resolve_wrapper_axis(self), False)
        return self.layer(x, **kwargs)


class BoundedReLU(Activation):
    """`clip(x, 0, n)`; see `jaxacts.bounded_relu`."""

    def __init__(
        self, *, n: float = bounded_relu.DEFAULT_BOUND, rngs: nnx.Rngs | None = None
    ) -> None:
        bounded_relu.check_bound(n)
        self.n = n

    @add_named_scope
    def __call__(self, x: Array, *, deterministic: bool | None = None) -> Array:
        return bounded_relu.bounded_relu(x, self.n)


class RReLU(Activation):
    """Randomized leaky ReLU; see `jaxacts.rrelu`.

    Like `nnx.Dropout`, it follows `model.train()` and `model.eval()`, and samples from the stream
    named by `rng_collection` of the `rngs` given here or in the call.
    """

    def __init__(
        self,
        *,
        lower: float = rrelu.DEFAULT_LOWER,
        upper: float = rrelu.DEFAULT_UPPER,
        deterministic: bool = False,
        rng_collection: str = rrelu.DEFAULT_RNG_COLLECTION,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        rrelu.check_slope_range(lower, upper)
        self.lower, self.upper = make_hashable((lower, upper))
        self.deterministic = deterministic
        self.rng_collection = rng_collection
        self.rngs = nnx.data(None) if rngs is None else rngs[rng_collection].fork()

    @add_named_scope
    def __call__(
        self, x: Array, *, deterministic: bool | None = None, rngs: nnx.Rngs | None = None
    ) -> Array:
        deterministic = self.deterministic if deterministic is None else deterministic
        stream = self.rngs if rngs is None else rngs[self.rng_collection]
        if stream is None and not deterministic:
            raise ValueError(
                "RReLU requires rngs= if deterministic=False, but it is None in both the "
                "constructor and the call."
            )
        key = None if deterministic or stream is None else stream()
        return rrelu.rrelu(x, key, lower=self.lower, upper=self.upper, deterministic=deterministic)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` choose between training and evaluation."""
        if deterministic is not None:
            self.deterministic = deterministic


class LearnableOptions(TypedDict, total=False):
    """The keywords of `Learnable`, which each subclass forwards."""

    num_channels: int | None
    axis: int
    like: Function | None
    slope_init: Initializer | None
    param_dtype: Any
    forward_mode: bool
    rngs: nnx.Rngs | None


class Learnable(Activation):
    """The base class of the layers with parameters, and their common options.

    Args:
        parameterization: The framework-independent definition, which each subclass supplies.
        num_channels: Give each of this many channels along `axis` separate parameters.
        axis: The channel axis of the input.
        like: A function to which the initial values are fitted by least squares. The default is
            leaky ReLU with slope 0.25, unless the layer states another.
        slope_init: A Flax initializer for the slopes, instead of `like`. Only PReLU, GReLU, SReLU
            and the MReLU layers accept it.
        param_dtype: The dtype of the parameters. The output has the dtype of the input.
        forward_mode: Omit the `custom_vjp`, so that `jvp` and `jacfwd` work.
        rngs: Required only by a random `slope_init`.
    """

    def __init__(
        self,
        parameterization: Parameterization,
        *,
        num_channels: int | None = None,
        axis: int = -1,
        like: Function | None = None,
        slope_init: Initializer | None = None,
        param_dtype: Any = jnp.float32,
        forward_mode: bool = False,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        num_channels = make_hashable(num_channels)
        self.parameterization = parameterization
        self.num_channels = parameterization.get_row_count(num_channels)
        self.axis, self.forward_mode = make_hashable(axis), forward_mode
        declarations = _parameters.declare_params(
            parameterization, num_channels, like, slope_init, param_dtype
        )
        key = None if rngs is None or slope_init is None else rngs.params()
        for name, declaration in declarations.items():
            try:
                value = declaration.initialize(key)
            except TypeError as error:
                if slope_init is None or key is not None:
                    raise
                raise ValueError("slope_init failed without a random key: pass rngs=.") from error
            setattr(self, name, nnx.Param(value))
        for name, value in _parameters.create_state(parameterization).items():
            setattr(self, name, Calibration(value))

    def parameters(self) -> dict[str, Array]:
        """Returns the layer's arrays by name."""
        names = (*self.parameterization.trainable_names, *self.parameterization.get_fixed_arrays())
        return {name: getattr(self, name)[...] for name in names}

    @add_named_scope
    def __call__(self, x: Array, *, deterministic: bool | None = None) -> Array:
        name, params = type(self).__name__, self.parameters()
        _parameters.check_calibrated_flag(self.parameterization, vars(self).__contains__, name)
        _parameters.check_unstacked(params, self.num_channels, name, _STACK_HINT)
        return self.parameterization.apply(x, params, self.axis, self.forward_mode)


class MReLU(Learnable):
    """Multi-slope ReLU with learnable slopes; see `jaxacts.mrelu` and `Learnable`.

    Args:
        breakpoints: The interval boundaries, in increasing order.
        calibrated: Store the breakpoints with the parameters, for `jaxacts.calibration` to set.
        jump_half_width: Selects the jump-aware gradient, with windows of this half-width.
        jump_relative_half_width: Selects it with half-widths relative to the adjacent intervals.
    """

    parameterization: mrelu.MReLUParameterization

    def __init__(
        self,
        *,
        breakpoints: Sequence[float] = mrelu.DEFAULT_BREAKPOINTS,
        calibrated: bool = False,
        jump_half_width: float | None = None,
        jump_relative_half_width: float | None = None,
        **options: Unpack[LearnableOptions],
    ) -> None:
        parameterization = mrelu.MReLUParameterization(
            breakpoints, calibrated, jump_half_width, jump_relative_half_width
        )
        super().__init__(parameterization, **options)
        if not calibrated and parameterization.breakpoints != mrelu.DEFAULT_BREAKPOINTS:
            # `penalties.jumps` reads this from an `nnx.State`, which has no other record of them.
            getattr(self, mrelu.SLOPES).set_metadata(
                mrelu.BREAKPOINTS, parameterization.breakpoints
            )


class ContinuousMReLU(MReLU):
    """MReLU without discontinuities; see `jaxacts.continuous_mrelu`, and `MReLU` for options.

    Args:
        min_slope: A lower limit on the slope, which holds for any parameter values.
        max_slope: An upper limit.
    """

    def __init__(
        self,
        *,
        breakpoints: Sequence[float] = mrelu.DEFAULT_BREAKPOINTS,
        calibrated: bool = False,
        min_slope: float | None = None,
        max_slope: float | None = None,
        **options: Unpack[LearnableOptions],
    ) -> None:
        parameterization = continuous_mrelu.ContinuousMReLUParameterization(
            breakpoints, calibrated, min_slope=min_slope, max_slope=max_slope
        )
        Learnable.__init__(self, parameterization, **options)


class Corrected(MReLU):
    """`base(x)` plus a zero-initialized continuous MReLU; see `ContinuousMReLU` for options."""

    def __init__(
        self,
        base: Function,
        *,
        breakpoints: Sequence[float] = mrelu.DEFAULT_BREAKPOINTS,
        calibrated: bool = False,
        min_slope: float | None = None,
        max_slope: float | None = None,
        **options: Unpack[LearnableOptions],
    ) -> None:
        parameterization = continuous_mrelu.CorrectedParameterization(
            breakpoints, calibrated, base=base, min_slope=min_slope, max_slope=max_slope
        )
        Learnable.__init__(self, parameterization, **options)


class Spline(Learnable):
    """`base(x)` plus a B-spline that is initialized to zero; see `jaxacts.spline` and `Learnable`.

    Args:
        base: An elementwise function, or None for the B-spline alone.
        knots: The number of uniform knots, the bounds included.
        bounds: The first and last knot.
        degree: From 1 to 5.
        calibrated: Store the bounds as a `Calibration` variable, for `calibrate` to set.
        min_slope: A lower limit on the whole function's slope, for any parameter values.
        max_slope: An upper limit.
        coefficient_scale: Multiplies the stored coefficients. Under Adam, it scales their learning
            rate.
    """

    def __init__(
        self,
        base: Function | None = jax.nn.gelu,
        *,
        knots: int = spline.DEFAULT_KNOT_COUNT,
        bounds: Sequence[float] = spline.DEFAULT_BOUNDS,
        degree: int = spline.DEFAULT_DEGREE,
        calibrated: bool = False,
        min_slope: float | None = None,
        max_slope: float | None = None,
        coefficient_scale: float = 1.0,
        **options: Unpack[LearnableOptions],
    ) -> None:
        parameterization = spline.SplineParameterization(
            base, knots, bounds, degree, calibrated, min_slope, max_slope, coefficient_scale
        )
        super().__init__(parameterization, **options)


class PReLU(Learnable):
    """ReLU with a learnable negative slope; see `jaxacts.prelu`."""

    def __init__(self, **options: Unpack[LearnableOptions]) -> None:
        super().__init__(prelu.PReLUParameterization(), **options)


class GReLU(Learnable):
    """Generalized ReLU; see `jaxacts.grelu`. The initial interval around 0 is the identity."""

    def __init__(
        self,
        *,
        breakpoints: Sequence[float] = mrelu.DEFAULT_BREAKPOINTS,
        **options: Unpack[LearnableOptions],
    ) -> None:
        super().__init__(grelu.GReLUParameterization(breakpoints), **options)


class SReLU(GReLU):
    """S-shaped ReLU: GReLU with two endpoints; see `jaxacts.srelu`."""

    def __init__(
        self,
        *,
        breakpoints: Sequence[float] = grelu.SRELU_ENDPOINTS,
        **options: Unpack[LearnableOptions],
    ) -> None:
        Learnable.__init__(self, grelu.SReLUParameterization(breakpoints), **options)


class APL(Learnable):
    """Adaptive piecewise linear unit, with initial hinges at `breakpoints`; see `jaxacts.apl`."""

    def __init__(
        self,
        *,
        breakpoints: Sequence[float] = mrelu.DEFAULT_BREAKPOINTS,
        **options: Unpack[LearnableOptions],
    ) -> None:
        super().__init__(apl.APLParameterization(breakpoints), **options)


class PWLU(Learnable):
    """Piecewise linear unit, initialized to ReLU; see `jaxacts.pwlu`."""

    def __init__(
        self,
        *,
        intervals: int = pwlu.DEFAULT_INTERVAL_COUNT,
        bounds: Sequence[float] = pwlu.DEFAULT_BOUNDS,
        **options: Unpack[LearnableOptions],
    ) -> None:
        super().__init__(pwlu.PWLUParameterization(intervals, bounds), **options)


class Rational(Learnable):
    """A ratio of polynomials of degrees 5 and 4; see `jaxacts.rational`.

    Args:
        groups: The number of equal groups of adjacent channels, each with separate coefficients.
    """

    def __init__(self, *, groups: int = 1, **options: Unpack[LearnableOptions]) -> None:
        super().__init__(rational.RationalParameterization(groups), **options)


class StarReLU(Learnable):
    """Squared ReLU with a learnable scale and bias, initially 1 and 0; see `jaxacts.star_relu`."""

    def __init__(self, **options: Unpack[LearnableOptions]) -> None:
        super().__init__(star_relu.StarReLUParameterization(), **options)


class XIELU(Learnable):
    """xIELU, with both coefficients initialized to 0.8; see `jaxacts.xielu`."""

    def __init__(self, **options: Unpack[LearnableOptions]) -> None:
        super().__init__(xielu.XIELUParameterization(), **options)


class ACON(Learnable):
    """ACON-C, initialized to SiLU; see `jaxacts.acon`."""

    def __init__(self, **options: Unpack[LearnableOptions]) -> None:
        super().__init__(acon.ACONParameterization(), **options)
