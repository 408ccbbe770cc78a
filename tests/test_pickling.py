"""Functions, factories and layers can be hashed, copied and pickled."""

import copy
import pickle
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxacts
import jaxacts.nnx
from jaxacts import catalog, linen
from tests.contract import NAMES

KEY = jax.random.key(0)
X = np.float32([[-2, -2], [0.5, 3]])
SEQUENCE_TYPES = [list, np.array, jnp.array, lambda values: tuple(jnp.array(values))]


def create_copies(value):
    copies = [copy.copy(value), copy.deepcopy(value), pickle.loads(pickle.dumps(value))]
    copies.append(pickle.loads(pickle.dumps(copies[1])))
    assert all(isinstance(hash(duplicate), int) for duplicate in (value, *copies))
    return copies


def apply_layer(layer):
    if isinstance(layer, nnx.Module):
        return layer(X, deterministic=True)
    return layer.init_with_output(KEY, X, deterministic=True)[0]


def assert_copies_compute(value, evaluate, expected):
    for duplicate in create_copies(value):
        np.testing.assert_allclose(evaluate(duplicate), expected, atol=1e-6)


@pytest.mark.parametrize("name", sorted(set(jaxacts.__all__) - {"PARTITIONS"}))
def test_functions_are_copied_by_reference(name):
    function = getattr(jaxacts, name)
    assert all(duplicate is function for duplicate in create_copies(function))


@pytest.mark.parametrize("name", [*NAMES, "bipolar_elu"])
def test_catalog_objects_can_be_copied_and_pickled(name):
    factory = catalog.linen_factory(name)
    expected = apply_layer(factory())
    assert_copies_compute(factory, lambda factory: apply_layer(factory()), expected)
    assert_copies_compute(catalog.function(name), lambda function: function(X), expected)
    assert_copies_compute(catalog.nnx_layer(name), apply_layer, expected)
    activation = jaxacts.create_activation(name)
    assert_copies_compute(activation, lambda activation: activation(X), expected)
    assert len(set(map(jax.tree.structure, [activation, *create_copies(activation)]))) == 1
    assert create_copies(factory()) == [factory()] * 4


def test_function_options_can_be_copied_and_pickled():
    leaky_relu = partial(jax.nn.leaky_relu, negative_slope=0.5)
    expected = [[-1, -1], [0.5, 3]]
    for library in (linen, jaxacts.nnx):
        for layer in (
            library.Elementwise(leaky_relu),
            library.Corrected(leaky_relu),
            library.MReLU(like=leaky_relu),
            library.MReLU(slope_init=jaxacts.fitted_slopes(leaky_relu)),
        ):
            assert_copies_compute(layer, apply_layer, expected)
    assert_copies_compute(jaxacts.bipolar(jax.nn.relu), lambda f: f(X), [[0, -2], [0.5, 0]])
    for options, expected in [({"start": 2}, 2 * X), ({"like": "relu"}, np.maximum(X, 0))]:
        factory = catalog.linen_factory("mrelu", **options)
        assert_copies_compute(factory, lambda factory: apply_layer(factory()), expected)


@pytest.mark.parametrize("to_sequence", SEQUENCE_TYPES)
@pytest.mark.parametrize("name", ["mrelu", "continuous_mrelu", "grelu", "srelu", "apl", "pwlu"])
def test_layers_are_equal_for_any_sequence_type_of_an_option(name, to_sequence):
    option, values = "bounds" if name == "pwlu" else "breakpoints", (-1.0, 2.0)
    expected = catalog.linen_factory(name, **{option: values})()
    layer = type(expected)(**{option: to_sequence(values)})
    factory = catalog.linen_factory(name, **{option: to_sequence(values)})
    assert {*create_copies(layer), *(create() for create in create_copies(factory))} == {expected}
    nnx_class = getattr(jaxacts.nnx, type(expected).__name__)
    nnx_layers = create_copies(nnx_class(**{option: to_sequence(values)}))
    assert set(map(nnx.graphdef, nnx_layers)) == {nnx.graphdef(nnx_class(**{option: values}))}


@pytest.mark.parametrize("to_array", [np.array, jnp.array])
def test_scalar_options_can_be_arrays(to_array):
    assert {linen.BoundedReLU(n=to_array(2.0))} == {linen.BoundedReLU(n=2.0)}
    for library in (linen, jaxacts.nnx):
        layer = library.RReLU(lower=to_array(0.25), upper=to_array(0.75))
        assert_copies_compute(layer, apply_layer, [[-1, -1], [0.5, 3]])


def test_axis_names_can_be_a_list():
    assert {linen.BReLU(axis_name=["a"])} == {linen.BReLU(axis_name=("a",))}
    for function in (
        partial(jaxacts.brelu, axis_name=["a"]),
        jaxacts.bipolar(jax.nn.relu, axis_name=["a"]),
        jaxacts.nnx.BReLU(axis_name=["a"]),
    ):
        assert jax.vmap(function, axis_name="a")(jnp.ones((2, 1))).tolist() == [[1], [0]]
