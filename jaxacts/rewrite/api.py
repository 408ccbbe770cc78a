"""`find_activations` and `replace_activations`."""

import collections
import fnmatch
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxacts._introspection.rewritten import RewrittenFunction
from jaxacts._pytree import ActivationPytree
from jaxacts.rewrite.evaluation import Evaluator, has_surrogate_derivative
from jaxacts.rewrite.replacements import (
    ActivationChoice,
    check_replacement,
    choose_activations,
    create_replacement,
    format_table,
)
from jaxacts.rewrite.sites import ActivationSite, LocatedSite, locate_sites
from jaxacts.rewrite.tracing import TracedCall, trace_call

type Selector = str | Callable[[ActivationSite], bool] | None

# The accepted change in the outputs, relative to their largest magnitude.
_FLOAT32_TOLERANCE = 1e-3
_LOW_PRECISION_TOLERANCE = 0.1

_JAX_DIRECTORY = f"{Path(jax.__file__).parent}/"


def find_activations(fn: Any, *args: Any, where: Selector = None) -> list[ActivationSite]:
    """Lists the activations that `fn(*args)` computes, however they are written.

    Args:
        fn: Any function that JAX can trace, such as `model.apply` or an NNX or Equinox module.
        *args: Example arguments, concrete or abstract. Leaves that are not arrays are static.
        where: A predicate on sites, or a pattern for their names such as `"encoder/*"`. Unlike
            the default, it can also select sigmoid, tanh and softplus, which are often gates.

    Returns:
        The sites in program order. A warning names those that cannot be replaced.

    Examples:
        >>> def mlp(x, w):
        ...     return jnp.maximum(jax.nn.gelu(x @ w) @ w, 0)
        >>> [site.name for site in find_activations(mlp, jnp.ones((2, 4)), jnp.ones((4, 4)))]
        ['mlp/gelu_0', 'mlp/relu_0']
    """
    selected = _select_sites(locate_sites(trace_call(fn, args, {}).graph), where)
    _select_replaceable(selected)
    return [located.site for located in selected]


def replace_activations(
    fn: Any,
    *args: Any,
    activation: ActivationChoice = None,
    where: Selector = None,
    per_channel: bool = False,
    stack_scans: bool | None = None,
    quiet: bool = False,
) -> tuple[RewrittenFunction, dict[str, ActivationPytree]]:
    """Returns `fn` with replaceable activations, and the activations by site name.

    `new_fn(activations, *args, **kwargs)` traces `fn` on each call, so it accepts other shapes and
    static arguments. Call it under `jax.jit`, where the rewriting costs nothing at run time.

    Args:
        fn: As in `find_activations`.
        *args: As in `find_activations`. They are not modified.
        activation: An activation string, in which `original` is the site's function; an
            elementwise function; or an `ActivationPytree`, which each site gets a copy of. None
            keeps the outputs: it is `"spline:base=original"`. To choose per site, pass a function
            of the site, or a mapping from name patterns, of which the first match applies.
        where: As in `find_activations`.
        per_channel: Whether each channel gets separate parameters. The channel axis is
            inferred from the adjacent linear layers, unless the string has `axis=`.
        stack_scans: Whether each iteration of a `scan` gets separate parameters. By default it does
            if the scan applies scanned weights to its carry.
        quiet: Whether to omit the printed table of sites.

    Raises:
        ValueError: No site is selected, or `activation=None` changed the example's outputs.

    Examples:
        >>> x, w = jnp.ones((2, 4)), jnp.eye(4)
        >>> fn = lambda x, w: jax.nn.relu(x @ w) @ w
        >>> new_fn, activations = replace_activations(fn, x, w, quiet=True)
        >>> bool((new_fn(activations, x, w) == fn(x, w)).all()), list(activations)
        (True, ['relu_0'])
    """
    call = trace_call(fn, args, {})
    all_sites = locate_sites(call.graph, stack_scans)
    sites = _select_replaceable(_select_sites(all_sites, where))
    if not sites:
        names = ", ".join(located.site.name for located in all_sites[:20]) or "none"
        raise ValueError(
            f"fn has no replaceable activation for where={where!r}. Its sites are: {names}. To "
            "replace a sigmoid, tanh or softplus, select it, as in where='*tanh*'."
        )
    choices = choose_activations(activation, [located.site for located in sites])
    rows = [
        (located, *create_replacement(located, choice, per_channel))
        for located, choice in zip(sites, choices, strict=True)
    ]
    activations = {located.site.name: replacement for located, replacement, _ in rows}
    keeps_outputs = all(choice is None for choice in choices)
    report = format_table(rows)
    if (
        (keeps_outputs or not quiet)
        and not call.has_side_effects
        and all(map(_is_concrete, call.arrays))
    ):
        difference = _measure_output_difference(call, sites, activations, check=keeps_outputs)
        report += f"\nLargest change in the example's outputs: {difference:.2g}"
    if not quiet:
        print(report)
    return _RewrittenFunction(fn, all_sites, activations, where, stack_scans), activations


class _RewrittenFunction(RewrittenFunction):
    def __init__(
        self,
        fn: Any,
        sites: list[LocatedSite],
        activations: dict[str, Any],
        where: Selector,
        stack_scans: bool | None,
    ) -> None:
        self._fn, self._where, self._stack_scans = fn, where, stack_scans
        # On the host, because a training step may donate the caller's arrays.
        self.initial_activations = jax.device_get(activations)
        self._group_sizes = collections.Counter(located.group for located in sites)
        self.sites = {s.site.name: s.site for s in sites if s.site.name in activations}
        self._expressions = {s.site.name: s.candidate.expression for s in sites}

    def __call__(self, activations: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        self._check_activations(activations)
        call = trace_call(self._fn, args, kwargs)
        all_sites = locate_sites(call.graph, self._stack_scans)
        sites = [located for located in all_sites if located.site.name in self.sites]
        self._check_sites(all_sites, sites)
        return call.finish(Evaluator(sites).evaluate(call.graph, activations, *call.arrays))

    def _check_activations(self, activations: Any) -> None:
        if not isinstance(activations, Mapping):
            raise TypeError(
                "The first argument must be the activations from replace_activations, got "
                f"{type(activations).__name__}."
            )
        if activations.keys() != self.sites.keys():
            raise ValueError(
                f"activations lacks the sites {sorted(self.sites.keys() - activations.keys())}, "
                f"and has the unknown sites {sorted(activations.keys() - self.sites.keys())}."
            )
        for name, initial in self.initial_activations.items():
            check_replacement(name, activations[name], initial)

    def _check_sites(self, all_sites: list[LocatedSite], sites: list[LocatedSite]) -> None:
        """A whole group may be absent, as an auxiliary head is in evaluation."""
        group_sizes = collections.Counter(located.group for located in all_sites)
        for located in sites:
            group, site = located.group, located.site
            if group_sizes[group] != self._group_sizes[group]:
                raise ValueError(
                    f"With these arguments fn has {group_sizes[group]} sites {group}_*, but it had "
                    f"{self._group_sizes[group]} on the example, so they cannot be matched. Use "
                    "lax.scan for a loop over time, and jax.named_scope around optional layers."
                )
            if cause := located.obstacle or self._describe_change(located):
                raise ValueError(f"With these arguments {site.name} cannot be replaced: {cause}.")
        new_sites = [located for located in all_sites if located.group not in self._group_sizes]
        if names := [located.site.name for located in _select_sites(new_sites, self._where)]:
            message = f"The example did not reach {', '.join(names)}, which stay unchanged."
            if not sites:
                raise ValueError(f"{message} None of the replaced sites is reached.")
            warnings.warn(message, stacklevel=3)

    def _describe_change(self, located: LocatedSite) -> str | None:
        site, original = located.site, self.sites[located.site.name]
        if site.stack_shape != original.stack_shape:
            return f"its stack shape is {site.stack_shape}, not {original.stack_shape}"
        expressions = located.candidate.expression, self._expressions[site.name]
        if expressions[0] == expressions[1]:
            return None
        actual, expected = (e.evaluate_float64(np.linspace(-8, 8, 64)) for e in expressions)
        tolerance = 1e-3 if min(site.dtype.itemsize, original.dtype.itemsize) >= 4 else 2e-2
        if np.allclose(actual, expected, rtol=tolerance, atol=tolerance):
            return None
        return "its function differs from the example's, as with another negative slope"


def _select_sites(sites: list[LocatedSite], where: Selector) -> list[LocatedSite]:
    if where is None:
        return [located for located in sites if not located.site.is_gate]
    if isinstance(where, str):
        return [located for located in sites if fnmatch.fnmatchcase(located.site.name, where)]
    if not callable(where):
        raise TypeError(f"where must be a name pattern, a predicate or None, got {where!r}.")
    return [located for located in sites if where(located.site)]


def _select_replaceable(sites: list[LocatedSite]) -> list[LocatedSite]:
    """Returns the sites without an obstacle, and warns of the others."""
    obstacles = {s.site.name: s.obstacle or _find_surrogate_derivative(s) for s in sites}
    if lines := [
        f"{s.site.name} at {s.site.source}: {o}" for s in sites if (o := obstacles[s.site.name])
    ]:
        warnings.warn("\n  ".join(["These activations cannot be replaced:", *lines]), stacklevel=3)
    return [located for located in sites if not obstacles[located.site.name]]


def _find_surrogate_derivative(located: LocatedSite) -> str | None:
    """Replacing a site drops the `custom_jvp` rules around it. Those of JAX itself are exact."""
    nodes = {ancestor for node in located.candidate.nodes for ancestor in node.iterate_ancestors()}
    for node in (node for node in nodes if node.name == "custom_jvp_call"):
        file = node.equation.params["call_jaxpr"].jaxpr.debug_info.func_filename or ""
        if not file.startswith(_JAX_DIRECTORY) and has_surrogate_derivative(node):
            return "its custom_jvp rule may differ from the function's derivative"
    return None


def _is_concrete(array: Any) -> bool:
    return not isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer)


def _measure_output_difference(
    call: TracedCall, sites: list[LocatedSite], activations: Mapping[str, Any], *, check: bool
) -> float:
    """Returns the largest absolute change in a floating-point output of the example."""
    # Under `jit`, an inner call cannot delete the example by donating it.
    programs = (jax.jit(partial(Evaluator(s).evaluate, call.graph)) for s in ([], sites))
    old, new = (program(activations, *call.arrays) for program in programs)
    is_low_precision = any(located.site.dtype.itemsize < 4 for located in sites)
    largest_difference = 0.0
    for index, (expected, actual) in enumerate(zip(old, new, strict=True)):
        if not (_is_concrete(actual) and jnp.issubdtype(jnp.result_type(actual), jnp.floating)):
            continue
        is_coarse = is_low_precision or jnp.result_type(actual).itemsize < 4
        expected, actual = (
            jnp.nan_to_num(jnp.float32(x), posinf=0, neginf=0) for x in (expected, actual)
        )
        difference = float(jnp.abs(actual - expected).max(initial=0))
        tolerance = _LOW_PRECISION_TOLERANCE if is_coarse else _FLOAT32_TOLERANCE
        if check and difference > tolerance * float(jnp.abs(expected).max(initial=1e-3)):
            raise ValueError(
                f"Replacing the activations changed output {index} of the example by "
                f"{difference:.2g}, but should have kept it. Narrow the sites with where=."
            )
        largest_difference = max(largest_difference, difference)
    return largest_difference
