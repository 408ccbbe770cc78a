"""The learnable activations against their definitions, with gradients by finite differences."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxacts
from tests import reference
from tests.reference import assert_close, finite_differences, normal

# A function, its definition, and parameters for one channel.
CASES = {
    "prelu": (jaxacts.prelu, lambda x, a: np.where(x >= 0, x, a * x), [0.3]),
    "continuous_mrelu": (
        jaxacts.continuous_mrelu,
        lambda x, k, b: reference.continuous_piecewise(x, k, b, 0),
        [[0.5, -1, 2, 0.1, 3], [-2, -0.7, 0.4, 1.5]],
    ),
    "grelu": (
        jaxacts.grelu,
        lambda x, k, b: reference.continuous_piecewise(x, [*k[:2], 1, *k[2:]], b, b[1]),
        [[0.5, -1, 2, 0.1], [-2, 0.3, 0.9, 1.5]],
    ),
    "srelu": (
        jaxacts.srelu,
        lambda x, k, t: np.select(
            [x < t[0], x > t[1]], [t[0] + k[0] * (x - t[0]), t[1] + k[1] * (x - t[1])], x
        ),
        [[0.2, 1.7], [-0.6, 1.1]],
    ),
    "apl": (jaxacts.apl, reference.apl, [[0.5, -1, 0.3, 2], [1.2, -2, 0, 1.2]]),
    "pwlu": (jaxacts.pwlu, reference.pwlu, [[1, -1, 0.5, 2, 0], [0.3, -2], [-1.5, 2.5]]),
    "rational": (
        jaxacts.rational,
        reference.rational,
        [[0.1, 0.6, -2, 3, 1.5, 0.25], [1.1, -4, 0.9, 0.35]],
    ),
    "star_relu": (jaxacts.star_relu, lambda x, s, b: s * np.maximum(x, 0) ** 2 + b, [0.9, -0.4]),
    "xielu": (
        jaxacts.xielu,
        lambda x, p, n: (
            x / 2 + np.where(x > 0, p * x**2, n * (np.exp(np.minimum(x, -1e-6)) - 1 - x))
        ),
        [0.7, 1.2],
    ),
    "acon": (
        jaxacts.acon,
        lambda x, p, q, beta: (p - q) * x / (1 + np.exp(beta * (q - p) * x)) + q * x,
        [1.2, -0.3, 0.8],
    ),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("per_channel", ["none", "first", "all"])
def test_values_and_every_gradient(name, per_channel):
    function, definition, tables = CASES[name]
    per_channel_flags = [
        per_channel == "all" or (per_channel, i) == ("first", 0) for i in range(len(tables))
    ]
    tables = [
        np.multiply.outer([1, 1.3], table) if is_per_channel else np.array(table, float)
        for table, is_per_channel in zip(tables, per_channel_flags, strict=True)
    ]
    args = [normal((2, 25), scale=2, dtype=float), *tables]
    weights = normal((2, 25), 1, dtype=float)

    def evaluate_definition(x, *tables):
        rows = [
            [
                t[c] if is_per_channel else t
                for t, is_per_channel in zip(tables, per_channel_flags, strict=True)
            ]
            for c in (0, 1)
        ]
        return np.stack([definition(x[c], *rows[c]) for c in (0, 1)])

    @jax.jit
    def compute_value_and_gradients(*args):
        y, pullback = jax.vjp(lambda *a: function(*a, axis=0), *args)
        return y, pullback(weights)

    with jax.enable_x64():
        y, gradients = compute_value_and_gradients(*args)
    assert_close(y, evaluate_definition(*args), 1e-12)
    for i, gradient in enumerate(gradients):

        def compute_loss(value, i=i):
            return (evaluate_definition(*args[:i], value, *args[i + 1 :]) * weights).sum()

        assert_close(gradient, finite_differences(compute_loss, args[i]), 1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: jaxacts.rrelu(x), "requires a random key"),
        (lambda x: jaxacts.rrelu(x, lower=1, upper=0), "lower=1 and upper=0"),
        (lambda x: jaxacts.bounded_relu(x, 0), "must be positive"),
        (lambda x: jaxacts.prelu(x, np.ones((3, 1))), r"scalar or have shape \(channels,\)"),
        (lambda x: jaxacts.grelu(x, [1, 1], [1, 0]), "endpoints must be in increasing order"),
        (lambda x: jaxacts.grelu(x, [1, 1], [0, 1], left=2), "each side"),
        (lambda x: jaxacts.srelu(x, [1, 1, 1], [0, 1, 2]), r"shape \(2,\)"),
        (lambda x: jaxacts.apl(x, np.ones((3, 2)), np.ones((4, 2))), "equal channel counts"),
        (lambda x: jaxacts.pwlu(x, [1], [0, 1], [0, 1]), "at least 2 entries"),
        (lambda x: jaxacts.pwlu(x, [0, 1], [0, 1], [1, 0]), "bounds must be in increasing"),
        (lambda x: jaxacts.rational(x, [], [1]), "at least one coefficient"),
        (lambda x: jaxacts.rational(x, np.ones((2, 1)), [1], grouped=True), "groups=2 must divide"),
        (lambda x: jaxacts.acon(x, 1, np.ones(2), 1), "p2 has 2 channels"),
    ],
)
def test_invalid_arguments_are_rejected(call, message):
    with pytest.raises(ValueError, match=message):
        call(jnp.ones(3))
