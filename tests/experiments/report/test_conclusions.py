import pytest

from jaxacts.experiments.report import conclusions
from jaxacts.experiments.report.limitations import format_warnings
from jaxacts.experiments.studies.summary import summarize_study
from tests.experiments.studies import synthetic
from tests.experiments.studies.synthetic import add_runs, create_run, create_study

RELU = [0.70, 0.71, 0.72]
BETTER, BEST, WORSE = ([x + gain for x in RELU] for gain in (0.02, 0.05, -0.02))
NOISY = [0.75, 0.69, 0.73]


@pytest.mark.parametrize(
    ("other_accuracies", "headline", "detail"),
    [
        (
            {"a": BETTER},
            "a is better than relu.",
            "It gains +2.00 points (95% confidence interval +1.99 to",
        ),
        (
            {"a": BETTER, "b": BEST},
            "b and a are better than relu.",
            "b has the largest difference, +5.00",
        ),
        ({"a": WORSE}, "relu is better than a.", "−2.00 points"),
        ({"a": NOISY}, "No activation is clearly better than relu.", "is not significant"),
        ({"a": NOISY, "b": WORSE}, "No activation is clearly better than relu.", "b is worse"),
        ({"a": NOISY, "b": [0.99]}, "No activation is clearly better", "b is not tested"),
        ({"a": [0.99]}, "No conclusion: a confidence interval needs two seeds.", ""),
        (
            {"a": [0.9, None, 0.9]},
            "No conclusion: nothing can be paired",
            "a diverged in 1 of 3 runs",
        ),
        ({"relu": [None] * 3, "a": BEST}, "No conclusion: the baseline, relu, diverged.", "3 of 3"),
        ({}, "No conclusion: there is nothing to compare relu with.", ""),
    ],
)
def test_conclusions_state_outcome_of_comparison(other_accuracies, headline, detail):
    actual_headline, *actual_details = conclusions.format_conclusions(
        summarize_study(create_study({"relu": RELU} | other_accuracies))
    )
    assert actual_headline.startswith(headline)
    assert detail in " ".join(actual_details)


@pytest.mark.parametrize(
    ("learned", "frozen", "headline", "answer"),
    [
        (
            BETTER,
            BETTER,
            "a is better than relu, but there is no evidence that learning helped.",
            "For a, not measurably",
        ),
        (
            BETTER,
            BEST,
            "a is better than relu, but there is no evidence that learning helped.",
            "For a, no, it did harm",
        ),
        (
            BEST,
            BETTER,
            "a is better than relu.",
            "For a, yes: the difference from its frozen control is +3.00 points",
        ),
        (NOISY, BEST, "a:lr_scale=0 is better than relu.", "For a, not measurably"),
        (BEST, [None] * 3, "a is better than relu.", "For a, the question is open: a run of it"),
    ],
)
def test_learning_is_credited_only_if_it_beats_control(learned, frozen, headline, answer):
    summary = summarize_study(create_study({"relu": RELU, "a": learned, "a:lr_scale=0": frozen}))
    assert conclusions.format_conclusions(summary)[0] == headline
    (actual,) = conclusions.format_learning_conclusions(summary)
    assert actual.startswith(answer)


def test_question_of_learning_is_open_without_control():
    summary = summarize_study(create_study({"relu": RELU, "a": BEST}))
    (answer,) = conclusions.format_learning_conclusions(summary)
    assert answer.startswith("For a, the question is open")
    assert "--frozen-control" in answer
    assert not conclusions.format_learning_conclusions(
        summarize_study(create_study({"relu": RELU}))
    )


def test_gain_that_reverses_at_equal_time_is_qualified():
    study = create_study({"relu": RELU, "a": BETTER})
    synthetic.set_step_seconds(study, "a", 0.04)
    lines = conclusions.format_conclusions(summarize_study(study))
    assert lines[-1].startswith("At equal training time")
    assert lines[-1].endswith("a is worse than relu.")


def test_unclear_result_states_additional_seeds():
    summary = summarize_study(create_study({"relu": RELU, "a": NOISY, "b": RELU}))
    count = summary["a"].versus_baseline.additional_seeds
    expected = f"about {count} more seeds for a and over 1,000 seeds for b."
    assert conclusions.format_conclusions(summary)[1].endswith(expected)


def test_lowest_loss_is_ranked_first_without_chance_level_warning():
    losses = {"relu": [0.03] * 3, "a": [0.02] * 3, "b": [0.01] * 3}
    summary = summarize_study(create_study(losses, metric=synthetic.LOSS))
    headline, detail = conclusions.format_conclusions(summary)
    assert headline == "b and a are better than relu."
    assert detail.startswith("b has the largest difference, −0.02000 nats")
    assert format_warnings(summary) == []


def test_pending_runs_and_unequal_seeds_are_reported():
    study = create_study({"relu": RELU, "a": BETTER})
    assert format_warnings(summarize_study(study)) == []
    study.runs.popitem()
    assert (
        conclusions.format_conclusions(summarize_study(study))[-1]
        == "The comparison is unfinished, with 1 run pending."
    )
    assert "different seeds" in format_warnings(summarize_study(study))[0]


def test_chance_level_accuracy_and_variable_step_times_produce_warnings():
    study = create_study({"relu": RELU, "a": [0.1, 0.7, 0.7]})
    add_runs(study, create_run("relu", 0, 0.7, step_seconds=0.05))
    chance_warning, step_time_warning = format_warnings(summarize_study(study))
    assert "Some runs of a ended at chance level" in chance_warning
    assert "its ratios are unreliable" in step_time_warning
