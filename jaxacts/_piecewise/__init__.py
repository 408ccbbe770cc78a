"""JAX primitives for piecewise linear activations and for activation parameter gradients."""

from jaxacts._piecewise.kernel import apply_piecewise_linear
from jaxacts._piecewise.table_gradient import apply_smooth_function

__all__ = ["apply_piecewise_linear", "apply_smooth_function"]
