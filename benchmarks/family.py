"""Benchmarks each activation and interface against MReLU with the same interval count."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx

import jaxacts
from benchmarks import timing
from benchmarks.cases import BenchmarkCase, get_breakpoints
from benchmarks.operation import add_gradients, create_inputs
from jaxacts import catalog, linen

NAMES = (*catalog.NAMES, "bipolar_mrelu", "rational:groups=8")


def count_intervals(text: str) -> int | None:
    """Returns the activation's interval count, or None if it does not use the piecewise kernel."""
    name, options = catalog.parse(text)
    layer = catalog.linen_factory(name, **options)()
    layer = getattr(layer, "layer", layer)
    if not isinstance(layer, linen.Learnable):
        return None
    params = jax.tree.map(jnp.asarray, layer.parameterization.compute_initial_params())
    breakpoints = layer.parameterization.compute_breakpoints(params)
    return breakpoints.size + 1 if breakpoints.size else None


def build_timed_functions(text: str, case: BenchmarkCase) -> timing.TimedFunctions:
    x, _, cotangent = map(jnp.asarray, create_inputs(case))
    name, options = catalog.parse(text)
    layer = catalog.linen_factory(name, **options)()
    key = jax.random.key(0)
    params = layer.init(key, x[:1], deterministic=True).get("params", {})
    inner_layer = getattr(layer, "layer", layer)
    if isinstance(inner_layer, linen.Learnable):
        parameterization = inner_layer.parameterization

        def apply_function(x: jax.Array, params: dict[str, jax.Array]) -> jax.Array:
            evaluate = partial(
                parameterization.evaluate, params=params.get("layer", params), axis=-1
            )
            return (evaluate if inner_layer is layer else jaxacts.bipolar(evaluate))(x)

    else:
        activation = partial(jaxacts.rrelu, key=key) if name == "rrelu" else catalog.function(name)

        def apply_function(x: jax.Array, params: dict[str, jax.Array]) -> jax.Array:
            return activation(x)

    def apply_linen(x: jax.Array, params: dict[str, jax.Array]) -> jax.Array:
        return layer.apply({"params": params}, x, deterministic=False, rngs={"rrelu": key})

    graphdef, state, other_state = nnx.split(
        catalog.nnx_layer(name, rngs=nnx.Rngs(0), **options), nnx.Param, ...
    )

    def apply_nnx(x: jax.Array, state: nnx.State) -> jax.Array:
        return nnx.merge(graphdef, state, other_state, copy=True)(x)

    interval_count = count_intervals(text) or case.interval_count
    mrelu = partial(jaxacts.mrelu, breakpoints=get_breakpoints(interval_count))
    functions = {
        "function": (apply_function, params),
        "Linen": (apply_linen, params),
        "NNX": (apply_nnx, state),
        "MReLU": (mrelu, jnp.ones(interval_count)),
    }
    return {
        label: timing.prepare_jit(add_gradients(function), x, parameters, cotangent)
        for label, (function, parameters) in functions.items()
    }
