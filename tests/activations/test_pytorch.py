"""Values and gradients against PyTorch. Run with `make test-peer`."""

import jax
import numpy as np
import pytest

import jaxacts
from jaxacts import catalog
from tests.reference import FIGURE_4, PARTITION_2, assert_close, normal

pytestmark = pytest.mark.peer


def assert_matches_pytorch(jax_function, torch_function, *args):
    import torch

    g = normal(args[0].shape, 9)
    tensors = [torch.tensor(arg, requires_grad=True) for arg in args]
    expected = torch_function(torch, *tensors)
    expected.backward(torch.tensor(g))
    y, pullback = jax.vjp(jax_function, *args)
    assert_close(y, expected.detach().numpy())
    for gradient, tensor in zip(pullback(g), tensors, strict=True):
        assert_close(gradient, tensor.grad.numpy())


X = normal((4, 3, 50), scale=4)


@pytest.mark.parametrize(
    ("name", "torch_function"),
    [(name, name) for name in ("relu", "leaky_relu", "rrelu", "elu", "selu")]
    + [("swish", "silu"), ("bounded_relu", "relu6")],
)
def test_fixed_activations(name, torch_function):
    assert_matches_pytorch(
        catalog.function(name), lambda torch, x: getattr(torch.nn.functional, torch_function)(x), X
    )


def test_prelu():
    assert_matches_pytorch(
        lambda x, a: jaxacts.prelu(x, a, axis=1),
        lambda torch, x, a: torch.prelu(x, a),
        X,
        normal(3),
    )


def test_mrelu():
    def torch_function(torch, x, k):
        return k[torch.bucketize(x, torch.tensor(np.float32(PARTITION_2)), right=True)] * x

    assert_matches_pytorch(jaxacts.mrelu, torch_function, X, FIGURE_4)
