"""Selects between the optimized implementations and the reference implementation."""

from contextlib import AbstractContextManager
from typing import Any

import jax

# Part of the key of JAX's tracing caches, so a function that was already jitted is traced again.
_use_reference = jax.make_user_context(default_value=False)


def use_reference_implementation() -> AbstractContextManager[Any]:
    """A context in which the activations are traced as ordinary JAX operations.

    Use it for tools that do not support custom primitives: ONNX converters, Pallas kernels, and
    other interpreters of jaxprs. It applies to functions and layers, in the current thread.
    Values and gradients are the same to rounding, and the backward pass is slower.

    Examples:
        >>> import jaxacts
        >>> with jaxacts.use_reference_implementation():
        ...     jaxpr = jax.make_jaxpr(jaxacts.prelu)(-2.0, 0.25)
        >>> "scale_by_interval" in str(jaxpr)
        False
    """
    return _use_reference(True)


def is_reference_selected() -> bool:
    return _use_reference.value
