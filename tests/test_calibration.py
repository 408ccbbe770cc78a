from functools import partial

import flax.linen as nn
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxacts
import jaxacts.nnx
from jaxacts import calibration, catalog, linen, optim, penalties
from jaxacts._pytree import build_activation
from tests.reference import PARTITION_2, assert_close, normal

KEY = jax.random.key(0)
BATCHES = [normal((500, 4), seed, scale=0.5) + np.float32(0.1) for seed in range(3)]
ALL = np.concatenate(BATCHES)


def calibrate_layer(layer):
    model = nn.Sequential([layer])
    before = model.init(KEY, ALL)
    return model, before, calibration.calibrate(model, iter(BATCHES), variables=before)


@given(st.integers(-20, 20), st.integers(0, 99))
def test_histogram_statistics_are_accurate_at_any_scale(exponent, seed):
    values = normal(1000, seed, scale=10.0**exponent) + np.float32(10.0**exponent)
    histogram = calibration.Histogram()
    for part in np.split(np.r_[values, np.nan, np.inf].astype(np.float32), [0, 300]):
        histogram.add(part)
    assert (histogram.count, histogram.nonfinite) == (1000, 2)
    assert histogram.mean == pytest.approx(values.mean(dtype=float), rel=1e-9)
    assert histogram.std == pytest.approx(values.std(dtype=float), rel=1e-9)
    expected = np.sort(values)[[0, 100, 500, 999]]
    np.testing.assert_allclose(histogram.quantiles([0, 0.1, 0.5, 1]), expected, rtol=2**-7)


def test_shares_assign_a_breakpoint_value_to_the_right_interval():
    x = np.float32([*PARTITION_2, -0.0, -1.001, -9])
    model = nn.Sequential([linen.MReLU()])
    observations = calibration.observe(model, [x], variables=model.init(KEY, x))
    assert_close(observations["layers_0"].shares(), np.array([1, 1, 2, 1, 2, 1, 1, 1]) / 10)
    assert "20.0%" in calibration.describe(observations)


def test_fixed_and_bipolar_layers_are_observed():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            y = linen.RReLU(deterministic=True, name="z")(x)
            return y + linen.Bipolar(linen.Elementwise(nn.relu, name="inner"))(x)

    observations = calibration.observe(Model(), BATCHES, variables={})
    assert list(observations) == ["z", "inner"]
    assert observations["inner"].output_mean == pytest.approx(
        float(jaxacts.brelu(ALL).mean()), 1e-4
    )
    assert observations["inner"].inputs.mean == pytest.approx((ALL * [1, -1, 1, -1]).mean(), 1e-4)
    assert_close(observations["z"].curves(np.array([-48, 2])), [-11, 2])


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    "layer", [linen.MReLU, linen.ContinuousMReLU, partial(linen.Corrected, nn.gelu)]
)
def test_calibrate_equalizes_interval_fractions_and_preserves_outputs(layer, per_channel):
    model, before, after = calibrate_layer(layer(calibrated=True, per_channel=per_channel))
    (observation,) = calibration.observe(model, BATCHES, variables=after).values()
    assert 0 in observation.breakpoints()
    assert np.abs(observation.shares() - 1 / 8).max() < 1 / 15  # a breakpoint is moved to 0
    assert np.median(np.abs(observation.shares() - 1 / 8)) < 0.003
    assert_close(model.apply(after, ALL), model.apply(before, ALL), 1e-6)


def test_calibrate_refits_each_channel_separately():
    def slope_init(key, shape, dtype):
        return jnp.broadcast_to(jnp.arange(4.0)[:, None], shape)

    layer = linen.MReLU(
        calibrated=True, per_channel=True, slope_init=nn.with_partitioning(slope_init, ("a", None))
    )
    model, _, after = calibrate_layer(layer)
    assert after["params"]["layers_0"]["activation_calibrated_slopes"].names == ("a", None)
    assert_close(model.apply(after, ALL), ALL * np.arange(4))


def test_pwlu_gets_three_standard_deviations_and_a_knot_at_zero():
    model, _, after = calibrate_layer(linen.PWLU())
    bounds = after["params"]["layers_0"]["activation_bounds"]
    np.testing.assert_allclose(bounds, ALL.mean() + ALL.std() * np.array([-3, 3]), atol=3 / 32)
    assert_close(model.apply(after, ALL), np.maximum(ALL, 0), 1e-6)


def test_layers_inside_scan_and_remat_are_calibrated():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return linen.MReLU(calibrated=True, per_channel=True)(x), None

    model = nn.scan(
        nn.remat(Block), variable_axes={"params": 0}, split_rngs={"params": True}, length=2
    )()
    before = model.init(KEY, ALL, None)
    after = calibration.calibrate(model, [(ALL, None)], variables=before)
    assert np.abs(after["params"]["MReLU_0"]["activation_breakpoints"]).max() < 1
    assert_close(model.apply(after, ALL, None)[0], model.apply(before, ALL, None)[0])


def test_calibrated_breakpoints_are_restored_and_never_replaced_by_defaults():
    model, template, after = calibrate_layer(linen.MReLU(calibrated=True))
    after["params"]["layers_0"]["activation_calibrated_slopes"] = jnp.arange(8.0)
    restored = flax.serialization.from_bytes(template, flax.serialization.to_bytes(after))
    assert_close(model.apply(restored, ALL), model.apply(after, ALL), 0)
    with pytest.raises(ValueError, match="calibrated=True"):
        nn.Sequential([linen.MReLU()]).apply(after, ALL)
    template = nn.Sequential([linen.MReLU()]).init(KEY, ALL)
    with pytest.raises(ValueError, match="activation_slopes"):
        flax.serialization.from_bytes(template, flax.serialization.to_bytes(after))
    del after["params"]["layers_0"]["activation_breakpoints"]
    with pytest.raises(flax.errors.ScopeParamNotFoundError, match="activation_breakpoints"):
        model.apply(after, ALL)


def test_nnx_calibration_matches_linen_and_does_not_mutate_the_model():
    layer = jaxacts.nnx.Bipolar(jaxacts.nnx.MReLU(calibrated=True))
    model = nnx.Sequential(layer, nnx.BatchNorm(4, rngs=nnx.Rngs(0)), jaxacts.nnx.BReLU())
    assert list(calibration.observe(model, BATCHES)) == ["layers/0/layer", "layers/2"]
    after = calibration.calibrate(model, BATCHES)
    _, _, expected = calibrate_layer(linen.Bipolar(linen.MReLU(calibrated=True)))
    for name, value in after.layers[0].layer.parameters().items():
        assert_close(value, expected["params"]["layers_0"]["layer"][name], 0)
    assert layer.layer.activation_breakpoints[...].tolist() == PARTITION_2.tolist()
    assert not model.layers[1].mean[...].any()
    assert not after.layers[1].mean[...].any()


@pytest.mark.parametrize(
    ("layer", "batches", "message"),
    [
        (linen.MReLU(), BATCHES, "calibrated=True"),
        (nn.Dense(2), BATCHES, "Elementwise"),
        (linen.PWLU(), [], "empty"),
        (linen.PWLU(), [np.ones(4)], "all equal"),
        (linen.PWLU(), [np.array([1, 2, np.nan, 3])], "layers_0 .* 1 are not finite"),
    ],
)
def test_calibrate_rejects_invalid_models_and_batches(layer, batches, message):
    model = nn.Sequential([layer])
    with pytest.raises(ValueError, match=message):
        calibration.calibrate(model, batches, variables=model.init(KEY, ALL))


def test_jitted_submodule_is_observed_repeatedly_and_retains_no_callback():
    class Block(nn.Module):
        @nn.compact
        def __call__(self, x):
            return linen.MReLU()(x)

    model = nn.Sequential([nn.jit(Block)()])
    variables = model.init(KEY, ALL)
    for _ in range(2):
        (observation,) = calibration.observe(model, [ALL], variables=variables).values()
        assert observation.inputs.count == ALL.size
        assert "callback" not in str(jax.make_jaxpr(model.apply)(variables, ALL))


def test_nnx_subclass_in_a_tuple_is_observed_once_and_keeps_its_type():
    class Doubled(jaxacts.nnx.PReLU):
        def __call__(self, x):
            return 2 * super().__call__(x)

    class Model(nnx.Module):
        def __init__(self):
            self.layers = nnx.data((Doubled(),))

        def __call__(self, x):
            assert type(self.layers[0]) is Doubled
            return self.layers[0](x=x)

    observation = calibration.observe(Model(), [ALL])["layers/0"]
    assert observation.inputs.count == ALL.size
    assert observation.output_mean == pytest.approx(2 * np.maximum(ALL, ALL / 4).mean(), 1e-5)


def test_a_positional_flag_stays_static():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x, double):
            return linen.BReLU()(2 * x if double else x)

    (observation,) = calibration.observe(Model(), [(ALL, True)], variables={}).values()
    assert observation.inputs.mean == pytest.approx(2 * ALL.mean(), 1e-5)


def test_uncalibrated_nnx_layer_rejects_calibrated_state():
    layer = jaxacts.nnx.MReLU()
    nnx.update(layer, nnx.state(jaxacts.nnx.MReLU(calibrated=True)))
    with pytest.raises(ValueError, match="calibrated=True"):
        layer(ALL)


def test_unmasked_weight_decay_keeps_calibrated_breakpoints():
    model, _, variables = calibrate_layer(linen.MReLU(calibrated=True))
    optimizer, params = optax.adamw(1e-3, weight_decay=0.05), variables["params"]

    def step(_, carry):
        params, state = carry
        gradients = jax.grad(lambda p: model.apply({"params": p}, ALL[:4]).sum())(params)
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    with jax.numpy_dtype_promotion("standard"):  # Adam raises a float to an integer power.
        trained, _ = jax.lax.fori_loop(0, 10_000, step, (params, optimizer.init(params)))
    expected = np.asarray(params["layers_0"]["activation_breakpoints"])
    (observation,) = calibration.observe(model, [ALL], variables={"params": trained}).values()
    np.testing.assert_allclose(observation.breakpoints(), expected, rtol=1e-4)
    slopes = trained["layers_0"]["activation_calibrated_slopes"]
    assert penalties.jumps(trained) == pytest.approx(np.abs(np.diff(slopes) * expected).sum(), 1e-4)
    recalibrated = calibration.calibrate(model, BATCHES, variables={"params": trained})
    (observation,) = calibration.observe(model, [ALL], variables=recalibrated).values()
    np.testing.assert_array_equal(observation.breakpoints(), expected)


def test_breakpoints_that_decay_to_underflow_give_nan():
    layer = linen.MReLU(calibrated=True)
    variables = jax.tree.map(lambda value: value * 1e-33, layer.init(KEY, ALL))
    assert np.isnan(layer.apply(variables, ALL)).all()


def test_l2_penalty_under_adam_neither_amplifies_nor_invalidates_calibrated_breakpoints():
    layer, x = linen.MReLU(calibrated=True), jnp.linspace(-9, 9, 7)
    params = layer.init(jax.random.key(0), x)["params"]
    optimizer = optax.chain(optax.add_decayed_weights(1e-4), optax.adam(1e-2))

    def take_step(carry, _):
        params, state = carry
        updates, state = optimizer.update(optax.tree.zeros_like(params), state, params)
        breakpoints = layer.parameterization.compute_breakpoints(params)
        outputs = layer.apply({"params": params}, x), breakpoints
        return (optax.apply_updates(params, updates), state), outputs

    with jax.numpy_dtype_promotion("standard"):  # For Optax.
        carry = params, optimizer.init(params)
        _, (y, breakpoints) = jax.lax.scan(take_step, carry, length=5000)
    assert np.isfinite(y).all()
    assert np.abs(breakpoints).max() == 7


def test_equal_jitted_modules_are_observed_separately():
    model = nn.Sequential([nn.jit(linen.MReLU)() for _ in range(3)])
    observations = calibration.observe(model, [ALL], variables=model.init(KEY, ALL))
    assert list(observations) == ["layers_0", "layers_1", "layers_2"]


@pytest.mark.parametrize("interface", ["linen", "nnx", "pytree"])
@pytest.mark.parametrize("limits", [{}, {"min_slope": 0}], ids=["free", "monotone"])
def test_spline_bounds_are_calibrated_and_stored_outside_the_parameters(interface, limits):
    x = 2 + normal((500, 3), scale=0.3)
    options = {"base": "tanh", "like": "elu", "bounds": (-1, 5), "calibrated": True, **limits}
    if interface == "linen":
        layer = catalog.linen_factory("spline", per_channel=True, **options)()
        variables = layer.init(jax.random.key(0), x)
        calibrated = calibration.calibrate(layer, [x], variables=variables)
        expected, actual = (layer.apply(v, x) for v in (variables, calibrated))
        params, state = calibrated["params"], calibrated["calibration"]
        with pytest.raises(ValueError, match="collection 'calibration'"):
            layer.apply({"params": params}, x)
        with pytest.raises(ValueError, match="calibrated=False"):
            layer.clone(calibrated=False).apply(calibrated, x)
    elif interface == "nnx":
        layer = catalog.nnx_layer("spline", num_channels=3, **options)
        calibrated = calibration.calibrate(layer, [x])
        expected, actual = layer(x), calibrated(x)
        params, state = nnx.state(calibrated, nnx.Param, jaxacts.nnx.Calibration)
    else:
        layer = build_activation("spline", options, 3)
        calibrated = calibration.calibrate(layer, [x])
        expected, actual = layer(x), calibrated(x)
        params, state = calibrated.parameters, calibrated.state
        assert not any(jax.tree.leaves(optim.decay_mask(calibrated)))
        gradient = jax.grad(lambda activation: activation(x).sum())(calibrated)
        assert not gradient.state["activation_spline_bounds"].any()
    assert list(params) == ["activation_calibrated_coefficients"]
    assert_close(*jax.tree.leaves(state), [0, x.mean() + 5 * x.std()], 0.01)
    assert_close(actual, expected, 1e-3)
