"""Make the GELUs of a pretrained distilgpt2 learnable, train only them, and plot the result.

The model is a plain JAX function, and is not edited. The text is the source of Python's standard
library. This downloads distilbert/distilgpt2 (350 MB) from Hugging Face, and needs the train extra
and `pip install huggingface_hub safetensors tokenizers`.
"""

import sysconfig
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tyro
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from jaxacts import plots, rewrite

REPOSITORY = "distilbert/distilgpt2"
LAYER_COUNT, HEAD_COUNT = 6, 12
BATCH_SIZE, SEQUENCE_LENGTH = 4, 64


def apply_gpt2(weights, tokens):
    def apply_linear(name, x):
        return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]

    def normalize(name, x):
        x = jax.nn.standardize(x, epsilon=1e-5)
        return x * weights[f"{name}.weight"] + weights[f"{name}.bias"]

    x = weights["wte.weight"][tokens] + weights["wpe.weight"][: tokens.shape[1]]
    for layer in (f"h.{index}" for index in range(LAYER_COUNT)):
        qkv = apply_linear(f"{layer}.attn.c_attn", normalize(f"{layer}.ln_1", x))
        heads = jnp.split(qkv.reshape(*tokens.shape, 3 * HEAD_COUNT, -1), 3, axis=2)
        attended = jax.nn.dot_product_attention(*heads, is_causal=True)
        x += apply_linear(f"{layer}.attn.c_proj", attended.reshape(x.shape))
        hidden = apply_linear(f"{layer}.mlp.c_fc", normalize(f"{layer}.ln_2", x))
        x += apply_linear(f"{layer}.mlp.c_proj", jax.nn.gelu(hidden))
    return normalize("ln_f", x) @ weights["wte.weight"].T


def compute_loss(weights, tokens):
    logits = apply_gpt2(weights, tokens[:, :-1])
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def sample_batches(tokenizer, files, batch_count):
    text = "".join(file.read_text("utf-8") for file in files)
    tokens = np.array(tokenizer.encode(" ".join(text.split())).ids, np.int32)
    shape = batch_count, BATCH_SIZE, 1
    offsets = np.random.default_rng(0).integers(len(tokens) - SEQUENCE_LENGTH, size=shape)
    return tokens[offsets + np.arange(SEQUENCE_LENGTH + 1)]


def main(steps: int = 60, test_batches: int = 8, out: Path = Path("distilgpt2.png")):
    saved = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))
    weights = {name.removeprefix("transformer."): jnp.asarray(x) for name, x in saved.items()}
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py"))
    train = sample_batches(tokenizer, files[::2], steps)
    test = sample_batches(tokenizer, files[1::2], test_batches)

    new_loss, activations = rewrite.replace_activations(
        compute_loss, weights, test[0], activation="corrected:base=original"
    )

    def evaluate(loss_fn, *args):
        return np.mean([jax.jit(loss_fn)(*args, weights, batch) for batch in test])

    print(f"Test loss of the original model: {evaluate(compute_loss):.4f}")
    print(f"After replacing its activations: {evaluate(new_loss, activations):.4f}")
    optimizer = optax.adam(optax.linear_schedule(5e-3, 0, steps))

    @jax.jit
    def train_step(activations, state, weights, tokens):
        updates, state = optimizer.update(jax.grad(new_loss)(activations, weights, tokens), state)
        return optax.apply_updates(activations, updates), state

    state = optimizer.init(activations)
    for batch in train:
        activations, state = train_step(activations, state, weights, batch)
    size = optax.tree.size(activations)
    print(f"After training {size} parameters: {evaluate(new_loss, activations):.4f}")
    plots.learned(new_loss, [(weights, test[0])], variables=activations).savefig(out)


if __name__ == "__main__":
    tyro.cli(main)
