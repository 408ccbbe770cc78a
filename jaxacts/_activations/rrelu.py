"""Randomized leaky ReLU."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxacts._activations.base import (
    FixedDefinition,
)
from jaxacts._validation import (
    Table,
    as_floating,
    make_hashable,
    promote_to_float32,
)

DEFAULT_LOWER, DEFAULT_UPPER = 1 / 8, 1 / 3
DEFAULT_RNG_COLLECTION = "rrelu"


def rrelu(
    x: Table,
    key: Array | None = None,
    *,
    lower: float = DEFAULT_LOWER,
    upper: float = DEFAULT_UPPER,
    deterministic: bool = False,
) -> Array:
    """Randomized leaky ReLU: each negative element gets a slope from U(lower, upper).

    Args:
        x: The input, of any shape.
        key: A random key, required unless `deterministic`. Inside `shard_map`, each device
            samples independently.
        lower: The minimum slope.
        upper: The maximum slope.
        deterministic: Use the mean slope, as in evaluation.

    Returns:
        An array of x's shape and floating dtype.

    Examples:
        >>> rrelu(jnp.array([-48.0, 3.0]), deterministic=True).tolist()
        [-11.0, 3.0]

    References:
        Xu, Wang, Chen and Li, Empirical Evaluation of Rectified Activations in Convolutional
        Network, arXiv:1505.00853.
    """
    check_slope_range(lower, upper)
    return _rrelu(x, key, make_hashable(lower), make_hashable(upper), deterministic)


@partial(jax.jit, static_argnames=("lower", "upper", "deterministic"))
def _rrelu(x: Table, key: Array | None, lower: float, upper: float, deterministic: bool) -> Array:
    x = as_floating(x)
    promoted = promote_to_float32(x)
    slope: ArrayLike = (lower + upper) / 2
    if not deterministic:
        if key is None:
            raise ValueError("rrelu requires a random key if deterministic=False, got key=None.")
        if varying := _get_varying_axes(x):
            key = jax.random.fold_in(key, jax.lax.axis_index(varying))
        slope = lower + (upper - lower) * _sample_uniform(key, promoted)
    return jnp.where(promoted >= 0, promoted, slope * promoted).astype(x.dtype)


def _sample_uniform(key: Array, like: Array) -> Array:
    """Samples U[0, 1) in the shape, dtype and sharding of `like`, as a keyed hash of each index.

    `jax.random.uniform` runs 20 rounds of Threefry per element, which takes ten times as long as
    ReLU on a CPU. This hash fuses into the forward and backward pass, so no sample is stored. A
    sample has 24 random bits in any dtype.
    """
    sharding = jax.typeof(like).sharding
    iota = partial(
        jax.lax.broadcasted_iota, out_sharding=sharding if sharding.mesh.explicit_axes else None
    )
    bits = jnp.zeros_like(like, np.uint32)
    for axis, size in enumerate(like.shape):
        bits = bits * jnp.uint32(size) + iota(np.uint32, like.shape, axis)
    for word in jax.random.bits(key, (2,), np.uint32):
        # MurmurHash3's finalizer without its last shift, which changes only the low bits.
        bits ^= word
        bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
        bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return (bits >> 8).astype(np.int32).astype(like.dtype) * 2.0**-24


def _get_varying_axes(x: Array) -> tuple[str, ...]:
    """Returns the manual mesh axes over which `x` varies; all of them if `check_vma=False`."""

    def is_varying(value: Array, name: str) -> bool:
        return name in jax.typeof(value).manual_axis_type.varying

    return tuple(
        name
        for name in jax.sharding.get_abstract_mesh().manual_axes
        if is_varying(x, name) or not is_varying(jax.lax.axis_index(name), name)
    )


def check_slope_range(lower: float, upper: float) -> None:
    if not 0 <= lower <= upper < np.inf:
        raise ValueError(
            f"Expected 0 <= lower <= upper < inf, got lower={lower} and upper={upper}."
        )


@dataclasses.dataclass(frozen=True)
class RReLUDefinition(FixedDefinition):
    """If `deterministic` is None both here and in the call, it samples only if given a key."""

    lower: float = DEFAULT_LOWER
    upper: float = DEFAULT_UPPER
    deterministic: bool | None = None
    rng_collection: str = DEFAULT_RNG_COLLECTION  # Only the Flax layers read it.

    def __post_init__(self) -> None:
        check_slope_range(self.lower, self.upper)

    def evaluate(self, x: Array, key: Array | None, deterministic: bool | None) -> Array:
        if deterministic is None:
            deterministic = key is None if self.deterministic is None else self.deterministic
        return rrelu(x, key, lower=self.lower, upper=self.upper, deterministic=deterministic)
