"""Traces a call whose function and arguments may hold static values and mutable state."""

import contextlib
import dataclasses
import gc
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.tree_util import KeyPath

from jaxacts import _introspection, _jax_compat
from jaxacts._recognition.graph import Graph, Value

_ARRAY_TYPES = (jax.Array, np.ndarray, jax.ShapeDtypeStruct, jax.Ref)


@dataclasses.dataclass(frozen=True)
class TracedCall:
    """A call as a graph.

    Attributes:
        arrays: The values of the graph's inputs.
        paths: The path of each input among the arguments.
        static_leaves: The other leaves of the arguments, by their paths.
        finish: Maps the graph's outputs to the call's result, and writes back updated state.
    """

    graph: Graph
    arrays: list[Any]
    paths: Mapping[Value, KeyPath]
    static_leaves: Mapping[KeyPath, Any]
    has_side_effects: bool
    finish: Callable[[Sequence[Any]], Any]


def trace_call(fn: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TracedCall:
    """Traces `fn(*args, **kwargs)`. Arrays are inputs, and all other leaves are static."""
    if not callable(fn):
        raise TypeError(f"fn must be callable, got {type(fn).__name__}.")
    if inspect.ismethod(fn):  # Its object may hold arrays and state.
        fn, args = fn.__func__, (fn.__self__, *args)
    stateless = _introspection.split_state((fn, args, kwargs))
    arrays, unflatten_inputs = _flatten_arrays(stateless.tree)
    unflatten_outputs: Any = None

    def call_flat(*arrays: Any) -> list[Any]:
        nonlocal unflatten_outputs
        (fn, args, kwargs), get_updates = stateless.merge(unflatten_inputs(arrays))
        result = fn(*args, **kwargs)
        outputs, unflatten_outputs = _flatten_arrays((result, get_updates()))
        return outputs

    def finish(outputs: Sequence[Any]) -> Any:
        result, updates = unflatten_outputs(outputs)
        with _explain_state_error():
            stateless.update(updates)
        return result

    with _explain_state_error():
        jaxpr = jax.make_jaxpr(call_flat)(*arrays)
    with pause_garbage_collection():
        graph, leaves = Graph(jaxpr), jax.tree.leaves_with_path(stateless.tree)
    paths = (path for path, leaf in leaves if isinstance(leaf, _ARRAY_TYPES))
    return TracedCall(
        graph,
        arrays,
        dict(zip(graph.inputs, paths, strict=True)),
        {path: leaf for path, leaf in leaves if not isinstance(leaf, _ARRAY_TYPES)},
        _jax_compat.has_side_effects(jaxpr),
        finish,
    )


@contextlib.contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """A large graph's objects all survive, so collections would only double the time to make it."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextlib.contextmanager
def _explain_state_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error).__name__ == "TraceContextError":  # Flax's, which is not imported here.
            error.add_note(
                "An NNX module with state must be an argument: rewrite lambda model, x: model(x), "
                "and call new_fn(activations, model, x) under nnx.jit."
            )
        raise


def _flatten_arrays(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    leaves, treedef = jax.tree.flatten(tree)
    indices = [index for index, leaf in enumerate(leaves) if isinstance(leaf, _ARRAY_TYPES)]
    static_leaves = [None if isinstance(leaf, _ARRAY_TYPES) else leaf for leaf in leaves]

    def unflatten(arrays: Sequence[Any]) -> Any:
        by_index = dict(zip(indices, arrays, strict=True))
        return jax.tree.unflatten(
            treedef, [by_index.get(i, leaf) for i, leaf in enumerate(static_leaves)]
        )

    return [leaves[index] for index in indices], unflatten
