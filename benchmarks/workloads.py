"""The accelerator workloads, from a single activation to complete train steps.

`benchmarks.traffic` compiles them without a GPU, and `benchmarks.speed` times them on one. Each has
several implementations: "standard" (ReLU, GELU or SiLU), "jaxacts", and the plain JAX baselines.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxacts
from benchmarks import baselines
from benchmarks.cases import get_breakpoints
from jaxacts import catalog, linen
from jaxacts.experiments.data import Split
from jaxacts.experiments.models import MODELS
from jaxacts.experiments.tasks import TASKS
from jaxacts.experiments.training.adapters import LinenAdapter
from jaxacts.experiments.training.inputs import DeviceSplit, InputNormalization
from jaxacts.experiments.training.optimizers import OptimizerArguments, build_optimizer
from jaxacts.experiments.training.sharding import DataParallelSharding
from jaxacts.experiments.training.steps import StepFunctions

type Factory = Callable[..., nn.Module]

ACTIVATION_SCOPE = "measured_activation"
_STANDARD_BLOCK_ACTIVATIONS = {"transformer": "gelu", "MLP": "gelu", "SwiGLU": "swish"}
_HEAD_SIZE = 64


@dataclasses.dataclass(frozen=True)
class Workload:
    """A program in bfloat16. `shape` is that of its input on each device."""

    program: str
    variant: str = ""
    shape: tuple[int, ...] = (1024, 32, 32, 64)
    activation: str = "mrelu"
    per_channel: bool = False
    axis: int = -1
    interval_count: int = 8
    vmap: bool = False
    device_count: int = 1
    sharded_axis: Literal[0, -1] = 0
    mesh_type: AxisType = AxisType.Auto

    @property
    def name(self) -> str:
        return ", ".join(
            filter(None, [self.program, self.variant, "per channel" * self.per_channel])
        )

    @property
    def implementation_names(self) -> tuple[str, ...]:
        # `compare_all` indexes the slopes, which an explicit mesh rejects.
        supports_gather = self.activation == "mrelu" and self.mesh_type == AxisType.Auto
        has_gather = supports_gather and self.program in ("forward", "backward", "norm")
        return "standard", "jaxacts", "where", *(["compare_all"] if has_gather else [])


class Program(NamedTuple):
    """A function, a function that creates its arguments, and the arguments' shardings."""

    function: Callable[..., Any]
    create_arguments: Callable[[], tuple[Any, ...]]
    shardings: tuple[NamedSharding, ...]


class _ScopedActivation(nn.Module):
    """Applies an activation under `ACTIVATION_SCOPE`, and calls `record_size` with `x.size`."""

    factory: Factory
    record_size: Callable[[int], object]
    use_reference: bool

    @nn.compact
    def __call__(self, x: Array, deterministic: bool | None = None) -> Array:
        if not self.is_initializing():
            self.record_size(x.size)
        layer = self.factory()
        with jax.named_scope(ACTIVATION_SCOPE):
            if not self.use_reference:
                return layer(x)
            with jaxacts.use_reference_implementation():
                return layer(x)


class _NormalizedActivation(nn.Module):
    """An activation after the affine map of batch normalization."""

    activation: Factory

    @nn.compact
    def __call__(self, x: Array) -> Array:
        mean, scale, bias = self.param("statistics", nn.initializers.normal(1), (3, x.shape[-1]))
        expand = partial(jnp.expand_dims, axis=range(x.ndim - 1))
        normalized = (x.astype(mean.dtype) - expand(mean)) * expand(scale) + expand(bias)
        return self.activation()(normalized.astype(x.dtype))


def _apply_layer_norm(x: Array) -> Array:
    with jax.numpy_dtype_promotion("standard"):  # Flax promotes a bfloat16 `x` implicitly
        return nn.LayerNorm(dtype=x.dtype)(x)


class _TransformerBlock(nn.Module):
    """A pre-norm transformer block, or only its MLP, which may be gated."""

    activation: Factory
    program: str

    @nn.compact
    def __call__(self, x: Array) -> Array:
        dense, width = partial(nn.Dense, dtype=x.dtype), x.shape[-1]
        if self.program == "transformer":
            heads = dense(3 * width)(_apply_layer_norm(x))
            heads = jnp.split(heads.reshape(*x.shape[:2], -1, _HEAD_SIZE), 3, axis=2)
            x += dense(width)(jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape))
        normalized = _apply_layer_norm(x)
        hidden = self.activation()(dense(4 * width)(normalized))
        if self.program == "SwiGLU":
            hidden *= dense(4 * width)(normalized)
        return x + dense(width)(hidden)


def build_program(
    workload: Workload,
    implementation: str,
    devices: Sequence[Any],
    record_size: Callable[[int], object] = id,
) -> Program:
    """Builds `workload` with `implementation`. Each traced activation calls `record_size`."""
    use_reference = implementation == "where" and workload.activation != "mrelu"
    factory = _create_factory(workload, "jaxacts" if use_reference else implementation)
    activation = partial(_ScopedActivation, factory, record_size, use_reference)
    shape = list(workload.shape)
    shape[workload.sharded_axis] *= workload.device_count
    if workload.program in MODELS:
        return _build_train_step(workload.program, activation, shape, DataParallelSharding(devices))

    mesh = Mesh(np.array(devices), ("devices",), axis_types=(workload.mesh_type,))
    partitions = [None] * len(shape)
    partitions[workload.sharded_axis] = "devices"
    sharded, replicated = NamedSharding(mesh, jax.P(*partitions)), NamedSharding(mesh, jax.P())
    is_block = workload.program in _STANDARD_BLOCK_ACTIVATIONS
    if is_block:
        model = _TransformerBlock(activation, workload.program)
    else:
        model = _NormalizedActivation(activation) if workload.program == "norm" else activation()

    def create_arguments() -> tuple[Any, ...]:
        x, cotangent = jax.random.normal(jax.random.key(0), (2, *shape), jnp.bfloat16)
        return model.init(jax.random.key(1), x), 3 * x, cotangent

    def run_step(variables: Any, x: Array, cotangent: Array) -> Any:
        y, pullback = jax.vjp(model.apply, variables, x)
        if workload.program == "forward":
            return y
        gradients, dx = pullback(cotangent)
        if is_block:
            return y, dx, optax.apply_updates(variables, optax.tree.scale(-1e-3, gradients))
        return gradients, dx

    function = jax.vmap(run_step, (None, 0, 0)) if workload.vmap else run_step
    return Program(function, create_arguments, (replicated, sharded, sharded))


def _create_factory(workload: Workload, implementation: str) -> Factory:
    if implementation == "standard":
        return catalog.linen_factory(_STANDARD_BLOCK_ACTIVATIONS.get(workload.program, "relu"))
    options = {"per_channel": workload.per_channel, "axis": workload.axis}
    breakpoints = get_breakpoints(workload.interval_count)
    if implementation != "jaxacts":
        function = partial(
            baselines.IMPLEMENTATIONS[implementation], breakpoints=breakpoints, axis=workload.axis
        )
        slopes = np.where(np.r_[breakpoints, 1] > 0, 1, 0.25).astype(np.float32)
        return partial(
            baselines.Layer, function, slopes, workload.axis if workload.per_channel else None
        )
    if workload.activation == "corrected":
        return partial(linen.Corrected, jax.nn.gelu, **options)
    if workload.activation == "mrelu":
        options["breakpoints"] = breakpoints
    name, given = catalog.parse(workload.activation)
    return catalog.linen_factory(name, **given, **options)


def _build_train_step(
    model_name: str, activation: Factory, shape: Sequence[int], sharding: DataParallelSharding
) -> Program:
    """Builds the step of `jaxacts train` with its default optimizer, on a one-batch dataset."""
    model = MODELS[model_name](activation, math.sqrt(2), dtype=jnp.bfloat16)
    adapter = LinenAdapter.from_named_arguments(model)
    optimizer = partial(build_optimizer, "adamw", step_count=1000)
    steps = StepFunctions(adapter, TASKS["classification"], optimizer, sharding, steps_per_epoch=1)
    batch_size = shape[0]

    def create_arguments() -> tuple[Any, ...]:
        images = jax.random.bits(jax.random.key(0), shape, np.uint8)
        examples = DeviceSplit.from_split(Split(images, jnp.arange(batch_size) % 10))
        scaling = InputNormalization(jnp.full(3, 128.0), jnp.full(3, 64.0))
        arguments = OptimizerArguments(weight_decay=0.05)
        state = steps.init_state(jnp.uint32(0), jnp.float32(3e-3), scaling, images[:1], arguments)
        return state, examples, jnp.arange(batch_size)[None]

    return Program(steps.train_step, create_arguments, (sharding.replicated,) * 3)


def _list_workloads() -> list[Workload]:
    token_workload = partial(Workload, shape=(64, 256, 1024))
    image_workload = partial(Workload, shape=(512, 32, 32, 3))
    hidden_workload = partial(Workload, shape=(16, 1024, 4096))
    shared_and_per_channel = [
        Workload("forward"),
        Workload("backward"),
        Workload("norm"),
        Workload("backward", "channels first", (1024, 64, 32, 32), axis=1),
        Workload("backward", "vmap", (16, 1024, 4096), vmap=True),
        *(token_workload(program) for program in ("MLP", "SwiGLU", "transformer")),
        *(image_workload(program) for program in ("resnet18", "nin")),
        Workload("backward", "8 devices", device_count=8),
        Workload("norm", "8 devices", device_count=8),
        hidden_workload("backward", "8 devices by channel", device_count=8, sharded_axis=-1),
        Workload("backward", "8 devices, explicit", device_count=8, mesh_type=AxisType.Explicit),
    ]
    return [
        *(
            dataclasses.replace(workload, per_channel=per_channel)
            for workload in shared_and_per_channel
            for per_channel in (False, True)
        ),
        token_workload("transformer", "8 devices", device_count=8),
        *(image_workload(program, "8 devices", device_count=8) for program in ("resnet18", "nin")),
        *(Workload("backward", f"{n} intervals", interval_count=n) for n in (2, 16, 32, 64)),
        Workload("backward", "16 intervals", interval_count=16, per_channel=True),
        *(Workload("norm", name, activation=name) for name in ("grelu", "apl", "pwlu")),
        Workload("norm", "pwlu of 48 intervals", activation="pwlu:intervals=48"),
        Workload("norm", "grelu", activation="grelu", per_channel=True),
        token_workload("transformer", "corrected", activation="corrected"),
        token_workload("transformer", "spline", activation="spline"),
        token_workload("transformer", "spline", activation="spline", per_channel=True),
        token_workload("transformer", "spline, 8 devices", activation="spline", device_count=8),
        token_workload("transformer", "spline of 17 knots", activation="spline:knots=17"),
    ]


WORKLOADS = {workload.name: workload for workload in _list_workloads()}
