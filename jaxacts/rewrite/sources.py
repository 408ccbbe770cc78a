"""Where in the user's code a node was traced."""

import sys
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType

from jaxacts import _jax_compat
from jaxacts._jax_compat import JAX_DIRECTORY, Frame
from jaxacts._recognition.graph import Node

_PACKAGE_DIRECTORY = Path(__file__).parent.parent
_REWRITE_DIRECTORY = str(_PACKAGE_DIRECTORY / "rewrite")
_LIBRARIES = ("jax", "flax", "equinox", "haiku", "keras", "optax")
# Their frames are not the user's, so they appear in no site's name.
_INTERNAL_PREFIXES = ("_", "linen", "nnx", "experiments/training")
_JAXACTS_SCOPE = "jaxacts."


class Sources:
    """Reads the Python stacks and named scopes of one trace."""

    def __init__(self) -> None:
        modules = (sys.modules[name] for name in _LIBRARIES if name in sys.modules)
        self._library_directories = (
            *(f"{Path(str(module.__file__)).parent}/" for module in modules),
            *(f"{_PACKAGE_DIRECTORY}/{prefix}" for prefix in _INTERNAL_PREFIXES),
        )
        self._user_frames: dict[Node, list[Frame]] = {}

    def find_caller(self, node: Node) -> tuple[list[str], str]:
        """Returns the node's scopes or else its calling class or function, and its source line."""
        scopes = [scope for scope in _list_scopes(node) if not scope.startswith(_JAXACTS_SCOPE)]
        for ancestor in node.iterate_ancestors():
            for code, offset in self._list_user_frames(ancestor):
                name = code.co_qualname.rpartition("<locals>.")[2].removesuffix(".__call__")
                return scopes or [name] * (not name.endswith(">")), _format_line(code, offset)
        return scopes, "unknown"

    def measure_proximity(self, first: Node, second: Node) -> tuple[int, int]:
        """Returns how much of their call stacks two nodes share, given in program order.

        It is lowest if `second` comes first in their function, and thus in a later iteration.
        """
        paths = (list(node.iterate_ancestors())[::-1] for node in (first, second))
        depth, nodes = next(
            (depth, pair)
            for depth, pair in enumerate(zip(*paths, strict=False))
            if len({*pair}) > 1
        )
        stacks, shared_count = (self._list_user_frames(node)[::-1] for node in nodes), 0
        for (code, offset), (other_code, other_offset) in zip(*stacks, strict=False):
            if code is not other_code:
                break
            if offset != other_offset:
                return (depth, shared_count + 1) if offset < other_offset else (-1, 0)
            shared_count += 2
        return depth, shared_count

    def _list_user_frames(self, node: Node) -> list[Frame]:
        if node not in self._user_frames:
            self._user_frames[node] = [
                frame
                for frame in _iterate_frames(node)
                if not frame[0].co_filename.startswith(self._library_directories)
            ]
        return self._user_frames[node]


def find_defining_frame(node: Node) -> Frame | None:
    """Returns the innermost frame outside JAX. In a library's layer, all its callers share it."""
    frames = (frame for ancestor in node.iterate_ancestors() for frame in _iterate_frames(ancestor))
    return next((f for f in frames if not f[0].co_filename.startswith(JAX_DIRECTORY)), None)


def find_defining_line(node: Node) -> str:
    return _format_line(*frame) if (frame := find_defining_frame(node)) else "unknown"


def is_in_jaxacts(node: Node) -> bool:
    """Whether `node` is part of a jaxacts activation, such as the ReLU inside BReLU."""
    layers = {scope for scope in _list_scopes(node) if scope.startswith(_JAXACTS_SCOPE)}
    calls = (ancestor for ancestor in node.iterate_ancestors() if ancestor.name == "jit")
    files = (
        _jax_compat.get_definition_file(_jax_compat.get_jit_jaxpr(call.params)) for call in calls
    )
    directory = f"{_PACKAGE_DIRECTORY}/_activations"
    return bool(layers - {"jaxacts.Elementwise"}) or any(f.startswith(directory) for f in files)


def _list_scopes(node: Node) -> list[str]:
    ancestors = list(node.iterate_ancestors())[::-1]
    return [scope for ancestor in ancestors for scope in _jax_compat.list_scopes(ancestor.equation)]


def _iterate_frames(node: Node) -> Iterator[Frame]:
    for frame in _jax_compat.list_frames(node.equation):
        if frame[0].co_filename.startswith(_REWRITE_DIRECTORY):
            return
        yield frame


def _format_line(code: CodeType, offset: int) -> str:
    return f"{code.co_filename}:{_find_line_number(code, offset)}"


@lru_cache(maxsize=1024)
def _find_line_number(code: CodeType, offset: int) -> int | None:
    return next((line for start, stop, line in code.co_lines() if start <= offset < stop), None)
