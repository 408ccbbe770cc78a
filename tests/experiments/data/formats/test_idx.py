import gzip
import struct

import pytest

from jaxacts.experiments.data import load
from jaxacts.experiments.errors import UserError
from tests.experiments.data import dataset_writers as writers
from tests.experiments.data.dataset_writers import GRAY


@pytest.mark.parametrize("separator", ["-idx", ".idx"])
def test_gunzipped_files(tmp_path, separator):
    for path in writers.write_idx(tmp_path, GRAY).iterdir():
        contents = gzip.decompress(path.read_bytes())
        writers.write_file(tmp_path / "plain" / path.stem.replace("-idx", separator), contents)
    dataset = load(tmp_path / "plain")
    writers.assert_arrays_equal(dataset, GRAY)
    assert dataset.class_names == tuple("0123456789")


def test_error_names_missing_file(tmp_path):
    (writers.write_idx(tmp_path, GRAY) / "t10k-labels-idx1-ubyte.gz").unlink()
    with pytest.raises(UserError, match=r"t10k-labels-idx1-ubyte\.gz is missing"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"<html>", "ubyte.gz .* has no IDX header"),
        (writers.encode_idx(GRAY.x_test)[:-1], "ubyte.gz .* has 377 of the 378 bytes"),
        (writers.encode_idx(GRAY.x_test) + b"\0", "ubyte.gz .* has more than"),
        (writers.encode_idx(GRAY.x_test[1:]), "ubyte.gz has 6 examples, but .* has 7 labels"),
        (struct.pack(">4I", 0x803, 10**6, 1000, 1000), "over the limit"),
    ],
    ids=["html", "short", "long", "count", "huge"],
)
def test_invalid_contents_are_rejected(tmp_path, contents, message):
    writers.write_file(
        writers.write_idx(tmp_path, GRAY) / "t10k-images-idx3-ubyte.gz", gzip.compress(contents)
    )
    with pytest.raises(UserError, match=message):
        load(tmp_path)


def test_extracted_copy_must_equal_the_gzipped_file(tmp_path):
    copy = writers.write_idx(tmp_path, GRAY) / "t10k-images-idx3-ubyte"
    writers.write_file(copy, writers.encode_idx(GRAY.x_test[..., 0]))
    writers.assert_arrays_equal(load(tmp_path), GRAY)
    writers.write_file(copy, writers.encode_idx(GRAY.x_test[::-1, ..., 0]))
    with pytest.raises(UserError, match=r"ambiguous.* differ"):
        load(tmp_path)
