"""Fine-tuning a pretrained network's activations, against its biases, its normalization and LoRA.

    python -m results.finetuning resnet18|distilgpt2 [--data CIFAR10] [--out DIRECTORY]

`results/tuning.py` has the seeds and the search rule. A seed sets the batches and LoRA's initial
values. The initial learning rates are near those that a first search selected.
With LoRA and activations together, each has the learning rate that it selected alone.
"""

import dataclasses
import re
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from flax import traverse_util
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from examples import retrofit_resnet18, rewrite_distilgpt2
from jaxacts import rewrite
from jaxacts.experiments import data as datasets
from jaxacts.experiments.training import prepare_process
from results.tuning import Protocol

type Weights = dict[str, Any]

CORRECTED = "corrected:base=original"
HALF_CORRECTED = f"{CORRECTED}:breakpoints=-1/0/1"
_HEAD_LEARNING_RATE = 0.01


class Method(NamedTuple):
    pattern: str = ""  # Matches the names of the weights that are trained.
    rank: int = 0
    activation: str | None = None


@dataclasses.dataclass(frozen=True)
class Problem:
    """``compute_scores`` maps weights and a batch to the loss and the metric."""

    weights: Weights
    compute_scores: Callable[[Weights, Any], tuple[jax.Array, jax.Array]]
    draw_batches: Callable[[int], list[Any]]
    evaluation_batches: dict[str, list[Any]]
    lora_pattern: str
    methods: dict[str, Method]
    head_pattern: str = ""


class LowRankOperand:
    """``weight + down @ up`` as a right operand, which never forms that matrix or its gradient."""

    def __init__(self, weight: jax.Array, down: jax.Array, up: jax.Array) -> None:
        self._weight, self._down, self._up = weight, down, up

    def __rmatmul__(self, x: jax.Array) -> jax.Array:
        return x @ self._weight + x @ self._down @ self._up


def load_resnet18(data: str) -> Problem:
    """A new CIFAR-10 head, and two epochs of 1,000 images at 64×64. Batch statistics are fixed."""
    saved = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    weights = traverse_util.flatten_dict(retrofit_resnet18.convert_to_linen(saved), sep="/")
    weights["params/classifier/kernel"] = np.zeros((512, 10), np.float32)
    weights["params/classifier/bias"] = np.zeros(10, np.float32)
    model, dataset = retrofit_resnet18.build_resnet18("relu", 10), datasets.load(data)
    dataset = dataset.subset(2000, 1500)
    held_out = dataset.with_validation(1000)

    def compute_scores(weights: Weights, batch: Any) -> tuple[jax.Array, jax.Array]:
        x, labels = retrofit_resnet18.preprocess_images(batch[0], 64), batch[1]
        logits = model.apply(traverse_util.unflatten_dict(weights, sep="/"), x)
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
        return loss, jnp.mean(logits.argmax(-1) == labels)

    def split_batches(split: datasets.Split, order: np.ndarray) -> list[Any]:
        return [(split.images[indices], split.labels[indices]) for indices in order.reshape(-1, 25)]

    def draw_batches(seed: int) -> list[Any]:
        rng = np.random.default_rng(seed)
        return split_batches(held_out.train, np.concatenate([rng.permutation(1000) for _ in "12"]))

    splits = {"validation": held_out.test, "test": dataset.test}
    return Problem(
        *(weights, compute_scores, draw_batches),
        {name: split_batches(split, np.arange(len(split))) for name, split in splits.items()},
        lora_pattern=r".*conv\d/kernel",
        methods={
            "frozen": Method(),
            "biases": Method(r"params/.*bn\d?/bias"),
            "normalization": Method(r"params/.*bn\d?/.*"),
            "LoRA": Method(rank=1),
            "MReLU": Method(activation="mrelu:like=original"),
            "corrected": Method(activation=CORRECTED),
            "half corrected": Method(activation=HALF_CORRECTED),
            "LoRA and half corrected": Method(rank=1, activation=HALF_CORRECTED),
        },
        head_pattern="params/classifier/.*",
    )


def load_distilgpt2() -> Problem:
    """40 steps of 128 tokens of Python source. The three splits come from different files."""
    repository = rewrite_distilgpt2.REPOSITORY
    saved = load_file(hf_hub_download(repository, "model.safetensors"))
    weights = {name.removeprefix("transformer."): x for name, x in saved.items()}
    weights = {name: x for name, x in weights.items() if not name.endswith(".attn.bias")}
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).compile()  # type: ignore[attr-defined,unused-ignore]
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    train, validation, test = (
        rewrite_distilgpt2.sample_batches(tokenizer, files[offset::3], count).reshape(-1, 2, 65)
        for offset, count in enumerate((400, 8, 16))
    )

    def compute_scores(weights: Weights, tokens: Any) -> tuple[jax.Array, jax.Array]:
        return (loss := rewrite_distilgpt2.compute_loss(weights, tokens)), loss

    return Problem(
        *(weights, compute_scores),
        lambda seed: list(np.random.default_rng(seed).permutation(train)[:40]),
        {"validation": list(validation), "test": list(test)},
        lora_pattern=r".*\.c_\w+\.weight",
        methods={
            "frozen": Method(),
            "biases": Method(r".*\.bias"),
            "normalization": Method(r".*ln_.*"),
            "LoRA": Method(rank=2),
            "corrected": Method(activation=CORRECTED),
            "half corrected": Method(activation=HALF_CORRECTED),
            "LoRA and half corrected": Method(rank=1, activation=HALF_CORRECTED),
        },
    )


class FineTuner:
    """Trains one method with Adam and a linear decay of the learning rate."""

    def __init__(self, problem: Problem, method: Method) -> None:
        self._problem, self._method = problem, method
        self._activations: Any = {}
        self._score = lambda activations, *args: self._score_adapted(*args)
        if method.activation:
            example = self.create_params(0), problem.weights, problem.evaluation_batches["test"][0]
            self._score, self._activations = rewrite.replace_activations(  # type: ignore[assignment]
                *(self._score_adapted, *example),
                activation=f"{method.activation}:forward_mode=false",
                per_channel=True,
                quiet=True,
            )
        self._compute_scores = jax.jit(lambda p, *args: self._score(p["activations"], p, *args))
        self._take_step = jax.jit(self._compute_step)

    def create_params(self, seed: int) -> dict[str, Any]:
        problem, rank, rng = self._problem, self._method.rank, np.random.default_rng(seed)

        def select_weights(pattern: str) -> Weights:
            return {name: x for name, x in problem.weights.items() if re.fullmatch(pattern, name)}

        def create_factors(weight: Any) -> tuple[np.ndarray, np.ndarray]:
            fan_in = weight.size // weight.shape[-1]
            down = rng.normal(0, fan_in**-0.5, (fan_in, rank)).astype(np.float32)
            return down, np.zeros((rank, weight.shape[-1]), np.float32)

        adapted = select_weights(problem.lora_pattern if rank else "")
        return {
            "head": select_weights(problem.head_pattern),
            "weights": select_weights(self._method.pattern),
            "factors": {name: create_factors(weight) for name, weight in adapted.items()},
            "activations": self._activations,
        }

    def train(self, learning_rates: dict[str, float], seed: int, split: str) -> float:
        """``learning_rates`` has a value for each entry of ``create_params``."""
        params, weights = self.create_params(seed), self._problem.weights
        batches = self._problem.draw_batches(seed) if jax.tree.leaves(params) else []
        state = optax.scale_by_adam().init(params)
        for step, batch in enumerate(batches):
            scaled = {k: value * (1 - step / len(batches)) for k, value in learning_rates.items()}
            params, state = self._take_step(params, state, scaled, weights, batch)
        batches = self._problem.evaluation_batches[split]
        return float(np.mean([self._compute_scores(params, weights, x)[1] for x in batches]))

    def _compute_step(self, params: Any, state: Any, learning_rates: Any, *args: Any) -> Any:
        gradients = jax.grad(lambda params: self._compute_scores(params, *args)[0])(params)
        updates, state = optax.scale_by_adam().update(gradients, state)
        updates = {k: optax.tree.scale(-learning_rates[k], updates[k]) for k in params}  # type: ignore[index]
        return optax.apply_updates(params, updates), state

    def _score_adapted(self, params: Any, weights: Weights, batch: Any) -> Any:
        weights = weights | params["head"] | params["weights"]
        for name, (down, up) in params["factors"].items():
            weight = weights[name]
            weights[name] = (
                LowRankOperand(weight, down, up)
                if weight.ndim == 2
                else weight + (down @ up).reshape(weight.shape)
            )
        return self._problem.compute_scores(weights, batch)


def main(
    model: Literal["resnet18", "distilgpt2"], /, data: str = "cifar10", out: Path = Path("results")
) -> None:
    prepare_process()
    problem = load_resnet18(data) if model == "resnet18" else load_distilgpt2()
    problem = dataclasses.replace(problem, weights=jax.device_put(problem.weights))
    tuners = {name: FineTuner(problem, method) for name, method in problem.methods.items()}
    selected: dict[str, float] = {}

    def train(name: str, learning_rate: float, seed: int, split: str) -> float:
        rates = dict.fromkeys(("weights", "factors", "activations"), learning_rate)
        if " and " in name:
            rates["activations"] = selected["half corrected"]
        return tuners[name].train(rates | {"head": _HEAD_LEARNING_RATE}, seed, split)

    counts = {
        name: optax.tree.size(tuner.create_params(0) | {"head": {}})
        for name, tuner in tuners.items()
    }
    is_image = model == "resnet18"
    protocol = Protocol(
        *(train, out / f"finetune-{model}", "accuracy" if is_image else "loss"),
        higher_is_better=is_image,
        settings={"parameters": counts},
    )
    for name in problem.methods:
        if name == "frozen" or " and " in name:
            selected[name] = selected.get("LoRA", 0)
        else:
            selected[name] = protocol.tune(name, 3e-3 if is_image else 1e-3)
    protocol.score(selected)


if __name__ == "__main__":
    tyro.cli(main)
