"""The options of a comparison."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

import tyro

from jaxacts.experiments.options import (
    MAX_SEED,
    NON_NEGATIVE,
    POSITIVE,
    Constraint,
    require_integer,
    require_number,
    validate_options,
)
from jaxacts.experiments.studies.results import SplitName

MAX_ACTIVATIONS = 64
MAX_SEEDS = 1000
MAX_GRID_LENGTH = 32


def _make_comma_spec(parse: Callable[[str], Any], metavar: str) -> Any:
    """Makes a tuple one command-line argument, with commas between its items."""
    return tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar=metavar,
        instance_from_str=lambda words: tuple(parse(x) for x in words[0].split(",") if x.strip()),
        is_instance=lambda value: isinstance(value, tuple),
        str_from_instance=lambda value: [",".join(map(str, value))],
    )


def _require_grid(item: Constraint) -> Constraint:
    return Constraint(
        lambda values: (
            isinstance(values, tuple | list)
            and len(values) <= MAX_GRID_LENGTH
            and all(map(item.is_valid, values))
        ),
        f"a list of at most {MAX_GRID_LENGTH} values, each {item.expected}",
    )


Names = Annotated[tuple[str, ...], _make_comma_spec(str.strip, "A,B,C")]
_ACTIVATIONS = Constraint(
    lambda names: not isinstance(names, str) and 0 < len(names) <= MAX_ACTIVATIONS,
    f"a list of 1 to {MAX_ACTIVATIONS} names",
)
_NUMBERS_SPEC = _make_comma_spec(float, "X,Y,Z")
_FRACTION = require_number(lambda value: 0 < value < 1, "between 0 and 1")


@dataclasses.dataclass(frozen=True, kw_only=True)
class ComparisonConfig:
    """Which runs to train, and how to score them."""

    activations: Annotated[Names, _ACTIVATIONS] = ("relu", "brelu", "mrelu")
    """Names, each with any options after colons, such as relu,mrelu:partition=3."""
    frozen_control: bool = False
    """Also train each learnable activation with frozen parameters, to test if learning helps."""
    seeds: Annotated[int, require_integer(1, MAX_SEEDS)] = 5
    """Runs per activation. A confidence interval needs two, and is wide with fewer than five."""
    first_seed: int = 0
    """The first seed, so that each machine can run its own range."""
    baseline: str | None = None
    """The reference activation. None keeps the directory's: initially original, or the first."""
    learning_rates: Annotated[tuple[float, ...], _NUMBERS_SPEC, _require_grid(POSITIVE)] = ()
    """Each activation gets the one of these with the best validation metric."""
    weight_decays: Annotated[tuple[float, ...], _NUMBERS_SPEC, _require_grid(NON_NEGATIVE)] = ()
    """The same for the weight decay. Every combination with a learning rate is tried."""
    tuning_seeds: int | None = None
    """The number of seeds that select the hyperparameters. None is the value of seeds."""
    score: SplitName = "test"
    """With validation, the test split is never evaluated: use it to select among options."""
    validation_fraction: Annotated[float, _FRACTION] = 0.1
    """The fraction of the training split that is held out for validation."""
    note: Annotated[str, Constraint(lambda text: text.isprintable(), "one line of text")] = ""
    """A remark on the data, saved with each result and printed on each figure."""

    def __post_init__(self) -> None:
        validate_options(self)
        require_integer(0, MAX_SEED + 1 - self.seeds).validate("first_seed", self.first_seed)
        if self.tuning_seeds is not None:
            require_integer(1, self.seeds).validate("tuning_seeds", self.tuning_seeds)
