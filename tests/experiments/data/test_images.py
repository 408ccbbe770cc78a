import numpy as np
import pytest
from PIL import ExifTags, Image

from jaxacts.experiments.data import images, load
from jaxacts.experiments.errors import UserError
from tests.experiments.data import dataset_writers as writers
from tests.experiments.data.dataset_writers import encode_image

RGB = writers.create_arrays(shape=(6, 9, 3)).x_train[0]
GRAY = RGB[..., :1]


def create_reader(*encoded_images):
    return lambda: [(index, "image", encoded) for index, encoded in enumerate(encoded_images)]


def decode_image(encoded, shape=None):
    reader = create_reader(encoded)
    shape = shape or images.choose_common_shape(reader, None)
    return images.Decoder("dataset", reader).decode("image", encoded, shape)


@pytest.mark.parametrize("format", ["PNG", "BMP", "GIF", "PPM", "TIFF"])
@pytest.mark.parametrize("pixels", [RGB, GRAY], ids=["color", "gray"])
def test_lossless_formats(format, pixels):
    np.testing.assert_array_equal(decode_image(encode_image(pixels, format)), pixels, strict=True)


def test_palette_converts_to_rgb():
    image = Image.fromarray(np.array([[0, 1]], np.uint8))
    image.putpalette([200, 10, 20, 1, 2, 3])
    assert decode_image(encode_image(image)).tolist() == [[[200, 10, 20], [1, 2, 3]]]
    assert decode_image(encode_image(image, transparency=1)).tolist() == [
        [[200, 10, 20], [255, 255, 255]]
    ]


def test_transparency_is_composited_onto_white():
    rgba = np.array([[[10, 20, 30, 255], [10, 20, 30, 0], [0, 0, 0, 51]]], np.uint8)
    assert decode_image(encode_image(rgba)).tolist() == [[[10, 20, 30], [255] * 3, [204] * 3]]
    assert decode_image(encode_image(rgba[..., 2:])).tolist() == [[[30], [255], [204]]]


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_sixteen_bits_are_scaled_not_clipped(format):
    np.testing.assert_array_equal(
        decode_image(encode_image(GRAY.astype(np.uint16) * 257, format)), GRAY
    )


def test_cmyk_converts_to_rgb():
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    np.testing.assert_allclose(
        decode_image(encode_image(cyan, "JPEG"))[0, 0], [0, 255, 255], atol=2
    )


@pytest.mark.parametrize(("format", "tolerance"), [("PNG", 0), ("TIFF", 0), ("JPEG", 3)])
@pytest.mark.parametrize(
    ("orientation", "upright"),
    [
        (2, np.fliplr),
        (3, lambda x: np.rot90(x, 2)),
        (5, lambda x: x.swapaxes(0, 1)),
        (6, lambda x: np.rot90(x, -1)),
        (8, np.rot90),
    ],
)
def test_exif_orientation(format, tolerance, orientation, upright):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    options = {"quality": 100} if format == "JPEG" else {}
    result = decode_image(encode_image(GRAY, format, exif=exif, **options))
    np.testing.assert_allclose(result.astype(int), upright(GRAY), atol=tolerance)


def test_one_color_image_makes_the_dataset_rgb():
    shape = images.choose_common_shape(create_reader(*map(encode_image, (GRAY, GRAY, RGB))), None)
    np.testing.assert_array_equal(decode_image(encode_image(GRAY), shape), GRAY.repeat(3, -1))


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        ([(90, 90), (20, 30), (20, 30)], (20, 30)),
        ([(10, 50), (40, 20), (90, 30)], (20, 20)),
        ([(600, 800)], (192, 256)),
    ],
)
def test_common_size_is_majority_or_median(sizes, expected):
    reader = create_reader(*(encode_image(np.zeros(size, np.uint8)) for size in sizes))
    assert images.choose_common_shape(reader, None) == (*expected, 1)


def test_resize_crops_the_center_and_keeps_aspect_ratio():
    wide = np.zeros((40, 120), np.uint8)
    wide[:, 30:90] = 200
    assert (decode_image(encode_image(wide), (10, 10, 1)) == 200).all()


def test_large_images_downscale_equally_from_files_and_arrays(tmp_path):
    data = writers.create_arrays(class_count=2, shape=(150, 300, 3), train_size=2, test_size=1)
    from_files = load(writers.write_class_directories(tmp_path, data))
    assert from_files.train.images.shape == (2, 128, 256, 3)
    assert from_files.fingerprint() == load(writers.write_npz(tmp_path, data)).fingerprint()


@pytest.mark.parametrize(
    ("encoded", "message"),
    [
        (b"", "it is empty"),
        (b"<html>404</html>", "not an image"),
        (encode_image(RGB, "EPS"), "not an image"),
        (encode_image(writers.COLOR.x_train[0], "JPEG")[:-200], "truncated or corrupt"),
        (encode_image(GRAY.astype(np.float32), "TIFF"), "float pixels"),
        (b"P5 50000 50000 255 ", "too large"),
    ],
    ids=["empty", "html", "postscript", "truncated", "float", "huge"],
)
def test_undecodable_image_is_rejected(encoded, message):
    with pytest.raises(UserError, match=message):
        decode_image(encoded)


@pytest.mark.parametrize("format", ["GIF", "TIFF", "PNG", "WEBP", "AVIF"])
def test_multi_frame_file_is_rejected(format):
    frames = [Image.fromarray(255 - RGB), Image.fromarray(RGB // 2)]
    with pytest.raises(UserError, match="has 3 frames, expected 1"):
        decode_image(encode_image(RGB, format, save_all=True, append_images=frames))


@pytest.mark.parametrize(("format", "reference_format"), [("TIFF", "TIFF"), ("MPO", "JPEG")])
def test_embedded_thumbnail_is_ignored(format, reference_format):
    thumbnail = Image.fromarray(RGB[::3, ::3])
    thumbnail.encoderinfo = {"tiffinfo": {ExifTags.Base.NewSubfileType: 1}}
    actual = decode_image(encode_image(RGB, format, save_all=True, append_images=[thumbnail]))
    np.testing.assert_array_equal(actual, decode_image(encode_image(RGB, reference_format)))
