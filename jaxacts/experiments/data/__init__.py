"""Datasets as NumPy arrays, from a name, a path, arrays in memory or iterables."""

from jaxacts.experiments.data.arrays import from_arrays
from jaxacts.experiments.data.dataset import Dataset, Split
from jaxacts.experiments.data.iterables import from_iterables
from jaxacts.experiments.data.loader import NAMES, load
from jaxacts.experiments.data.revisions import explain_revisions
from jaxacts.experiments.data.text import load_text

__all__ = [
    "NAMES",
    "Dataset",
    "Split",
    "explain_revisions",
    "from_arrays",
    "from_iterables",
    "load",
    "load_text",
]
