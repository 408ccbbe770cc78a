"""Replaces JAX's error for forward mode through a `custom_vjp` with one that names `forward_mode`.

JAX raises its error while it transforms or lowers a jaxpr, outside this package's call stack. So an
identity primitive before the `custom_vjp` wraps its tangents in a marker primitive, which can be
transposed, and raises `TypeError` if it is evaluated, batched or lowered.
"""

from typing import Any, NoReturn

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_guard_p = Primitive("reverse_only")
_guard_p.multiple_results = True
_tangent_p = Primitive("reverse_only_tangent")


def require_reverse_mode[T](inputs: T) -> T:
    """Returns `inputs` unchanged, with tangents that can be transposed but not evaluated."""
    leaves, treedef = jax.tree.flatten(inputs)
    return jax.tree.unflatten(treedef, _guard_p.bind(*leaves))


def _mark_tangents(primals: Any, tangents: Any) -> tuple[Any, Any]:
    # Differentiation removes the guard from the primals, like the `custom_vjp`, so `hessian` works.
    return primals, [t if type(t) is ad.Zero else _tangent_p.bind(t) for t in tangents]


def _raise_forward_mode_error(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "Forward-mode differentiation (jvp, jacfwd or linearize) of a piecewise activation "
        "requires forward_mode=True, got forward_mode=False, which uses a custom_vjp. Pass "
        "forward_mode=True to the function or the layer."
    )


_guard_p.def_impl(lambda *leaves: leaves)
_guard_p.def_abstract_eval(lambda *avals: avals)
mlir.register_lowering(_guard_p, lambda _, *leaves: leaves)
batching.fancy_primitive_batchers[_guard_p] = lambda _, leaves, dims: (_guard_p.bind(*leaves), dims)
ad.primitive_jvps[_guard_p] = _mark_tangents

_tangent_p.def_impl(_raise_forward_mode_error)
_tangent_p.def_abstract_eval(lambda aval: aval)
mlir.register_lowering(_tangent_p, _raise_forward_mode_error)
batching.fancy_primitive_batchers[_tangent_p] = _raise_forward_mode_error
ad.primitive_transposes[_tangent_p] = lambda cotangent, _: [cotangent]
