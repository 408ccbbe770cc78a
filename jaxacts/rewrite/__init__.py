"""Finds and replaces the activations of any function that JAX can trace, without editing it."""

from jaxacts.rewrite.api import find_activations, replace_activations
from jaxacts.rewrite.sites import ActivationSite

__all__ = ["ActivationSite", "find_activations", "replace_activations"]
