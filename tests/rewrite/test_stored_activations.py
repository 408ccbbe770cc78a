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
def test_released_site_names_stay_unless_a_layer_had_several(name):
    fn, args, options = cases.build_rewritten_models()[name]
    sites = rewrite.find_activations(fn, *args, where=options.get("where"))
    expected = [site for site in STORED[name]["sites"] if site.endswith("_0")]
    assert sorted(site.name for site in sites) == expected
    assert sum(site.call_count for site in sites) == len(STORED[name]["sites"])


@pytest.mark.parametrize("name", STORED)
def test_stored_activations_apply_after_the_upgrade_step(name):
    fn, args, options = cases.build_rewritten_models()[name]
    options |= {"where": list(STORED[name]["sites"]), "share_calls": False}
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
