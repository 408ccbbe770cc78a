import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

os.environ.setdefault("MPLBACKEND", "Agg")
jax.config.update("jax_num_cpu_devices", 8)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

# These test code outside the library, which can rely on JAX's default promotion.
_NON_LIBRARY_TESTS = {
    "experiments",
    "test_benchmarks.py",
    "test_docs.py",
    "test_examples.py",
    "test_format_v1.py",
    "test_format_v2.py",
    "test_format_v3.py",
    "test_format_v4.py",
    "test_install.py",
    "test_release_0_2.py",
    "test_results.py",
}
# These test the compiled kernels. Elsewhere, LLVM's optimizations only cost time.
_OPTIMIZED_TESTS = {"activations", "piecewise"}


def get_test_group(request):
    return request.path.relative_to(Path(__file__).parent).parts[0]


@pytest.fixture(scope="module", autouse=True)
def select_llvm_optimizations(request):
    is_disabled = get_test_group(request) not in _OPTIMIZED_TESTS
    if jax.config.read("jax_disable_most_optimizations") != is_disabled:
        jax.config.update("jax_disable_most_optimizations", is_disabled)
        jax.clear_caches()  # The flag is not part of their keys.


@pytest.fixture(autouse=True)
def use_strict_promotion(request):
    if get_test_group(request) in _NON_LIBRARY_TESTS:
        yield
        return
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        yield
