"""Repeated evaluation of a range of a jaxpr's equations, with cached values for those before it."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxacts import _jax_compat
from jaxacts._jax_compat import JaxprEqn, Literal, Var


class SegmentEvaluator:
    """Evaluates `function(inputs, *args)` one equation at a time, for its callbacks.

    JAX caches the executable of each equation, so a repeated evaluation compiles nothing.
    Equal equations, such as the scans of a stacked RNN, share one executable.

    Attributes:
        equation_count: The number of top-level equations. A `scan` or `jit` is one equation.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        static_argnums: Sequence[int],
        inputs: Sequence[Any],
        *args: Any,
    ) -> None:
        """Traces `function`. `inputs` is a list of arrays, which can change between evaluations."""
        traced = jax.make_jaxpr(function, static_argnums=static_argnums)(inputs, *args)
        jaxpr = traced.jaxpr
        leaves = jax.tree.leaves([a for i, a in enumerate(args, 1) if i not in static_argnums])
        self.equation_count = len(jaxpr.eqns)
        self._equations = jaxpr.eqns
        unique: dict[Hashable, JaxprEqn] = {}
        self._operations = [unique.setdefault(_compute_operation_key(e), e) for e in jaxpr.eqns]
        self._input_vars = jaxpr.invars[: len(inputs)]
        self._constants = dict(zip(jaxpr.constvars, traced.consts, strict=True))
        self._constants |= zip(jaxpr.invars[len(inputs) :], leaves, strict=True)
        self._first_use: dict[Var, int] = {}
        self._last_use: dict[Var, int] = {}
        for index, equation in enumerate(jaxpr.eqns):
            for var in equation.invars:
                if not isinstance(var, Literal):
                    self._first_use.setdefault(var, index)
                    self._last_use[var] = index
        self._position = 0
        self._values: dict[Var, Any] = {}  # The live values before the equation at `_position`.

    def get_first_use(self, input_index: int) -> int:
        """Returns the index of the first equation that reads `inputs[input_index]`, or 0."""
        return self._first_use.get(self._input_vars[input_index], 0)

    def seek_equation(self, position: int, inputs: Sequence[Any]) -> None:
        """Caches the values before equation `position`.

        Until the next call, only the `inputs` whose first use is at or after it may change.
        """
        if position < self._position:
            self._position, self._values = 0, {}
        self._evaluate_range(self._values, position, inputs, lambda index: None)
        self._position = position

    def evaluate_segment(
        self,
        stop: int,
        inputs: Sequence[Any],
        after_equation: Callable[[int], None] = lambda index: None,
    ) -> None:
        """Evaluates from the cached position to `stop`, exclusive. The cache is not changed."""
        self._evaluate_range(dict(self._values), stop, inputs, after_equation)

    def _evaluate_range(
        self,
        values: dict[Var, Any],
        stop: int,
        inputs: Sequence[Any],
        after_equation: Callable[[int], None],
    ) -> None:
        arguments: Mapping[Var, Any] = self._constants | dict(
            zip(self._input_vars, inputs, strict=True)
        )
        for index in range(self._position, stop):
            equation, operation = self._equations[index], self._operations[index]
            operands = [
                var.val if isinstance(var, Literal) else values.get(var, arguments.get(var))
                for var in equation.invars
            ]
            results = jax.block_until_ready(
                _jax_compat.call_in_context(
                    equation, _jax_compat.bind_equation, operation, *operands
                )
            )
            values.update(zip(equation.outvars, results, strict=True))
            for var in (*equation.invars, *equation.outvars):
                if not isinstance(var, Literal) and self._last_use.get(var, index) == index:
                    values.pop(var, None)
            after_equation(index)


def _compute_operation_key(equation: JaxprEqn) -> Hashable:
    """Returns a key that is equal only for equations that compute the same function."""
    params = equation.params
    if equation.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        params = {"call_jaxpr": params["call_jaxpr"]}  # The derivative rules are never evaluated.
    return equation.primitive, equation.ctx, _compute_param_key(tuple(params.items()))


def _compute_param_key(value: Any) -> Hashable:
    if type(value) is tuple:
        return tuple(map(_compute_param_key, value))
    if not _jax_compat.is_jaxpr(value):
        return value
    jaxpr, constants = _jax_compat.split_jaxpr(value)
    var_indices: dict[Var, int] = {}

    def compute_atom_keys(atoms: Sequence[Any]) -> Hashable:
        return tuple(
            (atom.aval, np.asarray(atom.val).tobytes())
            if isinstance(atom, Literal)
            else (atom.aval, var_indices.setdefault(atom, len(var_indices)))
            for atom in atoms
        )

    return (
        tuple(map(id, constants)),
        compute_atom_keys([*jaxpr.constvars, *jaxpr.invars]),
        *(
            (_compute_operation_key(e), compute_atom_keys([*e.invars, *e.outvars]))
            for e in jaxpr.eqns
        ),
        compute_atom_keys(jaxpr.outvars),
    )
