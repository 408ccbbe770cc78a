"""Compares activations with paired seeds, resumable results and confidence intervals."""

from jaxacts.experiments.comparison.api import compare
from jaxacts.experiments.comparison.custom_loop import compare_runs
from jaxacts.experiments.comparison.options import ComparisonConfig
from jaxacts.experiments.studies.results import RunKey
from jaxacts.experiments.studies.summary import Row, Summary

__all__ = ["ComparisonConfig", "Row", "RunKey", "Summary", "compare", "compare_runs"]
