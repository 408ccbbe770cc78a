"""Writes an activation as a Python module for PyTorch, JAX or NumPy."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from jaxacts._activations.base import Function
from jaxacts._recognition.expression import Step
from jaxacts._recognition.matching import trace_expression
from jaxacts.export.components import Components, split_activation
from jaxacts.export.polynomials import extend_edges, interpolate_pieces


class _Library(NamedTuple):
    """Source fragments. In each, `{xp}` is the array module."""

    module: str
    imports: str
    table: str  # A module constant with `{values}`.
    conversion: str  # `{value}` with the dtype and device of z.
    input_cast: str  # Defines z and `dtype` from x.
    output_cast: str  # Casts y to `dtype`.
    special_import: str  # The import that defines erf, erfc and expit.
    arange_options: str = ""
    decorator: str = ""


_NUMPY = _Library(
    module="np",
    imports="import numpy as np",
    table="np.array({values})",
    conversion="{xp}.asarray({value}, z.dtype)",
    input_cast=(
        "x = {xp}.asarray(x)\n"
        "    dtype = x.dtype if {xp}.issubdtype(x.dtype, {xp}.floating) else {xp}.float32\n"
        "    z = x.astype(np.promote_types(dtype, np.float32))"
    ),
    output_cast="y.astype(dtype)",
    special_import="from scipy import special",
)
_LIBRARIES: Mapping[str, _Library] = {
    "torch": _Library(
        module="torch",
        imports="import torch",
        table="torch.tensor({values}, dtype=torch.float64)",
        conversion="torch.as_tensor({value}, dtype=z.dtype, device=z.device)",
        input_cast=(
            "dtype = x.dtype if x.is_floating_point() else torch.float32\n"
            "    z = x.to(torch.promote_types(dtype, torch.float32))"
        ),
        output_cast="y.to(dtype)",
        special_import="from torch import special",
        arange_options=", device=z.device",
    ),
    "jax": _NUMPY._replace(
        module="jnp",
        imports="import jax.numpy as jnp\nimport numpy as np",
        special_import="from jax.scipy import special",
    ),
    # NumPy warns of NaN and overflow, also in a branch that `where` discards.
    "numpy": _NUMPY._replace(decorator='@np.errstate(all="ignore")\n'),
}

_OPERATORS = {
    **{"add": "+", "add_any": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "and": "&"},
    **{"integer_pow": "**", "or": "|", "eq": "==", "ne": "!=", "gt": ">", "ge": ">=", "lt": "<"},
    "le": "<=",
}
_FUNCTIONS = "abs atan cos cosh exp exp2 expm1 log log1p sign sin sinh sqrt square tanh"
# The source of each operation of an `Expression`. `{0}` is an operand; `{a0}` is it as an array.
_OPERATIONS = {
    **{name: f"{{0}} {operator} {{1}}" for name, operator in _OPERATORS.items()},
    **{name: f"{{xp}}.{name}({{a0}})" for name in _FUNCTIONS.split()},
    **{name: f"special.{name}({{a0}})" for name in ("erf", "erfc")},
    "logistic": "special.expit({a0})",
    "neg": "-{0}",
    "not": "~{0}",
    "is_finite": "{xp}.isfinite({a0})",
    "one_minus_square": "(1 + {0}) * (1 - {0})",
    "rsqrt": "1 / {xp}.sqrt({a0})",
    "max": "{xp}.maximum({a0}, {a1})",
    "min": "{xp}.minimum({a0}, {a1})",
    "clamp": "{xp}.clip({a1}, {a0}, {a2})",
    "select_n": "{xp}.where({0}, {a2}, {a1})",
    "identity": "{0}",
    "to_float": "{xp}.where({0}, {xp}.ones_like(z), {xp}.zeros_like(z))",
}
_FLIPPED = {"alternate": "channel % 2 == 1", "halves": "channel < x.shape[axis] // 2"}


def format_source(
    activation: Any,
    library: Literal["torch", "jax", "numpy"],
    *,
    variables: Any = None,
    axis: int | None = None,
) -> str:
    """Returns a Python module that defines `activation(x, axis)`, and does not import jaxacts.

    The function has the activation's values for all inputs, to rounding. Its base is computed with
    the library's own operations. `rrelu` has its mean slope.

    Args:
        activation: An `ActivationPytree`, or a layer from `jaxacts.linen` or `jaxacts.nnx`.
        library: The array library. For some bases, NumPy source also imports SciPy.
        variables: The variables of a Linen layer, as its `apply` takes them.
        axis: The default of the function's channel axis, such as 1 for PyTorch's images. By default
            it is the activation's.

    Raises:
        ValueError: The activation is not a piecewise polynomial plus a fixed elementwise function,
            as with `rational`, `acon` and `xielu`.

    Examples:
        >>> import jaxacts
        >>> module = {}
        >>> exec(format_source(jaxacts.create_activation("prelu"), "numpy"), module)
        >>> module["activation"](np.array([-2.0, 3.0])).tolist()
        [-0.5, 3.0]
    """
    if library not in _LIBRARIES:
        raise ValueError(f"library must be one of {tuple(_LIBRARIES)}, got {library!r}.")
    components, target = split_activation(activation, variables), _LIBRARIES[library]
    tables = _compute_tables(components)
    base = _format_base(components.base, target) if components.base else ""
    imports = "\n".join([target.imports, *[target.special_import] * ("special." in base)])
    constants = [
        f"{comment}\n{name} = {target.table.format(values=_format_array(values))}"
        for name, (comment, values) in tables.items()
    ]
    body = "\n".join(f"    {line}" for line in _format_body(components, tables, target))
    axis = int(components.axis if axis is None else axis)
    function = f"{target.decorator}def activation(x, axis={axis}):\n{body}"
    header = f'"""An activation of kind {components.kind}, exported from jaxacts."""'
    sections = ["\n\n".join([header, imports, *constants]), base, function]
    return "\n\n\n".join(filter(None, sections)).replace("{xp}", target.module) + "\n"


def _compute_tables(components: Components) -> dict[str, tuple[str, np.ndarray]]:
    """Returns each constant's comment and values. A per-channel one has a leading axis."""
    tables = {}
    if (components.scales != 1).any():
        tables["SCALE"] = "# The factor on the input.", components.scales.squeeze()
    if components.parameterization is None:
        return tables
    breakpoints = components.compute_breakpoints()
    breakpoints = breakpoints[:1] if (breakpoints == breakpoints[:1]).all() else breakpoints
    row_count = max(len(np.atleast_2d(array)) for array in components.arrays.values())
    edges = extend_edges(np.broadcast_to(breakpoints, (row_count, breakpoints.shape[-1])))
    # The origin nearest to 0 keeps the relative precision of small inputs.
    origins = np.float64(np.float32(np.clip(0, edges[:, :-1], edges[:, 1:])))
    coefficients = interpolate_pieces(components.evaluate_pieces, edges, origins, components.degree)
    pieces = np.concatenate([origins[..., None], coefficients], -1)
    tables["BREAKPOINTS"] = (
        "# A value on a breakpoint is in the interval on its right.",
        breakpoints[0] if len(breakpoints) == 1 else breakpoints,
    )
    tables["PIECES"] = (
        "# For each interval: an origin, then the coefficients of the powers of z - origin.",
        np.vectorize(lambda value: float(f"{value:.10g}"))(pieces[0] if row_count == 1 else pieces),
    )
    return tables


def _format_array(values: np.ndarray) -> str:
    options: Any = {"separator": ", ", "threshold": values.size, "max_line_width": 96}
    text = np.array2string(values, formatter={"float": lambda v: repr(float(v))}, **options)
    return "\n    " + text.replace("\n\n", "\n").replace("\n", "\n    ") if "\n" in text else text


def _format_body(
    components: Components, tables: Mapping[str, tuple[str, np.ndarray]], library: _Library
) -> Iterator[str]:
    def read_table(name: str, rank: int) -> str:
        """Returns the source of a table; of its rows for `channel` if it is per channel."""
        source = library.conversion.replace("{value}", name)
        return source + "[channel]" * (tables[name][1].ndim > rank)

    yield library.input_cast
    if count := components.num_channels:
        yield f"if x.shape[axis] != {count}:"
        yield f'    raise ValueError(f"Expected {count} channels on axis {{axis}}: {{x.shape}}.")'
    if count or components.layout:
        yield "shape = [-1 if i == axis % x.ndim else 1 for i in range(x.ndim)]"
        yield f"channel = {{xp}}.arange(x.shape[axis]{library.arange_options}).reshape(shape)"
    if components.layout:
        yield f"is_flipped = {_FLIPPED[components.layout]}"
        yield "z = {xp}.where(is_flipped, -z, z)"
    if "SCALE" in tables:
        yield f"z = z * {read_table('SCALE', 0)}"
    if "PIECES" in tables:
        yield f"breakpoints = {read_table('BREAKPOINTS', 1)}"
        if tables["BREAKPOINTS"][1].ndim == 1:
            yield 'index = {xp}.searchsorted(breakpoints, z.ravel(), side="right").reshape(z.shape)'
        else:
            yield "index = sum({xp}.where(z >= b, 1, 0) for b in {xp}.moveaxis(breakpoints, -1, 0))"
        index = "channel, index" if tables["PIECES"][1].ndim == 3 else "index"
        yield f"piece = {library.conversion.replace('{value}', 'PIECES')}[{index}]"
        yield "origin, y, *coefficients = {xp}.moveaxis(piece, -1, 0)"
        yield "is_constant = (piece[..., 1:-1] == 0).all(-1)  # Where 0 * inf would give NaN."
        yield "offset = {xp}.where(is_constant & {xp}.isinf(z), origin, z) - origin"
        yield "for coefficient in coefficients:"
        yield "    y = y * offset + coefficient"
    if components.base:
        yield "y = y + base(z)" if "PIECES" in tables else "y = base(z)"
    if components.layout:
        yield "y = {xp}.where(is_flipped, -y, y)"
    yield f"return {library.output_cast}"


def _format_base(base: Function, library: _Library) -> str:
    with jax.core.eval_context():
        expression = trace_expression(base)
    if expression is None or not {name for name, _ in expression.steps} <= _OPERATIONS.keys():
        raise ValueError(
            f"The function {base!r} cannot be exported: it must consist of standard elementwise "
            "operations with scalar constants."
        )
    lines = [f"v{i} = {_format_step(step, library)}" for i, step in enumerate(expression.steps, 1)]
    result = lines.pop().partition(" = ")[2] if lines else "z"
    return "\n    ".join(["def base(z):", *lines, f"return {result}"])


def _format_step(step: Step, library: _Library) -> str:
    name, operands = step
    plain, arrays = [], {}
    for index, operand in enumerate(operands):
        if isinstance(operand, int):
            arrays[f"a{index}"] = text = f"v{operand}" if operand else "z"
        else:
            (value,) = operand
            text = repr(value) if math.isfinite(value) else f'float("{value}")'
            arrays[f"a{index}"] = library.conversion.replace("{value}", text)
            text = f"({text})" if value < 0 else text
        plain.append(text)
    return _OPERATIONS[name].format(*plain, xp="{xp}", **arrays)
