"""JAX primitives for piecewise linear activations, splines and parameter gradients."""

from jaxacts._piecewise.kernel import apply_piecewise_linear
from jaxacts._piecewise.spline_primitives import apply_b_spline
from jaxacts._piecewise.table_gradient import apply_smooth_function

__all__ = ["apply_b_spline", "apply_piecewise_linear", "apply_smooth_function"]
