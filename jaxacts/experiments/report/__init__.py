"""A comparison's page, CSV, LaTeX, figures and terminal table, generated from its saved results."""

from jaxacts.experiments.report.page import publish_report

__all__ = ["publish_report"]
