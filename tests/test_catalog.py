import jax
import numpy as np
import pytest

from jaxacts import catalog


def create_factory(text):
    name, options = catalog.parse(text)
    return catalog.linen_factory(name, **options)


def test_options_are_forwarded_to_the_layer():
    layer = create_factory("bipolar_mrelu: partition=6 :start=2:per_channel=True:layout=halves")(
        name="a"
    )
    params = layer.init(jax.random.key(0), np.ones((1, 3)))["params"]
    assert (layer.name, layer.layout, layer.layer.breakpoints) == ("a", "halves", (-3, -2, -1, 0))
    assert params["layer"]["activation_slopes"].tolist() == [[2] * 5] * 3
    assert create_factory("mrelu:breakpoints=0.5")().breakpoints == (0.5,)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("relu", {}, 2**0.5),
        ("brelu", {}, 2**0.5),
        ("selu", {}, 1),
        ("rational", {"groups": 3, "like": "relu"}, 2**0.5),
        ("mrelu", {}, (2 / (1 + 0.25**2)) ** 0.5),
        ("mrelu", {"start": 2.0}, 0.5),
    ],
)
def test_gain(name, options, expected):
    assert catalog.gain(name, **options) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mrleu", "Did you mean 'mrelu'"),
        ("mrelu:partitoin=2", "Did you mean 'partition'"),
        ("relu:per_channel=true", "relu has no option 'per_channel'"),
        ("mrelu:partition=7", r"one of \(1, 2, 3, 4, 5, 6\)"),
        ("mrelu:per_channel=no", "true or false"),
        ("mrelu:per_channel", "option=value"),
        ("mrelu:start=1:start=2", "twice"),
        ("mrelu:start=1:like=relu", "not both"),
        ("mrelu:start=nan", "a number"),
        ("mrelu:partition=1:breakpoints=0", "both set breakpoints"),
        ("mrelu:breakpoints=1/0", "increasing"),
        ("mrelu:breakpoints=a/b", "list of numbers"),
        ("mrelu:like=rleu", "Did you mean 'relu'"),
        ("pwlu:intervals=2.5", "an integer"),
        ("rational:groups=0", "positive integer"),
        ("rational:groups=2:per_channel=true", "Pass only one"),
        ("brelu:layout=odd", "layout must be"),
        ("bipolar_brelu", "already"),
    ],
)
def test_invalid_activation_string_is_rejected(text, message):
    with pytest.raises(ValueError, match=message):
        create_factory(text)
