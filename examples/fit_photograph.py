"""Fits a photograph from pixel coordinates with a ReLU MLP, and with its activations replaced.

Each network takes the learning rate that is best on the validation pixels. It needs the `train`
extra, and writes photograph.png.
"""

from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import tyro
from sklearn import datasets

from jaxacts import rewrite

LEARNING_RATES = (0.003, 0.01, 0.03)
BATCH_SIZE = 512


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            x = nn.relu(nn.Dense(64)(x))
        return nn.Dense(3)(x)


def fit_pixels(apply_fn, initial_params, x, y, steps, seed):
    """Returns the predicted colors of all pixels, and the squared error on the test pixels."""
    split_key, batch_key = jax.random.split(jax.random.key(seed))
    order = jax.random.permutation(split_key, len(x))
    test, validation, training = jnp.split(order, [len(x) // 10, len(x) // 5])
    batches = jax.random.choice(batch_key, training, (steps, BATCH_SIZE))

    def compute_loss(params, indices):
        return optax.squared_error(apply_fn(params, x[indices]), y[indices]).mean()

    @jax.jit
    def train(learning_rate):
        optimizer = optax.adam(optax.cosine_decay_schedule(learning_rate, steps))

        def take_step(carry, indices):
            params, state = carry
            updates, state = optimizer.update(jax.grad(compute_loss)(params, indices), state)
            return (optax.apply_updates(params, updates), state), None

        carry = initial_params, optimizer.init(initial_params)
        return jax.lax.scan(take_step, carry, batches)[0][0]

    params = min(map(train, LEARNING_RATES), key=lambda params: compute_loss(params, validation))
    return apply_fn(params, x), float(compute_loss(params, test))


def main(
    name: str = "china.jpg", steps: int = 3000, seed: int = 0, out: Path = Path("photograph.png")
):
    """Fits one of scikit-learn's photographs, china.jpg or flower.jpg, at a quarter of its size."""
    image = datasets.load_sample_image(name)[:424].reshape(106, 4, 160, 4, 3).mean((1, 3)) / 255
    axes = [np.linspace(-1, 1, size) for size in image.shape[:2]]
    x = jnp.stack(jnp.meshgrid(*axes, indexing="ij"), -1).reshape(-1, 2)
    y = jnp.float32(image).reshape(-1, 3)

    model = MLP()
    variables = model.init(jax.random.key(seed), x[:1])
    new_fn, activations = rewrite.replace_activations(model.apply, variables, x[:BATCH_SIZE])
    results = {
        "original": fit_pixels(model.apply, variables, x, y, steps, seed),
        "replaced": fit_pixels(
            lambda p, x: new_fn(*p, x), (activations, variables), x, y, steps, seed
        ),
    }

    figure, panels = plt.subplots(1, 3, figsize=(10, 2.6), layout="constrained")
    panels[0].imshow(image)
    panels[0].set_title("photograph")
    for ax, (label, (colors, error)) in zip(panels[1:], results.items(), strict=True):
        print(f"{label}: test error {error:.5f}")
        ax.imshow(np.clip(colors, 0, 1).reshape(image.shape))
        ax.set_title(f"{label}: test error {error:.4f}")
    for ax in panels:
        ax.set_axis_off()
    figure.savefig(out, dpi=100)
    print(f"ratio: {results['replaced'][1] / results['original'][1]:.2f}")


if __name__ == "__main__":
    tyro.cli(main)
