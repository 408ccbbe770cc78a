"""Compares replacements for the activation of small, unedited networks.

Run ``python -m results.replacement [--out DIRECTORY]`` from the root. It adds the missing entries
to replacement.json. For each task and method, it chooses Adam's learning rate on two seeds and the
validation split, then scores ten other seeds on the test split. The seed also selects the split.
"""

import dataclasses
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from scipy import stats
from sklearn import datasets, preprocessing

from jaxacts import rewrite

FILE_NAME = "replacement.json"
LEARNING_RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
TUNING_SEEDS, SCORED_SEEDS = range(100, 102), range(300, 310)
ORIGINAL = "original"
METHODS: dict[str, Any] = {
    ORIGINAL: ORIGINAL,
    "default": None,
    "`spline:base=original`": "spline:base=original",
    "with 17 knots on ±5": "spline:base=original:knots=17:bounds=-5/5",
    "default of 0.2.0": {"relu": "mrelu:like=original", "other": "corrected:base=original"},
}


def compute_error(predict: Callable[..., Any], x: jax.Array, y: jax.Array) -> jax.Array:
    if y.ndim == 1:
        return optax.softmax_cross_entropy_with_integer_labels(predict(x), y).mean()
    return optax.squared_error(predict(x), y).mean()


def solve_poisson(x: Any) -> Any:
    return jnp.sin(np.pi * x) + 0.3 * jnp.sin(10 * np.pi * x)


def compute_residual(predict: Callable[..., Any], x: jax.Array, _: jax.Array) -> jax.Array:
    def differentiate(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda x: jax.jvp(function, (x,), (jnp.ones_like(x),))[1]

    actual, expected = (differentiate(differentiate(u))(x) for u in (predict, solve_poisson))
    return optax.squared_error(actual, expected).mean()


@dataclasses.dataclass(frozen=True)
class Task:
    """Integer targets are classes, scored by cross-entropy. Others are scored by squared error."""

    x: np.ndarray
    y: np.ndarray
    widths: tuple[int, ...]
    step_count: int
    batch_size: int
    weight_decay: float = 0.0
    activation: Callable[[jax.Array], jax.Array] = nn.relu
    is_poisson: bool = False
    learning_rates: tuple[float, ...] = LEARNING_RATES


def create_tasks() -> dict[str, Task]:
    pixels = datasets.load_sample_image("flower.jpg")[40:424, 128:512] / 255
    colors = pixels.reshape(96, 4, 96, 4, 3).mean((1, 3)).reshape(-1, 3)
    grid = np.stack(np.meshgrid(*[np.linspace(-1, 1, 96)] * 2, indexing="ij"), -1).reshape(-1, 2)
    line = np.linspace(-1, 1, 2000)[:, None]
    a, b = np.divmod(np.arange(31**2), 31)
    operands = 5.6 * np.c_[np.eye(31)[a], np.eye(31)[b]]
    images, digits = datasets.load_digits(return_X_y=True)

    def create_table_task(x: np.ndarray, y: np.ndarray, step_count: int) -> Task:
        return Task(*map(preprocessing.scale, (x, y[:, None])), (64, 64), step_count, 32)

    friedman = create_table_task(*datasets.make_friedman1(500, noise=2.5, random_state=0), 1000)
    return {
        "photograph from coordinates": Task(grid, colors, (64, 64), 2000, 128),
        "sin(12πx)": Task(line, np.sin(12 * np.pi * line), (32, 32), 2000, 64),
        "Poisson's equation, tanh": Task(
            line,
            np.asarray(solve_poisson(line)),
            (24, 24),
            2000,
            128,
            activation=nn.tanh,
            is_poisson=True,
        ),
        "addition modulo 31": Task(operands, (a + b) % 31, (96,), 1000, 128, weight_decay=1.0),
        "digits": Task(images / 16, digits, (64, 64), 800, 64),
        "diabetes table": create_table_task(*datasets.load_diabetes(return_X_y=True), 400),
        "noisy Friedman table": friedman,
        "the same, untuned at 0.001": dataclasses.replace(friedman, learning_rates=(1e-3,)),
        "the same with GELU, tuned": dataclasses.replace(friedman, activation=nn.gelu),
    }


def build_train_fn(task: Task, method: Any) -> Callable[[int, float], jax.Array]:
    """Returns a function from a seed and a learning rate to the validation and test error."""
    x, y = jnp.asarray(task.x), jnp.asarray(task.y)
    hidden = [layer for width in task.widths for layer in (nn.Dense(width), task.activation)]
    model = nn.Sequential([*hidden, nn.Dense(int(y.max()) + 1 if y.ndim == 1 else y.shape[1])])
    if isinstance(method, dict):
        method = method["relu" if task.activation is nn.relu else "other"]
    variables = jax.eval_shape(model.init, jax.random.key(0), x[:1])
    new_fn, initial = rewrite.replace_activations(
        model.apply, variables, x[:1], activation=method, where="*", quiet=True
    )

    def predict(params: Any, x: jax.Array) -> jax.Array:
        # The factor enforces the boundary values.
        return new_fn(*params, x) * (1 - x * x if task.is_poisson else 1)

    def compute_loss(params: Any, indices: jax.Array, loss_fn: Any = compute_error) -> jax.Array:
        return loss_fn(functools.partial(predict, params), x[indices], y[indices])

    @jax.jit
    def train(seed: int, learning_rate: float) -> jax.Array:
        init_key, split_key, batch_key = jax.random.split(jax.random.key(seed), 3)
        order = jax.random.permutation(split_key, len(x))
        training, *held_out = jnp.split(order, [len(x) * 3 // 5, len(x) * 4 // 5])
        params = initial, model.init(init_key, x[:1])
        schedule = optax.cosine_decay_schedule(learning_rate, task.step_count)
        optimizer = optax.adamw(schedule, weight_decay=task.weight_decay, mask=(False, True))
        loss_fn = compute_residual if task.is_poisson else compute_error

        def take_step(carry: Any, indices: jax.Array) -> tuple[Any, None]:
            params, state = carry
            gradients = jax.grad(compute_loss)(params, indices, loss_fn)
            updates, state = optimizer.update(gradients, state, params)
            return (optax.apply_updates(params, updates), state), None

        batches = jax.random.choice(batch_key, training, (task.step_count, task.batch_size))
        (params, _), _ = jax.lax.scan(take_step, (params, optimizer.init(params)), batches)
        return jnp.stack([compute_loss(params, indices) for indices in held_out])

    return train


def score_method(task: Task, method: Any) -> dict[str, Any]:
    train = build_train_fn(task, method)
    validation = {
        learning_rate: stats.gmean([float(train(seed, learning_rate)[0]) for seed in TUNING_SEEDS])
        for learning_rate in task.learning_rates
    }
    best = min(validation, key=lambda key: np.nan_to_num(validation[key], nan=np.inf))
    errors = [float(f"{train(seed, best)[1]:.5g}") for seed in SCORED_SEEDS]
    return {"learning_rate": best, "test_errors": errors}


def format_ratio(errors: list[float], baseline: list[float]) -> str:
    """The geometric mean of the paired ratios, in bold if its confidence interval excludes 1."""
    limits = np.exp(stats.ttest_rel(np.log(errors), np.log(baseline)).confidence_interval())
    decimals = 3 if np.ptp(limits) < 0.05 * limits[0] else 2
    ratio, low, high = (
        f"{value:.{decimals}f}"
        if value > 0.1
        else np.format_float_positional(value, 2, False, False)
        for value in (stats.gmean(limits), *limits)
    )
    return f"{ratio if limits[0] <= 1 <= limits[1] else f'**{ratio}**'} ({low} to {high})"


def list_table_rows(file: Path) -> list[list[str]]:
    """Returns the header, and a row per task."""
    rows = [["task", "error of the original", *list(METHODS)[1:]]]
    for task, results in json.loads(file.read_text("utf-8")).items():
        baseline, *others = (results[name]["test_errors"] for name in METHODS)
        ratios = [format_ratio(errors, baseline) for errors in others]
        rows.append([task, f"{stats.gmean(baseline):.2g}", *ratios])
    return rows


def main(out: Path = Path(__file__).parent) -> None:
    file = out / FILE_NAME
    results = json.loads(file.read_text("utf-8")) if file.exists() else {}
    for task_name, task in create_tasks().items():
        for name, method in METHODS.items():
            if name not in results.setdefault(task_name, {}):
                results[task_name][name] = score_method(task, method)
                file.write_text(json.dumps(results, ensure_ascii=False, indent=1) + "\n", "utf-8")
                print(task_name, name, results[task_name][name], flush=True)


if __name__ == "__main__":
    tyro.cli(main)
