"""Adds the runs that a command requests to a study."""

import dataclasses
from collections.abc import Collection

from jaxacts._registry import ORIGINAL
from jaxacts.experiments.comparison.options import ComparisonConfig
from jaxacts.experiments.studies.study import ActivationPlan, Study, create_grid_error
from jaxacts.experiments.studies.summary import resolve_activation_name

# Flipping this bit of a seed gives one that no scored run of the study uses.
_TUNING_SEED_BIT = 2**31


def add_plans(
    study: Study,
    comparison: ComparisonConfig,
    names: Collection[str],
    learning_rate: float | None,
    *,
    is_default_learning_rate: bool,
) -> list[ActivationPlan]:
    """Updates ``study``, and returns the requested plans with the baseline's first.

    Args:
        study: The saved or new study.
        comparison: The requested seeds, learning rates, split and baseline.
        names: The activations' stored names.
        learning_rate: Applies if ``comparison.learning_rates`` is empty; None if there is none.
        is_default_learning_rate: Whether the user gave no learning rate at all.
    """
    split = comparison.score
    default_rates = [] if learning_rate is None else [learning_rate]
    rates = sorted(set(map(float, comparison.learning_rates or default_rates)))
    decays = sorted(set(map(float, comparison.weight_decays)))
    seeds = list(range(comparison.first_seed, comparison.first_seed + comparison.seeds))
    plans, is_new_original = [], ORIGINAL in names and ORIGINAL not in study.get_plans(split)
    for name in names:
        saved_plans = study.get_plans(split)
        plan = ActivationPlan(name, split, rates, seeds, seeds[: comparison.tuning_seeds], decays)
        # A run that selected the learning rate has a biased score, so tuning uses other seeds. A
        # saved plan that reuses its runs keeps doing so, with a wider confidence interval.
        keeps_reusing = name in saved_plans and saved_plans[name].reuses_tuning_runs
        if plan.reuses_tuning_runs and not keeps_reusing:
            tuning_seeds = [seed ^ _TUNING_SEED_BIT for seed in plan.tuning_seeds]
            plan = dataclasses.replace(plan, tuning_seeds=tuning_seeds)
        # The default rate is valid only if a saved plan uses exactly that rate. Otherwise tuned
        # and untuned activations would be compared.
        saved_rates = [saved.learning_rates for saved in saved_plans.values()]
        if is_default_learning_rate and saved_rates and rates not in saved_rates:
            raise create_grid_error(next(iter(saved_plans.values())), plan)
        # Tuning covers the saved seeds too, as in the report, but only these seeds are scored.
        plans.append(dataclasses.replace(study.add_plan(plan), seeds=seeds))
    if is_new_original:
        study.baseline = ORIGINAL
    if comparison.baseline is not None:
        study.baseline = resolve_activation_name(comparison.baseline, study.get_plans(split))
    study.score = split
    return sorted(plans, key=lambda plan: plan.activation != study.baseline)
