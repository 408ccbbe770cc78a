import struct
import zlib

import numpy as np
import pytest

from jaxacts.experiments.data import from_arrays, load
from jaxacts.experiments.errors import UserError
from tests.experiments.data import dataset_writers as writers


def encode_png(samples):
    """Pillow cannot write 16-bit color, so the encoders here follow the specifications."""
    height, width, channel_count = samples.shape
    color_type = {1: 0, 2: 4, 3: 2, 4: 6}[channel_count]
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, color_type, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)),
        b"IEND",
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def encode_tiff(samples, byte_order="<", compressed=False, extra_tags=None):
    height, width, channel_count = samples.shape
    strip = samples.astype(f"{byte_order}u2").tobytes()
    strip = zlib.compress(strip) if compressed else strip
    tags = {256: width, 257: height, 258: 16, 259: 8 if compressed else 1}
    tags |= {262: 2 if channel_count == 3 else 1, 273: 8, 277: channel_count, 279: len(strip)}
    tags |= extra_tags or {}
    entries = [struct.pack(f"{byte_order}HHIHxx", tag, 3, 1, value) for tag, value in tags.items()]
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(
        f"{byte_order}HI", 42, 8 + len(strip)
    )
    return header + strip + struct.pack(f"{byte_order}H", len(tags)) + b"".join(entries) + bytes(4)


def encode_ppm(samples, plain=False):
    height, width, channel_count = samples.shape
    magic_number = (2 if plain else 5) + (channel_count == 3)
    text = " ".join(map(str, samples.flat)).encode()
    body = text if plain else samples.astype(">u2").tobytes()
    return f"P{magic_number} {width} {height} 65535\n".encode() + body


ENCODERS = {
    "png": encode_png,
    "tiff": encode_tiff,
    "tiff-big-endian": lambda samples: encode_tiff(samples, ">"),
    "tiff-deflate": lambda samples: encode_tiff(samples, ">", compressed=True),
    "ppm": encode_ppm,
    "ppm-plain": lambda samples: encode_ppm(samples, plain=True),
}


def create_samples(channel_count, bit_count):
    """Returns 8-bit data, and the same with `bit_count - 8` low bits of noise."""
    expected = writers.create_arrays(
        class_count=2, shape=(6, 9, channel_count), train_size=4, test_size=2
    )
    # A dark image and a dark split must have the same scale as the rest.
    expected.x_train[0] //= 16
    expected.x_test[:] //= 8
    factor = 2 ** (bit_count - 8)
    rng = np.random.default_rng(0)
    x_train, x_test = (
        x.astype(np.uint16) * factor + rng.integers(0, factor, x.shape, np.uint16)
        for x in expected[::2]
    )
    return expected, expected._replace(x_train=x_train, x_test=x_test)


@pytest.mark.parametrize("encode", ENCODERS.values(), ids=ENCODERS)
@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("bit_count", [8, 10, 12])
def test_image_files_keep_their_top_used_bits(
    tmp_path, monkeypatch, encode, channel_count, bit_count
):
    expected, stored = create_samples(channel_count, bit_count)
    monkeypatch.setattr(writers, "encode_image", encode)
    writers.assert_arrays_equal(load(writers.write_class_directories(tmp_path, stored)), expected)


@pytest.mark.parametrize("bit_count", [8, 9, 12, 14, 16])
def test_bit_depth_is_the_same_in_every_format(tmp_path, monkeypatch, bit_count):
    expected, stored = create_samples(3, bit_count)
    monkeypatch.setattr(writers, "encode_image", encode_png)
    writers.assert_arrays_equal(from_arrays(*stored), expected)
    for write in (writers.write_npz, writers.write_parquet, writers.write_class_directories):
        dataset = load(write(tmp_path, stored))
        writers.assert_arrays_equal(dataset, expected)
        assert not (bit_count == 16 and dataset.revisions)


@pytest.mark.parametrize("channel_count", [1, 3])
@pytest.mark.parametrize("opaque_alpha", [1023, 65535])
def test_alpha_has_its_own_bit_depth(tmp_path, monkeypatch, channel_count, opaque_alpha):
    expected, stored = create_samples(channel_count, 10)
    monkeypatch.setattr(
        writers,
        "encode_image",
        lambda x: encode_png(np.insert(x, channel_count, opaque_alpha, axis=-1)),
    )
    actual = load(writers.write_class_directories(tmp_path, stored)).train.images
    np.testing.assert_array_equal(actual, np.broadcast_to(expected.x_train, actual.shape))


def test_premultiplied_tiff_loads_only_if_its_high_bytes_suffice(tmp_path, monkeypatch):
    def encode(samples):
        rgba = np.insert(samples, 3, 65535, axis=-1)
        return encode_tiff(rgba, extra_tags={262: 2, 338: 1})

    monkeypatch.setattr(writers, "encode_image", encode)
    expected, stored = create_samples(3, 16)
    writers.assert_arrays_equal(load(writers.write_class_directories(tmp_path, stored)), expected)
    with pytest.raises(UserError, match="premultiplied alpha"):
        load(writers.write_class_directories(tmp_path, create_samples(3, 10)[1]))


@pytest.mark.parametrize(
    "write", [writers.write_npz, writers.write_parquet, writers.write_class_directories]
)
@pytest.mark.parametrize(
    ("bit_count", "outlier"), [(8, 65535), (12, 65535), (14, 65535), (12, 65520), (10, 9000)]
)
def test_outlier_pixel_is_clipped(tmp_path, monkeypatch, write, bit_count, outlier):
    expected, stored = create_samples(3, bit_count)
    stored.x_train[1, 2, 3, 0], expected.x_train[1, 2, 3, 0] = outlier, 255
    # With over 1,000 values, one outlier is above the 99.9th percentile.
    stored, expected = (
        data._replace(x_test=data.x_test.repeat(2, 0), y_test=data.y_test.repeat(2))
        for data in (stored, expected)
    )
    monkeypatch.setattr(writers, "encode_image", encode_png)
    dataset = load(write(tmp_path, stored))
    writers.assert_arrays_equal(dataset, expected)
    assert "outlier_pixels" in dataset.revisions


@pytest.mark.parametrize("ink", [0, 4000])
def test_white_background_keeps_the_high_byte(ink):
    is_ink = np.random.default_rng(0).random((2, 8, 8, 1)) < 0.2
    x = np.where(is_ink, ink, 65535).astype(np.uint16)
    dataset = from_arrays(x, [0, 1], x, [0, 1])
    np.testing.assert_array_equal(dataset.train.images, np.where(is_ink, ink // 256, 255))
    assert not dataset.revisions


def test_many_saturated_pixels_in_12_bit_data_are_ambiguous():
    _, stored = create_samples(1, 12)
    stored.x_train[:, 0] = 65535
    with pytest.raises(UserError, match="ambiguous bit depth: 11% of its nonzero pixels"):
        from_arrays(*stored)


@pytest.mark.parametrize("write", [writers.write_npz, writers.write_class_directories])
def test_constant_offset_is_subtracted(tmp_path, monkeypatch, write):
    expected, stored = create_samples(3, 12)
    stored.x_train[0, 0, 0] = expected.x_train[0, 0, 0] = 0
    stored = stored._replace(x_train=stored.x_train + 31744, x_test=stored.x_test + 31744)
    monkeypatch.setattr(writers, "encode_image", encode_png)
    dataset = load(write(tmp_path, stored))
    writers.assert_arrays_equal(dataset, expected)
    assert dataset.revisions == {"bit_depth"}


def test_widened_8_bit_data_keeps_its_brightness():
    expected = np.random.default_rng(0).integers(200, 210, (2, 8, 8, 1), np.uint8)
    x = expected.astype(np.uint16) * 257
    np.testing.assert_array_equal(from_arrays(x, [0, 1], x, [0, 1]).train.images, expected)
