import chex
import flax.core
import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxacts.nnx
from jaxacts import convert, linen

X = np.float32([-2, 0.5, 3])
LAYER = linen.MReLU(breakpoints=(0.0, 2.0), calibrated=True)
V1_PARAMS = {
    "activation_calibrated_slopes": np.float32([1, 2, 3]),
    "activation_breakpoints": np.float32([-1, 1]),
}
EXPECTED = [-2, 1, 9]


@pytest.mark.parametrize("mapping_type", [dict, flax.core.FrozenDict])
def test_linen_variables_apply_after_migration(mapping_type):
    variables = mapping_type({"params": V1_PARAMS})
    with pytest.raises(ValueError, match="migrate_variables"):
        LAYER.apply(variables, X)
    migrated = convert.migrate_variables(variables)
    assert type(migrated) is mapping_type
    assert LAYER.apply(migrated, X).tolist() == EXPECTED


def test_current_variables_are_unchanged():
    variables = jax.tree.map(lambda value: value / 2, LAYER.init(jax.random.key(0), X))
    chex.assert_trees_all_equal(convert.migrate_variables(variables), variables)


def test_nnx_state_applies_after_migration():
    graph, _ = nnx.split(jaxacts.nnx.MReLU(breakpoints=(0.0, 2.0), calibrated=True))
    state = nnx.State(jax.tree.map(nnx.Param, V1_PARAMS))
    assert nnx.merge(graph, convert.migrate_variables(state))(X).tolist() == EXPECTED


def test_optimizer_state_of_stacked_layers_gains_zeros():
    params = jax.tree.map(lambda value: np.stack([value] * 4), V1_PARAMS)
    migrated = convert.migrate_variables(params)
    assert migrated["activation_breakpoints_divisor"].tolist() == [[1, 2]] * 4
    state, expected = map(optax.adamw(0.1).init, (params, migrated))
    chex.assert_trees_all_equal(convert.migrate_variables(state, is_optimizer_state=True), expected)
    with pytest.raises(ValueError, match="is_optimizer_state=True"):
        convert.migrate_variables(state)


def test_carry_over_keeps_a_trained_version_1_layer():
    model = nn.Sequential([LAYER, linen.MReLU()])
    variables, report = convert.carry_over(
        {"params": {"layers_0": V1_PARAMS}}, model, X, like=lambda x: x
    )
    assert [replacement.name for replacement in report] == ["layers_1"]
    assert model.apply(variables, X).tolist() == EXPECTED
