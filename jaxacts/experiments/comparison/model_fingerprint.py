"""Identifies a custom model by what it computes: its traced programs and their outputs."""

import collections
import hashlib
import math
import platform
import re
import warnings
import zlib
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

import jaxacts
from jaxacts import _jax_compat
from jaxacts._jax_compat import Jaxpr, JaxprEqn, Literal
from jaxacts.experiments.studies.fingerprint import ModelFingerprint
from jaxacts.experiments.studies.results import round_significant
from jaxacts.experiments.tasks.custom import CustomTask
from jaxacts.experiments.training import Trainer
from jaxacts.experiments.training.adapters import ModelAdapter
from jaxacts.experiments.training.optimizers import OptimizerArguments

_PROBE_BATCH_SIZE = 16
_METRIC_PROBE_SIZE = 1024
_MAX_PROBE_VALUES = 2**22
_PROBE_HYPERPARAMETER = 0.01
_PROJECTION_COUNT = 8
_FLOAT32_TOLERANCE = 2e-3
_LOW_PRECISION_TOLERANCE = 0.1
_LOW_PRECISION_ARRAY = re.compile(r"\b(b?float16|float8\w+)\[")
# The traced program does not contain the code of these host callbacks.
_OPAQUE_PRIMITIVES = ("pure_callback", "io_callback")


class ReferenceActivation(nn.Module):
    """A smooth activation whose output depends on its path and mode.

    A model's fingerprint with it covers how the model shares its activation layers and sets their
    mode, and is independent of how jaxacts implements any activation.
    """

    def __call__(self, x: jax.Array, *, deterministic: bool | None = None) -> jax.Array:
        identity = repr((self.scope and self.scope.path, deterministic))
        return x * jax.nn.sigmoid(x * (1 + zlib.crc32(identity.encode()) / 2**32))


def compute_fingerprint(trainer: Trainer, adapter: ModelAdapter | None = None) -> ModelFingerprint:
    """Runs ``adapter``, by default the trainer's, in both modes on the first examples."""
    model, batch = adapter or trainer.adapter, trainer.dataset.train.take(slice(_PROBE_BATCH_SIZE))
    x, targets = trainer.scaling(batch.images), batch.labels
    # The model's own precision arguments remain in the program.
    with jax.default_matmul_precision("highest"):
        traced = jax.jit(lambda *args: _compute_probes(trainer, model, *args)).trace(x, targets)
        probes = dict(traced.lower().compile(trainer.sharding.run_once_options)(x, targets))
    metric_values = _probe_metric(trainer, probes["outputs in evaluation"])
    jaxpr, _ = _jax_compat.remove_dead_code(traced.jaxpr, keep_inputs=True)
    lines = [*map(_describe_value, traced.jaxpr.consts), *_describe_jaxpr(jaxpr)]
    program = "\n".join([*lines, *map(_describe_value, metric_values.values())])
    is_opaque = any(line.startswith(_OPAQUE_PRIMITIVES) for line in lines)
    return ModelFingerprint(
        {}
        if is_opaque
        else {_describe_toolchain(jaxpr): hashlib.sha256(program.encode()).hexdigest()},
        {name: _project_tree(tree) for name, tree in (probes | metric_values).items()},
        _list_constants(jaxpr),
        _LOW_PRECISION_TOLERANCE if _LOW_PRECISION_ARRAY.search(program) else _FLOAT32_TOLERANCE,
    )


def _compute_probes(trainer: Trainer, adapter: ModelAdapter, x: Any, targets: Any) -> Any:
    """The names of the results are keys in study.json."""
    init_key, training_key = jax.random.split(jax.random.key(0))
    variables = adapter.init(init_key, x)
    # A layer that is initialized to zero would mask those before it.
    params = jax.tree.map(_fill_if_zero, variables["params"])

    def compute_objective(params: Any) -> tuple[jax.Array, Any]:
        output = adapter.apply_training({**variables, "params": params}, x, training_key)
        return trainer.task.compute_loss(output.outputs, x, targets) + output.sown_loss, output

    (objective, output), gradients = jax.value_and_grad(compute_objective, has_aux=True)(params)
    probes = collections.OrderedDict(
        [
            ("initial parameters", variables),
            ("outputs in training", output.outputs),
            ("sown losses", output.sown_loss),
            ("state updates", output.state),
            ("outputs in evaluation", adapter.predict({**output.state, "params": params}, x)),
            ("gradients", gradients),
        ]
    )
    options = trainer.options
    if options.schedule or not isinstance(options.optimizer, str):
        # Fixed arguments, because a study can be extended to other learning rates.
        decay = None if options.weight_decay is None else _PROBE_HYPERPARAMETER
        optimizer = trainer.build_optimizer(OptimizerArguments(_PROBE_HYPERPARAMETER, decay))
        probes["optimizer"] = optimizer.update(
            *(gradients, optimizer.init(params), params),
            value=objective,
            grad=gradients,
            value_fn=lambda params: compute_objective(params)[0],
        )[0]
    return probes


def _probe_metric(trainer: Trainer, outputs: Any) -> dict[str, np.ndarray]:
    """Calls a user's ``metric_fn``, which need not be traceable, on pseudorandom outputs."""
    if not (isinstance(trainer.task, CustomTask) and trainer.task.metric_fn):
        return {}
    task, batch = trainer.task, trainer.dataset.get_sample(_METRIC_PROBE_SIZE)
    inputs, random_state = jax.device_get(trainer.scaling(batch.images)), np.random.RandomState(0)
    count = max(
        1, min(len(batch), _MAX_PROBE_VALUES // sum(x[0].size for x in jax.tree.leaves(outputs)))
    )
    inputs, targets = jax.tree.map(lambda x: x[:count], (inputs, batch.labels))

    def draw_outputs(template: Any, is_probability: int) -> np.ndarray:
        x = random_state.normal(0, 2, (count, *template.shape[1:]))
        if is_probability:
            x = special.softmax(x, -1) if x[0].size > 1 else special.expit(x)
        return x.astype(template.dtype)

    def compute_value(outputs: Any) -> float:
        try:
            with warnings.catch_warnings(action="ignore"):
                return task.compute_metric(outputs, inputs, targets)
        except ValueError:  # It may accept only one of the two kinds of output.
            return math.nan

    # Several draws, because two counting metrics can agree on one by chance.
    draws = (jax.tree.map(partial(draw_outputs, is_probability=i % 2), outputs) for i in range(6))
    return {"metric_fn": np.array(list(map(compute_value, draws)))}


def _fill_if_zero(array: jax.Array) -> jax.Array:
    pattern = (jnp.arange(array.size, dtype=np.float32).reshape(array.shape) % 7 - 2.5) / 4
    fan_in = float(np.prod(array.shape[:-1]))
    return jnp.where(array.any(), array, (pattern / fan_in**0.5).astype(array.dtype))


def _project_tree(tree: Any) -> list[float]:
    """Returns a count sketch of all the leaves, which approximately preserves distances."""
    random_state = np.random.RandomState(0)  # Unlike Generator's, its stream never changes.
    sketch = np.zeros(_PROJECTION_COUNT)
    for leaf in jax.tree.leaves(tree):
        if jnp.issubdtype(jnp.result_type(leaf), jax.dtypes.prng_key):
            continue
        values = np.nan_to_num(np.asarray(leaf, np.float32).ravel(), posinf=0, neginf=0)
        signed_buckets = random_state.randint(2 * _PROJECTION_COUNT, size=values.size, dtype="i1")
        sums = np.bincount(signed_buckets, values, 2 * _PROJECTION_COUNT)
        sketch += sums[::2] - sums[1::2]
    return round_significant(sketch, 6)


def _describe_toolchain(jaxpr: Jaxpr) -> str:
    """Returns everything but the model that can change the digest of ``jaxpr``."""
    versions = [f"{name} {metadata.version(name)}" for name in ("jax", "flax", "optax", "numpy")]
    # Source files, because installations from different commits can share a version number. Only
    # those that contributed an equation count, so that most upgrades keep the exact comparison.
    stacks = map(_jax_compat.list_frames, _iterate_equations(jaxpr))
    files = {code.co_filename for stack in stacks for code, _ in stack}
    directory = str(Path(jaxacts.__file__).parent)
    sources = sorted(file for file in files | {__file__} if file.startswith(f"{directory}/"))
    checksum = zlib.crc32(b"".join(Path(file).read_bytes() for file in sources))
    return ", ".join(
        [*versions, f"jaxacts {checksum:08x}", platform.machine(), jax.default_backend()]
    )


def _iterate_equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    yield from jaxpr.eqns
    for inner in _jax_compat.subjaxprs(jaxpr):
        yield from _iterate_equations(inner)


def _list_constants(jaxpr: Jaxpr) -> list[float]:
    """Returns the floating-point scalars, except those that any refactoring of JAX may add."""
    literals = (
        atom
        for equation in _iterate_equations(jaxpr)
        for atom in equation.invars
        if isinstance(atom, Literal) and not np.shape(atom.val)
    )
    values = {float(x.val) for x in literals if jnp.issubdtype(x.aval.dtype, jnp.floating)}  # type: ignore[attr-defined]
    significant = [x for x in values if abs(x) < 1e30 and abs(x) not in (0, 0.5, 1, 2)]
    return sorted(set(round_significant(significant, 6)))


def _describe_jaxpr(jaxpr: Jaxpr) -> Iterator[str]:
    """Yields a line per equation, with constants but without names or source locations."""
    indices: dict[Any, int] = {}

    def describe_atoms(atoms: Any) -> list[str]:
        return [
            _describe_value(atom.val)
            if isinstance(atom, Literal)
            else f"{indices.setdefault(atom, len(indices))}:{atom.aval.str_short()}"
            for atom in atoms
        ]

    yield f"inputs {describe_atoms([*jaxpr.constvars, *jaxpr.invars])}"
    for equation in jaxpr.eqns:
        operands = describe_atoms([*equation.invars, *equation.outvars])
        yield f"{equation.primitive.name} {operands}"
        for name, value in sorted(equation.params.items()):
            for item in value if isinstance(value, tuple) else [value]:
                if _jax_compat.is_jaxpr(item):
                    inner, constants = _jax_compat.split_jaxpr(item)
                    yield from map(_describe_value, constants)
                    yield from _describe_jaxpr(inner)
                elif name != "name":
                    yield f"{name}={_describe_value(item)}"
    yield f"outputs {describe_atoms(jaxpr.outvars)}"


def _describe_value(value: Any) -> str:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    if hasattr(value, "__array__") and hasattr(value, "shape") and not isinstance(value, type):
        array = np.asarray(value)
        return f"{array.dtype}{list(array.shape)} {hashlib.sha256(array.tobytes()).hexdigest()}"
    if isinstance(value, int | float | complex | str | np.dtype | tuple | list):
        return repr(value)
    # Rules and thunks have no stable text. The gradient's equations contain their effect.
    is_code = _jax_compat.is_python_rule(value) or " at 0x" in repr(value)
    return type(value).__name__ if is_code else repr(value)
