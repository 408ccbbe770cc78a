"""Evaluates a graph with an activation at each selected site.

Only the calls, loops and branches that contain a site are rebuilt, through JAX's public
transformations. Every other equation is bound as it was traced.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxacts import _jax_compat
from jaxacts._recognition.graph import Graph, Node, Value

if TYPE_CHECKING:
    from jaxacts.rewrite.sites import Call

type Activations = Mapping[str, Any]
type _Environment = dict[Value, Any]

REBUILT_PRIMITIVES = ("scan", "while", "cond", "remat2", "shard_map", "jit")


class Evaluator:
    """`calls` maps the name of each activation to the calls that it replaces."""

    def __init__(self, calls: Mapping[str, Sequence["Call"]]) -> None:
        # A site's other nodes are still evaluated, for code that logs them. XLA removes the rest.
        self._replacements: dict[Node, tuple[str, Callable[..., Any]]] = {}
        self._stacked_names: dict[Node, list[str]] = {}
        for name, call in ((key, call) for key in calls for call in calls[key]):
            x, y, factors = call.candidate.x, call.candidate.y, call.candidate.factors
            self._replacements[call.candidate.nodes[-1]] = (
                name,
                partial(_apply_activation, x, factors, y),
            )
            for tangent, result, nodes in call.derivatives:
                self._replacements[nodes[-1]] = name, partial(_differentiate, x, tangent, result)
            for scan in call.layer_scans:
                self._stacked_names.setdefault(scan, []).append(name)
        self._names_by_ancestor: dict[Node, list[str]] = {}
        for node, (name, _) in self._replacements.items():
            for ancestor in node.iterate_ancestors():
                self._names_by_ancestor.setdefault(ancestor, []).append(name)

    def evaluate(self, graph: Graph, activations: Activations, *inputs: Any) -> list[Any]:
        env = dict(zip(graph.inputs, inputs, strict=True))
        self._evaluate_nodes(graph.nodes, env, activations)
        return _read_values(env, graph.outputs)

    def _evaluate_nodes(
        self, nodes: list[Node], env: _Environment, activations: Activations
    ) -> None:
        for node in nodes:
            _jax_compat.call_in_context(node.equation, self._evaluate_node, node, env, activations)

    def _evaluate_node(self, node: Node, env: _Environment, activations: Activations) -> None:
        if node not in self._names_by_ancestor:
            outputs = _jax_compat.bind_equation(node.equation, *_read_values(env, node.inputs))
        elif node in self._replacements:
            name, compute_output = self._replacements[node]
            outputs = [compute_output(activations[name], env)]
        elif node.children is not None:
            return self._evaluate_nodes(node.children, env, activations)
        else:
            outputs = self._rebuild_node(node, activations, _read_values(env, node.inputs))
        return env.update(zip(node.outputs, outputs, strict=True))

    def _rebuild_node(self, node: Node, activations: Activations, inputs: list[Any]) -> Any:
        bodies = [partial(self.evaluate, body, activations) for body in node.bodies]
        match node.name:
            case "scan":
                return self._rebuild_scan(node, activations, inputs)
            case "while":
                return _rebuild_while(_jax_compat.split_loop_operands(node.params, inputs), *bodies)
            case "cond":
                return jax.lax.switch(inputs[0], bodies, *inputs[1:])
            case "remat2":
                options = _jax_compat.get_remat_options(node.params)
                return jax.checkpoint(bodies[0], **options)(*inputs)
            case "jit":
                options = _jax_compat.get_jit_options(node.params)
                return jax.jit(lambda *args: tuple(bodies[0](*args)), **options)(*inputs)
            case _:
                options = _jax_compat.get_shard_map_options(node.params)
                options["in_specs"] = PartitionSpec(), *options["in_specs"]
                options["out_specs"] = list(options["out_specs"])
                used = {name: activations[name] for name in self._names_by_ancestor[node]}
                body = partial(self.evaluate, node.bodies[0])
                return jax.shard_map(body, **options)(used, *inputs)

    def _rebuild_scan(self, node: Node, activations: Activations, inputs: list[Any]) -> list[Any]:
        _, constants, carry, xs = _jax_compat.split_loop_operands(node.params, inputs)
        stacked = {name: activations[name] for name in self._stacked_names.get(node, ())}

        def take_step(carry: list[Any], scanned: Any) -> tuple[list[Any], list[Any]]:
            xs, layer = scanned
            outputs = self.evaluate(
                node.bodies[0], {**activations, **layer}, *constants, *carry, *xs
            )
            return outputs[: len(carry)], outputs[len(carry) :]

        # `scan` accepts a symbolic length only from its inputs.
        options = _jax_compat.get_scan_options(node.params)
        options["length"] = None if xs else options["length"]
        carry, ys = jax.lax.scan(take_step, list(carry), (xs, stacked), **options)
        return [*carry, *ys]


def _rebuild_while(operands: _jax_compat.LoopOperands[Any], *bodies: Callable[..., Any]) -> Any:
    """After `vmap`, the predicate has the carry's leading axes, and a finished row must stay."""

    def compute_predicate(carry: list[Any]) -> jax.Array:
        return jnp.asarray(bodies[0](*operands.condition_constants, *carry)[0])

    def take_step(state: tuple[jax.Array, list[Any]]) -> tuple[jax.Array, list[Any]]:
        predicate, carry = state
        new_carry = bodies[1](*operands.constants, *carry)
        if predicate.ndim:
            axes = range(predicate.ndim)
            masks = (jax.lax.broadcast_in_dim(predicate, jnp.shape(x), axes) for x in carry)
            new_carry = list(map(jax.lax.select, masks, new_carry, carry))
        return compute_predicate(new_carry), new_carry

    carry = list(operands.carry)
    initial_state = compute_predicate(carry), carry
    return jax.lax.while_loop(lambda state: state[0].any(), take_step, initial_state)[1]


def _read_values(env: _Environment, values: Sequence[Value]) -> list[Any]:
    return [env.get(value, value.data) for value in values]


def _apply_activation(
    x: Value, factors: Sequence[Value], y: Value, activation: Any, env: _Environment
) -> Any:
    array, *multipliers = _read_values(env, [x, *factors])
    result = _call_activation(activation, y.aval.dtype, array)
    for multiplier in multipliers:
        result *= multiplier
    return result


def _differentiate(
    x: Value, tangent: Value, result: Value, activation: Any, env: _Environment
) -> Any:
    """The Jacobian is diagonal, so `vjp` serves both modes, and every activation supports it."""
    array, multiplier = _read_values(env, [x, tangent])
    y, pull_back = jax.vjp(partial(_call_activation, activation, result.aval.dtype), array)
    return pull_back(jnp.ones_like(y))[0].astype(y.dtype) * jnp.asarray(multiplier, y.dtype)


def _call_activation(activation: Any, dtype: Any, x: Any) -> Any:
    mesh = jax.sharding.get_abstract_mesh()

    def move_to_mesh(leaf: Any) -> Any:
        """`auto_axes` and `explicit_axes` change the mesh's axis types."""
        if not isinstance(leaf, jax.Array):
            return leaf
        old_mesh = jax.typeof(leaf).sharding.mesh
        is_usable = old_mesh.empty or old_mesh == mesh or mesh.manual_axes
        return leaf if is_usable else jax.sharding.reshard(leaf, PartitionSpec())

    activation = activation if mesh.empty else jax.tree.map(move_to_mesh, activation)
    x = jnp.asarray(x, dtype) if dtype.itemsize > x.dtype.itemsize else x
    return activation(x).astype(dtype)
