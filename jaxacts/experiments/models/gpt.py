"""A decoder-only transformer with pre-normalization and rotary position embeddings."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from jaxacts.experiments.models.layers import Network

_BASE_WIDTH = 128
_HEAD_WIDTH = 32
_MLP_RATIO = 4


class GPT(Network):
    """Maps tokens of shape (batch, positions) to the logits of each next token.

    It ignores ``gain``, so all activations get the same initial weights.

    Attributes:
        depth: The number of blocks.
        gated: Whether the activation gates a second projection, as in SwiGLU. The hidden layer is
            then two thirds as wide, for the same parameter count.
    """

    depth: int = 4
    gated: bool = False

    @nn.compact
    def __call__(self, tokens: jax.Array, train: bool = False) -> jax.Array:
        features = 4 * max(1, round(_BASE_WIDTH * self.width / 4))
        initializer = nn.initializers.normal(1.0)
        embed = nn.Embed(self.num_classes, features, self.dtype, embedding_init=initializer)
        x = embed(tokens)
        for index in range(self.depth):
            x += self._attend(x, f"block{index}")
            x += self.apply_with_remat(GPT._apply_mlp, x, name=f"block{index}", train=train)
        logits = self._project(self._normalize(x, "final_norm"), self.num_classes, "head", 0.1)
        return logits.astype(jnp.float32)

    @nn.nowrap
    def _attend(self, x: jax.Array, name: str) -> jax.Array:
        batch_size, length, features = x.shape
        counts = range(1, max(1, features // _HEAD_WIDTH) + 1)
        head_count = max(count for count in counts if features % (2 * count) == 0)
        x = self._project(self._normalize(x, f"{name}_norm1"), 3 * features, f"{name}_qkv")
        query, key, value = x.reshape(batch_size, length, 3, head_count, -1).transpose(
            2, 0, 3, 1, 4
        )
        scores = jnp.einsum("bhqd,bhkd->bhqk", _rotate(query), _rotate(key))
        scores = scores.astype(jnp.float32) * query.shape[-1] ** -0.5
        weights = jax.nn.softmax(jnp.where(np.tri(length, dtype=bool), scores, -1e30))
        x = jnp.einsum("bhqk,bhkd->bqhd", weights.astype(x.dtype), value)
        x = x.reshape(batch_size, length, features)
        return self._project(x, features, f"{name}_attention_out", 1 / (2 * self.depth))

    @nn.nowrap
    def _apply_mlp(self, x: jax.Array, name: str, train: bool) -> jax.Array:
        features = x.shape[-1]
        hidden_count = round(_MLP_RATIO * features * (2 / 3 if self.gated else 1))
        x = self._normalize(x, f"{name}_norm2")
        hidden = self.apply_activation(
            f"{name}_act", self._project(x, hidden_count, f"{name}_mlp_in"), train
        )
        if self.gated:
            hidden *= self._project(x, hidden_count, f"{name}_mlp_value")
        return self._project(hidden, features, f"{name}_mlp_out", 1 / (2 * self.depth))

    @nn.nowrap
    def _normalize(self, x: jax.Array, name: str) -> jax.Array:
        return nn.RMSNorm(dtype=self.dtype, name=name)(x)

    @nn.nowrap
    def _project(self, x: jax.Array, features: int, name: str, variance: float = 1.0) -> jax.Array:
        initializer = nn.initializers.variance_scaling(variance, "fan_in", "normal")
        dense = nn.Dense(features, False, self.dtype, kernel_init=initializer, name=name)
        # On a CPU, XLA's kernel gradient is faster for a matrix than for a batch of matrices.
        return dense(x.reshape(-1, x.shape[-1])).reshape(*x.shape[:-1], features)


def _rotate(x: jax.Array) -> jax.Array:
    """Rotates pairs of features of ``x``, shaped (..., positions, features), by their position."""
    length, half = x.shape[-2], x.shape[-1] // 2
    angles = np.outer(np.arange(length), 10_000 ** (-np.arange(half) / half))
    cos, sin = (jnp.asarray(function(angles), x.dtype) for function in (np.cos, np.sin))
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)
