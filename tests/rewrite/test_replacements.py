"""What `activation=` accepts, and the default replacement."""

import dataclasses
import shutil
from functools import partial

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxacts
from jaxacts import calibration, linen, rewrite
from tests.fixtures.release_0_2 import cases
from tests.reference import assert_close, normal
from tests.rewrite.test_stored_activations import STORED, choose_released_default

W, X = normal((4, 4), scale=0.5), normal((6, 4), 1)
replace_activations = partial(rewrite.replace_activations, quiet=True)


def apply_mlp(x, activation=jax.nn.relu):
    return activation(x @ W) @ W


def apply_channels_first(x, activation=jax.nn.relu):
    def convolve(x):
        return jax.lax.conv(x, W[..., None], (1,), "SAME")

    return convolve(activation(convolve(x[None])))[0]


def apply_stack(x, activation=jax.nn.relu):
    return jax.lax.scan(lambda h, w: (activation(h @ w), None), x, np.stack([W, -W]))[0]


def perturb(tree):
    return jax.tree.map(lambda p: p + normal(p.shape, 2, scale=0.3), tree)


@pytest.mark.parametrize("original", [jax.nn.relu, jax.nn.leaky_relu, jax.nn.gelu, jnp.tanh])
def test_default_keeps_the_outputs_and_adds_no_kink(original):
    new_fn, activations = replace_activations(partial(apply_mlp, activation=original), X, where="*")
    assert_close(new_fn(activations, X), apply_mlp(X, original), 1e-6)
    (activation,) = perturb(activations).values()
    x = np.linspace(0.01, 3, 3001, dtype=np.float32)
    slopes, curvatures = jax.jit(jax.vmap(jax.value_and_grad(jax.grad(activation))))(x)
    np.testing.assert_allclose(np.trapezoid(curvatures, x), slopes[-1] - slopes[0], atol=0.01)


@pytest.mark.parametrize(
    ("choice", "expected"),
    [
        (jax.nn.mish, jax.nn.mish),
        (lambda x: x, lambda x: x),
        (partial(jax.nn.elu, alpha=2.0), partial(jax.nn.elu, alpha=2.0)),
        ({"*": jnp.sin}, jnp.sin),
        (lambda site: jnp.sin, jnp.sin),
        (lambda site: "sin:input_scale=2", lambda x: jnp.sin(2 * x)),
        ("original:input_scale=3:learn_scale=true", lambda x: jax.nn.relu(3 * x)),
        ("bipolar_original", jaxacts.brelu),
    ],
)
def test_function_or_scaled_original_is_the_replacement(choice, expected):
    new_fn, activations = replace_activations(apply_mlp, X, activation=choice)
    assert_close(jax.jit(new_fn)(activations, X), apply_mlp(X, expected))


@pytest.mark.parametrize(
    ("text", "num_channels", "per_channel"),
    [
        ("spline:base=tanh:calibrated=true", None, False),
        ("mrelu:learn_scale=true", None, True),
        ("bipolar_pwlu", 4, False),
        ("brelu", None, False),
    ],
)
def test_trained_pytree_is_copied_to_each_site_on_its_channel_axis(text, num_channels, per_channel):
    trained = perturb(jaxacts.create_activation(text, num_channels=num_channels))
    options = {"activation": trained, "per_channel": per_channel}
    new_fn, activations = replace_activations(apply_channels_first, X.T, **options)
    y, _ = jax.jvp(partial(new_fn, activations), (X.T,), (X.T,))
    assert_close(y, apply_channels_first(X.T, lambda x: trained(x.mT).mT))
    (activation,) = activations.values()
    assert activation.num_channels == (4 if per_channel else num_channels)
    new_fn, activations = replace_activations(apply_stack, X, **options)
    assert_close(new_fn(activations, X), apply_stack(X, trained))


def test_trained_pytree_needs_an_axis_where_the_site_is_ambiguous():
    def apply_columns(x, activation=jax.nn.relu):
        return W @ activation(W @ x)

    trained = jaxacts.create_activation("brelu")
    with pytest.raises(ValueError, match="with_axis"):
        replace_activations(apply_columns, W, activation=trained)
    new_fn, activations = replace_activations(apply_columns, W, activation=trained.with_axis(0))
    assert_close(new_fn(activations, W), apply_columns(W, partial(jaxacts.brelu, axis=0)))


def test_trained_activations_are_reused_by_site_name():
    new_fn, activations = replace_activations(apply_stack, X)
    trained = perturb(activations)
    chex.assert_trees_all_equal(replace_activations(apply_stack, X, activation=trained)[1], trained)
    with pytest.raises(ValueError, match=r"stack of shape \(2,\)"):
        replace_activations(apply_mlp, X, activation=next(iter(trained.values())))
    assert abs(new_fn(trained, X) - apply_stack(X)).max() > 0.01


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (linen.MReLU(), "got MReLU"),
        (jax.tree_util.Partial(jnp.multiply, np.ones(4)), "got Partial"),
        (3, "got int"),
        (lambda site: 3, "got int"),
        (lambda site: site.nam, "no attribute 'nam'"),
        (jnp.sum, "array of the same shape"),
        ({"*": jax.nn.glu}, r"must keep the shape \(6, 4\)"),
        (jaxacts.create_activation("mrelu", num_channels=5), "5 channels"),
    ],
)
def test_invalid_replacement_is_rejected(choice, message):
    with pytest.raises((TypeError, ValueError, AttributeError), match=message):
        replace_activations(apply_mlp, X, activation=choice)


def test_rewritten_function_is_calibrated():
    text = "spline:base=original:calibrated=true"
    new_fn, activations = replace_activations(apply_mlp, X, activation=text)
    calibrated = calibration.calibrate(new_fn, [10 * X], variables=activations)
    (bounds,) = next(iter(calibrated.values())).state.values()
    assert_close(np.ptp(bounds), 10 * (10 * X @ W).std(), 0.01)
    assert_close(new_fn(calibrated, X), apply_mlp(X))


def restore_with_orbax(template, directory):
    shutil.unpack_archive(cases.DIRECTORY / "linen_activations.tar.xz", directory, filter="data")
    with ocp.StandardCheckpointer() as checkpointer:
        return checkpointer.restore(directory / "linen_activations", template)


def restore_with_equinox(template, directory):
    return eqx.tree_deserialise_leaves(cases.DIRECTORY / "linen_activations.eqx", template)


def restore_by_name(template, directory):
    return {
        site: dataclasses.replace(
            template[site], parameters={key: np.float32(value) for key, value in stored.items()}
        )
        for site, stored in STORED["linen"]["sites"].items()
    }


@pytest.mark.parametrize(
    ("restore", "message"),
    [
        (restore_with_orbax, "activation_coefficients"),
        (restore_with_equinox, "changed shape"),
        (restore_by_name, "default of jaxacts 0.2.0, pass activation="),
    ],
)
def test_checkpoint_of_the_released_default_needs_the_upgrade_step(restore, message, tmp_path):
    fn, args, _ = cases.build_rewritten_models()["linen"]
    new_fn, template = replace_activations(fn, *args)
    with pytest.raises((ValueError, RuntimeError), match=message):
        new_fn(restore(template, tmp_path / "new"), *args)
    new_fn, template = replace_activations(fn, *args, activation=choose_released_default)
    assert_close(
        new_fn(restore(template, tmp_path / "old"), *args), STORED["linen"]["output"], 1e-4
    )
