"""Chooses how many train steps one call of the compiled program takes."""

import math

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.options import require_integer
from jaxacts.experiments.training.forward_pass import ForwardPass
from jaxacts.experiments.training.steps import StepFunctions

# Bounds the delay of a stop, a deadline and the progress bar on an accelerator.
MAX_STEPS_PER_DISPATCH = 32
# An estimate of the time that a device is idle between two dispatches, in steps.
DISPATCH_COST_IN_STEPS = 0.25

# On a CPU, a forward pass with this many intermediate values takes about ten dispatches' time.
MAX_DISPATCH_BOUND_VALUES = 1_000_000


def choose_steps_per_dispatch(steps_per_epoch: int) -> int:
    """Returns the trip count that minimizes an epoch's dispatch cost plus its discarded steps.

    >>> choose_steps_per_dispatch(781)  # 27 dispatches compute 783 steps.
    29
    """
    return min(
        range(1, MAX_STEPS_PER_DISPATCH + 1),
        key=lambda count: math.ceil(steps_per_epoch / count) * (count + DISPATCH_COST_IN_STEPS),
    )


def is_dispatch_bound(forward_pass: ForwardPass, batch_size: int) -> bool:
    """Whether a compiled loop is faster on a CPU, where XLA's convolutions are slow inside one."""
    value_count = forward_pass.values_per_example * batch_size
    return not forward_pass.has_convolution and value_count <= MAX_DISPATCH_BOUND_VALUES


def resolve_steps_per_dispatch(
    requested: int | None, steps: StepFunctions, forward_pass: ForwardPass, batch_size: int
) -> int:
    if requested is None:
        use_loop = not steps.sharding.on_cpu or is_dispatch_bound(forward_pass, batch_size)
        return choose_steps_per_dispatch(steps.steps_per_epoch) if use_loop else 1
    if not (constraint := require_integer(1)).is_valid(requested):
        raise UserError(f"steps_per_dispatch must be {constraint.expected}, got {requested!r}.")
    return int(requested)
