"""Measures the output variance of each layer of a model while its kernels are rescaled."""

import dataclasses
import threading
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxacts._introspection.base import Path, as_args, broadcast_like, format_path, jit_model
from jaxacts._introspection.kernels import KernelAdapter, KernelView, LayerCall
from jaxacts._introspection.segments import SegmentEvaluator
from jaxacts._validation import promote_to_float32

# A selector is a probe's index and the flat index of the first element of its first kernel.
_ALL_LAYERS = np.array([-1, -1], np.int32)
_NO_LAYER = np.array([-2, -2], np.int32)


class Layer(NamedTuple):
    """Kernels, or slices of stacked kernels, that are rescaled together."""

    probe_index: int
    bounds: tuple[tuple[int, int], ...]  # The flat indices of each slice's first and last element.


class Statistics(NamedTuple):
    variance: float
    max_magnitude: float


class _Probe(NamedTuple):
    path: Path
    is_cell: bool
    kernel_paths: tuple[Path, ...]


@dataclasses.dataclass
class _Frame:
    """A layer call in progress during tracing."""

    call: LayerCall
    has_nested_layer: bool = False
    projections: list[tuple[KernelView, Array]] = dataclasses.field(default_factory=list)


class _Instrumentation:
    """Adds a host callback after each selected layer, which works inside `scan` and `remat`.

    Attributes:
        probes: The instrumented layers. Layers with the same kernels have one probe.
        moments: The count, mean, variance and max magnitude of each recorded output.
        stacked_paths: The kernels that `scan` or `vmap` slices.
        container_paths: The cells that contain both other cells and linear layers.
    """

    def __init__(self, kernels: Mapping[Path, Array], where: Callable[[str], bool]) -> None:
        self.probes: list[_Probe] = []
        self.moments: dict[Layer, list[np.ndarray]] = defaultdict(list)
        self.stacked_paths: set[Path] = set()
        self.container_paths: set[Path] = set()
        self._shapes = {path: kernel.shape for path, kernel in kernels.items()}
        self._where = where
        self._frames: list[_Frame] = []
        self._lock = threading.Lock()
        # All layers with equal shapes share one executable.
        self._record_output = jax.jit(self._record_if_selected)

    def intercept_call(self, selector: Array, call: LayerCall) -> Any:
        frame = _Frame(call)
        self._frames.append(frame)
        output = call.run()
        self._frames.pop()
        parent = self._frames[-1] if self._frames else None
        if parent is not None and (call.kind != "linear" or parent.call.path == call.path):
            parent.has_nested_layer = True
        if frame.has_nested_layer:  # A stack of cells, or a lifted transformation of one layer.
            if frame.projections:
                self.container_paths.add(call.path)
            return output
        if call.kind != "linear":
            return self._instrument_cell(selector, frame, output)
        kernel = call.get_kernel()
        if kernel.shape != self._shapes[kernel.path]:
            self.stacked_paths.add(kernel.path)
        cell = next((f for f in reversed(self._frames) if f.call.kind != "linear"), None)
        if cell is not None and cell.call.path not in self.container_paths:
            cell.projections.append((kernel, output))
            return output
        if not self._where(format_path(call.path)):
            return output
        return self._add_probe(selector, call, [kernel], output, output)

    def _instrument_cell(self, selector: Array, frame: _Frame, output: Any) -> Any:
        call, name = frame.call, format_path(frame.call.path)
        if not self._where(name):
            return output
        if call.kind == "gated_cell":
            raise ValueError(
                f"LSUV is undefined for the gated cell {name!r}, whose output is bounded by 1. "
                f"To leave it unchanged, pass where=lambda name: name != {name!r}."
            )
        if not frame.projections:
            return output
        if not (isinstance(output, tuple) and len(output) == 2 and isinstance(output[1], Array)):
            raise TypeError(
                f"The cell {name!r} must return (carry, output) with one output array, "
                f"got {jax.tree.structure(output)}."
            )
        kernels, projections = zip(*frame.projections, strict=True)
        measured: Any = sum(projections) if call.kind == "tanh_cell" else output[1]
        return self._add_probe(selector, call, kernels, measured, output)

    def _add_probe(
        self,
        selector: Array,
        call: LayerCall,
        kernels: Sequence[KernelView],
        measured: Array,
        output: Any,
    ) -> Any:
        views = {kernel.path: kernel for kernel in kernels}
        known_paths = [probe.kernel_paths for probe in self.probes]
        if tuple(views) not in known_paths:
            known_paths.append(tuple(views))
            self.probes.append(_Probe(call.path, call.kind == "cell", tuple(views)))
        bounds = [
            (0, int(np.prod(view.shape)) - 1)
            if view.element_indices is None
            else (view.element_indices.ravel()[0], view.element_indices.ravel()[-1])
            for view in views.values()
        ]
        # An array is an operand of an enclosing `scan`. A scalar would be a literal in its body,
        # and equal layers could not share an executable.
        probe_index = np.array([known_paths.index(tuple(views))], np.int32)
        return self._record_output(selector, probe_index, bounds, measured, output)

    def _record_if_selected(
        self, selector: Array, probe_index: Array, bounds: Any, measured: Array, output: Any
    ) -> Any:
        def record_moments() -> Array:
            x = promote_to_float32(jax.lax.stop_gradient(measured))
            return jax.pure_callback(
                partial(self._append_moments, x.size),
                jax.ShapeDtypeStruct((), bool),
                jnp.array([(probe_index[0], 0), *bounds], jnp.int32),
                jnp.stack([x.mean(), x.var(), jnp.abs(x).max()]),
                vmap_method="sequential",
            )

        is_selected = (selector[0] == probe_index[0]) & (selector[1] == bounds[0][0])
        is_recorded = jax.lax.cond(
            is_selected | (selector[0] == _ALL_LAYERS[0]), record_moments, lambda: jnp.array(True)
        )
        # Flax's scan rejects side effects, so the callback is pure and the output depends on it.
        return jax.tree.map(lambda y: jax.lax.select(is_recorded, y, jnp.zeros_like(y)), output)

    def _append_moments(self, count: int, indices: Array, moments: Array) -> np.bool_:
        (probe_index, _), *bounds = np.asarray(indices).tolist()
        layer = Layer(probe_index, tuple(map(tuple, bounds)))
        with self._lock:
            self.moments[layer].append(np.array([count, *np.asarray(moments, np.float64)]))
        return np.True_


class VarianceMeter:
    """Holds a working copy of a model's kernels, and evaluates the model with them.

    Attributes:
        kernels: The current kernels, by the path of their layer.
    """

    def __init__(
        self,
        adapter: KernelAdapter,
        model: Any,
        variables: Any,
        batches: Sequence[Any],
        where: Callable[[str], bool],
        kwargs: Mapping[str, Any],
    ) -> None:
        self.kernels = adapter.find_kernels(model, variables)
        self._instrumentation = instrumentation = _Instrumentation(self.kernels, where)
        self._stops: list[dict[Layer, int]] = []

        def run_model(inputs: list[Array], *args: Any) -> None:
            selector, *arrays = inputs
            kernels = dict(zip(self.kernels, arrays, strict=True))
            indices = {
                path: jnp.arange(kernel.size, dtype=jnp.int32).reshape(kernel.shape)
                for path, kernel in kernels.items()
                if path in instrumentation.stacked_paths
            }
            hook = partial(instrumentation.intercept_call, selector)
            adapter.apply_model(model, variables, kernels, indices, hook, args, kwargs)

        def trace_batches() -> list[SegmentEvaluator]:
            # A new `partial` has no cached trace. Batches with equal shapes share its trace.
            create_evaluator = jit_model(
                partial(run_model),
                lambda f, static_argnums: partial(SegmentEvaluator, f, static_argnums),
            )
            return [create_evaluator(self._get_inputs(_NO_LAYER), *as_args(b)) for b in batches]

        self._evaluators = trace_batches()
        if instrumentation.stacked_paths or instrumentation.container_paths:
            self._evaluators = trace_batches()  # Both sets are known only after a trace.

    def measure_all_layers(self) -> dict[Layer, Statistics]:
        """Runs the whole model. Returns the layers with a nonzero kernel, in execution order."""
        moments: dict[Layer, list[np.ndarray]] = defaultdict(list)
        recorded = self._instrumentation.moments

        def collect_moments(stops: dict[Layer, int], equation_index: int) -> None:
            for layer, rows in recorded.items():
                moments[layer] += rows
                stops[layer] = equation_index + 1
            recorded.clear()

        recorded.clear()
        inputs = self._get_inputs(_ALL_LAYERS)
        self._stops = [{} for _ in self._evaluators]
        for evaluator, stops in zip(self._evaluators, self._stops, strict=True):
            evaluator.seek_equation(0, inputs)
            evaluator.evaluate_segment(
                evaluator.equation_count, inputs, partial(collect_moments, stops)
            )
        return {
            layer: _pool_moments(rows)
            for layer, rows in moments.items()
            if any(np.asarray(self.kernels[p])[i].any() for p, i in self._get_slices(layer).items())
        }

    def create_rescaler(self, layer: Layer) -> Callable[[float], Statistics]:
        """Returns a function that sets `layer`'s kernels to a multiple of their present values.

        It evaluates only the equations from the first use of a kernel to the layer's last call,
        and is valid until the next call of a method.
        """
        slices = self._get_slices(layer)
        originals = {path: self.kernels[path] for path in slices}
        input_indices = [i for i, path in enumerate(self.kernels, 1) if path in slices]
        selector = np.array([layer.probe_index, layer.bounds[0][0]], np.int32)
        for evaluator in self._evaluators:
            start = min(map(evaluator.get_first_use, input_indices))
            evaluator.seek_equation(start, self._get_inputs(_NO_LAYER))

        def rescale_and_measure(scale: float) -> Statistics:
            for path, index in slices.items():
                values = np.array(originals[path])
                values[index] = values[index].astype(np.float64) * scale
                self.kernels[path] = broadcast_like(originals[path], values)
            self._instrumentation.moments.clear()
            for evaluator, stops in zip(self._evaluators, self._stops, strict=True):
                evaluator.evaluate_segment(stops.get(layer, 0), self._get_inputs(selector))
            return _pool_moments(self._instrumentation.moments[layer])

        return rescale_and_measure

    def is_cell_output(self, layer: Layer) -> bool:
        """Whether `layer` is measured at the output of a cell, after its activation."""
        return self._instrumentation.probes[layer.probe_index].is_cell

    def get_name(self, layer: Layer) -> str:
        return format_path(self._instrumentation.probes[layer.probe_index].path)

    def _get_inputs(self, selector: np.ndarray) -> list[Any]:
        return [selector, *self.kernels.values()]

    def _get_slices(self, layer: Layer) -> dict[Path, tuple[slice, ...]]:
        paths = self._instrumentation.probes[layer.probe_index].kernel_paths
        return {
            path: tuple(
                slice(first, last + 1)
                for first, last in np.unravel_index(bounds, self.kernels[path].shape)
            )
            for path, bounds in zip(paths, layer.bounds, strict=True)
        }


def _pool_moments(rows: Sequence[np.ndarray]) -> Statistics:
    counts, means, variances, magnitudes = np.transpose(rows)
    with np.errstate(invalid="ignore"):  # An output can overflow before its layer is rescaled.
        deviations = means - np.average(means, weights=counts)
        variance = np.average(variances + deviations**2, weights=counts)
    return Statistics(float(variance), float(magnitudes.max()))
