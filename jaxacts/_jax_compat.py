"""Every reliance on JAX's internals outside the kernel. tests/test_jax_compat.py tests each."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

import jax
from jax.extend import core, linear_util, source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var, subjaxprs
from jax.interpreters import partial_eval
from jax.sharding import Sharding

__all__ = ["Jaxpr", "JaxprEqn", "Literal", "Var", "subjaxprs"]

type Params = Mapping[str, Any]
type Frame = tuple[CodeType, int]  # The code, and the offset of its current instruction.

JAX_DIRECTORY = f"{Path(jax.__file__).parent}/"
# JAX's upgrade flags replace these primitives by classes that share `call_hi_primitive`.
_CLASSIC_NAMES = {
    "CustomJVPTraced": "custom_jvp_call",
    "CustomVJPTraced": "custom_vjp_call",
    "RematTraced": "remat2",
    "CheckpointName": "name",
    "CustomRoot": "custom_root",
}
_CALL_PRIMITIVES = ("jit", "closed_call", "eval_jaxpr", "custom_jvp_call")
# Their only subprogram, if any, combines two scalars. Skipping them also saves time.
_FIRST_ORDER_PREFIXES = ("scatter", "reduce", "dot_general", "broadcast_in_dim", "name")


def describe_equation(equation: JaxprEqn) -> tuple[str, Params]:
    """Returns the primitive's name and parameters, which do not depend on JAX's upgrade flags."""
    if (primitive := equation.params.get("_prim")) is None:
        return equation.primitive.name, equation.params
    name = type(primitive).__name__
    return _CLASSIC_NAMES.get(name, name), primitive.params


def get_callee(name: str, params: Params) -> Any:
    """Returns the jaxpr of a plain call or a `custom_jvp`; None for any other equation."""
    if name not in _CALL_PRIMITIVES or (name == "jit" and get_jit_options(params)):
        return None
    return params.get("jaxpr") or params.get("call_jaxpr") or params["traced"].jaxpr


def list_subprograms(equation: JaxprEqn, name: str, params: Params) -> list[Any]:
    """Returns the jaxprs that an equation runs, whether or not its primitive is known."""
    if name.startswith(_FIRST_ORDER_PREFIXES):
        return []
    if name == "while":
        return [params["cond_jaxpr"], params["body_jaxpr"]]
    if params is not equation.params and name not in ("remat2", "custom_jvp_call"):
        # Such a class can hold its subprogram as Python code. A custom type may not be traceable.
        with contextlib.suppress(Exception):
            expand = partial(equation.primitive.to_lojax, **equation.params)
            return [jax.make_jaxpr(expand)(*(atom.aval for atom in equation.invars))]
    return list(_iterate_jaxprs(params))


def _iterate_jaxprs(value: Any) -> Iterator[Any]:
    if is_jaxpr(value):
        yield value
    elif isinstance(value, jax.stages.Traced):
        yield value.jaxpr
    elif isinstance(value, tuple | list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            if type(item) is not int:
                yield from _iterate_jaxprs(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from _iterate_jaxprs(
            [getattr(value, f.name, None) for f in dataclasses.fields(value)]
        )


def is_jaxpr(value: Any) -> bool:
    return isinstance(value, core.Jaxpr | core.ClosedJaxpr)


def split_jaxpr(closed: Any) -> tuple[Any, Sequence[Any]]:
    """Returns an open jaxpr, and the values of its `constvars`."""
    return getattr(closed, "jaxpr", closed), getattr(closed, "consts", ())


def get_definition_file(jaxpr: Any) -> str:
    """Returns the file of the Python function that was traced to `jaxpr`."""
    return split_jaxpr(jaxpr)[0].debug_info.func_filename or ""


def has_side_effects(jaxpr: Any) -> bool:
    """Whether running `jaxpr` can change state, as opposed to printing or communicating."""
    names = (type(effect).__name__ for effect in jaxpr.effects)
    return any("Debug" not in name and "Axis" not in name for name in names)


def remove_dead_code(jaxpr: Any, *, keep_inputs: bool = False) -> tuple[Jaxpr, list[bool]]:
    """Returns the open jaxpr without unused equations, and whether each input is used."""
    return partial_eval.dce_jaxpr(split_jaxpr(jaxpr)[0], True, instantiate=keep_inputs)


def is_python_rule(parameter: Any) -> bool:
    """Whether an equation's parameter is Python code, such as a derivative rule."""
    return callable(parameter) or isinstance(parameter, linear_util.WrappedFun)


class LoopOperands[T](NamedTuple):
    """The operands of a `scan` or `while`, in order."""

    condition_constants: Sequence[T]
    constants: Sequence[T]
    carry: Sequence[T]
    scanned: Sequence[T]


def split_loop_operands[T](params: Params, operands: Sequence[T]) -> LoopOperands[T]:
    if "ft_in" in params:
        constants, carry, _ = params["ft_in"].unpack()
        first, second, third = 0, len(constants), len(constants) + len(carry)
    else:
        first, third = params["cond_nconsts"], len(operands)
        second = first + params["body_nconsts"]
    return LoopOperands(
        operands[:first], operands[first:second], operands[second:third], operands[third:]
    )


def is_platform_switch(params: Params) -> bool:
    """Whether a `cond` comes from `lax.platform_dependent`."""
    return "branches_platforms" in params


def get_jit_jaxpr(params: Params) -> Any:
    return params["jaxpr"]


def get_jit_options(params: Params) -> dict[str, Any]:
    """Returns the shardings that a `jit` call specifies, as keywords of `jax.jit`."""
    return {
        key: tuple(item if isinstance(item, Sharding) else None for item in params[key])
        for key in ("in_shardings", "out_shardings")
        if any(isinstance(item, Sharding) for item in params[key])
    }


def get_remat_options(params: Params) -> dict[str, Any]:
    return {"policy": params["policy"], "prevent_cse": params["prevent_cse"]}


def get_scan_options(params: Params) -> dict[str, Any]:
    return {key: params[key] for key in ("length", "reverse", "unroll")}


def get_shard_map_options(params: Params) -> dict[str, Any]:
    options = {key: params[key] for key in ("mesh", "in_specs", "out_specs", "check_vma")}
    return options | {"axis_names": params["newly_manual_axes"]}


def bind_equation(equation: JaxprEqn, *inputs: Any) -> Sequence[Any]:
    """Applies the equation's primitive to `inputs`, and returns its outputs."""
    primitive = equation.primitive
    result = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return result if primitive.multiple_results else [result]


def call_in_context[T](equation: JaxprEqn, function: Callable[..., T], *args: Any) -> T:
    """Calls `function` with the equation's source location, named scopes and mesh."""
    source_info = equation.source_info
    outer_stack, name_stack = source_info_util.current_name_stack(), source_info.name_stack
    name_stack = outer_stack + name_stack if outer_stack.stack else name_stack
    context = source_info_util.user_context(source_info.traceback, name_stack=name_stack)
    with context, equation.ctx.manager:
        return function(*args)


def list_scopes(equation: JaxprEqn) -> list[str]:
    """Returns the named scopes around an equation within its jaxpr, the outermost first."""
    stack = equation.source_info.name_stack.stack
    return [item.name for item in stack if type(item).__name__ == "Scope"]


def is_in_einsum(equation: JaxprEqn) -> bool:
    """`jnp.einsum` opens a named scope with its subscripts."""
    return any("," in scope and " " not in scope for scope in list_scopes(equation))


def list_transforms(equation: JaxprEqn) -> list[str]:
    """Returns the transformations that produced an equation: "vmap", "jvp" and "transpose"."""
    stack = equation.source_info.name_stack.stack
    return [item.name for item in stack if type(item).__name__ == "Transform"]


def list_frames(equation: JaxprEqn) -> list[Frame]:
    """Returns the Python stack that created an equation, the innermost frame first."""
    traceback: Any = equation.source_info.traceback
    return list(zip(*traceback.raw_frames(), strict=True)) if traceback else []
