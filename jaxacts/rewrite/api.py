"""`find_activations` and `replace_activations`."""

import fnmatch
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from jaxacts._introspection.rewritten import RewrittenFunction
from jaxacts._pytree import ActivationPytree
from jaxacts.rewrite.correspondence import ExampleLayers
from jaxacts.rewrite.evaluation import Evaluator
from jaxacts.rewrite.obstacles import find_surrogate_derivative
from jaxacts.rewrite.replacements import (
    ActivationChoice,
    check_replacement,
    choose_activations,
    create_replacement,
    format_table,
)
from jaxacts.rewrite.roles import Role
from jaxacts.rewrite.sites import ActivationSite, LocatedSite, locate_sites, remove_index
from jaxacts.rewrite.tracing import TracedCall, pause_garbage_collection, trace_call

type Selector = str | Collection[str] | Callable[[ActivationSite], bool] | None

# The accepted change in the outputs, relative to their largest magnitude.
_FLOAT32_TOLERANCE = 1e-3
_LOW_PRECISION_TOLERANCE = 0.1
_MAX_LISTED_SITES = 20


def find_activations(
    fn: Any, *args: Any, where: Selector = None, share_calls: bool = True
) -> list[ActivationSite]:
    """Lists the activations that `fn(*args)` computes, however they are written.

    Args:
        fn: Any function that JAX can trace, such as `model.apply` or an NNX or Equinox module.
        *args: Example arguments, concrete or abstract. Leaves that are not arrays are static.
        where: A predicate on sites, a pattern for their names such as `"encoder/*"`, or a list of
            patterns. Unlike the default, it can also select gates such as sigmoid and tanh, and
            other elementwise functions such as sine. A full name also selects a clamp or a loss.
        share_calls: Whether the calls of one layer are one site. They are calls with the same
            function, source line and weights.

    Returns:
        The sites in program order. A warning names those that cannot be replaced.

    Examples:
        >>> def mlp(x, w):
        ...     return jnp.maximum(jax.nn.gelu(x @ w) @ w, 0)
        >>> [site.name for site in find_activations(mlp, jnp.ones((2, 4)), jnp.ones((4, 4)))]
        ['mlp/gelu_0', 'mlp/relu_0']
    """
    all_sites = locate_sites(trace_call(fn, args, {}), share_calls=share_calls)
    selected = _select_sites(all_sites, where)
    _check_patterns(all_sites, where)
    if obstacles := _describe_obstacles(selected):
        warnings.warn(_format_obstacles(obstacles), stacklevel=2)
    return [located.site for located in selected]


def replace_activations(
    fn: Any,
    *args: Any,
    activation: ActivationChoice = None,
    where: Selector = None,
    per_channel: bool = False,
    stack_scans: bool | None = None,
    share_calls: bool = True,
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
            keeps the outputs: it is `"spline:base=original:coefficient_scale=0.1"`, with
            `knots=129` for ReLU and leaky ReLU. To choose per site, pass a
            function of the site, or a mapping from name patterns, whose first match applies.
        where: As in `find_activations`.
        per_channel: Whether each channel gets separate parameters. The channel axis is
            inferred from the adjacent linear layers, unless the string has `axis=`.
        stack_scans: Whether each iteration of a `scan` gets separate parameters. By default it does
            if the scan applies scanned weights to its carry.
        share_calls: As in `find_activations`.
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
    locate = partial(locate_sites, stack_scans=stack_scans, share_calls=share_calls)
    all_sites = locate(call)
    selected = _select_sites(all_sites, where)
    _check_patterns(all_sites, where)
    obstacles = _describe_obstacles(selected)
    if not (sites := [located for located in selected if located.site.name not in obstacles]):
        cause = (
            _format_obstacles(obstacles) if selected else _explain_empty_selection(all_sites, where)
        )
        raise ValueError(f"fn has no replaceable activation for where={where!r}. {cause}")
    if obstacles:
        warnings.warn(_format_obstacles(obstacles), stacklevel=2)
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
    exclusions = _format_exclusions(all_sites, activations)
    if not quiet:
        print(report + exclusions)
    example = ExampleLayers(call, all_sites, activations)
    new_fn = _RewrittenFunction(fn, example, sites, activations, where, locate)
    new_fn.exclusions = "\n".join(filter(None, [_format_obstacles(obstacles), exclusions.strip()]))
    return new_fn, activations


class _RewrittenFunction(RewrittenFunction):
    def __init__(
        self,
        fn: Any,
        example: ExampleLayers,
        sites: list[LocatedSite],
        activations: dict[str, Any],
        where: Selector,
        locate: Callable[[TracedCall], list[LocatedSite]],
    ) -> None:
        self._fn, self._example, self._where, self._locate = fn, example, where, locate
        # On the host, because a training step may donate the caller's arrays.
        self.initial_activations = jax.device_get(activations)
        self.sites = {located.site.name: located.site for located in sites}

    def __call__(self, activations: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        self._check_activations(activations)
        call = trace_call(self._fn, args, kwargs)
        sites, unknown_sites = self._example.match_sites(call, self._locate(call))
        self._report_unknown_sites(_select_sites(unknown_sites, self._where), bool(sites))
        evaluator = Evaluator({name: located.calls for name, located in sites.items()})
        with pause_garbage_collection():
            return call.finish(evaluator.evaluate(call.graph, activations, *call.arrays))

    def _check_activations(self, activations: Any) -> None:
        if not isinstance(activations, Mapping):
            raise TypeError(
                "The first argument must be the activations from replace_activations, got "
                f"{type(activations).__name__}."
            )
        if activations.keys() != self.sites.keys():
            raise ValueError(
                f"activations lacks the sites {sorted(self.sites.keys() - activations.keys())}, "
                f"and has the unknown sites {sorted(activations.keys() - self.sites.keys())}. For "
                "activations that jaxacts 0.2.0 stored, pass where=list(activations) and "
                "share_calls=False to replace_activations."
            )
        for name, initial in self.initial_activations.items():
            check_replacement(name, activations[name], initial)

    def _report_unknown_sites(self, sites: list[LocatedSite], is_any_replaced: bool) -> None:
        if not sites:
            return
        message = f"The example did not reach {', '.join(s.site.name for s in sites)}"
        groups = set(map(remove_index, self.sites))
        # Such a layer, as a further step of a loop, would differ from those beside it.
        if not is_any_replaced or any(located.group in groups for located in sites):
            raise ValueError(
                f"{message}. Use an example that calls every layer, or leave it out with where=."
            )
        warnings.warn(f"{message}, which stay unchanged.", stacklevel=3)


def _select_sites(sites: list[LocatedSite], where: Selector) -> list[LocatedSite]:
    activations = [located for located in sites if located.role is Role.ACTIVATION]
    if where is None:
        return [located for located in activations if not located.site.is_gate]
    if callable(where):
        return [located for located in activations if where(located.site)]
    patterns = [where] if isinstance(where, str) else where
    if not (isinstance(patterns, Collection) and all(isinstance(p, str) for p in patterns)):
        raise TypeError(
            f"where must be a name pattern, a list of them, a predicate or None, got {where!r}."
        )

    def is_selected(located: LocatedSite) -> bool:
        name = located.site.name
        matches = (fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
        return name in patterns or (located.role is Role.ACTIVATION and any(matches))

    return list(filter(is_selected, sites))


def _check_patterns(sites: list[LocatedSite], where: Selector) -> None:
    """Raises if an entry of a list selects no site, as a misspelled or outdated name does."""
    if where is None or callable(where) or isinstance(where, str):
        return
    names = {located.site.name for located in sites}
    if unmatched := [p for p in where if p not in names and not _select_sites(sites, p)]:
        raise ValueError(
            f"fn has no activation for {unmatched} in where. "
            + _explain_empty_selection(sites, where)
        )


def _describe_obstacles(sites: list[LocatedSite]) -> dict[str, str]:
    """Returns a line for each site that cannot be replaced, by its name."""
    lines = {}
    for located in sites:
        surrogates = (find_surrogate_derivative(call.candidate) for call in located.calls)
        if cause := located.find_obstacle() or next(filter(None, surrogates), None):
            lines[located.site.name] = f"{located.site.name} at {located.site.source}: {cause}."
    return lines


def _format_obstacles(obstacles: Mapping[str, str]) -> str:
    heading = "These activations cannot be replaced:"
    return "\n  ".join([heading, *obstacles.values()]) if obstacles else ""


def _format_exclusions(sites: list[LocatedSite], selected_names: Collection[str] = ()) -> str:
    """Lists the functions that count as clamps or losses, in case one is an activation."""
    lines = [
        f"\n  {s.site.name} at {s.site.format_source()}: {s.role.value}"
        for s in sites
        if s.role is not Role.ACTIVATION and s.site.name not in selected_names
    ]
    heading = "\nThese are not activations, unless where= has their full names:"
    return "".join([heading, *lines[:_MAX_LISTED_SITES]]) if lines else ""


def _explain_empty_selection(sites: list[LocatedSite], where: Selector) -> str:
    activations = _select_sites(sites, "*")[:_MAX_LISTED_SITES]
    obstacles = _describe_obstacles(activations)
    names = [located.site.name for located in activations]
    message = f"Its sites are: {', '.join(names) or 'none'}."
    if where is None and len(obstacles) < len(names):
        message += " Gates and sines are replaced only if selected, as in where='*'."
    message += f" {_format_obstacles(obstacles)}" if obstacles else ""
    return message + _format_exclusions(sites)


def _is_concrete(array: Any) -> bool:
    return not isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer)


def _measure_output_difference(
    call: TracedCall, sites: list[LocatedSite], activations: Mapping[str, Any], *, check: bool
) -> float:
    """Returns the largest absolute change in a floating-point output of the example."""
    # Under `jit`, an inner call cannot delete the example by donating it.
    evaluators = Evaluator({}), Evaluator({s.site.name: s.calls for s in sites})
    programs = (jax.jit(partial(evaluator.evaluate, call.graph)) for evaluator in evaluators)
    old, new = (program(activations, *call.arrays) for program in programs)
    has_low_precision_site = any(located.site.dtype.itemsize < 4 for located in sites)
    largest_difference = 0.0
    for index, (expected, actual) in enumerate(zip(old, new, strict=True)):
        if not (_is_concrete(actual) and jnp.issubdtype(jnp.result_type(actual), jnp.floating)):
            continue
        is_low_precision = has_low_precision_site or jnp.result_type(actual).itemsize < 4
        expected, actual = (
            jnp.nan_to_num(jnp.float32(x), posinf=0, neginf=0) for x in (expected, actual)
        )
        difference = float(jnp.abs(actual - expected).max(initial=0))
        tolerance = _LOW_PRECISION_TOLERANCE if is_low_precision else _FLOAT32_TOLERANCE
        if check and difference > tolerance * float(jnp.abs(expected).max(initial=1e-3)):
            raise ValueError(
                f"Replacing the activations changed output {index} of the example by "
                f"{difference:.2g}, but should have kept it. Narrow the sites with where=."
            )
        largest_difference = max(largest_difference, difference)
    return largest_difference
