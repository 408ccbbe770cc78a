"""A user's loss or metric, in place of a task's."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.signatures import call_with_optional, get_first_parameter, has_parameter
from jaxacts.experiments.tasks.base import EvaluationMetrics, Task
from jaxacts.experiments.tasks.metric import Metric
from jaxacts.experiments.tasks.sequence import Sequence

type ScoreFunction = Callable[..., Any]

# A function with such a first parameter takes the targets first, as in scikit-learn.
_TARGET_NAMES = ("y_true", "targets", "labels")


class CustomTargets(Task):
    """Targets that only a user's ``loss_fn`` interprets."""

    metric = Metric("loss", "loss", higher_is_better=False)
    has_token_inputs = True

    def convert_targets(self, targets: Any, source: str) -> Any:
        return targets

    def validate_shapes(self, outputs: Any, inputs: Any, targets: Any) -> None:
        raise UserError("A dataset with task='custom' requires loss_fn, got None.")


@dataclasses.dataclass
class CustomTask(Task):
    """``base``, with the functions that are not None replacing its loss and its metric."""

    base: Task
    loss_fn: ScoreFunction | None
    metric_fn: ScoreFunction | None
    metric: Metric
    is_per_example = False

    def __post_init__(self) -> None:
        self.supports_smoothing = self.base.supports_smoothing and not self.loss_fn
        self._has_base_metric = not self.metric_fn and self.metric.key != "loss"
        self._uses_base = self._has_base_metric or not self.loss_fn

    def convert_targets(self, targets: Any, source: str) -> Any:
        return self.base.convert_targets(targets, source)

    def validate_shapes(self, outputs: Any, inputs: Any, targets: Any) -> None:
        if self.loss_fn:
            try:
                loss = jax.eval_shape(self._call_loss_fn, outputs, inputs, targets)
            except (TypeError, ValueError, LookupError, AttributeError) as error:
                raise UserError(
                    f"loss_fn(outputs, targets) raised {type(error).__name__}: {error}"
                ) from error
            if getattr(loss, "shape", None) != () or not jnp.issubdtype(loss.dtype, jnp.floating):
                raise UserError(
                    f"loss_fn must return a floating-point scalar, got {_describe_tree(loss)}. "
                    "Reduce it with mean()."
                )
        if self._uses_base:
            self.base.validate_shapes(outputs, inputs, targets)
        shapes = [getattr(x, "shape", None) for x in (outputs, targets)]
        if None not in shapes and any(a == (*b, 1) for a, b in (shapes, shapes[::-1])):  # type: ignore[misc]
            self._reject_broadcasting(outputs, inputs, targets)

    def validate_targets(self, outputs: Any, inputs: Any, targets: Any) -> None:
        shape = getattr(outputs, "shape", ())
        has_token_logits = isinstance(self.base, Sequence) and shape[1:-1] == targets.shape[1:]
        if self._uses_base or has_token_logits:
            self.base.validate_targets(outputs, inputs, targets)
        if (mask := self.get_mask(inputs, targets)) is None or mask.all():
            return
        for name, function in self._get_functions().items():
            if not (has_parameter(function, "mask") or has_parameter(function, "inputs")):
                raise UserError(
                    f"The targets include padding, which {name} would count. Give it a parameter "
                    "named mask, which is true where a target counts."
                )

    def get_mask(self, inputs: Any, targets: Any) -> Any:
        return self.base.get_mask(inputs, targets)

    def compute_loss(
        self, outputs: Any, inputs: Any, targets: Any, smoothing: float = 0.0
    ) -> jax.Array:
        if not self.loss_fn:
            return self.base.compute_loss(outputs, inputs, targets, smoothing)
        return jnp.asarray(self._call_loss_fn(outputs, inputs, targets), jnp.float32)

    def measure_batch(self, outputs: Any, inputs: Any, targets: Any) -> Any:
        measurements = {}
        if self._uses_base:
            measurements["base"] = self.base.measure_batch(outputs, inputs, targets)
        if self.loss_fn:
            count = len(jax.tree.leaves(targets)[0])
            measurements["loss"] = jnp.full(count, self.compute_loss(outputs, inputs, targets))
        if self.metric_fn:  # AUC or R² is not a mean over batches, so it gets the whole split.
            needs_inputs = any(has_parameter(self.metric_fn, name) for name in ("inputs", "mask"))
            measurements["arguments"] = outputs, inputs if needs_inputs else None, targets
        return measurements

    def reduce_measurements(self, measurements: Any) -> EvaluationMetrics:
        loss = metric = math.nan
        if self._uses_base:
            loss, metric = self.base.reduce_measurements(measurements["base"])
        if self.loss_fn:
            loss = float(measurements["loss"].mean(dtype=np.float64))
        if self.metric_fn and math.isfinite(loss):
            return EvaluationMetrics(loss, self.compute_metric(*measurements["arguments"]))
        return EvaluationMetrics(loss, metric if self._has_base_metric else loss)

    def compute_metric(self, outputs: Any, inputs: Any, targets: Any) -> float:
        """Calls ``metric_fn`` on NumPy arrays."""
        assert self.metric_fn
        value = self._call_function(self.metric_fn, outputs, inputs, targets)
        if not hasattr(value, "__float__") or np.ndim(value):
            raise UserError(f"metric_fn must return a scalar, got {_describe_tree(value)}.")
        return float(value)

    def _call_loss_fn(self, outputs: Any, inputs: Any, targets: Any) -> Any:
        assert self.loss_fn
        return self._call_function(self.loss_fn, outputs, inputs, targets)

    def _call_function(
        self, function: ScoreFunction, outputs: Any, inputs: Any, targets: Any
    ) -> Any:
        optional = {"inputs": inputs}
        if has_parameter(function, "mask"):
            mask = self.get_mask(inputs, targets)
            optional["mask"] = (
                np.ones(jax.tree.leaves(targets)[0].shape, bool) if mask is None else mask
            )
        if get_first_parameter(function) in _TARGET_NAMES:
            outputs, targets = targets, outputs
        return call_with_optional(function, outputs, targets, **optional)

    def _get_functions(self) -> dict[str, ScoreFunction]:
        functions = {"loss_fn": self.loss_fn, "metric_fn": self.metric_fn}
        return {name: function for name, function in functions.items() if function}

    def _reject_broadcasting(self, outputs: Any, inputs: Any, targets: Any) -> None:
        """Subtracting (N,) from (N, 1) would compare every output with every target."""
        for name, function in self._get_functions().items():
            try:
                with jax.numpy_rank_promotion("raise"):
                    call = functools.partial(self._call_function, function)
                    jax.eval_shape(call, outputs, inputs, targets)
            except Exception as error:  # metric_fn need not be traceable.
                if all(
                    text in str(error)
                    for text in ("promotion", str(outputs.shape), str(targets.shape))
                ):
                    raise UserError(
                        f"{name} broadcasts outputs of shape {outputs.shape} against targets of "
                        f"shape {targets.shape}. Drop the last axis of length 1 first."
                    ) from error


def customize_task(
    task: Task,
    loss_fn: ScoreFunction | None,
    metric_fn: ScoreFunction | None,
    higher_is_better: bool | None,
) -> Task:
    """Returns ``task`` with a user's functions. A metric that is the loss follows ``loss_fn``."""
    for name, function in {"loss_fn": loss_fn, "metric_fn": metric_fn}.items():
        if not (function is None or callable(function)):
            raise UserError(f"{name} must be a function of (outputs, targets), got {function!r}.")
    metric = task.metric
    if metric_fn:
        if not isinstance(higher_is_better, bool):
            raise UserError(
                f"metric_fn requires higher_is_better=True or False, got {higher_is_better!r}."
            )
        name = getattr(metric_fn, "__name__", "")
        name = name.replace("_", " ").strip() if name.isidentifier() else ""
        metric = Metric(name or "metric", "metric", higher_is_better)
    elif loss_fn and metric.key == "loss":
        metric = CustomTargets.metric
    if higher_is_better not in (None, metric.higher_is_better):
        raise UserError(
            f"higher_is_better={higher_is_better} contradicts the metric, {metric.name}. "
            "Omit it, or pass metric_fn."
        )
    return CustomTask(task, loss_fn, metric_fn, metric) if loss_fn or metric_fn else task


def _describe_tree(tree: Any) -> str:
    if hasattr(tree, "shape"):
        return f"{tree.dtype} of shape {tree.shape}"
    return type(tree).__name__
