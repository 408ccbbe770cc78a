"""Describes a summary's findings in sentences."""

import math

from jaxacts.experiments.console import format_count
from jaxacts.experiments.report.formatting import (
    MAX_LISTED_NAMES,
    MetricFormat,
    format_additional_seeds,
    format_failure_verb,
    format_names,
    join_phrases,
)
from jaxacts.experiments.studies.summary import Row, Summary


def format_conclusions(summary: Summary) -> list[str]:
    """Returns the main finding, then the sentences that support or qualify it."""
    name, others = summary.baseline.activation, summary.rows[1:]
    numbers = MetricFormat.from_summary(summary)
    ranked = sorted(others, key=lambda row: -numbers.metric.sign * (row.difference or 0))
    better, worse, unclear, untested = (
        [row for row in ranked if row.outcome == outcome]
        for outcome in ("better", "worse", "unclear", "untested")
    )
    if better:
        lines = _describe_gains(summary, better, numbers)
    elif worse and len(worse) == len(others):
        lines = [f"{name} is better than {format_names(worse)}."]
    elif unclear or worse:
        lines = [f"No activation is clearly better than {name}."]
    else:
        lines = [f"No conclusion: {_explain_untested(summary)}."]

    if unclear:
        lines.append(
            f"{format_names(unclear)} cannot be distinguished from {name} with these seeds: "
            f"the difference is not significant. {_describe_additional_seeds(unclear)}"
        )
    if worse and len(worse) < len(others):
        lines.append(f"{_format_subject(worse)} worse than {name}.")
    elif len(worse) == 1:
        lines.append(f"The difference is {numbers.describe_difference(worse[0].versus_baseline)}.")
    if untested and (better or worse or unclear):
        lines.append(
            f"{_format_subject(untested)} not tested: that needs two seeds shared with {name}."
        )
    lines += [_describe_failures(row) for row in summary.rows if row.diverged]
    if summary.pending:
        lines.append(
            f"The comparison is unfinished, with {format_count(summary.pending, 'run')} pending."
        )
    return lines


def format_learning_conclusions(summary: Summary) -> list[str]:
    """Answers "did learning help?". It is empty if no activation is known to be learnable."""
    numbers = MetricFormat.from_summary(summary)
    lines = [_describe_learning(summary, row, numbers) for row in summary.rows if row.control]
    if uncontrolled := [row for row in summary.rows if row.is_learnable and not row.control]:
        lines.append(
            f"For {format_names(uncontrolled)}, the question is open: a difference may come from "
            "the initial shape alone. Add --frozen-control to test it."
        )
    return lines


def _describe_gains(summary: Summary, better: list[Row], numbers: MetricFormat) -> list[str]:
    # A control is not a further finding if its activation is better too.
    controls = {row.control for row in better}
    better = [row for row in better if row.activation not in controls]
    baseline, best = summary.baseline.activation, better[0]
    headline = f"{_format_subject(better)} better than {baseline}"
    if matched := [
        row
        for row in better
        if row.versus_control and row.versus_control.outcome in ("unclear", "worse")
    ]:
        subject = "" if matched == better else f" {format_names(matched)}"
        headline += f", but there is no evidence that learning helped{subject}"
    gain = numbers.describe_difference(best.versus_baseline)
    if len(better) > 1:
        detail = (
            f"{best.activation} has the largest difference, {gain}. "
            "To test it against the others, make it the baseline."
        )
    else:
        detail = f"{'It gains' if numbers.metric.higher_is_better else 'The difference is'} {gain}."
    lines = [f"{headline}.", detail]
    for outcome, phrase in (("unclear", "not clearly better"), ("worse", "worse")):
        if rows := [row for row in better if row.at_equal_time.outcome == outcome]:
            lines.append(
                "At equal training time, with the slower one's schedule cut short, "
                f"{_format_subject(rows)} {phrase} than {baseline}."
            )
    return lines


def _describe_learning(summary: Summary, row: Row, numbers: MetricFormat) -> str:
    assert row.control
    assert row.versus_control
    paired, control = row.versus_control, summary[row.control]
    if paired.outcome == "untested":
        reason = "it needs two seeds shared with the frozen control"
        if verb := format_failure_verb(row.runs + control.runs):
            reason = f"a run of it or of its frozen control {verb}"
        return f"For {row.activation}, the question is open: {reason}."
    answer = {"better": "yes", "worse": "no, it did harm", "unclear": "not measurably"}
    text = (
        f"For {row.activation}, {answer[paired.outcome]}: the difference from its frozen control "
        f"is {numbers.describe_difference(paired)}."
    )
    if control.hyperparameters != row.hyperparameters and control.hyperparameters:
        text += f" The control had {control.hyperparameters.describe()}."
    if control.outcome == "better":
        text += f" Its initial shape alone is better than {summary.baseline.activation}."
    return text


def _describe_additional_seeds(unclear: list[Row]) -> str:
    def format_phrase(row: Row) -> str:
        count = row.versus_baseline.additional_seeds or 0
        seeds = f"about {format_count(int(count), 'more seed')}" if math.isfinite(count) else ""
        seeds = seeds or f"{format_additional_seeds(row.versus_baseline)} seeds"
        return seeds if len(unclear) == 1 else f"{seeds} for {row.activation}"

    rows = sorted(unclear, key=lambda row: row.versus_baseline.additional_seeds or 0)
    phrases = [format_phrase(row) for row in rows[:MAX_LISTED_NAMES]]
    return f"If it is as large as observed, detecting it would take {join_phrases(phrases)}."


def _describe_failures(row: Row) -> str:
    text = (
        f"{row.activation} {format_failure_verb(row.runs)} in {row.diverged} of "
        f"{format_count(len(row.runs), 'run')}, so it is not ranked."
    )
    if row.finished:
        text += " Its mean excludes those, and is biased."
    if failed := next((run for run in row.runs if run.error), None):
        text += f" The cause for seed {failed.seed}: {failed.error}"
    return text


def _explain_untested(summary: Summary) -> str:
    baseline, others = summary.baseline, summary.rows[1:]
    if not any(row.runs for row in summary.rows):
        return "no run has been scored yet"
    if baseline.diverged:
        return f"the baseline, {baseline.activation}, {format_failure_verb(baseline.runs)}"
    if not others:
        return f"there is nothing to compare {baseline.activation} with"
    if any(row.differences for row in others):
        return "a confidence interval needs two seeds"
    return f"nothing can be paired with {baseline.activation}"


def _format_subject(rows: list[Row]) -> str:
    return f"{format_names(rows)} {'is' if len(rows) == 1 else 'are'}"
