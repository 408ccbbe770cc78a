"""Fills the tables of docs/results.md and of the README from saved results.

Run ``python -m results.tables [DIRECTORY]`` from the root.
"""

import dataclasses
import functools
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from benchmarks.tables import format_header, format_row, replace_section
from jaxacts.experiments.report.formatting import MISSING
from jaxacts.experiments.report.tables import format_cells
from jaxacts.experiments.studies.results import SplitName
from jaxacts.experiments.studies.study import Study
from jaxacts.experiments.studies.study_directory import StudyDirectory
from jaxacts.experiments.studies.summary import Summary, summarize_study
from jaxacts.experiments.tasks.metric import FRACTION
from results import replacement
from results.tuning import parse_name

RESULTS_DIRECTORY = Path(__file__).parent
PAGE = RESULTS_DIRECTORY.parent / "docs/results.md"
README = RESULTS_DIRECTORY.parent / "README.md"

MODELS = {"nin": "NIN", "resnet18": "ResNet18"}
RECIPES = ("adamw", "decay", "smoothing", "muon", "muon2")
FROZEN = "mrelu:lr_scale=0"
SWIGLU, GATED = "silu:gated=true", "corrected:base=silu:gated=true"
TRANSFORMER_ACTIVATIONS = (
    *("gelu", "squared_relu", SWIGLU, "xielu", "mrelu", "continuous_mrelu", "corrected"),
    *("corrected:base=squared_relu", GATED, "corrected:lr_scale=0.3", "corrected:per_channel=true"),
    "corrected:breakpoints=-2/-1/-0.5/0/0.5/1/2",
    "corrected:breakpoints=-1/0/1",
    "corrected:breakpoints=-3.5/-3/-2.5/-2/-1.5/-1/-0.5/0/0.5/1/1.5/2/2.5/3/3.5",
    *("xielu:lr_scale=0", "continuous_mrelu:lr_scale=0"),
)
JUMP_GRADIENTS = (
    *("mrelu", "mrelu:jump_half_width=0.5", "mrelu:jump_relative_half_width=0.5"),
    *("mrelu:jump_relative_half_width=0.25", "continuous_mrelu", FROZEN),
)
CORPORA = {
    "gpt-python": "Python, width 64",
    "gpt-kjv": "Bible, width 96",
    "gpt-long": "Python, width 64, 3 epochs",
}
DEPTHS = (4, 12, 36)


@functools.cache
def read_study(directory: Path) -> Study:
    study = StudyDirectory(directory).read()
    # compare_runs cannot know that a custom loop's metric is a fraction.
    if study.setup.metric.name.endswith(" accuracy"):
        metric = dataclasses.replace(study.setup.metric, unit=FRACTION)
        study.setup = dataclasses.replace(study.setup, metric=metric)
    return study


def summarize_subset(directory: Path, score: SplitName, names: Sequence[str]) -> Summary:
    """Compares `names` with the first, corrected for their number."""
    study = read_study(directory)
    arms = [study.get_plans(score)[name] for name in names]
    summary = summarize_study(dataclasses.replace(study, arms=arms), baseline=names[0], score=score)
    if summary.pending:
        raise ValueError(f"{directory} lacks {summary.pending} runs. Finish them with remake.sh.")
    return summary


def get_tuned_names(directory: Path) -> dict[str, str]:
    """Maps each method to its name in the study, which includes its learning rate."""
    return {parse_name(arm.activation)[0]: arm.activation for arm in read_study(directory).arms}


def format_table(columns: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    return "\n".join([format_header(tuple(columns)), *map(format_row, rows)])


def format_metric(summary: Summary, name: str) -> str:
    cells = format_cells(summary, summary[name])
    return cells.outcome if summary[name].diverged else cells.metric


def format_difference(summary: Summary, name: str) -> str:
    """Formats the difference, in bold if its confidence interval excludes zero."""
    row = summary[name]
    if row.difference is None:
        return MISSING
    cells = format_cells(summary, row)
    text = cells.difference if row.outcome == "unclear" else f"**{cells.difference}**"
    return f"{text} ({cells.interval})"


def format_pair(directory: Path, baseline: str, name: str) -> tuple[str, str]:
    """Returns the baseline's test metric, and the uncorrected difference from it."""
    if baseline not in read_study(directory).get_plans("test"):
        return MISSING, MISSING
    summary = summarize_subset(directory, "test", (baseline, name))
    return format_metric(summary, baseline), format_difference(summary, name)


def format_image_table(root: Path) -> str:
    def list_cells(model: str, directory: Path) -> list[object]:
        study = read_study(directory)
        return [
            *(MODELS[model], study.setup.settings["epochs"], len(study.arms[0].seeds)),
            *format_pair(directory, "relu", "mrelu"),
            format_pair(directory, FROZEN, "mrelu")[1],
        ]

    return format_table(
        ("model", "epochs", "seeds", "ReLU, %", "MReLU minus ReLU", "MReLU minus frozen"),
        (list_cells(m, root / f"{m}-{run}") for m in MODELS for run in ("cifar10", "long")),
    )


def format_recipe_table(root: Path) -> str:
    def list_cells(model: str, recipe: str) -> list[object]:
        summary = summarize_subset(
            root / f"recipe-{model}-{recipe}", "validation", ("relu", "mrelu")
        )
        settings = summary.study.setup.settings
        return [
            *(MODELS[model], settings["optimizer"], summary.baseline.learning_rate),
            *(settings["weight_decay"], settings["label_smoothing"]),
            *(f"{100 * row.metrics[0]:.1f}" for row in summary.rows),
        ]

    return format_table(
        ("model", "optimizer", "learning rate", "weight decay", "smoothing", "ReLU, %", "MReLU, %"),
        (list_cells(model, recipe) for model in MODELS for recipe in RECIPES),
    )


def format_loss_table(root: Path, names: Sequence[str]) -> str:
    summary = summarize_subset(root / "gpt-python", "validation", names)
    return format_table(
        ("activation", "learning rate", "loss", "difference"),
        (
            [
                f"`{x}`",
                summary[x].learning_rate,
                format_metric(summary, x),
                format_difference(summary, x),
            ]
            for x in names
        ),
    )


def format_confirmation_table(root: Path) -> str:
    return format_table(
        ("text", "SwiGLU's loss", "corrected minus SwiGLU", "corrected minus frozen"),
        (
            [
                *(title, *format_pair(root / name, SWIGLU, GATED)),
                format_pair(root / name, f"{GATED}:lr_scale=0", GATED)[1],
            ]
            for name, title in CORPORA.items()
        ),
    )


def format_finetuning_table(directory: Path, metric: str) -> str:
    names = get_tuned_names(directory)
    summary = summarize_subset(
        directory, "test", list(dict.fromkeys([names["LoRA"], *names.values()]))
    )
    counts = summary.study.setup.settings["parameters"]
    return format_table(
        ("trained", "parameters", metric, "minus LoRA"),
        (
            [
                method,
                f"{counts[method]:,}",
                format_metric(summary, x),
                format_difference(summary, x),
            ]
            for method, x in names.items()
        ),
    )


def format_depth_table(root: Path) -> str:
    def list_cells(network: str, depth: int) -> list[object]:
        names = get_tuned_names(directory := root / f"{network}-depth{depth}")
        cells: list[object] = ["RNN, loss" if network == "rnn" else "CNN, %", depth]
        for standard, bipolar in ("relu", "brelu"), ("elu", "bipolar_elu"):
            summary = summarize_subset(directory, "test", (names[standard], names[bipolar]))
            difference = format_difference(summary, names[bipolar])
            if difference == MISSING:
                difference = f"itself: {format_metric(summary, names[bipolar])}"
            cells += format_metric(summary, names[standard]), difference
        return cells

    return format_table(
        ("network", "depth", "ReLU", "bipolar minus ReLU", "ELU", "bipolar minus ELU"),
        (list_cells(network, depth) for network in ("rnn", "cnn") for depth in DEPTHS),
    )


def format_sections(root: Path) -> dict[tuple[Path, str], str]:
    """Returns each table by its page and the name of its section."""
    header, *rows = replacement.list_table_rows(root / replacement.FILE_NAME)
    tables = {
        "replacement": "\n".join([format_header(tuple(header)), *map(format_row, rows)]),
        "images": format_image_table(root),
        "recipes": format_recipe_table(root),
        "transformers": format_loss_table(root, TRANSFORMER_ACTIVATIONS),
        "confirmation": format_confirmation_table(root),
        "jump-gradients": format_loss_table(root, JUMP_GRADIENTS),
        "resnet18": format_finetuning_table(root / "finetune-resnet18", "accuracy, %"),
        "distilgpt2": format_finetuning_table(root / "finetune-distilgpt2", "loss per token"),
        "depth": format_depth_table(root),
    }
    return {(PAGE, name): text for name, text in tables.items()} | {
        (README, "images"): tables["images"]
    }


if __name__ == "__main__":
    root = Path(sys.argv[1]) if sys.argv[1:] else RESULTS_DIRECTORY
    for (page, name), text in format_sections(root).items():
        replace_section(page, name, text)
