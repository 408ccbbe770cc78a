"""Converts a pretrained ResNet18 to MReLU, and fine-tunes a new head with and without the slopes.

Downloads timm/resnet18.a1_in1k from Hugging Face. Besides the train extra it needs
`pip install huggingface_hub safetensors`; with PyTorch installed it also checks the logits.
"""

from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from flax import traverse_util
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from jaxacts import catalog, convert, optim
from jaxacts.experiments import data as datasets
from jaxacts.experiments.models import ResNet18

IMAGENET_MEAN, IMAGENET_STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
BATCH_SIZE = 50
NORM_NAMES = {
    "weight": ("params", "scale"),
    "bias": ("params", "bias"),
    "running_mean": ("batch_stats", "mean"),
    "running_var": ("batch_stats", "var"),
}


def build_resnet18(activation, num_classes, **options):
    return ResNet18(
        catalog.linen_factory(activation, **options), 1.0, num_classes, imagenet_stem=True
    )


def convert_to_linen(weights):
    """Converts a PyTorch state dict to the variable names and kernel layouts of `ResNet18`."""
    flat_variables = {}
    for key, value in weights.items():
        layer, param_name = key.rsplit(".", 1)
        layer = layer.replace("downsample.0", "downsample_conv").replace(
            "downsample.1", "downsample_bn"
        )
        layer = {"fc": "classifier"}.get(layer, layer.replace(".", "_"))
        if value.ndim > 1:
            flat_variables["params", layer, "kernel"] = value.transpose(*range(2, value.ndim), 1, 0)
        elif param_name in NORM_NAMES:
            collection, name = NORM_NAMES[param_name]
            flat_variables[collection, layer, name] = value
    return traverse_util.unflatten_dict(flat_variables)


def compute_pytorch_logits(weights, x):
    import torch
    from torch.nn import functional

    tensors = {key: torch.tensor(value) for key, value in weights.items()}

    def apply_conv_norm(x, conv, norm, stride=1):
        kernel = tensors[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        names = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(tensors[f"{norm}.{name}"] for name in names))

    x = torch.tensor(np.asarray(x)).permute(0, 3, 1, 2)
    x = functional.max_pool2d(apply_conv_norm(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in (1, 2, 3, 4) for index in (0, 1)):
        stride = 2 if f"{block}.downsample.0.weight" in tensors else 1
        y = apply_conv_norm(x, f"{block}.conv1", f"{block}.bn1", stride).relu()
        y = apply_conv_norm(y, f"{block}.conv2", f"{block}.bn2")
        if stride == 2:
            x = apply_conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (x + y).relu()
    return functional.linear(x.mean((2, 3)), tensors["fc.weight"], tensors["fc.bias"]).numpy()


def preprocess_images(images, size):
    x = jax.image.resize(images / np.float32(255), (len(images), size, size, 3), "bilinear")
    return (x - IMAGENET_MEAN) / IMAGENET_STD


def train_head(model, variables, dataset, size, epochs):
    """Trains a new head and any slopes. Returns test accuracy and trainable parameter count."""
    frozen = traverse_util.flatten_dict(variables)
    is_activation_param = optim.activation_mask(frozen)
    trainable = {key: value for key, value in frozen.items() if is_activation_param[key]}
    trainable["params", "classifier", "kernel"] = jnp.zeros((512, dataset.num_classes))
    trainable["params", "classifier", "bias"] = jnp.zeros(dataset.num_classes)
    steps_per_epoch = len(dataset.train) // BATCH_SIZE
    optimizer = optax.adam(optax.cosine_decay_schedule(1e-2, epochs * steps_per_epoch))
    if any(optim.activation_mask(trainable).values()):
        optimizer = optim.scale(optimizer, 0.1)

    @jax.jit
    def compute_logits(trainable, frozen, images):
        variables = traverse_util.unflatten_dict(frozen | trainable)
        return model.apply(variables, preprocess_images(images, size))

    @jax.jit
    def train_step(trainable, optimizer_state, frozen, images, labels):
        def compute_loss(trainable):
            logits = compute_logits(trainable, frozen, images)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        gradients = jax.grad(compute_loss)(trainable)
        updates, optimizer_state = optimizer.update(gradients, optimizer_state)
        return optax.apply_updates(trainable, updates), optimizer_state

    optimizer_state, frozen = optimizer.init(trainable), jax.device_put(frozen)
    rng = np.random.default_rng(0)
    for _ in range(epochs):
        permutation = rng.permutation(len(dataset.train))[: steps_per_epoch * BATCH_SIZE]
        for indices in permutation.reshape(steps_per_epoch, -1):
            batch = dataset.train.images[indices], dataset.train.labels[indices]
            trainable, optimizer_state = train_step(trainable, optimizer_state, frozen, *batch)
    batches = np.split(dataset.test.images, range(BATCH_SIZE, len(dataset.test), BATCH_SIZE))
    predictions = np.concatenate(
        [compute_logits(trainable, frozen, images).argmax(-1) for images in batches]
    )
    return np.mean(predictions == dataset.test.labels), optax.tree.size(trainable)


def main(
    data: str = "cifar10",
    train_size: int = 2000,
    test_size: int = 2000,
    size: int = 64,
    epochs: int = 4,
):
    # The default matmul precision on a GPU is too low for the comparison of logits.
    jax.config.update("jax_default_matmul_precision", "highest")
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    dataset = datasets.load(data).subset(train_size, test_size)
    x = preprocess_images(dataset.test.images[:8], 224)

    relu_variables = convert_to_linen(weights)
    # Not jitted: XLA would fuse the two networks differently, which changes their rounding errors.
    logits = build_resnet18("relu", 1000).apply(relu_variables, x)
    if find_spec("torch"):
        expected = compute_pytorch_logits(weights, x)
        np.testing.assert_allclose(logits, expected, rtol=0, atol=1e-3)
        print(f"Max absolute difference from PyTorch: {np.abs(logits - expected).max():.1e}")

    mrelu = build_resnet18("mrelu", 1000, per_channel=True)
    mrelu_variables, report = convert.carry_over(relu_variables, mrelu, x, like=jax.nn.relu)
    max_change = np.abs(mrelu.apply(mrelu_variables, x) - logits).max()
    print(f"Replaced {len(report)} ReLUs with MReLU.")
    print(f"Max absolute change in the logits: {max_change:.1e}")

    for label, model, variables in (
        ("head alone", build_resnet18("relu", dataset.num_classes), relu_variables),
        ("head and slopes", mrelu.clone(num_classes=dataset.num_classes), mrelu_variables),
    ):
        accuracy, param_count = train_head(model, variables, dataset, size, epochs)
        print(f"{label:16} {accuracy:.1%} test accuracy, {param_count:,} parameters trained")


if __name__ == "__main__":
    tyro.cli(main)
