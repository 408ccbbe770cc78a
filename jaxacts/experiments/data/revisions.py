"""Loader fixes that change a dataset's arrays, and so the fingerprint that saved runs store."""

import enum
from collections.abc import Iterable


class Revision(enum.StrEnum):
    """A loader fix. Runs and studies store the values of those that applied to their dataset."""

    BACKGROUND = "background"
    BIT_DEPTH = "bit_depth"
    CHANNEL_AXIS = "channel_axis"
    NESTED_CLASSES = "nested_classes"
    OUTLIER_PIXELS = "outlier_pixels"
    SKIPPED_FILES = "skipped_files"


_EARLIER_BEHAVIOR: dict[str, str] = {
    Revision.BACKGROUND: "composited white shapes onto a white background",
    Revision.BIT_DEPTH: "kept only the high byte of 16-bit pixels that use fewer bits",
    Revision.CHANNEL_AXIS: "read another axis as the channel axis",
    Revision.NESTED_CLASSES: "read nested class directories as one class",
    Revision.OUTLIER_PIXELS: "let saturated or outlier pixels set the bit depth",
    Revision.SKIPPED_FILES: "skipped some shards or images because of their file names",
}


def explain_revisions(saved: Iterable[str], current: Iterable[str]) -> str:
    """Returns a suffix for a fingerprint mismatch error, or "" if the revisions are equal."""
    changed = set(saved) ^ set(current)
    behaviors = [text for revision, text in _EARLIER_BEHAVIOR.items() if revision in changed]
    if not behaviors:
        return ""
    return (
        f"; earlier versions of jaxacts loaded such data incorrectly (they "
        f"{' and '.join(behaviors)}), so a model that they trained on it must be trained again"
    )
