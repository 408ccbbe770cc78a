import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, traverse_util

import jaxacts
import jaxacts.nnx
from jaxacts import linen, optim

X = jnp.ones((2, 4))
SLOPES, KERNEL, BIAS, CUSTOM = (
    "odd/activation_slopes",
    "activation_0/kernel",
    "activation_0/bias",
    "activation_gate",
)


class Model(nn.Module):
    @nn.compact
    def __call__(self, x):
        ones = nn.with_partitioning(nn.initializers.ones, ("model", None))
        x = nn.Dense(4, kernel_init=ones, bias_init=nn.initializers.ones, name="activation_0")(x)
        x = linen.MReLU(per_channel=True, slope_init=ones, name="odd")(x)
        return x * self.param(CUSTOM, nn.initializers.ones, (1, 4))


def compute_updates(optimizer):
    """Each parameter's update, where all parameters and gradients are 1."""
    params = Model().init(jax.random.key(0), X)["params"]
    updates, _ = jax.jit(optimizer.update)(params, optimizer.init(params), params)
    flat = traverse_util.flatten_dict(nn.unbox(updates), sep="/")
    return [float(flat[name].mean()) for name in (SLOPES, KERNEL, BIAS, CUSTOM)]


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (optax.add_decayed_weights(1.0, optim.decay_mask), [1, 2, 1, 2]),
        (optim.scale(optax.sgd(1.0), 8), [-8, -1, -1, -1]),
        (optim.freeze(optax.sgd(1.0)), [0, -1, -1, -1]),
        (optim.train_only(optax.sgd(1.0)), [-1, 0, 0, 0]),
        (optim.partition(activations=optax.sgd(2.0), others=optax.sgd(3.0)), [-2, -3, -3, -3]),
    ],
)
def test_transformations_select_only_activation_parameters(optimizer, expected):
    assert compute_updates(optimizer) == expected


def test_calibrated_breakpoints_are_frozen():
    params = linen.MReLU(calibrated=True).init(jax.random.key(0), X)["params"]
    optimizer = optim.train_only(optax.add_decayed_weights(0.5))
    updates, _ = optimizer.update(params, optimizer.init(params), params)
    assert updates["activation_calibrated_slopes"].all()
    assert not updates["activation_breakpoints"].any()
    assert not updates["activation_breakpoints_divisor"].any()


def test_activation_mask_supports_flattened_keys():
    flat = {("a", "activation_slopes"): 0}, {"a/activation_slopes": 0, "activation_slopes/b": 0}
    assert jax.tree.leaves(optim.activation_mask(flat)) == [True, True, False]


def test_tree_without_activations_is_rejected():
    with pytest.raises(ValueError, match="no learnable activation"):
        optim.train_only(optax.sgd(1.0)).init({"kernel": X})


@pytest.mark.parametrize(
    ("optimizer", "expected_changes"),
    [
        (optim.train_only(optax.sgd(0.1, momentum=0.9)), [False, True]),
        (optim.freeze(optax.sgd(0.1, momentum=0.9)), [True, False]),
        (optax.add_decayed_weights(1.0, optim.decay_mask), None),
    ],
)
def test_transformations_work_in_nnx_optimizer(optimizer, expected_changes):
    model = nnx.Sequential(nnx.Linear(4, 4, rngs=nnx.Rngs(0)), jaxacts.nnx.MReLU(num_channels=4))
    params = model.layers[0].kernel, model.layers[1].activation_slopes
    before = [np.array(p[...]) for p in params]

    @nnx.jit
    def step(model, optimizer):
        weight = 1.0 if expected_changes else 0.0  # 0 isolates the weight decay.
        optimizer.update(model, nnx.grad(lambda m: weight * m(X).sum())(model))

    step(model, nnx.Optimizer(model, optimizer, wrt=nnx.Param))
    changed = [not np.array_equal(p[...], old) for p, old in zip(params, before, strict=True)]
    assert changed == (expected_changes or [True, False])
