"""Warns of the limitations of a summary's results."""

import math

from jaxacts.experiments.report.formatting import format_names
from jaxacts.experiments.studies.config import StudyConfig
from jaxacts.experiments.studies.results import RunResult
from jaxacts.experiments.studies.summary import Row, Summary, has_stable_step_time


def format_warnings(summary: Summary) -> list[str]:
    """Returns a sentence for each limitation."""
    rows, setup, lines = summary.rows, summary.study.setup, []
    if summary.score == "validation":
        lines.append(
            "These results are on a validation split, and are for model selection. The best "
            "one is optimistic: confirm it on the test split."
        )
    if reusing := [row for row in rows if row.plan.reuses_tuning_runs]:
        lines.append(
            f"For {format_names(reusing)}, the scored runs also selected the hyperparameters, so "
            "the confidence intervals are widened for the number of candidates."
        )
    lines += _format_grid_warnings(rows, "learning_rate")
    lines += _format_grid_warnings(rows, "weight_decay")
    if len({tuple(run.seed for run in row.runs) for row in rows if row.runs}) > 1:
        lines.append(
            "The activations have different seeds. Each difference uses only those shared with "
            "the baseline, so it may not equal the difference of the means."
        )
    if len({len(run.metric) for row in rows for run in row.finished}) > 1:
        lines.append("The runs have different epoch counts. Each is scored after its last epoch.")
    if chance_level_rows := [
        row for row in rows if any(_is_at_chance_level(run, setup) for run in row.finished)
    ]:
        lines.append(
            f"Some runs of {format_names(chance_level_rows)} ended at chance level, or with a "
            "very large loss. They count in the table, but reflect the hyperparameters."
        )
    if not all(has_stable_step_time(row.runs) for row in rows):
        lines.append(
            f"The time per {'epoch' if setup.has_custom_loop else 'step'} varied widely between "
            "seeds, so its ratios are unreliable, as are the differences at equal time."
        )
    if len({run.hardware for row in rows for run in row.runs}) > 1:
        lines.append(f"The runs used different hardware. Times are from {summary.hardware} alone.")
    return lines


def _format_grid_warnings(rows: list[Row], field: str) -> list[str]:
    noun, lines = field.replace("_", " "), []
    grids = [getattr(row.plan, f"{field}s") for row in rows]
    if len(set(map(tuple, grids))) > 1:
        lines.append(f"The activations were not all given the same {noun}s to try.")
    # No range extends below 0.
    if at_boundary := [
        row
        for row, grid in zip(rows, grids, strict=True)
        if len(grid) > 1 and getattr(row, field) in {min(grid), max(grid)} - {0}
    ]:
        lines.append(
            f"For {format_names(at_boundary)}, the best {noun} was the lowest or highest "
            "tried, so a wider range may do better."
        )
    return lines


def _is_at_chance_level(run: RunResult, setup: StudyConfig) -> bool:
    class_count, metric = setup.sizes.get("classes"), setup.metric
    if not (class_count and metric.is_fraction):
        return False
    correct_fraction = run.metric[-1] if metric.higher_is_better else 1 - run.metric[-1]
    max_loss = 10 * math.log(max(class_count, 2))
    return correct_fraction < 1.1 / class_count or any(x > max_loss for x in run.train_loss[-1:])
