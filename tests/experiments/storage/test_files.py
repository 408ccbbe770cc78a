import errno
import os

import pytest

from jaxacts.experiments.errors import UserError
from jaxacts.experiments.storage import files


def test_disk_full_error_names_file_and_preserves_its_content(tmp_path, monkeypatch):
    file = files.resolve_path(tmp_path / "run.json")
    files.write_text_atomic(file, "old")

    def raise_disk_full(path, data):
        (tmp_path / path.name).write_bytes(data[:1])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(type(file), "write_bytes", raise_disk_full)
    with pytest.raises(
        UserError, match=r"run\.json could not be written: No space.*free some space"
    ):
        files.write_text_atomic(file, "new")
    assert file.read_text() == "old"
