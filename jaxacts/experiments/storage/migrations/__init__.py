"""The migrations of every stored format.

A format's current version is one more than its number of migrations. To change a format, append
a function that updates the previous version's fields in place, and add a fixture to the tests.
"""

from collections.abc import Callable
from typing import Any

type Fields = dict[str, Any]


def _add_provenance(fields: Fields) -> None:
    fields.setdefault("defaults_version", 0)
    fields.setdefault("auto_options", {})
    fields.setdefault("data_revisions", [])


def _migrate_setup_v1(fields: Fields) -> None:
    setup = fields["setup"]
    _add_provenance(setup)
    setup["model_id"] = setup["settings"].pop("model_digest", None)


def _migrate_study_v1(fields: Fields) -> None:
    _migrate_setup_v1(fields)
    # They need the user's model, so `compare` adds them after checking `model_digest`.
    fields["fingerprints"] = {}


def _migrate_setup_v2(fields: Fields) -> None:
    metric = {"name": "accuracy", "key": "accuracy", "higher_is_better": True, "unit": "%"}
    fields["setup"]["metric"] = metric


def _migrate_result_v2(fields: Fields) -> None:
    _migrate_setup_v2(fields)
    fields["metric"] = fields.pop("accuracy")


def _migrate_study_v3(fields: Fields) -> None:
    # They need the user's model, so `compare` adds them after checking them against the runs.
    fields["sites"] = []


MIGRATIONS: dict[str, list[Callable[[Fields], None]]] = {
    "jaxacts run": [_add_provenance],
    "jaxacts study": [_migrate_study_v1, _migrate_setup_v2, _migrate_study_v3],
    "jaxacts result": [_migrate_setup_v1, _migrate_result_v2],
    "jaxacts paper": [],
}
