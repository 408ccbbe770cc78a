"""Activations that jaxacts 0.2.0 stored for a rewritten function still apply."""

import dataclasses
import json

import numpy as np
import pytest

from jaxacts import rewrite
from tests.fixtures.release_0_2 import cases

STORED = json.loads((cases.DIRECTORY / "rewritten.json").read_text())


def choose_released_default(site):
    """The upgrade step in the changelog."""
    is_rectifier = site.function in ("relu", "leaky_relu")
    return "mrelu:like=original" if is_rectifier else "corrected:base=original"


@pytest.mark.parametrize("name", STORED)
def test_stored_activations_apply_after_the_upgrade_step(name):
    fn, args, options = cases.build_rewritten_models()[name]
    new_fn, initial = rewrite.replace_activations(
        fn, *args, activation=choose_released_default, quiet=True, **options
    )
    assert initial.keys() == STORED[name]["sites"].keys()
    activations = {
        site: dataclasses.replace(
            initial[site], parameters={key: np.float32(value) for key, value in stored.items()}
        )
        for site, stored in STORED[name]["sites"].items()
    }
    actual = new_fn(activations, *args)
    np.testing.assert_allclose(actual, STORED[name]["output"], rtol=1e-4, atol=1e-4)
