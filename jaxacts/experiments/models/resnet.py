"""ResNet18 (He, Zhang, Ren and Sun, arXiv:1512.03385)."""

import flax.linen as nn
import jax

from jaxacts.experiments.models.layers import Network, max_pool


class ResNet18(Network):
    """A stem and eight residual blocks, with 17 activations.

    Layers are named after their position, such as ``act1`` in the stem and ``layer2_0_act1`` in the
    first block of the second stage, as in timm's ``layer2.0.act1``.

    Attributes:
        imagenet_stem: Whether to begin with a 7×7 convolution of stride 2 and max pooling, for
            large images, instead of one 3×3 convolution.
    """

    imagenet_stem: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, train: bool = False) -> jax.Array:
        size, stride = (7, 2) if self.imagenet_stem else (3, 1)
        x = self.create_norm("bn1", train)(
            self.create_conv("conv1", 64, size, stride=stride, is_first_layer=True)(x)
        )
        input_activation = "act1"  # Each block begins with the activation that ends the one before.
        for stage, channels in enumerate((64, 128, 256, 512), start=1):
            for index in (0, 1):
                name, stride = f"layer{stage}_{index}", 2 if stage > 1 and index == 0 else 1
                x = self._apply_block(name, x, input_activation, channels, stride, train)
                input_activation = f"{name}_act2"
        return self.compute_logits(self.apply_activation(input_activation, x, train))

    @nn.nowrap
    def _apply_block(
        self,
        name: str,
        x: jax.Array,
        input_activation: str,
        channels: int,
        stride: int,
        train: bool,
    ) -> jax.Array:
        def apply_first_half(network: ResNet18, x: jax.Array) -> tuple[jax.Array, jax.Array]:
            x = network.apply_activation(input_activation, x, train)
            if network.imagenet_stem and input_activation == "act1":
                x = max_pool(x, pad_before=1)
            y = network.create_conv(f"{name}_conv1", channels, 3, stride=stride)(x)
            if stride > 1:
                x = network.create_conv(f"{name}_downsample_conv", channels, 1, stride=stride)(x)
            return x, y

        def apply_second_half(network: ResNet18, y: jax.Array) -> jax.Array:
            y = network.apply_activation(f"{name}_act1", y, train)
            return network.create_conv(f"{name}_conv2", channels, 3)(y)

        x, y = self.apply_with_remat(apply_first_half, x)
        y = self.apply_with_remat(apply_second_half, self.create_norm(f"{name}_bn1", train)(y))
        if stride > 1:
            x = self.create_norm(f"{name}_downsample_bn", train)(x)
        return x + self.create_norm(f"{name}_bn2", train)(y)
