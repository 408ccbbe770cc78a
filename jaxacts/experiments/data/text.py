"""Text files as datasets for predicting the next byte."""

import codecs
import os
import sysconfig
from pathlib import Path

import numpy as np

from jaxacts.experiments.data.dataset import Dataset, Split
from jaxacts.experiments.errors import UserError
from jaxacts.experiments.tasks import TASKS

PYTHON_CORPUS = "python"
MAX_TEXT_BYTES = 2 * 2**30
_TEST_FRACTION = 0.1
_MAX_TEST_BYTES = 2**20
# UTF-32's marks come first, because one begins with UTF-16's.
_ENCODINGS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def load_text(name_or_path: str | os.PathLike[str], *, context_length: int = 128) -> Dataset:
    """Loads a text as windows of bytes, each with the following bytes as its targets.

    The last tenth, up to 1 MiB, is the test split. A byte order mark is removed, text that has one
    becomes UTF-8, and CRLF or CR becomes LF.

    Args:
        name_or_path: A file, or "python" for the top-level modules of Python's standard library.
        context_length: The number of bytes in a window. Windows do not overlap.

    Raises:
        UserError: The file is missing, binary, too short, or over 2 GiB.

    Example:
        >>> dataset = load_text("python", context_length=8)
        >>> bool((dataset.train.images[0, 1:] == dataset.train.labels[0, :-1]).all())
        True
    """
    if isinstance(name_or_path, str) and name_or_path == PYTHON_CORPUS:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        # Those describe the build, so they differ between installations of one version.
        local = ("_sysconfig", "sitecustomize")
        files, name = [file for file in files if not file.name.startswith(local)], PYTHON_CORPUS
    else:
        files = [Path(name_or_path).expanduser()]
        name = files[0].name
    tokens = np.frombuffer(b"".join(map(_read_normalized, files)), np.uint8)
    count = (len(tokens) - 1) // context_length
    if count < 3:
        raise UserError(
            f"{name_or_path} has {len(tokens):,} bytes, but a context length of {context_length} "
            f"needs at least {3 * context_length + 1:,}."
        )
    size = count * context_length
    windows = Split(tokens[:size].reshape(count, -1), tokens[1 : size + 1].reshape(count, -1))
    test_count = max(1, min(round(_TEST_FRACTION * count), _MAX_TEST_BYTES // context_length))
    train, test = windows.take(slice(-test_count)), windows.take(slice(-test_count, None))
    return Dataset(name, train, test, tuple(map(str, range(256))), task=TASKS["sequence"])


def _read_normalized(file: Path) -> bytes:
    if not file.is_file():
        raise UserError(f"{str(file)!r} is neither a text file nor {PYTHON_CORPUS!r}.")
    if (size := file.stat().st_size) > MAX_TEXT_BYTES:
        raise UserError(f"{file} has {size:,} bytes, over the limit of {MAX_TEXT_BYTES:,}.")
    content = file.read_bytes()
    if encoding := next((e for mark, e in _ENCODINGS.items() if content.startswith(mark)), None):
        try:
            content = content.decode(encoding).encode()
        except UnicodeError as error:
            raise UserError(f"{file} is not valid {encoding}: {error}.") from error
    if b"\0" in content[:8192]:
        raise UserError(
            f"{file} contains NUL bytes, so it is binary, compressed, or UTF-16 without a byte "
            "order mark. Save it as UTF-8."
        )
    return content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
