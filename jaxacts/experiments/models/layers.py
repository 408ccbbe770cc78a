"""The base class, convolution and pooling of the built-in networks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike


class Network(nn.Module):
    """The configuration of every built-in network. Call it as ``model(images, train=...)``.

    Attributes:
        activation: Returns a new activation layer on each call, so that each call site has its
            own parameters.
        gain: Scales the initial weights of each layer that follows an activation.
        num_classes: The number of logits.
        width: Multiplies every hidden layer's channel count.
        dtype: The compute dtype. Parameters and logits are always float32.
        use_remat: Whether the backward pass computes each activation's output again. An
            activation with parameters must keep its input, so this saves storing both.
    """

    activation: Callable[..., nn.Module]
    gain: float
    num_classes: int = 10
    width: float = 1.0
    dtype: DTypeLike = jnp.float32
    use_remat: bool = False

    @nn.nowrap
    def apply_with_remat(self, layers: Callable[..., Any], x: jax.Array, **options: Any) -> Any:
        """Runs ``layers(self, x, **options)``: an activation and the convolutions that read it."""
        run = functools.partial(layers, **options)
        return (nn.remat(lambda network, x: run(network, x)) if self.use_remat else run)(self, x)

    @nn.nowrap
    def create_conv(
        self,
        name: str,
        channels: int,
        size: int,
        *,
        stride: int = 1,
        use_bias: bool = False,
        is_first_layer: bool = False,
    ) -> nn.Module:
        """Returns a convolution with PyTorch's padding and variance-preserving weights."""
        gain = 1.0 if is_first_layer else self.gain
        return nn.Conv(
            max(1, round(channels * self.width)),
            (size, size),
            strides=stride,
            padding=size // 2,
            use_bias=use_bias,
            dtype=self.dtype,
            kernel_init=scaled_normal(gain),
            conv_general_dilated=_convolve,
            name=name,
        )

    @nn.nowrap
    def create_norm(self, name: str, train: bool) -> nn.Module:
        """Returns batch normalization with PyTorch's momentum and epsilon."""
        return nn.BatchNorm(not train, momentum=0.9, epsilon=1e-5, dtype=self.dtype, name=name)

    @nn.nowrap
    def apply_activation(self, name: str, x: jax.Array, train: bool) -> jax.Array:
        return self.activation(name=name)(x, deterministic=not train)

    @nn.nowrap
    def compute_logits(self, x: jax.Array) -> jax.Array:
        """Global average pooling, then a linear map to the logits."""
        head = nn.Dense(self.num_classes, kernel_init=scaled_normal(self.gain), name="classifier")
        return head(jnp.mean(x, axis=(1, 2), dtype=jnp.float32))


def scaled_normal(gain: float) -> nn.initializers.Initializer:
    return nn.initializers.variance_scaling(gain**2, "fan_in", "normal")


def _convolve(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], *args: Any, **kwargs: Any
) -> jax.Array:
    """``lax.conv_general_dilated``, as a matrix product where that is several times as fast.

    On a CPU, XLA is slow at a 1×1 kernel's gradient, and at images smaller than the kernel.
    """
    size, stride = len(kernel), strides[0]
    if size == 1:
        x = x[:, ::stride, ::stride]
        return (x.reshape(-1, x.shape[-1]) @ kernel[0, 0]).reshape(*x.shape[:-1], -1)
    if max(x.shape[1:3]) < size:
        rows, columns = (
            _compute_tap_mask(length, size, stride).astype(x.dtype) for length in x.shape[1:3]
        )
        matrix = jnp.einsum("hiy,wjx,ijco->hwcyxo", rows, columns, kernel)
        return jnp.tensordot(x, matrix, axes=3)
    return lax.conv_general_dilated(x, kernel, strides, *args, **kwargs)


def _compute_tap_mask(length: int, size: int, stride: int) -> np.ndarray:
    """Returns whether each (input pixel, kernel tap, output pixel) is connected, along one axis."""
    pixel, tap, center = np.ogrid[:length, :size, :length:stride]
    return pixel == center + tap - size // 2


def max_pool(x: jax.Array, *, pad_before: int = 0) -> jax.Array:
    """3×3 max pooling with stride 2, which halves the height and width, rounding up.

    Windows start ``pad_before`` pixels outside the image: 0 is Caffe's rule and 1 is PyTorch's.
    """
    return _pool(x, _select_maximum, -np.inf, pad_before)


def average_pool(x: jax.Array) -> jax.Array:
    """3×3 average pooling with stride 2, over the pixels of each window that are in the image."""
    pixel_counts = _pool(jnp.ones((1, *x.shape[1:3], 1), x.dtype), jnp.add, 0, 0)
    return _pool(x, jnp.add, 0, 0) / pixel_counts


def _select_maximum(a: jax.Array, b: jax.Array) -> jax.Array:
    # Unlike jnp.maximum, this gives a tie's whole gradient to the first, as pooling layers do.
    return jnp.where((a < b) | jnp.isnan(b), b, a)


def _pool(
    x: jax.Array, combine: Callable[..., jax.Array], fill: float, pad_before: int
) -> jax.Array:
    # Slices fuse with their neighbors. The gradient of lax.reduce_window does not, and took
    # almost a third of NIN's step on a CPU.
    for axis in (2, 1):
        span = (x.shape[axis] - 1) // 2 * 2 + 1
        padding = [(0, 0, 0)] * x.ndim
        padding[axis] = (pad_before, span + 2 - pad_before - x.shape[axis], 0)
        padded = lax.pad(x, jnp.array(fill, x.dtype), padding)
        taps = [lax.slice_in_dim(padded, tap, tap + span, 2, axis) for tap in range(3)]
        x = functools.reduce(combine, taps)
    return x
