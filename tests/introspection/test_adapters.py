import subprocess
import sys

import flax.linen as nn
import pytest
from flax import nnx

import jaxacts
from jaxacts import calibration


@pytest.mark.parametrize(
    ("create_model", "variables", "message"),
    [
        (lambda: abs, None, "callable pytree"),
        (nn.PReLU, None, "requires variables="),
        (nn.PReLU, {"kernel": 0}, "got the keys"),
        (nnx.PReLU, {}, "Omit variables="),
        (lambda: jaxacts.create_activation("relu"), {}, "Omit variables="),
    ],
)
def test_invalid_model_or_variables_are_rejected(create_model, variables, message):
    with pytest.raises(TypeError, match=message):
        calibration.observe(create_model(), [1.0], variables=variables)


def test_loading_an_adapter_does_not_invalidate_jit_caches():
    program = """
import flax.linen, jax, numpy as np
from jaxacts import penalties
traces = []
penalize = jax.jit(lambda params: traces.append(0) or penalties.jumps(params))
for _ in range(2):
    penalize({"activation_slopes": np.ones(8)})
assert len(traces) == 1
"""
    subprocess.run([sys.executable, "-c", program], check=True)
