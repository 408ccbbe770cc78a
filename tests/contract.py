"""Every name in the catalog, as a function of x and parameters."""

from functools import cache

import jax
import numpy as np

from jaxacts import catalog, linen

NAMES = (*catalog.NAMES, "bipolar_mrelu", "bipolar_rrelu")


def create_inner_layer(name):
    return catalog.linen_factory(name.removeprefix("bipolar_"))()


def is_learnable(name):
    return isinstance(create_inner_layer(name), linen.Learnable)


def is_bipolar(name):
    return name == "brelu" or name.startswith("bipolar_")


@cache
def build_apply_and_params(name, shape, *, per_channel=False, **options):
    """Returns `apply(params, x)`, and initial values plus noise, so all intervals differ."""
    if is_learnable(name):
        options["per_channel"] = per_channel
    else:
        options.pop("forward_mode", None)
        if not is_bipolar(name):
            options.pop("axis", None)
    if not is_bipolar(name):
        options.pop("axis_name", None)
    layer = catalog.linen_factory(name, **options)()
    options.pop("axis_name", None)
    unsharded = catalog.linen_factory(name, **options)()
    initialize = jax.jit(
        lambda: unsharded.init(jax.random.key(0), np.ones(shape), deterministic=True)
    )
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda p: np.float32(np.asarray(p) + rng.normal(0, 0.1, p.shape)),
        initialize().get("params", {}),
    )
    return lambda params, x: layer.apply({"params": params}, x, deterministic=True), params


def with_value_and_vjp(apply):
    """Returns a function that gives y, and the gradients of `sum(y ** 2) / 2`."""

    def compute_value_and_vjp(params, x):
        y, pullback = jax.vjp(apply, params, x)
        return y, pullback(y)

    return compute_value_and_vjp
