"""tests/fixtures/v2 was written with JAX 0.11.2, and opens with any later JAX, Flax and jaxacts."""

import json
import shutil

from jaxacts.experiments import report
from tests.fixtures.v1 import cases


def test_model_fingerprint_survives_an_upgrade(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "publish_report", lambda *arguments: None)
    directory = shutil.copytree(cases.DIRECTORY.parent / "v2/custom_study", tmp_path / "study")
    (saved_file,) = (directory / "runs").iterdir()
    expected = json.loads(saved_file.read_text())
    summary = cases.compare_custom_model(directory, activations=["mrelu"])
    assert summary["mrelu"].metrics == expected["accuracy"][-1:]
    # The digests are from different versions, so the probes identified the model.
    assert len(summary.study.fingerprints[""].programs) == 2
