"""Recognizes split names, and selects the training and test splits of a dataset."""

import logging
import re
from collections.abc import Callable, Collection, Sequence

from jaxacts.experiments.errors import UserError

TRAIN_NAMES = ("train", "training")
_TEST_NAMES = ("test", "testing")
_VALIDATION_NAMES = ("val", "valid", "validation")
SPLIT_NAMES = TRAIN_NAMES + _TEST_NAMES + _VALIDATION_NAMES
SPLIT_PATTERN = f"(?P<split>{'|'.join(SPLIT_NAMES)})"

_logger = logging.getLogger(__name__)


def find_split_name(name: str) -> str | None:
    """Returns the first word of `name` that is a split name: "train" for "seg_Train2"."""
    return next((word for word in re.findall("[a-z]+", name.lower()) if word in SPLIT_NAMES), None)


def select_train_split(source: str, names: Collection[str]) -> str:
    """Returns the one of `names` that is the training split."""
    if name := _select_split(source, names, TRAIN_NAMES):
        return name
    raise UserError(f"{source} has no train split, only {', '.join(sorted(names))}.")


def select_test_split(
    source: str, names: Collection[str], has_labels: Callable[[str], bool], hint: str = ""
) -> str:
    """Returns the test split, or the validation split if it is missing, empty or unlabeled."""
    test_name = _select_split(source, names, _TEST_NAMES)
    has_validation = any(find_split_name(name) in _VALIDATION_NAMES for name in names)
    if test_name and (not has_validation or has_labels(test_name)):
        return test_name
    validation_name = _select_split(source, names, _VALIDATION_NAMES)
    if validation_name is None:
        raise UserError(
            f"{source} has no test split and no validation split, "
            f"only {', '.join(sorted(names))}.{hint}"
        )
    if test_name:
        _logger.warning(
            "%s: testing on %r, because %r has no labels.", source, validation_name, test_name
        )
    return validation_name


def _select_split(source: str, names: Collection[str], aliases: Sequence[str]) -> str | None:
    candidates = sorted(name for name in names if find_split_name(name) in aliases)
    if len(candidates) > 1:
        raise UserError(
            f"{source} is ambiguous: {' and '.join(candidates)} are each a {aliases[0]} split. "
            "Merge them, or keep only one."
        )
    return candidates[0] if candidates else None
