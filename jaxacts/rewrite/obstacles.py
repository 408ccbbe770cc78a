"""Why an activation cannot be replaced, and what the user can do about it."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxacts import _jax_compat
from jaxacts._recognition.graph import Graph, Node, Value, is_floating
from jaxacts.rewrite.candidates import Candidate
from jaxacts.rewrite.dataflow import iterate_nested
from jaxacts.rewrite.derivatives import is_differentiated
from jaxacts.rewrite.evaluation import REBUILT_PRIMITIVES, Evaluator

_MAX_COMPARED_SIZE = 1 << 26
_INNER_FUNCTION_REMEDY = (
    "Rewrite the function inside it instead, such as the vector field of a neural ODE or the "
    "residual of a root finder, and pass that on with the activations as an argument"
)


def find_obstacle(candidate: Candidate, has_derivatives: bool) -> str | None:
    """Returns a reason and a remedy. `has_derivatives` is whether they were found in the graph."""
    node = candidate.nodes[-1]
    if candidate.has_parameters:
        return (
            "it has parameters of its own. Use a jaxacts layer or a fixed function in its position "
            "in the model, or leave it out with where="
        )
    for ancestor in node.iterate_ancestors():
        is_rebuilt = ancestor.name in REBUILT_PRIMITIVES
        if ancestor.bodies and (not is_rebuilt or _jax_compat.is_platform_switch(ancestor.params)):
            return f"it is inside {ancestor.name.removesuffix('_call')}. {_INNER_FUNCTION_REMEDY}"
    if not has_derivatives and is_differentiated(candidate):
        return (
            "fn differentiates it, and that derivative would stay unchanged. Rewrite the function "
            "before differentiating it"
        )
    return None


def find_surrogate_derivative(candidate: Candidate) -> str | None:
    """Replacing a site drops the `custom_jvp` rules around it, so they must be exact."""
    nodes = {ancestor for node in candidate.nodes for ancestor in node.iterate_ancestors()}
    if all(_has_exact_rule(node) for node in nodes if node.name == "custom_jvp_call"):
        return None
    return f"its custom_jvp rule may differ from the derivative. {_INNER_FUNCTION_REMEDY}"


def _has_exact_rule(node: Node) -> bool:
    callee, inner_nodes = _jax_compat.get_callee(node.name, node.params), list(iterate_nested(node))
    if _jax_compat.get_definition_file(callee).startswith(_jax_compat.JAX_DIRECTORY):
        # Otherwise it is a solver, whose rule is an implicit derivative.
        return not any(inner.bodies or inner.name == "dot_general" for inner in inner_nodes)
    # On random inputs, a `while` may not end. The comparison also needs small, unsharded arrays.
    if (
        any(other.name == "while" for other in inner_nodes)
        or any(other.name == "shard_map" for other in node.iterate_ancestors())
        or node.equation.effects
        or sum(value.aval.size for value in node.inputs) > _MAX_COMPARED_SIZE
    ):
        return False
    with jax.core.eval_context():
        actual = _differentiate(node, partial(_jax_compat.bind_equation, node.equation))
        expected = _differentiate(node, partial(Evaluator({}).evaluate, Graph(callee), {}))
    pairs = ((np.float32(a), np.float32(b)) for a, b in zip(actual, expected, strict=True))
    return not any(np.abs(a - b).max(initial=0) > 0.02 * np.abs(b).max(initial=0) for a, b in pairs)


def _differentiate(node: Node, function: Any) -> Any:
    """Returns a directional derivative of `function`, which has the signature of `node`."""
    generator = np.random.default_rng(0)
    inputs = [_sample_input(value, generator) for value in node.inputs]
    indices = [index for index, value in enumerate(node.inputs) if is_floating(value)]

    def call(*arrays: Any) -> list[Any]:
        merged = dict(enumerate(inputs)) | dict(zip(indices, arrays, strict=True))
        outputs = zip(function(*merged.values()), node.outputs, strict=True)
        return [output for output, value in outputs if is_floating(value)]

    primals = [inputs[index] for index in indices]
    return jax.jvp(call, primals, primals)[1]


def _sample_input(value: Value, generator: np.random.Generator) -> Any:
    shape, dtype = value.aval.shape, value.aval.dtype
    if jnp.issubdtype(dtype, jax.dtypes.prng_key):
        return jnp.zeros(shape, dtype)
    samples = (
        generator.normal(size=shape) if is_floating(value) else generator.integers(2, size=shape)
    )
    return np.asarray(samples, dtype)
