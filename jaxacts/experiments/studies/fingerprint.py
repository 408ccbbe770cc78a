"""The stored identity of a custom model, and the comparison of two."""

import dataclasses
import math
from typing import Self

# The key, among activation names, of the model's fingerprint with a reference activation.
REFERENCE_KEY = ""


@dataclasses.dataclass(frozen=True)
class ModelFingerprint:
    """What a model computes.

    Attributes:
        programs: Maps library versions and platform to the digest of the traced programs. A digest
            detects any change, but is comparable only within one such environment.
        probes: Maps each computed quantity to a few projections of its values on a fixed batch.
            They are comparable between environments.
        constants: The scalar constants in the programs, such as dropout rates. Their effect on
            ``probes`` can be smaller than ``tolerance``.
        tolerance: The relative error in ``probes`` that rounding explains.
    """

    programs: dict[str, str]
    probes: dict[str, list[float]]
    constants: list[float]
    tolerance: float

    def describe_difference(self, other: Self) -> str | None:
        """Returns the part of the computation that differs, or None if the models are the same."""
        if set(self.programs.values()) & set(other.programs.values()):
            return None
        tolerance = min(self.tolerance, other.tolerance)
        for name, expected in self.probes.items():
            if math.dist(expected, other.probes[name]) > tolerance * math.hypot(*expected):
                return name
        if changed := set(self.constants) ^ set(other.constants):
            return f"constants ({', '.join(f'{value:g}' for value in sorted(changed)[:4])})"
        if self.programs.keys() & other.programs.keys() or self.tolerance != other.tolerance:
            return "operations, dtypes or arrays"
        return None

    def add_programs(self, other: Self) -> Self:
        """Returns this fingerprint with the digests of ``other``, which is of the same model."""
        return dataclasses.replace(self, programs=other.programs | self.programs)
