"""Times `compare` against a handwritten jitted loop that trains the same runs.

    python -m benchmarks.comparison [--epochs-factor X] [TASK ...]

Each side is a new process with no compilation cache, timed from its start to its exit. The two run
at the same time, on one core each, so that a drift in the machine's speed affects both. Linux only.
"""

import argparse
import concurrent.futures
import functools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
import optax

from jaxacts import linen

SEED_COUNT = 5
OPTIMIZER = optax.adam(3e-3)
ACTIVATIONS: dict[str, Callable[[], Any]] = {"original": lambda: nn.relu, "mrelu": linen.MReLU}


class MLP(nn.Module):
    create_activation: Callable[[], Any]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(3):
            x = self.create_activation()(nn.Dense(128)(x))
        return nn.Dense(1)(x)[:, 0]


class CNN(nn.Module):
    create_activation: Callable[[], Any]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for features in 16, 32, 32:
            x = self.create_activation()(nn.Conv(features, (3, 3), strides=features // 16)(x))
        return nn.Dense(10)(x.mean((1, 2)))


class Transformer(nn.Module):
    create_activation: Callable[[], Any]

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = nn.Embed(256, 64)(tokens) + nn.Embed(32, 64)(np.arange(32))
        for _ in range(2):
            x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
            x += nn.Dense(64)(self.create_activation()(nn.Dense(256)(nn.LayerNorm()(x))))
        return nn.Dense(256)(nn.LayerNorm()(x))


class Case(NamedTuple):
    model: Callable[..., nn.Module]
    compute_losses: Callable[..., Any]
    batch_size: int
    epochs: int


CASES = {
    "classification": Case(CNN, optax.softmax_cross_entropy_with_integer_labels, 64, 8),
    "regression": Case(MLP, optax.squared_error, 128, 100),
    "sequence": Case(Transformer, optax.softmax_cross_entropy_with_integer_labels, 32, 2),
}


def create_arrays(task: str) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    x: Any
    if task == "classification":
        x, y = rng.normal(size=(9216, 16, 16, 3)).astype(np.float32), rng.integers(10, size=9216)
    elif task == "regression":
        x = rng.normal(size=(9216, 16)).astype(np.float32)
        y = x[:, 0] * x[:, 1]
    else:
        x = rng.integers(256, size=(9216, 32))
        y = np.roll(x, -1, axis=1)
    return x[:8192], y[:8192], x[8192:], y[8192:]


def run_compare(task: str, case: Case) -> None:
    from jaxacts.experiments import data
    from jaxacts.experiments.comparison import compare

    with tempfile.TemporaryDirectory() as directory:
        compare(
            case.model(ACTIVATIONS["original"]),
            data.from_arrays(*create_arrays(task), task=task),  # type: ignore[arg-type]
            directory,
            activations=list(ACTIVATIONS),
            seeds=SEED_COUNT,
            optimizer=OPTIMIZER,
            batch_size=case.batch_size,
            epochs=case.epochs,
            quiet=True,
        )


def run_handwritten(task: str, case: Case) -> None:
    for create_activation in ACTIVATIONS.values():
        _train_seeds(case.model(create_activation), case, *create_arrays(task))


def _train_seeds(model: nn.Module, case: Case, x: Any, y: Any, x_test: Any, y_test: Any) -> None:
    @jax.jit
    def initialize(seed: int) -> tuple[Any, Any]:
        variables = model.init(jax.random.key(seed), x[:1])
        return variables, OPTIMIZER.init(variables)

    @jax.jit
    def compute_loss(variables: Any, x: Any, y: Any) -> jax.Array:
        return case.compute_losses(model.apply(variables, x), y).mean()  # type: ignore[no-any-return]

    @jax.jit(donate_argnums=0)
    def take_step(state: tuple[Any, Any], x: Any, y: Any) -> tuple[Any, Any]:
        gradients = jax.grad(compute_loss)(state[0], x, y)
        updates, optimizer_state = OPTIMIZER.update(gradients, state[1])
        return optax.apply_updates(state[0], updates), optimizer_state

    for seed in range(SEED_COUNT):
        state, rng = initialize(seed), np.random.default_rng(seed)
        for _ in range(case.epochs):
            for indices in rng.permutation(len(x)).reshape(-1, case.batch_size):
                state = take_step(state, x[indices], y[indices])
            test_batches = np.arange(len(x_test)).reshape(-1, case.batch_size)
            jax.block_until_ready(
                [compute_loss(state[0], x_test[i], y_test[i]) for i in test_batches]
            )


RUNNERS = {"handwritten": run_handwritten, "compare": run_compare}


def time_process(task: str, epochs_factor: float, runner: str, core: int) -> float:
    command = ["taskset", "-c", str(core), sys.executable, "-m", "benchmarks.comparison", task]
    start_time = time.perf_counter()
    subprocess.run([*command, f"--runner={runner}", f"--epochs-factor={epochs_factor}"], check=True)
    return time.perf_counter() - start_time


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", choices=list(CASES))
    parser.add_argument("--epochs-factor", type=float, default=1.0)
    parser.add_argument("--runner", choices=list(RUNNERS), help="Run it in this process.")
    options = parser.parse_args()
    for task in options.tasks or CASES:
        case = CASES[task]._replace(
            epochs=max(1, round(CASES[task].epochs * options.epochs_factor))
        )
        if options.runner:
            RUNNERS[options.runner](task, case)
            continue
        measure = functools.partial(time_process, task, options.epochs_factor)
        with concurrent.futures.ThreadPoolExecutor() as executor:
            seconds = list(executor.map(measure, RUNNERS, sorted(os.sched_getaffinity(0))))
        cells = task, case.epochs, *(f"{x:.1f}" for x in seconds), f"{seconds[1] / seconds[0]:.2f}"
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
