import itertools

import numpy as np
import pytest
from scipy import stats

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.studies.study import ActivationPlan, Study
from jaxacts.experiments.studies.summary import summarize_study
from tests.experiments.studies import synthetic
from tests.experiments.studies.synthetic import add_runs, create_run


def test_pairing_detects_difference_below_standard_deviation_of_seeds():
    accuracies = {
        "relu": [0.70, 0.80, 0.90],
        "mrelu": [0.711, 0.809, 0.910],
        "elu": [0.8, 0.7, 0.9],
    }
    summary = summarize_study(synthetic.create_study(accuracies))
    assert summary["mrelu"].difference == pytest.approx(0.01)
    assert [row.outcome for row in summary.rows] == ["untested", "better", "unclear"]
    assert summarize_study(summary.study, baseline="mrelu")["relu"].outcome == "worse"


def test_confidence_interval_widens_with_comparison_count():
    accuracies = {"relu": [0.7, 0.8, 0.9], "mrelu": [0.72, 0.81, 0.93]}
    narrow = summarize_study(synthetic.create_study(accuracies))["mrelu"].interval
    accuracies["elu"] = [0.7] * 3
    wide = summarize_study(synthetic.create_study(accuracies))["mrelu"].interval
    assert wide.low < narrow.low < narrow.high < wide.high


def test_only_common_seeds_are_paired():
    summary = summarize_study(
        synthetic.create_study({"relu": [0.5, 0.6, 0.9], "mrelu": [0.6, 0.7]})
    )
    assert summary["mrelu"].differences == pytest.approx([0.1, 0.1])


@pytest.mark.parametrize("baseline", ["relu", "mrelu"])
def test_activation_with_diverged_run_has_no_paired_difference(baseline):
    study = synthetic.create_study({"relu": [0.5, 0.5, 0.5, 0.5], "mrelu": [0.9, 0.9, 0.9, None]})
    summary = summarize_study(study, baseline=baseline)
    assert (summary["mrelu"].outcome, summary["mrelu"].diverged) == ("diverged", 1)
    assert summary.rows[1].interval is None
    assert summary.rows[1].difference is None


def create_tuned_study(validation_accuracies):
    study = Study(synthetic.create_config(), "relu", "test")
    plan = study.add_plan(
        ActivationPlan("relu", "test", sorted(validation_accuracies), [0, 1], [0, 1])
    )
    for learning_rate, accuracies in validation_accuracies.items():
        for seed, accuracy in enumerate(accuracies):
            run = create_run(
                "relu", seed, accuracy, learning_rate=learning_rate, split="validation"
            )
            add_runs(study, run)
    return study, plan


def test_learning_rate_is_selected_by_validation_not_test_accuracy():
    study, _ = create_tuned_study({0.01: [0.7, 0.7], 0.1: [0.6, 0.7]})
    add_runs(
        study,
        create_run("relu", 0, 0.5, learning_rate=0.01),
        create_run("relu", 0, 0.99, learning_rate=0.1),
    )
    row = summarize_study(study)["relu"]
    assert (row.learning_rate, row.accuracy, row.pending) == (0.01, 0.5, 1)


def test_learning_rate_with_diverged_run_ranks_last():
    study, plan = create_tuned_study({0.01: [0.5, 0.5], 0.1: [0.9, None]})
    assert study.select_hyperparameters(plan) == (0.01, None)


def test_learning_rates_are_ranked_on_common_seeds():
    study, plan = create_tuned_study({0.01: [0.6, 0.1], 0.1: [0.5]})
    assert study.select_hyperparameters(plan) == (0.01, None)
    study, plan = create_tuned_study({0.01: [0.6, 0.1], 0.1: []})
    assert study.select_hyperparameters(plan) is None


def test_grid_is_tuned_in_direction_of_metric_and_can_only_grow():
    study = Study(synthetic.create_config(synthetic.LOSS), "relu", "test")
    plan = study.add_plan(ActivationPlan("relu", "test", [0.1, 1.0], [0], [0], [0.0, 0.5]))
    for candidate, loss in zip(plan.candidates, [3.0, 4.0, 2.0, 5.0], strict=True):
        add_runs(study, create_run("relu", 0, loss, split="validation", **candidate._asdict()))
    assert study.list_pending(plan) == [("relu", 1.0, 0, "test", 0.0)]
    with pytest.raises(UserError, match=r"had --weight-decays 0,0\.5, and relu now has unset"):
        study.add_plan(ActivationPlan("relu", "test", [0.1, 1.0], [0], [0]))
    plan = study.add_plan(ActivationPlan("relu", "test", [0.1, 1.0], [0], [0], [0.0, 0.5, 2.0]))
    assert [key.weight_decay for key in study.list_pending(plan) if key.split != "test"] == [2, 2]


def test_lower_loss_is_better_and_its_confidence_interval_is_not_clipped():
    losses = {"relu": [9.0, 9.5, 10.0], "mrelu": [4.0, 4.6, 4.8]}
    row = summarize_study(synthetic.create_study(losses, metric=synthetic.LOSS))["mrelu"]
    expected = stats.ttest_rel(losses["mrelu"], losses["relu"]).confidence_interval()
    np.testing.assert_allclose(row.interval, expected)
    assert (row.outcome, row.accuracy) == ("better", None)


@pytest.mark.parametrize(
    ("loss", "expected"), [(2.302585, "unclear"), (2.302584, "unclear"), (2.30257, "better")]
)
def test_difference_of_one_rounding_step_is_not_significant(loss, expected):
    study = synthetic.create_study({"relu": [2.302585] * 3, "a": [loss] * 3}, metric=synthetic.LOSS)
    assert summarize_study(study)["a"].outcome == expected


def test_learning_is_tested_against_controls_with_correction_for_their_count():
    accuracies = {
        "relu": [0.5, 0.6, 0.7],
        "mrelu:lr_scale=3:partition=1": [0.61, 0.72, 0.84],
        "mrelu:lr_scale=0.0:partition=1": [0.6, 0.7, 0.8],
        "mrelu": [0.6, 0.7, 0.8],
        "prelu:lr_scale=0.01": [0.5, 0.6, 0.7],
        "prelu:lr_scale=0": [0.5, 0.6, 0.7],
    }
    names, rows = list(accuracies), summarize_study(synthetic.create_study(accuracies)).rows
    assert [row.control for row in rows] == [None, names[2], None, None, names[5], None]
    assert [row.is_learnable for row in rows] == [False, True, False, True, True, False]
    test = stats.ttest_rel(accuracies[names[1]], accuracies[names[2]])
    np.testing.assert_allclose(rows[1].versus_control.interval, test.confidence_interval(0.975))


@pytest.mark.parametrize(
    ("step_seconds", "expected"),
    [
        (2.0, [-1.0]),
        (3.2, [2.5 - 2.0]),  # mrelu is read after 2.5 epochs.
        (8.0, [5.0 - 2.0]),
        (8.1, []),  # Its first epoch has not ended.
        (0.75, [1.0 - 7.0]),  # relu is read after 1.5 epochs.
    ],
)
def test_slower_activation_is_read_when_faster_one_ends(step_seconds, expected):
    study = synthetic.create_custom_loop_study({"relu": [[8, 6, 4, 2]], "mrelu": [[5, 3, 2, 1]]})
    synthetic.set_step_seconds(study, "mrelu", step_seconds)
    assert summarize_study(study)["mrelu"].at_equal_time.values == pytest.approx(expected)


def test_equal_time_accounts_for_different_epoch_counts():
    study = synthetic.create_custom_loop_study({"relu": [[8, 6, 4, 2]], "mrelu": [[5, 3]]})
    row = summarize_study(study)["mrelu"]
    assert (row.differences, row.at_equal_time.values) == ([3 - 2], [3 - 6])


def test_step_times_from_different_hardware_are_excluded():
    study = synthetic.create_study({"relu": [0.5, 0.5], "mrelu": [0.5]})
    add_runs(study, create_run("mrelu", 0, 0.5, device="other", step_seconds=0.001))
    assert [row.step_seconds for row in summarize_study(study).rows] == [0.02, None]


def test_summary_rejects_unknown_baseline_or_split():
    study = synthetic.create_study({"relu": [0.5]})
    with pytest.raises(UserError, match="'elu' is not one of the activations compared: relu"):
        summarize_study(study, baseline="elu")
    with pytest.raises(UserError, match="not scored on the validation split"):
        summarize_study(study, score="validation")


@pytest.mark.parametrize("tuning_seeds", [range(5), range(5, 10)], ids=["reused", "separate"])
def test_tuning_on_scored_split_keeps_false_positive_rate_below_five_percent(tuning_seeds):
    """All accuracies are identically distributed, but mrelu is tuned over eight learning rates."""
    rng, trial_count, significant_count = np.random.default_rng(0), 1000, 0
    grids = {"relu": [1.0], "mrelu": [float(learning_rate) for learning_rate in range(1, 9)]}
    study = Study(synthetic.create_config(), "relu", "validation")
    for name, learning_rates in grids.items():
        study.add_plan(
            ActivationPlan(name, "validation", learning_rates, [*range(5)], [*tuning_seeds])
        )
        for learning_rate, seed in itertools.product(learning_rates, range(10)):
            add_runs(
                study, create_run(name, seed, 0.5, learning_rate=learning_rate, split="validation")
            )
    for _ in range(trial_count):
        accuracies = rng.normal(0.8, 0.01, len(study.runs))
        for result, accuracy in zip(study.runs.values(), accuracies, strict=True):
            result.metric[-1] = accuracy
        significant_count += summarize_study(study)["mrelu"].outcome != "unclear"
    # 5%, plus two standard errors of the simulation.
    assert significant_count / trial_count < 0.064
