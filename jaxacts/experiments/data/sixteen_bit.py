"""Reads all 16 bits of a PNG, TIFF or PPM image. Pillow keeps only 8 of a multichannel image."""

import io
import sys
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps
from PIL.TiffImagePlugin import TiffImageFile

from jaxacts.experiments.errors import UserError

_SWAPPED_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_PLANAR = 2


def is_16_bit_gray(image: Image.Image) -> bool:
    return image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM")


def is_16_bit(image: ImageFile.ImageFile) -> bool:
    """Returns whether `image`, which must not be loaded yet, has unsigned 16-bit samples."""
    if image.mode not in ("RGB", "RGBA"):
        return is_16_bit_gray(image)
    if isinstance(image, TiffImageFile):
        return 16 in image.tag_v2.get(ExifTags.Base.BitsPerSample, ())
    if image.format == "PPM":
        return image.tile[0].codec_name != "raw" and _get_decoder_args(image)[-1] > 255
    return image.format == "PNG" and ";16" in _get_decoder_args(image)[0]


def read_samples(source: str, encoded: bytes, *, require_low_bytes: bool = True) -> np.ndarray:
    """Returns the upright uint16 (H, W, C) samples of an image for which `is_16_bit` is true.

    Without `require_low_bytes`, low bytes that Pillow cannot decode are 0 instead of an error.
    """
    image = Image.open(io.BytesIO(encoded))
    if is_16_bit_gray(image):
        return _load_upright(image)[..., None]
    raw_mode, *other_args = _get_decoder_args(image)
    if image.format == "PPM":
        # The same samples decode at full depth as a gray image of three times the width.
        magic_number = "P2" if image.tile[0].codec_name == "ppm_plain" else "P5"
        header = f"{magic_number} {3 * image.width} {image.height} {other_args[-1]}\n"
        gray = read_samples(source, header.encode() + encoded[image.tile[0].offset :])
        return gray.reshape(image.height, image.width, 3)
    if raw_mode == "LA;16B":
        return _load_with_raw_mode(encoded, "RGBA").astype(np.uint8).view(">u2")[..., [0, 0, 0, 1]]
    tags = getattr(image, "tag_v2", {})
    planar = tags.get(ExifTags.Base.PlanarConfiguration) == _PLANAR
    if planar or raw_mode.startswith("RGBa"):
        # Pillow reads uncompressed planes as 8-bit samples, so even their high bytes are wrong.
        if not require_low_bytes and not (planar and image.tile[0].codec_name == "raw"):
            return _load_upright(image) << 8
        raise UserError(
            f"{source} is a 16-bit TIFF with separate planes or premultiplied alpha, which cannot "
            "be read at full depth. Save it as a PNG, or as a TIFF with interleaved samples."
        )
    # With the opposite byte order, the decoder keeps the low byte instead of the high one.
    low_bytes = _load_with_raw_mode(encoded, raw_mode[:-1] + _SWAPPED_BYTE_ORDER[raw_mode[-1]])
    return _load_with_raw_mode(encoded, raw_mode) << 8 | low_bytes


def _get_decoder_args(image: ImageFile.ImageFile) -> tuple[Any, ...]:
    args = image.tile[0].args
    return args if isinstance(args, tuple) else (args,)


def _load_with_raw_mode(encoded: bytes, raw_mode: str) -> np.ndarray:
    image = Image.open(io.BytesIO(encoded))
    args = (raw_mode, *_get_decoder_args(image)[1:]) if image.format == "TIFF" else raw_mode
    image.tile = [tile._replace(args=args) for tile in image.tile]
    return _load_upright(image)


def _load_upright(image: Image.Image) -> np.ndarray:
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image).astype(np.uint16)
