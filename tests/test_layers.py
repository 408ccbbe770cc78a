import inspect
import subprocess
import sys
from functools import partial

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import nnx

import jaxacts
import jaxacts.nnx
from jaxacts import catalog, linen
from tests import reference
from tests.contract import is_learnable
from tests.reference import assert_close, normal

KEY = jax.random.key(0)
X = normal((50, 3), scale=4)
LEARNABLE = [name for name in catalog.NAMES if is_learnable(name)]


def initialize_slopes(layer, x=X):
    return layer.init(KEY, x)["params"]["activation_slopes"]


def test_default_initialization_is_leaky_relu():
    assert initialize_slopes(linen.MReLU()).tolist() == [0.25] * 4 + [1] * 4
    assert initialize_slopes(linen.MReLU(per_channel=True, axis=0)).shape == (50, 8)
    assert initialize_slopes(linen.MReLU(param_dtype=jnp.bfloat16)).dtype == jnp.bfloat16
    assert (
        initialize_slopes(linen.MReLU(slope_init=nn.initializers.constant(2.0))).tolist() == [2] * 8
    )


@pytest.mark.parametrize("partition", jaxacts.PARTITIONS)
@pytest.mark.parametrize(
    "like",
    [
        jax.nn.relu,
        jax.nn.leaky_relu,
        partial(jax.nn.leaky_relu, negative_slope=1 / 3),
        jnp.positive,
    ],
)
def test_rectifiers_are_fitted_exactly(like, partition):
    layer = linen.MReLU(breakpoints=jaxacts.PARTITIONS[partition], like=like)
    np.testing.assert_array_equal(layer.init_with_output(KEY, X)[0], like(X))


def test_the_fit_is_least_squares_on_every_interval():
    edges = np.array([-11, *reference.PARTITION_2, 11])
    lower, upper = edges[:-1], edges[1:]
    expected = 0.75 * (upper**4 - lower**4) / (upper**3 - lower**3)  # ∫x³ / ∫x²
    assert_close(jax.jit(lambda: initialize_slopes(linen.MReLU(like=jnp.square)))(), expected)


@pytest.mark.parametrize(
    "name", ["prelu", "mrelu", "continuous_mrelu", "grelu", "srelu", "apl", "pwlu", "rational"]
)
def test_like_initializes_a_layer_to_the_function(name):
    x = np.linspace(-3, 3, 61, dtype=np.float32)
    error = 0.03 if name == "rational" else 1e-6
    for like in (jax.nn.relu, jnp.positive):
        np.testing.assert_allclose(catalog.function(name, like=like)(x), like(x), atol=error)
    default = jax.nn.relu(x) if name == "pwlu" else jax.nn.leaky_relu(x, 0.25)
    np.testing.assert_allclose(catalog.function(name)(x), default, atol=error)


@pytest.mark.parametrize("name", ["grelu", "srelu", "apl", "pwlu"])
def test_trainable_breakpoints_are_sorted_for_any_parameters(name):
    layer = catalog.linen_factory(name)()
    params = jax.tree.map(lambda p: -np.sort(normal(p.shape, p.size)), layer.init(KEY, X)["params"])
    assert np.all(np.diff(layer.parameterization.compute_breakpoints(params)) >= 0)
    y = layer.apply({"params": params}, np.linspace(-5, 5, 20_001))
    assert np.abs(np.diff(y)).max() < 0.05  # continuous


def test_bipolar_nests_the_parameters_of_its_layer():
    y, variables = linen.Bipolar(linen.MReLU()).init_with_output(KEY, X)
    assert variables["params"]["layer"]["activation_slopes"].shape == (8,)
    signs = np.float32([1, -1, 1])
    assert_close(y, signs * np.maximum(signs * X, signs * X / 4), 0)
    foreign = linen.Bipolar(nn.PReLU(negative_slope_init=0.25), layout="alternate")
    assert_close(foreign.init_with_output(KEY, X)[0], y, 0)


def test_bipolar_defaults_to_the_axis_of_its_layer():
    y, _ = linen.Bipolar(linen.MReLU(axis=0, like=nn.relu)).init_with_output(KEY, X)
    assert_close(y, jaxacts.brelu(X, axis=0), 0)


def test_correction_is_initially_zero_with_nonzero_gradient():
    layer = linen.Corrected(jax.nn.gelu)
    y, variables = layer.init_with_output(KEY, X)
    assert_close(y, jax.jit(jax.nn.gelu)(X), 0)
    gradient = jax.grad(lambda v: layer.apply(v, X).sum())(variables)
    assert np.all(gradient["params"]["activation_joined_slopes"] != 0)


def test_slopes_carry_partitioning_metadata():
    fit = jaxacts.fitted_slopes(jax.nn.relu)
    layer = linen.MReLU(per_channel=True, slope_init=nn.with_partitioning(fit, ("model", None)))
    variables = layer.init(KEY, X)
    expected = jax.P("model", None)
    assert nn.get_partition_spec(variables)["params"]["activation_slopes"] == expected
    assert_close(layer.apply(variables, X), jax.nn.relu(X), 0)
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))):
        nnx_layer = jaxacts.nnx.MReLU(
            num_channels=4, slope_init=nnx.with_partitioning(fit, ("model", None))
        )
    assert nnx_layer.activation_slopes[...].sharding.shard_shape((4, 8)) == (2, 8)


def test_random_slope_init_requires_rngs_in_nnx():
    create_layer = partial(jaxacts.nnx.MReLU, slope_init=nnx.initializers.normal())
    rngs = nnx.Rngs(0)
    assert not np.allclose(create_layer(rngs=rngs)(X), create_layer(rngs=rngs)(X))
    assert_close(jaxacts.nnx.MReLU(slope_init=nnx.initializers.constant(2.0))(X), 2 * X, 0)
    with pytest.raises(ValueError, match="rngs="):
        create_layer()


class ThreeCalls(nn.Module):
    @nn.compact
    def __call__(self, x, deterministic):
        first, second = linen.RReLU(), linen.RReLU()
        return jnp.stack(
            [layer(x, deterministic=deterministic) for layer in (first, first, second)]
        )


def test_linen_rrelu_resamples_for_each_call_layer_and_step():
    x = -jnp.ones(4)
    steps = [ThreeCalls().apply({}, x, False, rngs={"rrelu": jax.random.key(s)}) for s in (0, 1, 1)]
    assert np.unique(steps[:2]).size == 24
    np.testing.assert_array_equal(steps[1], steps[2])
    assert_close(ThreeCalls().apply({}, x, True), np.full((3, 4), -11 / 48))
    with pytest.raises(Exception, match="rrelu"):
        ThreeCalls().apply({}, x, False)


def test_nnx_rrelu_resamples_and_follows_eval():
    rngs, x = nnx.Rngs(rrelu=0), -jnp.ones(4)
    first, second = (
        jaxacts.nnx.RReLU(rngs=rngs),
        jaxacts.nnx.Bipolar(jaxacts.nnx.RReLU(rngs=rngs), layout="halves"),
    )
    call = nnx.jit(lambda layer: layer(x))
    assert np.unique([call(layer)[2:] for layer in (first, first, second)]).size == 6
    assert_close(nnx.view(first, deterministic=True)(x), x * 11 / 48)
    second.eval()
    assert_close(call(second)[2:], x[2:] * 11 / 48)
    with pytest.raises(ValueError, match="requires rngs="):
        jaxacts.nnx.RReLU()(x)


@pytest.mark.filterwarnings("ignore:jax.sharding.SingleDeviceSharding")  # Orbax uses it.
def test_parameters_round_trip_through_orbax(tmp_path):
    layers = [catalog.linen_factory(name, per_channel=True)() for name in LEARNABLE]
    variables = jax.jit(nn.Sequential(layers).init)(KEY, X)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", variables)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", jax.tree.map(jnp.zeros_like, variables))
    chex.assert_trees_all_equal(restored, variables)


@pytest.mark.parametrize(
    ("create_layer", "message"),
    [
        (lambda: linen.MReLU(like=jax.nn.relu, slope_init=nn.initializers.ones), "not both"),
        (lambda: linen.MReLU(breakpoints=(1, 0)), "increasing"),
        (lambda: linen.Rational(slope_init=nn.initializers.ones), "no slopes"),
        (lambda: linen.GReLU(breakpoints=(-1, 0)), "one above"),
        (lambda: linen.PWLU(bounds=(1, 1)), "different bounds"),
        (lambda: linen.MReLU(like=jnp.log).init(KEY, X), "elementwise and finite"),
        (lambda: linen.MReLU(like=jaxacts.brelu).init(KEY, X), "wrap the layer in Bipolar"),
        (lambda: linen.MReLU(like=jax.nn.softmax).init(KEY, X), "elementwise"),
        (lambda: linen.MReLU(per_channel=True).init(KEY, 1.0), "scalar"),
        (
            lambda: linen.MReLU(per_channel=True).apply(linen.MReLU().init(KEY, X), X),
            r"has shape \(8,\), but .* \(3, 8\)",
        ),
    ],
)
def test_invalid_options_are_rejected(create_layer, message):
    with pytest.raises(ValueError, match=message):
        create_layer()


@pytest.mark.parametrize("library", [linen, jaxacts.nnx])
@pytest.mark.parametrize(
    ("create_layer", "message"),
    [
        (lambda library: library.BReLU(layout="odd"), "layout must be"),
        (lambda library: library.Bipolar(library.PReLU(), layout="odd"), "layout must be"),
        (lambda library: library.BoundedReLU(n=0), "n must be positive"),
        (lambda library: library.RReLU(lower=1, upper=0), "lower=1 and upper=0"),
        (lambda library: library.APL(slope_init=nn.initializers.ones), "no slopes"),
    ],
)
def test_options_are_validated_at_construction(library, create_layer, message):
    with pytest.raises(ValueError, match=message):
        create_layer(library)


def test_linen_and_nnx_have_the_same_class_hierarchy():
    def get_base_names(library, name):
        bases = getattr(library, name).__mro__
        return [base.__name__ for base in bases if base.__module__ == library.__name__]

    assert set(jaxacts.nnx.__all__) == {*linen.__all__, "Calibration", "LearnableOptions"}
    for name in linen.__all__:
        assert get_base_names(linen, name) == get_base_names(jaxacts.nnx, name)


def test_learnable_options_lists_the_keywords_of_the_nnx_base_class():
    keywords = inspect.getfullargspec(jaxacts.nnx.Learnable.__init__).kwonlyargs
    assert list(jaxacts.nnx.LearnableOptions.__annotations__) == keywords


def test_imports_load_only_the_required_frameworks():
    program = """
import sys, jaxacts, jaxacts.penalties
activation = jaxacts.create_activation("bipolar_continuous_mrelu:like=relu")
assert activation([1.0, 1.0]).tolist() == [1, 0] and jaxacts.penalties.jumps(activation) == 0
assert not {"flax", "optax", "matplotlib"} & sys.modules.keys()
import jaxacts.linen, jaxacts.catalog, jaxacts.optim, jaxacts.calibration, jaxacts.convert
assert not {"flax.nnx", "matplotlib", "jaxacts.experiments"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("library", [jaxacts.linen, jaxacts.nnx])
@pytest.mark.parametrize("options", [{"param_dtype": np.int32}, {"like": "relu"}])
def test_invalid_learnable_option_is_rejected_at_construction(library, options):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(options))} must be a f"):
        library.MReLU(**options)


@pytest.mark.parametrize(
    "text",
    [
        *(f"{name}:like=tanh" for name in ("acon", "prelu", "star_relu")),
        "mrelu:breakpoints=0:like=tanh",
        "continuous_mrelu:like=abs:min_slope=1",
    ],
)
def test_degenerate_fit_is_rejected(text):
    with pytest.raises(ValueError, match=r"cannot be fitted to like=(tanh|abs)"):
        jaxacts.create_activation(text)
