"""Evaluates a graph with an activation at each selected site.

Only the calls, loops and branches that contain a site are rebuilt, through JAX's public
transformations. Every other equation is bound as it was traced.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.sharding import PartitionSpec, Sharding

from jaxacts._recognition.graph import Graph, Node, Value, is_floating
from jaxacts.rewrite.dataflow import get_scan_partition
from jaxacts.rewrite.sites import LocatedSite

type Activations = Mapping[str, Any]

_MAX_COMPARED_SIZE = 1 << 26


class Evaluator:
    def __init__(self, sites: Sequence[LocatedSite]) -> None:
        self._sites_by_node = {site.candidate.nodes[-1]: site for site in sites}
        # A site's other nodes are still evaluated, for dead code that reads them. XLA removes both.
        self._rebuilt_nodes = {
            ancestor for node in self._sites_by_node for ancestor in node.iterate_ancestors()
        }

    def evaluate(self, graph: Graph, activations: Activations, *inputs: Any) -> list[Any]:
        env = dict(zip(graph.inputs, inputs, strict=True))
        self._evaluate_nodes(graph.nodes, env, activations)
        return _read_values(env, graph.outputs)

    def _evaluate_nodes(
        self, nodes: list[Node], env: dict[Value, Any], activations: Activations
    ) -> None:
        for node in nodes:
            source_info = node.equation.source_info
            name_stack = source_info_util.current_name_stack() + source_info.name_stack
            context = source_info_util.user_context(source_info.traceback, name_stack=name_stack)
            with context, node.equation.ctx.manager:
                if site := self._sites_by_node.get(node):
                    env[site.candidate.y] = _apply_activation(site, activations, env)
                elif node not in self._rebuilt_nodes:
                    env.update(zip(node.outputs, _bind_equation(node, env), strict=True))
                elif node.children is not None:
                    _constrain_values(env, node.inputs, node.equation.params.get("in_shardings"))
                    self._evaluate_nodes(node.children, env, activations)
                    _constrain_values(env, node.outputs, node.equation.params.get("out_shardings"))
                else:
                    outputs = self._rebuild_node(node, activations, _read_values(env, node.inputs))
                    env.update(zip(node.outputs, outputs, strict=True))

    def _rebuild_node(self, node: Node, activations: Activations, inputs: list[Any]) -> Any:
        params = node.equation.params
        bodies = [partial(self.evaluate, body, activations) for body in node.bodies]
        match node.name:
            case "scan":
                return self._rebuild_scan(node, activations, inputs)
            case "cond":
                return jax.lax.switch(inputs[0], bodies, *inputs[1:])
            case "remat2":
                options = {"policy": params["policy"], "prevent_cse": params["prevent_cse"]}
                return jax.checkpoint(bodies[0], **options)(*inputs)
            case "while":
                by_name = dict(
                    zip((k for k in params if k.endswith("_jaxpr")), bodies, strict=True)
                )
                start = params["cond_nconsts"]
                stop = start + params["body_nconsts"]
                return jax.lax.while_loop(
                    lambda carry: by_name["cond_jaxpr"](*inputs[:start], *carry)[0],
                    lambda carry: by_name["body_jaxpr"](*inputs[start:stop], *carry),
                    inputs[stop:],
                )
            case _:
                return jax.shard_map(
                    partial(self.evaluate, node.bodies[0]),
                    mesh=params["mesh"],
                    in_specs=(PartitionSpec(), *params["in_specs"]),
                    out_specs=list(params["out_specs"]),
                    axis_names=params["newly_manual_axes"],
                    check_vma=params["check_vma"],
                )(self._select_activations(node, activations), *inputs)

    def _rebuild_scan(self, node: Node, activations: Activations, inputs: list[Any]) -> list[Any]:
        params, (start, carry_count) = node.equation.params, get_scan_partition(node)
        constants, carry, xs = (
            inputs[:start],
            inputs[start:][:carry_count],
            inputs[start + carry_count :],
        )
        sites = self._sites_by_node.values()
        stacked = {s.site.name: activations[s.site.name] for s in sites if node in s.layer_scans}

        def take_step(carry: list[Any], scanned: Any) -> tuple[list[Any], list[Any]]:
            xs, layer = scanned
            outputs = self.evaluate(
                node.bodies[0], {**activations, **layer}, *constants, *carry, *xs
            )
            return outputs[:carry_count], outputs[carry_count:]

        # `scan` accepts a symbolic length only from its inputs.
        options = {"reverse": params["reverse"], "unroll": params["unroll"]}
        options["length"] = None if xs else params["length"]
        carry, ys = jax.lax.scan(take_step, carry, (xs, stacked), **options)
        return [*carry, *ys]

    def _select_activations(self, node: Node, activations: Activations) -> dict[str, Any]:
        return {
            site.site.name: activations[site.site.name]
            for last_node, site in self._sites_by_node.items()
            if node in last_node.iterate_ancestors()
        }


def has_surrogate_derivative(node: Node) -> bool:
    """Whether a `custom_jvp` rule differs from its function's derivative, on random inputs."""
    rng, callee = np.random.default_rng(0), node.equation.params["call_jaxpr"]
    graph = Graph(callee)
    # Inside `shard_map`, or with large arrays, the comparison is not worth running.
    if sum(value.aval.size for value in node.inputs) > _MAX_COMPARED_SIZE or any(
        ancestor.name == "shard_map" for ancestor in node.iterate_ancestors()
    ):
        return True
    inputs = [np.asarray(rng.normal(size=v.aval.shape), v.aval.dtype) for v in node.inputs]
    indices = [index for index, value in enumerate(node.inputs) if is_floating(value)]

    def differentiate(function: Any) -> list[jax.Array]:
        def call(*arrays: Any) -> list[Any]:
            merged = dict(enumerate(inputs)) | dict(zip(indices, arrays, strict=True))
            outputs = zip(function(*merged.values()), node.outputs, strict=True)
            return [output for output, value in outputs if is_floating(value)]

        primals = [inputs[index] for index in indices]
        return jax.jvp(call, primals, primals)[1]  # type: ignore[no-any-return]

    params = node.equation.primitive.get_bind_params(node.equation.params)
    with jax.core.eval_context():
        actual = differentiate(lambda *arrays: node.equation.primitive.bind(*arrays, **params))
        expected = differentiate(partial(Evaluator([]).evaluate, graph, {}))
    pairs = ((np.float32(a), np.float32(b)) for a, b in zip(actual, expected, strict=True))
    return any(np.abs(a - b).max(initial=0) > 0.02 * np.abs(b).max(initial=0) for a, b in pairs)


def _read_values(env: Mapping[Value, Any], values: Sequence[Value]) -> list[Any]:
    return [env.get(value, value.data) for value in values]


def _bind_equation(node: Node, env: Mapping[Value, Any]) -> Sequence[Any]:
    primitive = node.equation.primitive
    params = primitive.get_bind_params(node.equation.params)
    result = primitive.bind(*_read_values(env, node.inputs), **params)
    return result if primitive.multiple_results else [result]


def _apply_activation(site: LocatedSite, activations: Activations, env: Mapping[Value, Any]) -> Any:
    (x,), dtype = _read_values(env, [site.candidate.x]), site.candidate.y.aval.dtype
    if dtype.itemsize > x.dtype.itemsize:
        x = jnp.asarray(x, dtype)
    return activations[site.site.name](x).astype(dtype)


def _constrain_values(env: dict[Value, Any], values: list[Value], shardings: Any) -> None:
    """Keeps the shardings of a `jit` call that is inlined."""
    for value, sharding in zip(values, shardings or (), strict=False):
        if isinstance(sharding, Sharding) and value in env:
            env[value] = jax.lax.with_sharding_constraint(env[value], sharding)
