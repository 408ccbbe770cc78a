import jax
import jax.numpy as jnp
import numpy as np

import jaxacts


def test_values_and_derivatives():
    x = jnp.array([-np.inf, -1, 0, 1, 2, 3, np.inf])
    assert jaxacts.bounded_relu(x, 2).tolist() == [0, 0, 0, 1, 2, 2, 2]
    derivatives = jax.grad(lambda x: jaxacts.bounded_relu(x, 2).sum())(x)
    assert derivatives.tolist() == [0, 0, 0, 1, 0, 0, 0]
