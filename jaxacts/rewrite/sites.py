"""Lists the activation sites of a traced function, with stable names."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from jaxacts._recognition.expression import Expression
from jaxacts._recognition.graph import Graph, Node
from jaxacts.rewrite import channels, obstacles
from jaxacts.rewrite.candidates import Candidate, Kind, find_candidates
from jaxacts.rewrite.dataflow import ACTIVATION_OUTPUT, analyze_dataflow
from jaxacts.rewrite.derivatives import Derivative, pair_with_derivatives
from jaxacts.rewrite.roles import Role, find_role
from jaxacts.rewrite.sources import Sources, find_defining_line, is_in_jaxacts
from jaxacts.rewrite.tracing import TracedCall, pause_garbage_collection
from jaxacts.rewrite.weights import WeightFinder, Weights


@dataclasses.dataclass(frozen=True)
class ActivationSite:
    """The activation of one layer.

    Attributes:
        name: The module path or calling function, then the activation and its index there.
        function: Such as `"gelu"` or `"sin"`. Without a common name it is `"custom"` for a
            rectifier, and otherwise `"elementwise"`.
        shape: The shape of its input in the first call. Inside `vmap` it includes the mapped axis,
            and inside `shard_map` it is that of one shard.
        dtype: The dtype of its input.
        source: The file and line of the call, outside JAX and neural network libraries.
        stack_shape: The length of each enclosing scan over layers, the outermost first. The
            parameters have these leading axes.
        is_gate: Whether it is a function such as sigmoid, tanh or sine, which only `where` selects.
        call_count: The number of calls of the layer in the example. A `scan` counts once.
    """

    name: str
    function: str
    shape: tuple[int, ...]
    dtype: Any
    source: str
    stack_shape: tuple[int, ...] = ()
    is_gate: bool = False
    call_count: int = 1

    def format_source(self) -> str:
        """Returns `source` without its directory."""
        return self.source.rpartition("/")[2]

    def format_input(self) -> str:
        """Returns its stack shape, dtype and shape, as in `12 × float32[8,64]`."""
        layers = "".join(f"{length} × " for length in self.stack_shape)
        return f"{layers}{self.dtype}[{','.join(map(str, self.shape))}]"


class Call(NamedTuple):
    """One evaluation of an activation in the graph."""

    candidate: Candidate
    role: Role
    layer_scans: list[Node]
    derivatives: list[Derivative]

    @property
    def stack_shape(self) -> tuple[int, ...]:
        return tuple(scan.params["length"] for scan in self.layer_scans)


class LayerKey(NamedTuple):
    """Equal for the calls of one layer, in one trace or in several."""

    function: Hashable
    line: str
    weights: Weights
    stack_shape: tuple[int, ...]
    # Among the calls after one evaluation of the layer, such as the gates of an LSTM. Among all
    # the calls if they have no weights, or must not share an activation.
    call_index: int = 0
    # Only if the calls with these weights differ in it.
    channel_count: int | None = None


class LocatedSite(NamedTuple):
    site: ActivationSite
    key: LayerKey
    calls: list[Call]
    role: Role

    @property
    def candidate(self) -> Candidate:
        return self.calls[0].candidate

    @property
    def group(self) -> str:
        """The name without its index."""
        return remove_index(self.site.name)

    def find_obstacle(self) -> str | None:
        """Returns why it cannot be replaced. Replacing only some calls would split the layer."""
        causes = (obstacles.find_obstacle(c.candidate, bool(c.derivatives)) for c in self.calls)
        return next(filter(None, causes), None)


def remove_index(site_name: str) -> str:
    return site_name.rpartition("_")[0]


@pause_garbage_collection()
def locate_sites(
    traced: TracedCall, stack_scans: bool | None = None, share_calls: bool = True
) -> list[LocatedSite]:
    """Returns the activations, gates, clamps and losses of a trace, in program order."""
    calls, sources = _list_calls(traced.graph, stack_scans), Sources()
    finder = WeightFinder(traced.paths, [call.candidate for call in calls], sources)
    layers: dict[LayerKey, list[Call]] = {}
    call_counts: collections.Counter[Hashable] = collections.Counter()
    for call in calls:
        candidate = call.candidate
        weights, evaluation = finder.find_weights(candidate)
        key = LayerKey(
            (candidate.name, _sample_expression(candidate.expression)),
            find_defining_line(candidate.nodes[-1]),
            weights,
            call.stack_shape,
        )
        counter_key = key, evaluation if share_calls and weights else None
        layers.setdefault(key._replace(call_index=call_counts[counter_key]), []).append(call)
        call_counts[counter_key] += 1
    layers = dict(item for key in layers for item in _split_by_channel_count(key, layers[key]))

    # Names are stored keys. A clamp or a gate has an index in every role, and any other loss last.
    sites, indices = {}, collections.Counter[str]()
    for key in sorted(layers, key=lambda key: all(map(_is_rectifier_in_loss, layers[key]))):
        candidate, roles = layers[key][0].candidate, [call.role for call in layers[key]]
        path, source = sources.find_caller(candidate.nodes[-1])
        group = "/".join([*path, candidate.name])
        site = ActivationSite(
            f"{group}_{indices[group]}",
            candidate.name,
            candidate.x.aval.shape,
            candidate.x.aval.dtype,
            source,
            key.stack_shape,
            candidate.kind >= Kind.GATE,
            len(roles),
        )
        indices[group] += 1
        role = Role.ACTIVATION if Role.ACTIVATION in roles else roles[0]
        sites[key] = LocatedSite(site, key, layers[key], role)
    return [sites[key] for key in layers]


def _split_by_channel_count(key: LayerKey, calls: list[Call]) -> list[tuple[LayerKey, list[Call]]]:
    if len({call.candidate.x.aval.shape for call in calls}) == 1:
        return [(key, calls)]
    groups: dict[int | None, list[Call]] = {}
    for call in calls:
        groups.setdefault(channels.count_channels(call.candidate), []).append(call)
    if len(groups.keys() - {None}) < 2:
        return [(key, calls)]
    return [(key._replace(channel_count=count), group) for count, group in groups.items()]


def _list_calls(graph: Graph, stack_scans: bool | None) -> list[Call]:
    layer_scans, calls = analyze_dataflow(graph), []
    candidates = [c for c in _iterate_candidates(graph) if not is_in_jaxacts(c.nodes[-1])]
    for candidate, derivatives in pair_with_derivatives(candidates):
        if role := find_role(candidate):
            scans = [
                node
                for node in candidate.nodes[-1].iterate_ancestors()
                if node.name == "scan"
                and (node in layer_scans if stack_scans is None else stack_scans)
            ]
            candidate.y.flags |= ACTIVATION_OUTPUT
            calls.append(Call(candidate, role, scans[::-1], derivatives))
    return calls


def _iterate_candidates(graph: Graph) -> Iterator[Candidate]:
    candidates = {candidate.nodes[-1]: candidate for candidate in find_candidates(graph)}
    for node in graph.leaves:
        if node in candidates:
            yield candidates[node]
        for body in node.bodies:
            yield from _iterate_candidates(body)


def _is_rectifier_in_loss(call: Call) -> bool:
    return call.role is Role.LOSS and call.candidate.kind is not Kind.GATE


@lru_cache(maxsize=256)
def _sample_expression(expression: Expression) -> Hashable:
    """Tells apart functions with one name, such as leaky ReLUs with different slopes."""
    return tuple(expression.evaluate_float64(np.array([-7.3, -1.1, 0.6, 2.9])).round(3))
