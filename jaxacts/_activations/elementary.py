"""Fixed activations for coordinate networks that JAX does not have."""

import jax.numpy as jnp
from jax import Array

from jaxacts._validation import Table, as_floating


def gaussian(x: Table) -> Array:
    """`exp(-x ** 2)`, in x's shape and floating dtype.

    Examples:
        >>> gaussian([0.0, jnp.inf]).tolist()
        [1.0, 0.0]

    References:
        Ramasinghe and Lucey, Beyond Periodicity, arXiv:2111.15135.
    """
    # The result is 0 beyond the clip, which keeps the derivative at ±inf from being NaN.
    return jnp.exp(-jnp.square(jnp.clip(as_floating(x), -30, 30)))


def snake(x: Table) -> Array:
    """`x + sin(x) ** 2`, in x's shape and floating dtype.

    Examples:
        >>> round(snake(jnp.pi / 2).item(), 4)
        2.5708

    References:
        Ziyin, Hartwig and Ueda, Neural Networks Fail to Learn Periodic Functions and How to Fix It,
        arXiv:2006.08195.
    """
    x = as_floating(x)
    return x + jnp.square(jnp.sin(jnp.where(jnp.isfinite(x), x, 0)))
