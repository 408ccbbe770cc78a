"""The optimizers and their learning rate schedule."""

import math
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxacts import optim
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.training.activation import activation_mask

OptimizerName = Literal["adamw", "sgd", "muon"]
# An Optax optimizer, or a function of the learning rate that returns one.
type CustomOptimizer = optax.GradientTransformation | Callable[..., optax.GradientTransformation]

WARMUP_FRACTION = 0.15
MAX_SGD_BATCH_FACTOR = 4.0


# The last two names in the path of a parameter that Muon leaves to Adam.
_NON_HIDDEN_PARAM = re.compile(
    r".*embed.*|(.*_)?(head|classifier|logits)/.*|.*/(bias|scale)", re.IGNORECASE
)
_ATTENTION_INPUT = re.compile(r"(query|key|value)/kernel")
# The root mean square of a typical Adam update, so that one learning rate suits both.
_ADAM_UPDATE_RMS = 0.2


class OptimizerArguments(NamedTuple):
    """The hyperparameters that are constants of the compiled step; None if not applicable."""

    learning_rate: float | None = None
    weight_decay: float | None = None


class OptimizerSpec(NamedTuple):
    """An update rule and its default hyperparameters. docs/results.md has the evidence for them.

    Attributes:
        build: Returns the update rule, given the weight decay transformation.
        learning_rate_by_model: For a built-in network, maps its width to another default.
        weight_decay_by_model: Another default for a built-in network.
        batch_factor: Maps a multiple of batch size 64 to a multiple of the default learning rate.
    """

    build: Callable[[optax.GradientTransformation], optax.GradientTransformation]
    learning_rate: float
    weight_decay: float
    learning_rate_by_model: dict[str, Callable[[float], float]]
    batch_factor: Callable[[float], float]
    weight_decay_by_model: Mapping[str, float] = {}


def _weight_mask(params: Any) -> Any:
    return jax.tree.map(operator.not_, activation_mask(params))


def _decay_mask(params: Any) -> Any:
    return jax.tree.map(operator.and_, optim.decay_mask(params), _weight_mask(params))


def _clip_separately(max_norm: float) -> optax.GradientTransformation:
    # An activation's gradient is a sum over a whole layer, and would dominate a joint norm.
    clip = optax.clip_by_global_norm(max_norm)
    return optax.chain(optax.masked(clip, _weight_mask), optax.masked(clip, activation_mask))


def _get_muon_axes(params: Any) -> Any:
    def get_axes(path: jax.tree_util.KeyPath, leaf: Any, is_kernel: bool) -> Any:
        name = jax.tree_util.keystr(path[-2:], simple=True, separator="/")
        if not is_kernel or _NON_HIDDEN_PARAM.fullmatch(name):
            return None
        if leaf.ndim > 2 and _ATTENTION_INPUT.fullmatch(name):  # (features, heads, head size)
            return optax.contrib.MuonDimensionNumbers(leaf.ndim - 3, (leaf.ndim - 2, leaf.ndim - 1))
        return optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), leaf.ndim - 1)

    return jax.tree.map_with_path(get_axes, params, _decay_mask(params))


def _scale_by_muon() -> optax.GradientTransformation:
    # A learning rate of -1 leaves the update's direction, like Optax's scale_by functions.
    return optax.contrib.muon(
        -1.0,
        adam_b2=0.99,
        muon_weight_dimension_numbers=_get_muon_axes,
        consistent_rms=_ADAM_UPDATE_RMS,
    )


# The order within each chain determines the checkpoint's keys.
OPTIMIZERS: dict[str, OptimizerSpec] = {
    "adamw": OptimizerSpec(
        lambda decay: optax.chain(_clip_separately(1.0), optax.scale_by_adam(b2=0.99), decay),
        learning_rate=3e-3,
        weight_decay=0.05,
        # Adam's update has a similar size for every weight, so its effect grows with the fan-in.
        learning_rate_by_model={
            "resnet18": lambda width: min(0.024, 0.003 / width),
            "gpt": lambda width: min(0.01, 0.005 / width),
        },
        batch_factor=math.sqrt,
        weight_decay_by_model={"resnet18": 0.25},
    ),
    "sgd": OptimizerSpec(
        lambda decay: optax.chain(_clip_separately(2.0), decay, optax.trace(0.9, nesterov=True)),
        learning_rate=0.1,
        weight_decay=5e-4,
        learning_rate_by_model={"resnet18": lambda width: 0.2},
        batch_factor=lambda ratio: min(ratio, MAX_SGD_BATCH_FACTOR),
    ),
}
OPTIMIZERS["muon"] = OPTIMIZERS["adamw"]._replace(
    build=lambda decay: optax.chain(_clip_separately(1.0), _scale_by_muon(), decay),
    learning_rate_by_model=OPTIMIZERS["adamw"].learning_rate_by_model
    | dict.fromkeys(("nin", "nin_bn"), lambda width: max(0.003, min(0.018, 0.00225 / width))),
    weight_decay_by_model={},
)


def is_optax_optimizer(value: Any) -> bool:
    return not isinstance(value, type) and hasattr(value, "init") and hasattr(value, "update")


def build_optimizer(
    optimizer: OptimizerName | CustomOptimizer,
    arguments: OptimizerArguments,
    *,
    step_count: int,
    schedule: optax.Schedule | None = None,
    activation_lr_scale: float = 1.0,
) -> optax.GradientTransformationExtraArgs:
    """Returns a custom optimizer as it is given, or a named one with clipping and a schedule.

    The default schedule is a linear warmup to 1, then a linear decay to 0. The train step
    multiplies the updates by the peak learning rate, so changing that needs no recompilation.
    """

    def compute_default_schedule(step: Any) -> jax.Array:
        warmup = (step + 1) / (WARMUP_FRACTION * step_count + 1)
        decay = (step_count - step) / ((1 - WARMUP_FRACTION) * step_count)
        return jnp.minimum(warmup, decay)

    scale_activations = optax.masked(optax.scale(activation_lr_scale), activation_mask)
    if isinstance(optimizer, str):
        decay = optax.add_decayed_weights(arguments.weight_decay or 0.0, _decay_mask)
        return optax.chain(
            OPTIMIZERS[optimizer].build(decay),
            scale_activations,
            optax.scale_by_learning_rate(schedule or compute_default_schedule),
        )
    custom: Any = optimizer
    if not is_optax_optimizer(custom):
        keywords = (
            {} if arguments.weight_decay is None else {"weight_decay": arguments.weight_decay}
        )
        custom = custom(schedule or arguments.learning_rate, **keywords)
        if not is_optax_optimizer(custom):
            raise UserError(f"optimizer(learning_rate) must return an optimizer, got {custom!r}.")
    if not isinstance(custom, optax.GradientTransformation):  # Such as optax.MultiSteps.
        custom = optax.GradientTransformation(custom.init, custom.update)
    return optax.chain(custom, scale_activations)
