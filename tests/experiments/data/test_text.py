import codecs

import numpy as np
import pytest

from jaxacts.experiments.data import load_text, text
from jaxacts.experiments.errors import UserError

TEXT = "naïve café\n\tdeux\n" * 20


def test_targets_are_the_next_bytes_and_the_test_split_is_the_end(tmp_path):
    (file := tmp_path / "text.txt").write_bytes(TEXT.encode())
    dataset = load_text(file, context_length=7)
    assert (len(dataset.train), len(dataset.test)) == (49, 5)
    for name, offset in ("images", 0), ("labels", 1):
        tokens = np.concatenate([getattr(dataset.train, name), getattr(dataset.test, name)])
        assert tokens.tobytes() == TEXT.encode()[offset:][: 54 * 7]


@pytest.mark.parametrize(
    "content",
    [
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r").encode("utf-32"),
    ],
    ids=["utf-8-sig", "utf-16", "utf-16-be", "utf-32"],
)
def test_byte_order_mark_and_crlf_do_not_change_the_dataset(tmp_path, content):
    (tmp_path / "clean").write_bytes(TEXT.encode())
    (tmp_path / "saved").write_bytes(content)
    clean, saved = (load_text(tmp_path / name, context_length=8) for name in ("clean", "saved"))
    assert saved.fingerprint() == clean.fingerprint()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "has 0 bytes, but a context length of 128 needs at least 385"),
        (TEXT.encode("utf-16-le"), "contains NUL bytes"),
        (codecs.BOM_UTF16_LE + b"a", "not valid utf-16"),
        (b"a" * 1001, "over the limit of 1,000"),
        (None, "neither a text file nor 'python'"),
    ],
    ids=["empty", "no mark", "truncated", "large", "missing"],
)
def test_invalid_text_is_rejected(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(text, "MAX_TEXT_BYTES", 1000)
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(UserError, match=message):
        load_text(tmp_path / "text")
