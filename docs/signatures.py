"""A Griffe extension that shows each constructor's run-time signature in the API reference.

Static analysis misses the fields of Linen modules, and shows constants by their private names.
"""

import inspect
from typing import Any

import griffe

_MODULES = ("jaxacts.linen", "jaxacts.nnx", "jaxacts._pytree", "jaxacts.experiments.models")
_HIDDEN_PARAMETERS = ("parent", "name", "_hook")


class RuntimeSignatures(griffe.Extension):
    def on_class(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        if not cls.path.startswith(_MODULES):
            return
        signature = inspect.signature(griffe.dynamic_import(cls.path).__init__)
        static: Any = cls.members.get("__init__")
        annotations = {p.name: p.annotation for p in static.parameters} if static else {}
        parameters = [
            griffe.Parameter(
                parameter.name,
                annotation=annotations.get(parameter.name),
                kind=griffe.ParameterKind[parameter.kind.name.lower()],
                default=_format_default(parameter.default),
            )
            for parameter in signature.parameters.values()
            if parameter.name not in _HIDDEN_PARAMETERS
        ]
        docstring = static.docstring if static else None
        constructor = griffe.Function(
            "__init__", parameters=griffe.Parameters(*parameters), docstring=docstring
        )
        cls.set_member("__init__", constructor)


def _format_default(value: Any) -> str | None:
    return None if value is inspect.Parameter.empty else getattr(value, "__name__", repr(value))
