"""Assigns parquet files to splits by their names, or by those of their directories."""

import collections
import re
from collections.abc import Collection

from jaxacts.experiments.data import splits
from jaxacts.experiments.data.files import Directory, File, make_natural_sort_key
from jaxacts.experiments.errors import UserError

_INDEX_PATTERN = r"[-_.]?((part|shard|chunk)[-_.]?)?(?P<index>\d+)"
_SUFFIX_PATTERN = r"([-_]of[-_](?P<count>\d+))?(-[0-9a-f]+)?"
_SHARD_NAME = re.compile(
    rf"{splits.SPLIT_PATTERN}({_INDEX_PATTERN}{_SUFFIX_PATTERN})?\.parquet", re.IGNORECASE
)
_BARE_SHARD_NAME = re.compile(rf"{_INDEX_PATTERN}{_SUFFIX_PATTERN}\.parquet", re.IGNORECASE)
_SPLIT_DIRECTORY_NAME = re.compile(
    rf"(partial-|split=)?{splits.SPLIT_PATTERN}(-part\d+)?", re.IGNORECASE
)
# Hugging Face's name for a shard of any split, such as test_hard-00000-of-00001.parquet.
_NUMBERED_NAME = re.compile(r"(?P<prefix>.*)-(?P<index>\d+)-of-(?P<count>\d+)(-\w+)?\.parquet")
_INDEXED_PATH = re.compile(r".*/(?P<index>0\d+)\.parquet")
_VERSION_1_NAME = re.compile(rf"{splits.SPLIT_PATTERN}(-\d+(-of-\d+)?(-[0-9a-f]+)?)?\.parquet")


def group_by_split(directory: Directory) -> dict[str, dict[str, File]]:
    """Returns each split's files by their paths relative to `directory`."""
    groups: dict[str, dict[str, File]] = collections.defaultdict(dict)
    for name, file in directory.files.items():
        if match := _SHARD_NAME.fullmatch(name):
            groups[match["split"].lower()][name] = file
    for name, child in directory.directories.items():
        match = _SPLIT_DIRECTORY_NAME.fullmatch(name)
        # A directory with shards of several splits is a dataset itself, whatever its name.
        if match and len(group_by_split(child)) < 2:
            for path, file in child.walk(f"{name}/"):
                if path.lower().endswith(".parquet"):
                    groups[match["split"].lower()][path] = file
    return dict(groups)


def sort_shards(directory: Directory, shards: dict[str, File]) -> list[File]:
    """Returns one split's `shards` in order. Raises if one is missing or appears twice."""
    paths = sorted(shards, key=make_natural_sort_key)
    in_directories = ["/" in path for path in paths]
    pattern = _NUMBERED_NAME if any(in_directories) else _SHARD_NAME
    numbered = [match for match in map(pattern.fullmatch, paths) if match]
    numbered.sort(key=lambda match: int(match["index"] or 0))
    indices = {int(match["index"] or 0) for match in numbered}
    counts = {match["count"] for match in numbered}
    count = int(numbered[0]["count"] or 0) if numbered else 0
    if (
        len(set(in_directories)) > 1
        or len(indices) < len(numbered)
        or len(counts) > 1
        or 0 < count < len(paths)
    ):
        listing = ", ".join(paths)
        raise UserError(
            f"{directory.path} is ambiguous: it mixes shards of several exports ({listing})."
        )
    if len(numbered) < count:
        path = _replace_index(numbered[0], min(set(range(len(numbered) + 1)) - indices))
        raise UserError(f"{directory.path} is incomplete: {path} is missing.")
    _check_consecutive(directory, paths)
    return [shards[path] for path in [match.string for match in numbered] or paths]


def _check_consecutive(directory: Directory, paths: list[str]) -> None:
    """Raises if names such as train/0000.parquet, which state no count, skip an index."""
    indexed = [match for match in map(_INDEXED_PATH.fullmatch, paths) if match]
    indices = {int(match["index"]) for match in indexed}
    for match in indexed:
        if (index := int(match["index"])) > 1 and index - 1 not in indices:
            path = _replace_index(match, index - 1)
            raise UserError(f"{directory.path} is incomplete: {path} is missing.")


def _replace_index(match: re.Match[str], index: int) -> str:
    start, end = match.span("index")
    return match.string[:start] + str(index).zfill(end - start) + match.string[end:]


def find_possible_shards(directory: Directory, split_names: Collection[str]) -> list[File]:
    """Returns the files that could belong to `split_names`, such as train_extra.parquet."""
    return [
        file
        for name, file in directory.files.items()
        if _BARE_SHARD_NAME.fullmatch(name)
        or (
            name.lower().endswith(".parquet")
            and splits.find_split_name(name) in split_names
            and not _NUMBERED_NAME.fullmatch(name)
        )
    ]


def has_version_1_name(path: str) -> bool:
    """Returns whether jaxacts loaded the relative `path` before `Revision.SKIPPED_FILES`."""
    return _VERSION_1_NAME.fullmatch(path) is not None
