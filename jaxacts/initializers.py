"""Data-dependent weight initialization."""

import math
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np
from scipy import optimize

from jaxacts import _introspection
from jaxacts._introspection.base import iterate_batches
from jaxacts._introspection.kernels import KERNEL, select_kernel_adapter
from jaxacts._introspection.variances import Layer, VarianceMeter

__all__ = ["apply_lsuv"]

_MAX_SWEEP_COUNT = 20
_MAX_BRACKET_STEP_COUNT = 12
_MIN_LOG_CHANGE = 1e-5  # A smaller change in log(variance) is rounding error.
_MAX_LOG_VARIANCE = 100.0  # Replaces the logarithm of 0, inf and NaN; outside float32's range.


def apply_lsuv(
    model: Any,
    batches: Iterable[Any],
    *,
    variables: Any = None,
    where: Callable[[str], bool] | None = None,
    tolerance: float = 0.01,
    **kwargs: Any,
) -> Any:
    """Rescales each layer's kernel, in execution order, until its output has unit variance.

    This is layer-sequential unit-variance (LSUV) initialization. For its first step, orthonormal
    kernels, construct the layers with `kernel_init=jax.nn.initializers.orthogonal()`.

    - Flax's dense, einsum and convolutional layers are measured before any activation. That
      includes each of the four projections of an attention layer.
    - In a `SimpleCell` or a custom `RNNCellBase`, all kernels are multiplied by one factor, and the
      cell's output is measured over all time steps. A `SimpleCell` with `tanh`, whose output cannot
      have unit variance, is measured at the sum of its two projections.
    - An LSTM, GRU or MGU cell raises `ValueError`, unless `where` excludes it.
    - A shared layer is measured over all its calls. Each layer of a stack under `scan` or `vmap`
      has its own factor.
    - Biases, embeddings, kernels that are all zero and all other variables are unchanged.

    Give the cells of a deep RNN a standard normal initial carry during this call, as the bipolar
    paper's code does, for example with `carry_init=jax.nn.initializers.normal(1.0)`. From a zero
    carry, the input takes about one time step per layer to reach unit variance, and the factors
    that compensate for that delay are too large for longer sequences.

    Args:
        model: A Linen or NNX module. It is not modified.
        batches: The inputs. Each is an array, or a tuple of the model's positional arguments. The
            variance is pooled over all of them.
        variables: A Linen model's variables. They are not modified.
        where: Takes the name of a layer or cell, such as `"block/Dense_0"`, and returns whether
            to rescale it. By default all are rescaled.
        tolerance: The max absolute difference between each variance and 1.
        **kwargs: Passed to `model.apply`, or to an NNX model's call.

    Returns:
        New variables for a Linen model, or a rescaled copy of an NNX model.

    Raises:
        ValueError: If no factor gives a selected layer unit variance.

    References:
        Mishkin and Matas, All you need is a good init, arXiv:1511.06422.
        Eidnes and Nøkland, Shifting mean activation towards zero with bipolar activation
        functions, arXiv:1709.04054.
    """
    kernel_adapter = select_kernel_adapter(model)
    adapter = _introspection.select_adapter(model, variables)
    batches = list(iterate_batches(batches))
    if not 0 < tolerance < 1:
        raise ValueError(f"tolerance must be between 0 and 1, exclusive, got {tolerance}.")
    if where is not None and not callable(where):
        raise TypeError(f"where must be a function of a layer's name, got {where!r}.")
    meter = VarianceMeter(
        kernel_adapter, model, variables, batches, where or (lambda name: True), kwargs
    )
    _normalize_layers(meter, tolerance)
    updates = {path: {KERNEL: kernel} for path, kernel in meter.kernels.items()}
    return adapter.update_params(model, variables, updates)


def _normalize_layers(meter: VarianceMeter, tolerance: float) -> None:
    # One sweep suffices unless a layer's input depends on a later layer, as a shared layer's does.
    for _ in range(_MAX_SWEEP_COUNT):
        statistics = meter.measure_all_layers()
        if not statistics:
            raise ValueError(
                "The model called no dense, convolutional or recurrent Flax layer that has a "
                "nonzero kernel and that `where` selects."
            )
        variances = {
            meter.get_name(layer): variance
            for layer, (variance, _) in statistics.items()
            if not abs(variance - 1) <= tolerance
        }
        if not variances:
            return
        for layer in statistics:
            _normalize_layer(meter, layer, tolerance)
    raise ValueError(
        f"LSUV did not converge to tolerance={tolerance} in {_MAX_SWEEP_COUNT} sweeps over the "
        f"layers. The output variances are {variances}; expected 1."
    )


def _normalize_layer(meter: VarianceMeter, layer: Layer, tolerance: float) -> None:
    """Finds a root of log(variance) as a function of log(scale).

    The paper's iteration, `kernel /= sqrt(variance)`, is the first step. It can diverge for a
    recurrent layer, whose variance grows exponentially with the sequence length.
    """
    rescale_and_measure = meter.create_rescaler(layer)
    measurements = []

    @cache
    def compute_residual(log_scale: float) -> float:
        measurements.append(rescale_and_measure(math.exp(log_scale)))
        variance = measurements[-1].variance
        if abs(variance - 1) <= tolerance:
            return 0.0  # `brentq` returns at an exact root, so this scale is the last one set.
        if variance == 0:
            return -_MAX_LOG_VARIANCE
        return math.log(variance) if math.isfinite(variance) else _MAX_LOG_VARIANCE

    log_scale = 0.0
    for step_index in range(_MAX_BRACKET_STEP_COUNT):
        if not (residual := compute_residual(log_scale)):
            break
        # The step grows, because a bias or a skip connection can dominate the variance.
        step = float(np.clip(-residual / 2 * 2**step_index, -2, 2))
        next_residual = compute_residual(log_scale + step)
        if 0 < residual < _MAX_LOG_VARIANCE and abs(next_residual - residual) < _MIN_LOG_CHANGE:
            break  # Under weight normalization, smaller scales would only reach its epsilon.
        if residual * next_residual < 0:
            optimize.brentq(compute_residual, log_scale, log_scale + step, disp=False)
            break
        log_scale += step

    name, (variance, max_magnitude) = meter.get_name(layer), measurements[-1]
    hint = f"To leave it unchanged, pass where=lambda name: name != {name!r}."
    if meter.is_cell_output(layer) and 0 < max_magnitude <= 1:
        raise ValueError(
            f"The output of the cell {name!r} is bounded by 1, so unit variance would saturate "
            f"its activation. {hint}"
        )
    if not abs(variance - 1) <= tolerance:
        raise ValueError(
            f"No kernel scale gives {name!r} an output variance within tolerance={tolerance} of 1; "
            f"the last was {variance:.6g}. Check that its inputs are finite and nonzero, that "
            f"its bias has a variance below 1, and that its kernel is not normalized. {hint}"
        )
