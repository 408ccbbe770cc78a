"""JSON files with a format name and version. Reading migrates them to the current version."""

import contextlib
import json
from collections.abc import Iterator

from etils import epath

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.storage.files import write_text_atomic
from jaxacts.experiments.storage.migrations import MIGRATIONS, Fields


@contextlib.contextmanager
def open_versioned_json(file: epath.Path, format_name: str) -> Iterator[Fields]:
    """Yields the migrated fields. An error in interpreting them is raised as a ``UserError``."""
    migrations = MIGRATIONS[format_name]
    try:
        fields = json.loads(file.read_bytes())
        if fields.pop("format") != format_name:
            raise ValueError(f"its format is not {format_name!r}")
        if (version := fields.pop("format_version")) not in range(1, len(migrations) + 2):
            raise UserError(
                f"{file} has format version {version}, and this jaxacts reads versions up to "
                f"{len(migrations) + 1}. Upgrade jaxacts."
            )
        for migrate in migrations[version - 1 :]:
            migrate(fields)
        yield fields
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(
            f"{file} is corrupted, or was not written by jaxacts: {error!r}."
        ) from error


def write_versioned_json(file: epath.Path, format_name: str, fields: Fields) -> None:
    """Writes one line per field, which is compact and still legible in a diff."""
    header = {"format": format_name, "format_version": len(MIGRATIONS[format_name]) + 1}
    lines = (
        f'"{name}":{json.dumps(value, separators=(",", ":"), allow_nan=False)}'
        for name, value in (header | fields).items()
    )
    write_text_atomic(file, "{\n" + ",\n".join(lines) + "\n}\n")
