"""The custom primitives under JAX's other interpreters and its debugging modes."""

from functools import partial

import chex
import jax
import numpy as np
import pytest
from jax.experimental import jet

from tests.contract import build_apply_and_params, with_value_and_vjp
from tests.reference import normal

pytestmark = pytest.mark.parametrize("name", ["mrelu", "apl", "rational"])
SHAPE = (3, 4)
X = normal(SHAPE, scale=3)


def test_jet_gives_the_derivatives_of_nested_jvp(name):
    apply, params = build_apply_and_params(name, SHAPE, per_channel=True, forward_mode=True)
    ones = np.ones_like(X)

    def differentiate(function):
        return lambda x: jax.jvp(function, (x,), (ones,))[1]

    function = partial(apply, params)
    _, terms = jax.jit(lambda x: jet.jet(function, (x,), ((ones, 0 * ones),)))(X)
    expected = jax.jit(lambda x: [(df := differentiate(function))(x), differentiate(df)(x)])(X)
    chex.assert_trees_all_close(list(terms), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("disable_jit", [False, True])
def test_debugging_modes_report_only_real_infinities(name, disable_jit):
    apply, params = build_apply_and_params(name, SHAPE)
    expected = with_value_and_vjp(apply)(params, X)
    with (
        jax.disable_jit(disable_jit),
        jax.debug_nans(True),
        jax.debug_infs(True),
        jax.checking_leaks(),
        jax.enable_checks(True),
    ):
        actual = with_value_and_vjp(apply)(params, X)
        scaled = {key: p if "denominator" in key else 1e10 * p for key, p in params.items()}
        with pytest.raises(FloatingPointError, match="inf"):
            apply(scaled, 1e30 * X)
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-4)
