"""Network in Network (Lin, Chen and Yan, arXiv:1312.4400)."""

import flax.linen as nn
import jax

from jaxacts.experiments.models.layers import Network, average_pool, max_pool

# For each hidden convolution: the pooling before it, its channels and its kernel size.
_CONVOLUTIONS = (
    (None, 192, 5),
    (None, 160, 1),
    (None, 96, 1),
    (max_pool, 192, 5),
    (None, 192, 1),
    (None, 192, 1),
    (average_pool, 192, 3),
    (None, 192, 1),
)


class NIN(Network):
    """Nine convolutions, of which the first eight are followed by ``act1`` to ``act8``.

    The ninth gets no activation: a bipolar one would hold every odd class's logit at or below
    zero, and a bounded one would cap them all. Being linear, it commutes with the global average,
    and is computed after it.

    Attributes:
        dropout: The rate of dropout after each pooling layer.
        batch_norm: Whether to normalize before each activation. The MReLU paper does not.
    """

    dropout: float = 0.5
    batch_norm: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        for depth in range(1, len(_CONVOLUTIONS) + 1):
            x = self.apply_with_remat(NIN._activate_and_convolve, x, depth=depth, train=train)
            if self.batch_norm:
                x = self.create_norm(f"bn{depth}", train)(x)
        return self.compute_logits(self.apply_activation(f"act{depth}", x, train))

    @nn.nowrap
    def _activate_and_convolve(self, x: jax.Array, depth: int, train: bool) -> jax.Array:
        pool, channels, size = _CONVOLUTIONS[depth - 1]
        if depth > 1:
            x = self.apply_activation(f"act{depth - 1}", x, train)
        if pool:
            x = nn.Dropout(self.dropout, deterministic=not train)(pool(x))
        bias = not self.batch_norm
        return self.create_conv(
            f"conv{depth}", channels, size, use_bias=bias, is_first_layer=depth == 1
        )(x)
