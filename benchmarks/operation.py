"""Benchmarks MReLU in isolation against ReLU, the plain JAX baselines and PyTorch."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

import jaxacts
from benchmarks import baselines, timing
from benchmarks.cases import BenchmarkCase
from benchmarks.timing import TimedFunction
from jaxacts import linen
from jaxacts.nnx import MReLU

type Function = Callable[[Array, Any], Array]

_MAX_WHERE_INTERVAL_COUNT = 64  # a longer chain of `where` takes minutes to compile


def create_inputs(case: BenchmarkCase) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns `x`, scaled to cover every interval, the slopes and a cotangent."""
    normal = partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    channels = (case.shape[case.axis],) if case.per_channel else ()
    return 3 * normal(case.shape), normal((*channels, case.interval_count)), normal(case.shape)


def add_gradients(
    function: Function, gradients: tuple[str, ...] = ("x", "slopes")
) -> Callable[..., Any]:
    """Wraps `function` to return its output and the VJP for the arguments named in `gradients`."""

    def compute_value_and_vjp(x: Array, slopes: Any, cotangent: Array) -> Any:
        if not gradients:
            return function(x, slopes)
        if "slopes" in gradients:
            y, pullback = jax.vjp(function, x, slopes)
        else:
            y, pullback = jax.vjp(lambda x: function(x, slopes), x)
        return y, pullback(cotangent)

    return compute_value_and_vjp


def build_timed_functions(case: BenchmarkCase, *, include_pytorch: bool) -> timing.TimedFunctions:
    arrays = create_inputs(case)
    x, slopes, cotangent = (
        jnp.asarray(arrays[0], case.dtype),
        jnp.asarray(arrays[1]),
        jnp.asarray(arrays[2], case.dtype),
    )
    options = {"breakpoints": case.breakpoints, "axis": case.axis}
    functions: dict[str, Function] = {
        "jaxacts": partial(jaxacts.mrelu, **options),
        "ReLU": lambda x, _: jax.nn.relu(x),
        "BReLU": lambda x, _: jaxacts.brelu(x, axis=case.axis),
    }
    for name, baseline in baselines.IMPLEMENTATIONS.items():
        if name != "where" or case.interval_count <= _MAX_WHERE_INTERVAL_COUNT:
            functions[name] = partial(baseline, **options)
    timed_functions = {
        name: _wrap_for_interface(case, name, function, x, slopes, cotangent)
        for name, function in functions.items()
    }
    if include_pytorch and case.interface == "jit" and find_spec("torch"):
        from benchmarks import pytorch

        timed_functions |= pytorch.build_timed_functions(case, *arrays)
    return timed_functions


def _wrap_for_interface(
    case: BenchmarkCase, name: str, function: Function, x: Array, slopes: Array, cotangent: Array
) -> TimedFunction | None:
    if case.interface == "vmap":
        function = jax.vmap(function, (0, None))
    elif case.interface == "linen":
        jaxacts_layer = linen.MReLU(breakpoints=case.breakpoints)
        layer = (
            jaxacts_layer if name == "jaxacts" else baselines.Layer(function, np.asarray(slopes))
        )

        def function(x: Array, slopes: Array) -> Array:
            return layer.apply({"params": {"activation_slopes": slopes}}, x)

    elif case.interface == "nnx":
        return _wrap_for_nnx(case, name, function, x, slopes, cotangent)
    function = add_gradients(function, case.gradients)
    if case.interface == "per_example":
        function = jax.vmap(function, (0, None, 0))
    prepare = timing.prepare_eager if case.interface == "eager" else timing.prepare_jit
    return prepare(function, x, slopes, cotangent)


def _wrap_for_nnx(
    case: BenchmarkCase, name: str, function: Function, x: Array, slopes: Array, cotangent: Array
) -> TimedFunction | None:
    class Layer(nnx.Module):
        def __init__(self) -> None:
            self.slopes = nnx.Param(slopes)

        def __call__(self, x: Array) -> Array:
            return function(x, self.slopes[...])

    jaxacts_layer = MReLU(breakpoints=case.breakpoints, slope_init=lambda *_: slopes)
    layer = jaxacts_layer if name == "jaxacts" else Layer()
    return timing.prepare_jit(add_gradients(lambda x, layer: layer(x)), x, layer, cotangent)
