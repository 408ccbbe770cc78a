"""Bounded ReLU."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxacts._activations.base import (
    FixedDefinition,
)
from jaxacts._validation import (
    Table,
    as_floating,
    promote_to_float32,
)

DEFAULT_BOUND = 6.0


def bounded_relu(x: Table, n: float | Array = 6.0) -> Array:
    """Bounded ReLU: `clip(x, 0, n)`, with a derivative of 0 at both ends.

    The MReLU paper calls this one "BReLU"; here `brelu` is always the bipolar one.

    Args:
        x: The input, of any shape.
        n: The upper bound. If it is not positive, this raises or, if `n` is traced, gives NaN.

    Returns:
        An array of x's shape and floating dtype.

    Examples:
        >>> bounded_relu(jnp.array([-1.0, 3.0, 9.0])).tolist()
        [0.0, 3.0, 6.0]
    """
    check_bound(n)
    return _bounded_relu(x, n)


@jax.jit
def _bounded_relu(x: Table, n: float | Array) -> Array:
    x = as_floating(x)
    promoted = promote_to_float32(x)
    n = jnp.asarray(n, promoted.dtype)
    # An invalid n makes both limits NaN, and every x selects one of them.
    threshold = jnp.where(n > 0, n, 0)
    lower = 0 / jnp.sign(threshold)
    return jnp.where(
        promoted <= 0, lower, jnp.where(promoted >= threshold, n + lower, promoted)
    ).astype(x.dtype)


def check_bound(n: float | Array) -> None:
    if not isinstance(n, jax.core.Tracer) and not n > 0:
        raise ValueError(f"The bound n must be positive, got {n}.")


@dataclasses.dataclass(frozen=True)
class BoundedReLUDefinition(FixedDefinition):
    n: float = DEFAULT_BOUND

    def __post_init__(self) -> None:
        check_bound(self.n)

    def evaluate(self, x: Array, key: Array | None, deterministic: bool | None) -> Array:
        return bounded_relu(x, self.n)
