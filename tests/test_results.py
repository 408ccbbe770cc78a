"""Checks the published tables and results/remake.sh against the saved runs."""

import os
import subprocess
from pathlib import Path

import pytest

from jaxacts.experiments import cli
from jaxacts.experiments.comparison.activations import parse_activations
from results import tables, tuning

ROOT = Path(__file__).parent.parent
STUDIES = {
    file.parent.name: tables.read_study(file.parent)
    for file in tables.RESULTS_DIRECTORY.glob("*/study.json")
}


def test_published_tables_match_saved_runs():
    stale_sections = [
        (page.name, name)
        for (page, name), text in tables.format_sections(tables.RESULTS_DIRECTORY).items()
        if f"<!-- {name} -->\n{text}\n<" not in page.read_text("utf-8")
    ]
    assert stale_sections == []


def test_remake_script_requests_saved_plans(tmp_path):
    for name, source in {"jaxacts": 'echo "$@"', "python": "true"}.items():
        (stub_executable := tmp_path / name).write_text(f"#!/bin/sh\n{source}\n")
        stub_executable.chmod(0o755)
    environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
    output = subprocess.check_output(
        [ROOT / "results/remake.sh", "data"], env=environment, text=True
    )

    requested_plans = {}
    for line in output.splitlines():
        command = cli.parse_command(line.split())
        directory = Path(command.out).name
        comparison, experiment = command.comparison, command.experiment
        config = STUDIES[directory].setup
        assert Path(experiment.data).name == config.data
        settings = experiment.resolve_defaults().to_settings()
        settings |= {"precision": "float32", "validation_fraction": comparison.validation_fraction}
        assert {name: settings[name] for name in config.settings} == config.settings
        learning_rates = list(comparison.learning_rates or [experiment.learning_rate])
        seeds = list(range(comparison.first_seed, comparison.first_seed + comparison.seeds))
        for name in parse_activations(comparison, {}, experiment.parse_activation):
            requested_plans[directory, name, comparison.score] = learning_rates, seeds

    assert requested_plans == {
        (directory, plan.activation, plan.split): (plan.learning_rates, plan.seeds)
        for directory, study in STUDIES.items()
        for plan in study.arms
        if not study.setup.has_custom_loop
    }


@pytest.mark.parametrize("name", sorted(name for name in STUDIES if name.endswith("-tuning")))
def test_scored_learning_rates_were_best_on_validation(name):
    study, best = STUDIES[name], {}
    finished = [run for run in study.runs.values() if not run.diverged]
    for run in sorted(finished, key=lambda run: study.setup.metric.sign * run.metric[-1]):
        best[tuning.parse_name(run.activation)[0]] = run.activation
    scored = tables.get_tuned_names(tables.RESULTS_DIRECTORY / name.removesuffix("-tuning"))
    assert best.items() <= scored.items()


@pytest.mark.parametrize("optimum", [3e-4, 3e-3, 3e-2])
def test_tuning_searches_toward_the_optimum(tmp_path, monkeypatch, optimum):
    def train(method, learning_rate, seed, split):
        return max(learning_rate / optimum, optimum / learning_rate)

    monkeypatch.setattr("jaxacts.experiments.report.publish_report", lambda *arguments: None)
    protocol = tuning.Protocol(train, tmp_path / "a", "loss", higher_is_better=False, settings={})
    assert protocol.tune("method", 1e-3) == optimum
