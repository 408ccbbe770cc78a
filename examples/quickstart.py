"""Applies the activation functions under jit, vmap and grad, and trains a model with MReLU."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import jaxacts
from jaxacts.linen import MReLU

x = jnp.array([-4.0, -2.0, 0.5, 2.0])
slopes = jnp.array([0.1, 0.25, 0.5, 1.0, 1.0, 0.5, 0.25, 0.1])

print("brelu:", jax.jit(jaxacts.brelu)(x))
print("mrelu:", jax.jit(jaxacts.mrelu)(x, slopes))
print("vmap over slopes:", jax.vmap(jaxacts.mrelu, (None, 0))(x, jnp.stack([slopes, -slopes])))
print("slope gradient:", jax.grad(lambda slopes: jaxacts.mrelu(x, slopes).sum())(slopes))


class Regressor(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = MReLU()(nn.Dense(32)(x))
        return nn.Dense(1)(x)


inputs = jnp.linspace(-3, 3, 128)[:, None]
model, optimizer = Regressor(), optax.adam(0.02)
variables = model.init(jax.random.key(0), inputs)
optimizer_state = optimizer.init(variables)


@jax.jit
def train_step(variables, optimizer_state):
    def compute_loss(variables):
        return optax.squared_error(model.apply(variables, inputs), jnp.sin(inputs)).mean()

    loss, gradients = jax.value_and_grad(compute_loss)(variables)
    updates, optimizer_state = optimizer.update(gradients, optimizer_state)
    return optax.apply_updates(variables, updates), optimizer_state, loss


for _ in range(300):
    variables, optimizer_state, loss = train_step(variables, optimizer_state)
print(f"loss: {loss:.4f}")
print("learned slopes:", variables["params"]["MReLU_0"]["activation_slopes"].round(2))
