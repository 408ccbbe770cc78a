"""A fixed or learnable factor on the input of any activation."""

import dataclasses
from typing import Any

import numpy as np
from jax import Array

from jaxacts._activations.base import Parameterization, Params
from jaxacts._activations.tables import align_operands
from jaxacts._validation import as_floating, validate_positive

INPUT_SCALE = "activation_input_scale"


@dataclasses.dataclass(frozen=True)
class InputScale(Parameterization):
    """`input_scale * x`. With `learn_scale`, `input_scale` is the initial value of a parameter."""

    names = (INPUT_SCALE,)

    input_scale: float = 1.0
    learn_scale: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "input_scale", validate_positive(self.input_scale, "input_scale"))
        if not isinstance(self.learn_scale, bool):
            raise ValueError(f"learn_scale must be true or false, got {self.learn_scale!r}.")

    def check_slope_limits(self, definition: Any) -> None:
        """Raises unless the slope limits of `definition`, if it has any, hold for the product."""
        for name in ("min_slope", "max_slope"):
            limit = getattr(definition, name, None)
            if limit is not None and (self.learn_scale or limit * self.input_scale != limit):
                option = (
                    "learn_scale=true" if self.learn_scale else f"input_scale={self.input_scale}"
                )
                raise ValueError(
                    f"{name}={limit} applies to the whole function, whose slope {option} would "
                    "multiply. Pass only one."
                )

    @property
    def trainable_names(self) -> tuple[str, ...]:
        return self.names if self.learn_scale else ()

    def evaluate(self, x: Array, params: Params, **options: Any) -> Array:
        x = as_floating(x)
        scale = params[INPUT_SCALE][..., 0] if self.learn_scale else self.input_scale
        z, scale = align_operands(x, options["axis"], input_scale=scale)
        return (z * scale).astype(x.dtype)

    def compute_default_params(self) -> list[np.ndarray]:
        return [np.full(1, self.input_scale) for _ in self.trainable_names]
