"""Times `replace_activations` on abstract examples against tracing the same transformer.

Run `python -m benchmarks.rewriting`. It prints the table in docs/performance.md.
"""

import gc
import time
from collections.abc import Callable
from functools import partial

import flax.linen as nn
import jax
import numpy as np

from benchmarks.tables import format_header, format_row
from jaxacts import rewrite

_ROUND_COUNT = 3


class Transformer(nn.Module):
    layer_count: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.layer_count):
            x += nn.MultiHeadAttention(8)(nn.LayerNorm()(x))
            x += nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(4 * x.shape[-1])(nn.LayerNorm()(x))))
        return x


def measure_seconds(function: Callable[[], object]) -> float:
    gc.collect()  # The garbage of an earlier call is not this one's cost.
    start_time = time.process_time()
    function()
    return time.process_time() - start_time


def measure_model(layer_count: int) -> list[object]:
    model, x = Transformer(layer_count), jax.ShapeDtypeStruct((8, 128, 512), np.float32)
    variables = jax.eval_shape(model.init, jax.random.key(0), x)
    replace = partial(rewrite.replace_activations, model.apply, variables, x, quiet=True)
    new_fn, activations = replace()
    # A new partial each time, so that JAX's trace cache does not answer.
    functions = (
        lambda: jax.make_jaxpr(partial(model.apply))(variables, x),
        replace,
        lambda: jax.make_jaxpr(partial(new_fn))(activations, variables, x),
    )
    # Interleaved, so that a change in the machine's load affects all three.
    rounds = [list(map(measure_seconds, functions)) for _ in range(_ROUND_COUNT)]
    tracing, *others = np.min(rounds, axis=0)
    ratios = (seconds / tracing for seconds in others)
    return [layer_count, f"{tracing:.2f} s", *(f"{ratio:.2f}×" for ratio in ratios)]


if __name__ == "__main__":
    print(format_header(("layers", "tracing", "`replace_activations`", "tracing `new_fn`")))
    for layer_count in (10, 100, 1000):
        print(format_row(measure_model(layer_count)), flush=True)
