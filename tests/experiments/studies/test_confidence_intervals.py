import math

import numpy as np
import pytest
from scipy import stats

from jaxacts.experiments.studies.confidence_intervals import PairedDifference


def compute_paired_interval(differences, *, comparison_count, example_count):
    return PairedDifference(list(differences), comparison_count, 1 / example_count).interval


@pytest.mark.parametrize("comparison_count", [1, 4])
def test_confidence_interval_matches_scipy_with_bonferroni_correction(comparison_count):
    a, b = np.random.default_rng(0).uniform(0.8, 0.9, (2, 5))
    expected = stats.ttest_rel(a, b).confidence_interval(1 - 0.05 / comparison_count)
    actual = compute_paired_interval(a - b, comparison_count=comparison_count, example_count=10_000)
    np.testing.assert_allclose(actual, expected)


def test_confidence_interval_is_none_for_one_seed():
    assert compute_paired_interval([0.1], comparison_count=1, example_count=100) is None


def test_constant_difference_of_one_example_is_not_significant():
    low, high = compute_paired_interval([1 / 360] * 3, comparison_count=1, example_count=360)
    assert low < 0 < high


def simulate_significant_fraction(
    seed_count, activation_count, example_count, *, gain=0.0, use_correction=True, trial_count=2000
):
    """Returns the fraction of trials in which any confidence interval excludes 0.

    Accuracies are binomial, with a per-seed random effect that is common to all activations.
    """
    rng, significant_count = np.random.default_rng(0), 0
    for _ in range(trial_count):
        probabilities = 0.95 + rng.normal(0, 0.005, seed_count) + np.zeros((activation_count, 1))
        probabilities[1] += gain
        baseline, *others = rng.binomial(example_count, probabilities) / example_count
        comparison_count = len(others) if use_correction else 1
        intervals = (
            compute_paired_interval(
                other - baseline, comparison_count=comparison_count, example_count=example_count
            )
            for other in others
        )
        significant_count += any(low > 0 or high < 0 for low, high in intervals)
    return significant_count / trial_count


@pytest.mark.parametrize(
    ("seed_count", "activation_count", "example_count"),
    [(2, 3, 360), (3, 2, 100), (3, 16, 360), (5, 2, 10_000), (5, 16, 10_000)],
)
def test_false_positive_rate_is_at_most_five_percent(seed_count, activation_count, example_count):
    # 5%, plus two standard errors of the simulation.
    assert simulate_significant_fraction(seed_count, activation_count, example_count) < 0.06


def test_false_positive_rate_is_high_without_correction():
    assert simulate_significant_fraction(5, 16, 10_000, use_correction=False, trial_count=300) > 0.3


def test_true_difference_is_detected():
    assert simulate_significant_fraction(5, 3, 10_000, gain=0.01, trial_count=300) > 0.9


@pytest.mark.parametrize(
    ("values", "comparison_count"),
    [([0.1, 0.9, 2.0], 1), ([-1.5, 1.0, -0.7, 0.2], 4), ([1.0, 1.5], 1)],
)
def test_additional_seeds_are_fewest_with_simulated_power_of_80_percent(values, comparison_count):
    seed_count = len(values) + PairedDifference(values, comparison_count, 0).additional_seeds
    samples = np.random.default_rng(0).normal(
        np.mean(values), np.std(values, ddof=1), (20_000, seed_count)
    )

    def simulate_power(count):
        return np.mean(
            stats.ttest_1samp(samples[:, :count], 0, axis=1).pvalue < 0.05 / comparison_count
        )

    # The margin is two standard errors of the simulation.
    assert simulate_power(seed_count) > 0.8 - 0.006
    assert simulate_power(seed_count - 1) < 0.8 + 0.006


@pytest.mark.parametrize(
    ("values", "expected"),
    [([0, 0], math.inf), ([-1, 1.01], math.inf), ([1, 1.01], None), ([1], None)],
)
def test_additional_seeds_without_finite_estimate(values, expected):
    assert PairedDifference(values, 1, 0).additional_seeds == expected
