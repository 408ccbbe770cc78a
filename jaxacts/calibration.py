"""Statistics of each activation's inputs, and calibration of its breakpoints to them."""

import dataclasses
import threading
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxacts import _introspection
from jaxacts._activations.base import InitialParams, Parameterization
from jaxacts._activations.mrelu import MReLUParameterization
from jaxacts._activations.pwlu import PWLUParameterization
from jaxacts._activations.spline import SplineParameterization
from jaxacts._histogram import Histogram
from jaxacts._introspection.base import Adapter, Path, as_args, format_path, iterate_batches

__all__ = ["Histogram", "Observation", "calibrate", "describe", "observe"]

_DESCRIBED_KNOT_COUNT = 7  # All of a spline's knots would not fit on a line.


@dataclasses.dataclass
class Observation:
    """One activation layer, and the statistics of its inputs and outputs.

    The statistics pool all channels, and all layers of a scanned stack.

    Attributes:
        path: The layer's path in the model.
        kind: The name of its class.
        inputs: The distribution of its inputs; inside `Bipolar` or `Scaled`, after the sign flip
            or the scale.
        output_mean: The mean of its outputs; inside `Bipolar`, of the outputs of `Bipolar`.
        parameterization: Its framework-independent definition, or None if it has no parameters.
        parameters: Its parameters by name.
    """

    path: Path
    kind: str
    inputs: Histogram
    output_mean: float
    parameterization: Parameterization | None
    parameters: Mapping[str, Array]
    _fixed_function: Callable[[Array], Array] | None = dataclasses.field(repr=False)

    def curves(self, points: np.ndarray) -> np.ndarray:
        """The layer's values at 1-D points: `(P,)`, or `(channels, P)` if it is per channel."""
        x = jnp.asarray(points, jnp.float32)
        if self.parameterization is None:
            assert self._fixed_function is not None
            return np.asarray(jax.vmap(self._fixed_function)(x))
        return self.parameterization.compute_curves(self.parameters, x)

    def breakpoints(self) -> np.ndarray:
        """Its breakpoints, averaged over channels; empty for a fixed or smooth activation."""
        if self.parameterization is None:
            return np.zeros(0)
        values = np.asarray(self.parameterization.compute_breakpoints(self.parameters), np.float64)
        return values.mean(tuple(range(values.ndim - 1)))

    def shares(self) -> np.ndarray:
        """The fraction of the inputs in each interval between `breakpoints()`."""
        return np.diff(self.inputs.share_below(self.breakpoints()), prepend=0, append=1)


def observe(
    model: Any, batches: Iterable[Any], *, variables: Any = None, **kwargs: Any
) -> dict[str, Observation]:
    """Runs a model on `batches`, and records every jaxacts layer on which its output depends.

    The model is not changed, and memory does not grow with the number of batches.

    Args:
        model: A Linen or NNX module, or a callable pytree that contains results of
            `create_activation`, such as an Equinox module.
        batches: The inputs. Each is an array, or a tuple of the model's positional arguments.
        variables: A Linen model's variables.
        **kwargs: Passed to `model.apply`, or to any other model's call.

    Returns:
        The layers by name, in execution order.
    """
    adapter = _introspection.select_adapter(model, variables)
    recorder = _Recorder()
    run_model = adapter.instrument_model(model, variables, recorder.record_call, kwargs)
    for batch in iterate_batches(batches):
        jax.block_until_ready(run_model(*as_args(batch)))
    observations = recorder.create_observations(adapter, variables)
    if not observations:
        raise ValueError(
            "The model called no jaxacts layer. To observe a plain function, wrap it: "
            "Elementwise(jax.nn.relu), from jaxacts.linen or jaxacts.nnx."
        )
    return observations


def describe(observations: Mapping[str, Observation]) -> str:
    """Formats each layer's input mean, standard deviation, and fraction in each interval."""
    lines = []
    for name, observation in observations.items():
        inputs = observation.inputs
        lines.append(f"{name}: mean {inputs.mean:.3g}, standard deviation {inputs.std:.3g}")
        if (breakpoints := observation.breakpoints()).size:
            if isinstance(observation.parameterization, SplineParameterization):
                breakpoints = np.linspace(breakpoints[0], breakpoints[-1], _DESCRIBED_KNOT_COUNT)
            fractions = np.diff(inputs.share_below(breakpoints), prepend=0, append=1)
            lines.append("  from    " + "".join(f"{b:>9.3g}" for b in (-np.inf, *breakpoints)))
            lines.append("  fraction" + "".join(f"{f:>9.1%}" for f in fractions))
    return "\n".join(lines)


def calibrate(model: Any, batches: Iterable[Any], *, variables: Any = None, **kwargs: Any) -> Any:
    """Sets each layer's breakpoints from its inputs, and refits it to its previous function.

    With `calibrated=True`, an MReLU layer gets the quantiles of its inputs, and a spline gets
    bounds at their mean ± 5 standard deviations. PWLU gets them at ± 3. In each case one breakpoint
    is at 0. The arguments are those of `observe`.

    Returns:
        New variables for a Linen model, or a calibrated copy of any other model.
    """
    observations = observe(model, batches, variables=variables, **kwargs)
    updates = {o.path: params for o in observations.values() if (params := _refit_layer(o))}
    if not updates:
        raise ValueError(
            f"None of {[name or o.kind for name, o in observations.items()]} can be calibrated. "
            "Use PWLU, or pass calibrated=True to a spline or, in Flax, to MReLU, ContinuousMReLU "
            "or Corrected. The layer then stores its bounds or breakpoints."
        )
    return _introspection.select_adapter(model, variables).update_params(model, variables, updates)


class Profile(NamedTuple):
    """A layer's input histogram and function, both sampled uniformly between `limits`."""

    limits: tuple[float, float]
    histogram: np.ndarray  # Shape (bins,).
    curves: np.ndarray  # Shape (channels, points), with one row if the parameters are shared.


def compute_profile(
    observation: Observation,
    bin_count: int,
    point_count: int,
    round_limits: Callable[[np.ndarray], Iterable[float]] = tuple,
) -> Profile:
    """Samples a layer between the 0.1% and 99.9% quantiles of its inputs."""
    inputs = observation.inputs
    low, high = round_limits(inputs.quantiles(np.array([0.001, 0.999]))) if inputs.count else (0, 0)
    limits = (low, high) if low < high else (low - 1, high + 1)
    histogram = np.diff(inputs.share_below(np.linspace(*limits, bin_count + 1)))
    curves = observation.curves(np.linspace(*limits, point_count))
    return Profile(limits, histogram, curves.reshape(-1, point_count))


def _refit_layer(observation: Observation) -> InitialParams:
    """Returns a layer's parameters after calibration; empty if it cannot be calibrated."""
    old, inputs = observation.parameterization, observation.inputs
    if not (isinstance(old, PWLUParameterization) or getattr(old, "calibrated", False)):
        return {}
    if inputs.nonfinite or inputs.std == 0:
        reason = f"{inputs.nonfinite} are not finite" if inputs.nonfinite else "they are all equal"
        raise ValueError(
            f"Cannot calibrate {format_path(observation.path)} on its inputs: {reason}."
        )
    new: Parameterization
    if isinstance(old, PWLUParameterization):
        new = dataclasses.replace(old, bounds=_compute_bounds(inputs, old.intervals, 3))
    elif isinstance(old, SplineParameterization):
        # Its bounds are fixed in training, while the inputs' variance can grow.
        new = dataclasses.replace(old, bounds=_compute_bounds(inputs, old.knots - 1, 5))
    else:
        assert isinstance(old, MReLUParameterization)
        new = dataclasses.replace(
            old, breakpoints=_compute_breakpoints(inputs, len(old.breakpoints))
        )
    values = dict(zip(new.trainable_names, new.fit(observation.curves), strict=True))
    return values | new.get_fixed_arrays()


def _compute_breakpoints(inputs: Histogram, count: int) -> np.ndarray:
    breakpoints = inputs.quantiles(np.arange(1, count + 1) / (count + 1))
    breakpoints[np.abs(breakpoints).argmin()] = 0
    return np.sort(breakpoints)


def _compute_bounds(inputs: Histogram, intervals: int, std_count: int) -> tuple[float, float]:
    radius = std_count * inputs.std
    lower, upper = min(inputs.mean - radius, 0), max(inputs.mean + radius, 0)
    # With a width of few significant bits, one knot is exactly 0.
    width = float(np.asarray((upper - lower) / intervals, jnp.bfloat16))
    negative_count = min(round(-lower / width), intervals)
    return -negative_count * width, (intervals - negative_count) * width


@dataclasses.dataclass
class _Record:
    layer: Any
    rank: int
    inputs: Histogram = dataclasses.field(default_factory=Histogram)
    output_sum: float = 0.0

    @property
    def value_count(self) -> int:
        return self.inputs.count + self.inputs.nonfinite


class _Recorder:
    """Accumulates statistics on the host, which works inside `scan`, `remat` and `cond`."""

    def __init__(self) -> None:
        self._records: dict[Path, _Record] = {}
        self._wrapper_paths: dict[Path, Path] = {}
        self._last_call: tuple[Path, Any] | None = None
        self._lock = threading.Lock()

    def record_call(self, path: Path, layer: Any, x: Array, output: Array) -> Array:
        record = self._records.setdefault(path, _Record(layer, jnp.ndim(x)))
        if self._last_call is not None and getattr(layer, "layer", None) is self._last_call[1]:
            self._wrapper_paths[self._last_call[0]] = path  # A wrapper returns next.
        self._last_call = path, layer
        # Flax's scan rejects side effects, so the callback is declared pure, and is kept alive by
        # making the output depend on it.
        recorded = jax.pure_callback(
            partial(self._accumulate, record),
            jax.ShapeDtypeStruct((), bool),
            *jax.lax.stop_gradient((x, jnp.sum(output, dtype=jnp.float32))),
            vmap_method="sequential",
        )
        return jnp.where(recorded, output, 0)

    def _accumulate(self, record: _Record, x: np.ndarray, output_sum: np.ndarray) -> np.bool_:
        x, total = np.asarray(x), float(output_sum)
        with self._lock:
            record.inputs.add(x)
            record.output_sum += total
        return np.True_

    def create_observations(self, adapter: Adapter, variables: Any) -> dict[str, Observation]:
        return {
            format_path(path): self._create_observation(adapter, path, variables)
            for path, record in self._records.items()
            if path not in self._wrapper_paths.values() and record.value_count
        }

    def _create_observation(self, adapter: Adapter, path: Path, variables: Any) -> Observation:
        outer_path = path
        while outer_path in self._wrapper_paths:
            outer_path = self._wrapper_paths[outer_path]
        record, outer = self._records[path], self._records[outer_path]
        kind, parameterization, params, function = adapter.describe_layer(
            record.layer, path, variables
        )

        def apply_first_channel(point: Array) -> Array:
            assert function is not None
            return function(point.reshape((1,) * record.rank), deterministic=True).reshape(())

        output_mean = outer.output_sum / outer.value_count
        fixed_function = None if function is None else apply_first_channel
        return Observation(
            path, kind, record.inputs, output_mean, parameterization, params, fixed_function
        )
