"""Matches the sites of a new trace to those of the example, by their layers."""

import collections
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxacts._recognition.expression import Expression
from jaxacts.rewrite.sites import ActivationSite, LayerKey, LocatedSite
from jaxacts.rewrite.tracing import TracedCall


class _Layer(NamedTuple):
    """What remains of a `LocatedSite` without its graph."""

    site: ActivationSite
    key: LayerKey
    expression: Expression


class ExampleLayers:
    """The sites of the example, of which `replaced_names` have an activation."""

    def __init__(
        self, traced: TracedCall, sites: Sequence[LocatedSite], replaced_names: Collection[str]
    ) -> None:
        self._layers = {s.site.name: _Layer(s.site, s.key, s.candidate.expression) for s in sites}
        self._names = {located.key: located.site.name for located in sites}
        self._group_sizes = collections.Counter(located.group for located in sites)
        self._replaced_names = frozenset(replaced_names)
        self._static_leaves = traced.static_leaves
        self._array_paths = list(traced.paths.values())

    def match_sites(
        self, traced: TracedCall, sites: Sequence[LocatedSite]
    ) -> tuple[dict[str, LocatedSite], list[LocatedSite]]:
        """Returns the sites to replace by their names in the example, and the unknown sites.

        A layer may be absent, as an auxiliary head is in evaluation.
        """
        matches = {self._names[s.key]: s for s in sites if s.key.weights and s.key in self._names}
        group_sizes = collections.Counter(located.group for located in sites)
        is_same_call, unknown = self._is_same_call(traced), []
        for located in sites:
            name, group = located.site.name, located.group
            if located.key.weights and located.key in self._names:
                continue
            is_unmatched = name in self._layers and name not in matches
            has_same_index = group_sizes[group] == self._group_sizes[group]
            if is_unmatched and has_same_index and self._is_same_layer(located, is_same_call):
                matches[name] = located
            elif self._is_further_call(located):
                raise ValueError(
                    f"With these arguments {name} is a further call of a replaced layer, and has "
                    "no activation. Pass share_calls=True, or the example's number of steps."
                )
            elif is_unmatched and name in self._replaced_names:
                raise ValueError(
                    f"With these arguments {name} is not the example's layer: "
                    + (
                        "it has other weights. Pass its weights as the same argument as in the "
                        "example, or use an example that calls both layers."
                        if has_same_index
                        else f"fn has {group_sizes[group]} sites {group}_*, but it had "
                        f"{self._group_sizes[group]}. Use jax.named_scope around optional layers."
                    )
                )
            else:
                unknown.append(located)
        replaced = {name: matches[name] for name in matches if name in self._replaced_names}
        for name, located in replaced.items():
            if cause := located.find_obstacle() or _describe_change(located, self._layers[name]):
                raise ValueError(f"With these arguments {name} cannot be replaced: {cause}.")
        return replaced, unknown

    def _is_further_call(self, located: LocatedSite) -> bool:
        first_call = self._names.get(located.key._replace(call_index=0))
        return bool(located.key.weights) and first_call in self._replaced_names

    def _is_same_call(self, traced: TracedCall) -> bool:
        """Whether the arguments have the example's structure and static values."""
        actual, expected = traced.static_leaves, self._static_leaves
        return (
            list(traced.paths.values()) == self._array_paths
            and actual.keys() == expected.keys()
            and all(_is_same_leaf(actual[path], expected[path]) for path in actual)
        )

    def _is_same_layer(self, located: LocatedSite, is_same_call: bool) -> bool:
        """In the example's call, other closed-over weights are an update."""
        key, example_key = located.key, self._layers[located.site.name].key
        actual, expected = key.weights, example_key.weights
        if key.line != example_key.line and len(actual.arrays) != len(expected.arrays):
            return False
        return actual.is_compatible(expected, compare_constants=not is_same_call)


def _is_same_leaf(first: Any, second: Any) -> bool:
    is_scalar = type(first) is type(second) and isinstance(first, int | float | str)
    return bool(first == second) if is_scalar else first is second


def _describe_change(located: LocatedSite, example: _Layer) -> str | None:
    site, original = located.site, example.site
    if site.stack_shape != original.stack_shape:
        return f"its stack shape is {site.stack_shape}, not {original.stack_shape}"
    expressions = located.candidate.expression, example.expression
    if expressions[0] == expressions[1]:
        return None
    actual, expected = (e.evaluate_float64(np.linspace(-8, 8, 64)) for e in expressions)
    tolerance = 1e-3 if min(site.dtype.itemsize, original.dtype.itemsize) >= 4 else 2e-2
    if np.allclose(actual, expected, rtol=tolerance, atol=tolerance):
        return None
    return "its function differs from the example's, as with another negative slope"
