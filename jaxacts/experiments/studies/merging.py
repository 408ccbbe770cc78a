"""Merges the parts of a study that ran in separate directories."""

import copy
import dataclasses
import itertools
import os
from collections.abc import Sequence

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.studies.study import Study
from jaxacts.experiments.studies.study_directory import MERGEABLE_OPTIONS, StudyDirectory


def merge_studies(parts: Sequence[str | os.PathLike[str]], out: str | os.PathLike[str]) -> int:
    """Copies the results in the directories ``parts`` to ``out``, which may be one of them.

    Returns:
        The number of runs that occur twice with different results. The first of each is kept.

    Raises:
        UserError: The parts differ in their model, settings or data. Nothing is written.
    """
    if not parts:
        raise UserError("merge needs at least one directory, got none.")
    studies, directory = [StudyDirectory(part).read() for part in parts], StudyDirectory(out)
    # In pairs, because an earlier format has its sites only in its runs.
    for (first, study), (second, other) in itertools.combinations(
        zip(parts, studies, strict=True), 2
    ):
        if differences := study.describe_site_differences(other):
            raise UserError(f"{second} does not match {first}: {differences[0]}.")

    def merge_plans() -> Study:
        if directory.validate_contents():
            merged, first_path = directory.read(), out
        else:
            merged, first_path = copy.deepcopy(dataclasses.replace(studies[0], runs={})), parts[0]
        for path, study in zip(parts, studies, strict=True):
            if differences := merged.describe_differences(study, MERGEABLE_OPTIONS):
                raise UserError(f"{path} does not match {first_path}: {'; '.join(differences)}.")
            merged.add_fingerprints(study)
            merged.sites = merged.sites or study.sites
            for plan in study.arms:
                merged.add_plan(plan, allow_larger_grid=False)
            merged.commands = list(dict.fromkeys(merged.commands + study.commands))
            note = merged.setup.note or study.setup.note
            merged.setup = dataclasses.replace(merged.setup, note=note)
        return merged

    duplicate_count = 0
    with directory.lock_and_load(merge_plans) as merged:
        directory.write_plan(merged)
        for study in studies:
            config = dataclasses.replace(study.setup, model_id=merged.setup.model_id)
            for key, run in study.runs.items():
                if key in merged.runs:
                    duplicate_count += merged.runs[key] != run
                else:
                    directory.write_run(config, run)
                    merged.runs[key] = run
    return duplicate_count
