"""Traces a model on a dataset, to reject mismatches before anything is compiled or saved."""

import dataclasses
import math
from typing import Any, Self

import jax
import numpy as np

from jaxacts._recognition.graph import Graph, Value
from jaxacts.experiments.data import Dataset, Split
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.tasks import Task
from jaxacts.experiments.training.adapters import ModelAdapter
from jaxacts.experiments.training.adapters.base import explain_trace_errors
from jaxacts.experiments.training.inputs import get_abstract_batch

# Between an input and the lookup of its embedding, these leave the tokens unchanged.
_INDEX_PRIMITIVES = ("broadcast_in_dim", "convert_element_type", "reshape", "select_n", "transpose")


@dataclasses.dataclass(frozen=True)
class ForwardPass:
    """What tracing a model's evaluation shows.

    Attributes:
        outputs: Their shapes and dtypes.
        vocabulary_sizes: For each leaf of the inputs, the row count of the table that it indexes.
        values_per_example: The total size of the intermediate arrays, divided by the batch size.
    """

    task: Task
    outputs: Any
    vocabulary_sizes: list[float]
    values_per_example: float
    has_convolution: bool

    @classmethod
    def trace(cls, adapter: ModelAdapter, dataset: Dataset, task: Task) -> Self:
        """Raises ``UserError`` unless both modes of the model suit the data and the task."""
        batch_size = get_trace_batch_size(dataset)
        x = get_abstract_batch(dataset, batch_size)
        targets = jax.tree.map(
            lambda y: jax.ShapeDtypeStruct((batch_size, *y.shape[1:]), y.dtype),
            dataset.train.labels,
        )
        with explain_trace_errors(adapter.name, x):
            variables, output = adapter.trace_training(x)
            traced = jax.jit(lambda x, variables: adapter.predict(variables, x)).trace(x, variables)
        outputs = jax.tree.map(lambda y: jax.ShapeDtypeStruct(y.shape, y.dtype), traced.out_info)
        for mode_outputs in outputs, output.outputs:
            task.validate_shapes(mode_outputs, x, targets)
        if not jax.tree.leaves(variables.get("params")):
            raise UserError(f"{adapter.name} has no parameters to train.")
        # nn.scan stacks a scalar per layer, so only a dependence on the batch size is ambiguous.
        if any(loss.size > 1 for loss in output.sown_losses):
            _, doubled = adapter.trace_training(get_abstract_batch(dataset, 2 * batch_size))
            for loss, other in zip(output.sown_losses, doubled.sown_losses, strict=True):
                if loss.shape != other.shape:
                    raise UserError(
                        f"A sown loss has shape {loss.shape} for a batch of {batch_size} "
                        "examples; expected a scalar. Reduce it with mean() or sum()."
                    )
        graph = Graph(traced.jaxpr)
        inputs = graph.inputs[: len(jax.tree.leaves(x))]
        forward_pass = cls(
            task,
            outputs,
            [_find_vocabulary_size(value) for value in inputs],
            _count_values(graph) / batch_size,
            "conv_general_dilated" in _collect_primitive_names(graph),
        )
        forward_pass.validate_examples(dataset.train)
        forward_pass.validate_examples(dataset.test)
        return forward_pass

    def validate_examples(self, split: Split) -> None:
        """Rejects an index out of range, which JAX would clamp or wrap, or turn into NaN."""
        self.task.validate_targets(self.outputs, split.images, split.labels)
        leaves = jax.tree.leaves(split.images)
        for tokens, size in zip(leaves, self.vocabulary_sizes, strict=True):
            if size == math.inf:
                continue
            # Padding can be negative.
            mask = self.task.get_mask(split.images, tokens.astype(np.int32, copy=False))
            for token in tokens.min(initial=0, where=True if mask is None else mask), tokens.max():
                if not 0 <= int(token) < size:
                    raise UserError(
                        f"The input token {token} is outside the model's vocabulary: its "
                        f"embedding has {size} rows, so expected 0 to {size - 1}."
                    )


def get_trace_batch_size(dataset: Dataset) -> int:
    return min(256, len(jax.tree.leaves(dataset.train.labels)[0]))


def _find_vocabulary_size(tokens: Value) -> float:
    """Returns the row count of the smallest table in which ``tokens`` are looked up."""
    if not np.issubdtype(tokens.aval.dtype, np.integer):
        return math.inf
    sizes = [math.inf]
    for node in tokens.consumers:
        if node.name == "gather" and node.inputs[1] is tokens:
            axes = node.equation.params["dimension_numbers"].start_index_map
            sizes += [node.inputs[0].aval.shape[0]] * (axes == (0,))
        elif node.name in _INDEX_PRIMITIVES and _keeps_tokens(node, tokens):
            sizes.append(_find_vocabulary_size(node.outputs[0]))
    return min(sizes)


def _keeps_tokens(node: Any, tokens: Value) -> bool:
    """Of selections, only JAX's wrapping of negative indices does; others may replace padding."""
    others = [value for value in node.inputs[1:] if value is not tokens]
    return node.name != "select_n" or all(v.producer and v.producer.name == "add" for v in others)


def _count_values(graph: Graph) -> float:
    return sum(
        sum(getattr(value.aval, "size", 0) for value in node.outputs)
        + node.equation.params.get("length", 1) * sum(map(_count_values, node.bodies))
        for node in graph.leaves
    )


def _collect_primitive_names(graph: Graph) -> set[str]:
    bodies = (body for node in graph.leaves for body in node.bodies)
    return {node.name for node in graph.leaves}.union(*map(_collect_primitive_names, bodies))
