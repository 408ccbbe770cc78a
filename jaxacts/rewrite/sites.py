"""Lists the activation sites of a traced function, with stable names."""

import collections
import dataclasses
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxacts._recognition.graph import Graph, Node
from jaxacts.rewrite.candidates import CUSTOM, GATE_NAMES, Candidate, find_candidates
from jaxacts.rewrite.dataflow import Dataflow

_REBUILT_PRIMITIVES = ("scan", "while", "cond", "remat2", "shard_map")
_LIBRARIES = ("jax", "flax", "equinox", "haiku", "optax")
_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_JAXACTS_SCOPE = "jaxacts."


@dataclasses.dataclass(frozen=True)
class ActivationSite:
    """One call of an activation function.

    Attributes:
        name: The module path or calling function, then the activation and its index there.
        function: Such as `"gelu"`, or `"custom"` for a rectifier that has no common name.
        shape: The shape of its input. Inside `vmap` it includes the mapped axis, and inside
            `shard_map` it is that of one shard.
        dtype: The dtype of its input.
        source: The file and line of the call, outside JAX and neural network libraries.
        stack_shape: The length of each enclosing scan over layers, the outermost first. The
            parameters have these leading axes.
        is_gate: Whether it is a function such as sigmoid or tanh, which only `where` selects.
    """

    name: str
    function: str
    shape: tuple[int, ...]
    dtype: Any
    source: str
    stack_shape: tuple[int, ...] = ()
    is_gate: bool = False


class LocatedSite(NamedTuple):
    site: ActivationSite
    candidate: Candidate
    layer_scans: list[Node]
    obstacle: str | None  # Why it cannot be replaced.

    @property
    def group(self) -> str:
        """The name without its index."""
        return self.site.name.rpartition("_")[0]


def locate_sites(graph: Graph, stack_scans: bool | None = None) -> list[LocatedSite]:
    """Returns the activations and gates in `graph` and its bodies, in program order."""
    dataflow, sites = Dataflow(graph), []
    counts: collections.Counter[str] = collections.Counter()
    for candidate in _iterate_candidates(graph):
        x, y, nodes, function = candidate[:4]
        ancestors = list(nodes[-1].iterate_ancestors())[::-1]
        name_stack = [
            item for node in ancestors for item in node.equation.source_info.name_stack.stack
        ]
        scopes = [item.name for item in name_stack if type(item).__name__ == "Scope"]
        if _is_in_jaxacts(ancestors, scopes):
            continue
        is_gate = function in GATE_NAMES
        if not (is_gate or dataflow.is_activation(x, y, nodes, is_known=function != CUSTOM)):
            continue
        caller, source = _find_caller(ancestors)
        path = [scope for scope in scopes if not scope.startswith(_JAXACTS_SCOPE)] or caller
        group = "/".join([*path, function])
        scans = [
            node
            for node in ancestors
            if node.name == "scan"
            and (dataflow.is_over_layers(node) if stack_scans is None else stack_scans)
        ]
        stack_shape = tuple(scan.equation.params["length"] for scan in scans)
        site = ActivationSite(
            f"{group}_{counts[group]}",
            function,
            x.aval.shape,
            x.aval.dtype,
            source,
            stack_shape,
            is_gate,
        )
        counts[group] += 1
        transforms = {item.name for item in name_stack if type(item).__name__ == "Transform"}
        sites.append(LocatedSite(site, candidate, scans, _find_obstacle(ancestors, transforms)))
    return sites


def _iterate_candidates(graph: Graph) -> Iterator[Candidate]:
    candidates = {candidate.nodes[-1]: candidate for candidate in find_candidates(graph)}
    for node in graph.leaves:
        if node in candidates:
            yield candidates[node]
        for body in node.bodies:
            yield from _iterate_candidates(body)


def _is_in_jaxacts(ancestors: list[Node], scopes: list[str]) -> bool:
    """Whether the site is part of a jaxacts activation, such as the ReLU inside BReLU."""
    layers = {scope for scope in scopes if scope.startswith(_JAXACTS_SCOPE)}
    callees = (node.equation.params["jaxpr"] for node in ancestors if node.name == "jit")
    files = (getattr(callee, "jaxpr", callee).debug_info.func_filename or "" for callee in callees)
    directory = str(_PACKAGE_DIRECTORY / "_activations")
    return bool(layers - {"jaxacts.Elementwise"}) or any(f.startswith(directory) for f in files)


def _find_obstacle(ancestors: list[Node], transforms: set[str]) -> str | None:
    if transforms & {"jvp", "transpose"}:
        return "its derivative is part of the function; rewrite the function before differentiating"
    for node in ancestors:
        is_platform_branch = "branches_platforms" in node.equation.params
        if node.bodies and (node.name not in _REBUILT_PRIMITIVES or is_platform_branch):
            return f"it is inside {node.name.removesuffix('_call')}"
    return None


def _find_caller(ancestors: list[Node]) -> tuple[list[str], str]:
    """Returns the innermost user frame's class or function name, if it has one, and its line."""
    modules = (sys.modules[name] for name in _LIBRARIES if name in sys.modules)
    directories = (
        *(f"{Path(str(module.__file__)).parent}/" for module in modules),
        *(
            f"{_PACKAGE_DIRECTORY}/{prefix}"
            for prefix in ("_", "linen", "nnx", "experiments/training")
        ),
    )
    for node in reversed(ancestors):
        traceback: Any = node.equation.source_info.traceback
        for frame in traceback.frames if traceback else ():
            if frame.file_name.startswith(str(_PACKAGE_DIRECTORY / "rewrite")):
                break
            if not frame.file_name.startswith(directories):
                name = frame.function_name.rpartition("<locals>.")[2].removesuffix(".__call__")
                path = [] if name.endswith(">") else [name]
                return path, f"{frame.file_name}:{frame.line_num}"
    return [], "unknown"
