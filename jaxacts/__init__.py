"""Bipolar and learnable multi-slope activations for JAX.

This module has the pure functions and `create_activation`, and imports no Flax. The Flax layers are
in `jaxacts.linen` and `jaxacts.nnx`.
"""

from jaxacts._activations.acon import acon
from jaxacts._activations.apl import apl
from jaxacts._activations.bipolar import bipolar, brelu
from jaxacts._activations.bounded_relu import bounded_relu
from jaxacts._activations.continuous_mrelu import continuous_mrelu
from jaxacts._activations.elementary import gaussian, snake
from jaxacts._activations.grelu import grelu, srelu
from jaxacts._activations.mrelu import PARTITIONS, mrelu, piecewise_linear
from jaxacts._activations.prelu import prelu
from jaxacts._activations.pwlu import pwlu
from jaxacts._activations.rational import rational
from jaxacts._activations.rrelu import rrelu
from jaxacts._activations.spline import spline
from jaxacts._activations.star_relu import squared_relu, star_relu
from jaxacts._activations.xielu import xielu
from jaxacts._implementation import use_reference_implementation
from jaxacts._parameters import fitted_slopes
from jaxacts._pytree import ActivationPytree, create_activation

__all__ = [
    "PARTITIONS",
    "ActivationPytree",
    "acon",
    "apl",
    "bipolar",
    "bounded_relu",
    "brelu",
    "continuous_mrelu",
    "create_activation",
    "fitted_slopes",
    "gaussian",
    "grelu",
    "mrelu",
    "piecewise_linear",
    "prelu",
    "pwlu",
    "rational",
    "rrelu",
    "snake",
    "spline",
    "squared_relu",
    "srelu",
    "star_relu",
    "use_reference_implementation",
    "xielu",
]
