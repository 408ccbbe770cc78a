import jax
import numpy as np
import pytest
from scipy import special

from jaxacts import catalog
from jaxacts.experiments.models import GPT

TOKENS = np.random.default_rng(0).integers(11, size=(2, 5))


def compute_reference_logits(params, tokens, gated):
    """One block with two heads of 32 features, in float64, with rotations as complex products."""

    def project(x, name):
        return x @ params[name]["kernel"]

    def normalize(x, name):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-6) * params[name]["scale"]

    def rotate(x):
        angles = np.arange(len(x))[:, None] / 10_000 ** (np.arange(16) / 16)
        return (x[:, :16] + 1j * x[:, 16:]) * np.exp(1j * angles)

    x = params["Embed_0"]["embedding"][tokens]
    parts = np.split(project(normalize(x, "block0_norm1"), "block0_qkv"), 6, -1)
    heads = []
    for query, key, value in parts[0::2], parts[1::2]:
        scores = (rotate(query) @ rotate(key).conj().T).real / np.sqrt(32)
        heads.append(special.softmax(scores + np.triu(np.full((5, 5), -np.inf), 1), -1) @ value)
    x = x + project(np.concatenate(heads, -1), "block0_attention_out")
    normalized = normalize(x, "block0_norm2")
    hidden = np.maximum(project(normalized, "block0_mlp_in"), 0)
    hidden = hidden * project(normalized, "block0_mlp_value") if gated else hidden
    return project(normalize(x + project(hidden, "block0_mlp_out"), "final_norm"), "head")


@pytest.mark.parametrize("gated", [False, True])
def test_logits_match_float64_reference_at_equal_parameter_count(gated):
    model = GPT(catalog.linen_factory("relu"), 1.0, 11, 0.5, depth=1, gated=gated)
    logits, variables = jax.jit(model.init_with_output)(jax.random.key(0), TOKENS)
    params = jax.tree.map(np.float64, variables["params"])
    expected = [compute_reference_logits(params, tokens, gated) for tokens in TOKENS]
    np.testing.assert_allclose(logits, expected, atol=1e-5)
    count = sum(x.size for x in jax.tree.leaves(params))
    assert count == pytest.approx(12 * 64**2 + (2 * 11 + 3) * 64, rel=2e-3)
