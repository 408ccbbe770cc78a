"""Elementwise functions of one array as data, which NumPy evaluates without compiling."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import jax.scipy.special
import numpy as np
import scipy.special
from jax import Array

# An operation's name, and its operands: indices of earlier results (0 is x), or (constant,).
type Step = tuple[str, tuple[int | tuple[float], ...]]


def _create_operations(xp: Any, special: Any) -> dict[str, Callable[..., Any]]:
    """Maps the name of each elementwise primitive to its implementation in `xp`."""
    same_names = "abs add atan cos cosh exp exp2 expm1 log log1p sign sin sinh sqrt square tanh"
    other_names = {
        **{"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative"},
        **{"max": "maximum", "min": "minimum", "pow": "power", "integer_pow": "power"},
        **{"eq": "equal", "ne": "not_equal", "gt": "greater", "ge": "greater_equal"},
        **{"lt": "less", "le": "less_equal", "is_finite": "isfinite", "add_any": "add"},
        **{"and": "logical_and", "or": "logical_or", "not": "logical_not"},
    }
    return {
        **{name: getattr(xp, name) for name in same_names.split()},
        **{name: getattr(xp, function) for name, function in other_names.items()},
        "erf": special.erf,
        "erfc": special.erfc,
        "logistic": special.expit,
        "one_minus_square": lambda x: (1 + x) * (1 - x),
        "rsqrt": lambda x: 1 / xp.sqrt(x),
        "clamp": lambda low, x, high: xp.clip(x, low, high),
        "select_n": lambda condition, false, true: xp.where(condition, true, false),
        "identity": lambda x: x,
        "to_float": lambda x: xp.where(x, 1.0, 0.0),
    }


ADDITIVE_OPERATIONS = ("add", "sub", "neg", "identity")
NUMPY_OPERATIONS = _create_operations(np, scipy.special)
_JAX_OPERATIONS = _create_operations(jnp, jax.scipy.special)


def is_affine_operation(name: str | None, are_operands_constant: list[bool]) -> bool:
    if name == "div":
        return are_operands_constant[1]
    return name in (*ADDITIVE_OPERATIONS, "mul") and are_operands_constant.count(False) == 1


@dataclasses.dataclass(frozen=True)
class Expression:
    """A hashable, picklable elementwise function. Its result is that of the last step."""

    steps: tuple[Step, ...]

    def __call__(self, x: Array) -> Array:
        promoted = jnp.asarray(x, jnp.promote_types(x.dtype, np.float32))
        return self._interpret(promoted, _JAX_OPERATIONS).astype(x.dtype)

    def evaluate_float64(self, x: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.asarray(self._interpret(np.float64(x), NUMPY_OPERATIONS), np.float64)

    def _interpret(self, x: Any, operations: dict[str, Callable[..., Any]]) -> Any:
        results = [x]
        for name, operands in self.steps:
            arguments = (results[i] if isinstance(i, int) else i[0] for i in operands)
            results.append(operations[name](*arguments))
        return results[-1]
