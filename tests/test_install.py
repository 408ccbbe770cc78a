"""Installs into an empty virtual environment, and runs the package outside the checkout."""

import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parent.parent
SMOKE_TEST_SCRIPT = """
import importlib.resources, importlib.util, jaxacts, jaxacts.linen
assert jaxacts.brelu([1, 1]).tolist() == [1, 0]
assert importlib.resources.files("jaxacts").joinpath("py.typed").is_file()
assert not importlib.util.find_spec("sklearn")
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_base_and_train_installs_work_outside_checkout(source, tmp_path):
    def run_in_venv(program, *arguments, check=True):
        command = [tmp_path / "env/bin" / program, *arguments]
        return subprocess.run(command, cwd=tmp_path, check=check, capture_output=True, text=True)

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    url = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_in_venv("pip", "wheel", "--no-deps", ROOT)
        url = next(tmp_path.glob("*.whl")).as_uri()

    run_in_venv("pip", "install", "--no-compile", f"jaxacts @ {url}")
    run_in_venv("python", "-c", SMOKE_TEST_SCRIPT)
    assert "[train]" in run_in_venv("jaxacts", "--help", check=False).stderr

    run_in_venv("pip", "install", "--no-compile", f"jaxacts[train] @ {url}")
    options = "--activations relu,mrelu --seeds 1 --width 0.05 --epochs 1 --out out"
    run_in_venv("jaxacts", "compare", *options.split())
    assert (tmp_path / "out/report.html").exists()
