import gzip
import io
import tarfile
import zipfile

import pytest

from jaxacts.experiments.data import load
from jaxacts.experiments.errors import UserError
from tests.experiments.data import dataset_writers as writers
from tests.experiments.data.dataset_writers import COLOR, GRAY


@pytest.mark.parametrize("archive_format", ["bztar", "xztar"])
def test_bzip2_and_xz_archives_load(tmp_path, archive_format):
    writers.assert_arrays_equal(
        load(
            writers.archive_directory(
                writers.write_class_directories(tmp_path, GRAY), archive_format
            )
        ),
        GRAY,
    )


@pytest.mark.parametrize("archive_format", ["zip", "tar"])
def test_member_path_outside_archive_is_rejected(tmp_path, archive_format):
    archive = writers.archive_directory(writers.write_idx(tmp_path / "inner", GRAY), archive_format)
    if archive_format == "zip":
        with zipfile.ZipFile(archive, "a") as opened:
            opened.writestr("../escaped", "")
    else:
        with tarfile.open(archive, "a") as opened:
            opened.addfile(tarfile.TarInfo("../escaped"))
    with pytest.raises(UserError, match="escaped points outside"):
        load(archive)
    assert not list(tmp_path.rglob("escaped"))


def test_symlink_outside_archive_is_rejected(tmp_path):
    outside = writers.write_file(tmp_path / "outside.png", writers.encode_image(GRAY.x_train[0]))
    directory = writers.write_class_directories(tmp_path, GRAY)
    (directory / "train" / "class 00" / "link.png").symlink_to(outside)
    with pytest.raises(UserError, match=r"link\.png is not a file within the archive"):
        load(writers.archive_directory(directory, "tar"))


@pytest.mark.parametrize("header_offset", [0, 100])
def test_tar_truncated_between_members_is_rejected(tmp_path, header_offset):
    archive = writers.archive_directory(writers.write_class_directories(tmp_path, GRAY), "tar")
    with tarfile.open(archive) as opened:
        truncated = opened.getmembers()[-1].offset + header_offset
    archive.write_bytes(archive.read_bytes()[:truncated])
    with pytest.raises(UserError, match=r"photos\.tar is truncated or corrupt"):
        load(archive)


def test_corrupt_tar_header_is_rejected(tmp_path):
    archive = writers.archive_directory(writers.write_class_directories(tmp_path, GRAY), "tar")
    with tarfile.open(archive) as opened:
        offset = opened.getmembers()[-1].offset
    contents = bytearray(archive.read_bytes())
    contents[offset] ^= 1
    archive.write_bytes(contents)
    with pytest.raises(UserError, match="truncated or corrupt"):
        load(archive)


@pytest.mark.parametrize("write", [writers.write_cifar10_binary, writers.write_cifar10_python])
@pytest.mark.parametrize("archive_format", ["zip", "gztar"])
def test_bit_flip_in_compressed_archive_is_detected(tmp_path, write, archive_format):
    archive = writers.archive_directory(write(tmp_path, COLOR), archive_format)
    contents = bytearray(archive.read_bytes())
    contents[len(contents) // 2] ^= 1
    archive.write_bytes(contents)
    with pytest.raises(UserError, match="truncated or corrupt"):
        load(archive)


def test_tar_header_over_byte_limit_is_rejected(tmp_path):
    info = tarfile.TarInfo("train.bin")
    info.size = 2**40
    with pytest.raises(UserError, match=r"1,024\.0 GiB, over the limit of 16 GiB"):
        load(writers.write_file(tmp_path / "huge.tar.gz", gzip.compress(info.tobuf())))


def test_compressed_tar_is_not_decompressed_once_per_image(tmp_path, monkeypatch):
    data = writers.create_arrays(train_size=200)
    archive = writers.archive_directory(writers.write_class_directories(tmp_path, data), "gztar")
    rewinds = []
    rewind = gzip._GzipReader._rewind
    monkeypatch.setattr(gzip._GzipReader, "_rewind", lambda self: rewinds.append(rewind(self)))
    writers.assert_arrays_equal(load(archive), data)
    assert 1 <= len(rewinds) <= 4


def test_macos_zip_loads(tmp_path):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for split in ("train", "test"):
            archive.writestr(f"set/{split}/cafe##/1.png", writers.encode_image(GRAY.x_train[0]))
            archive.writestr(f"__MACOSX/set/{split}/cafe##/._1.png", "resource fork")
            archive.writestr(f"set/{split}/tea/1.png", writers.encode_image(GRAY.x_train[1]))
    # Decomposed UTF-8, without the flag that zipfile would set.
    contents = buffer.getvalue().replace(b"cafe##", "cafe\u0301".encode())
    assert load(writers.write_file(tmp_path / "set.zip", contents)).class_names == (
        "caf\u00e9",
        "tea",
    )
