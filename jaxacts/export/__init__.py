"""A learned activation outside jaxacts: as SciPy polynomials, or as standalone source code."""

from jaxacts.export.polynomials import to_ppoly
from jaxacts.export.source import format_source

__all__ = ["format_source", "to_ppoly"]
