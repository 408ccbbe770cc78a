import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parent.parent


def run_example(name):
    return runpy.run_path(str(ROOT / "examples" / name))


def test_quickstart_reaches_low_loss():
    assert run_example("quickstart.py")["loss"] < 0.02


@pytest.mark.slow
def test_bipolar_depth_reports_lower_mean_for_brelu(tmp_path, capsys):
    run_example("bipolar_depth.py")["main"](depth=2, epochs=1, seeds=1, out=tmp_path / "depth.png")
    plt.close("all")
    means = dict(re.findall(r"(\w+) +mean activation (\S+)", capsys.readouterr().out))
    assert abs(float(means["brelu"])) < float(means["relu"]) / 2
    assert (tmp_path / "depth.png").exists()


@pytest.mark.slow
def test_bipolar_rnn_beats_a_uniform_prediction(tmp_path):
    main = run_example("bipolar_rnn.py")["main"]
    summary = main(depth=4, steps=20, seeds=1, activations=("brelu",), out=tmp_path)
    assert summary["brelu"].metric < 4.5  # log(256) is 5.5.


@pytest.mark.slow
def test_retrofit_preserves_logits(capsys):
    cifar_directory = ROOT.parent / "shared/data/cifar10"
    if not cifar_directory.exists():
        pytest.skip("needs CIFAR-10")
    run_example("retrofit_resnet18.py")["main"](
        str(cifar_directory), train_size=100, test_size=60, size=32, epochs=1
    )
    output = capsys.readouterr().out
    assert "Replaced 17 ReLUs with MReLU.\nMax absolute change in the logits: 0.0e+00" in output
    assert re.findall(r"([\d,]+) parameters", output) == ["5,130", "36,362"]


@pytest.mark.slow
def test_distilgpt2_keeps_its_loss_and_then_improves(tmp_path, capsys):
    main = runpy.run_path(str(ROOT / "examples/rewrite_distilgpt2.py"))["main"]
    main(steps=5, test_batches=1, out=tmp_path / "activations.png")
    plt.close("all")
    original, replaced, trained = map(
        float, re.findall(r": (\d\.\d{4})$", capsys.readouterr().out, re.M)
    )
    assert trained < replaced == original


@pytest.mark.slow
def test_default_replacement_fits_a_photograph_with_less_error(tmp_path, capsys):
    run_example("fit_photograph.py")["main"](out=tmp_path / "photograph.png")
    plt.close("all")
    assert float(capsys.readouterr().out.split()[-1]) <= 0.6
