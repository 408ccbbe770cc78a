"""Decodes images of any mode and size into arrays of one shape."""

import collections
import contextlib
import dataclasses
import functools
import io
import itertools
import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, ImageSequence, UnidentifiedImageError

from jaxacts.experiments.data import bit_depth, limits, sixteen_bit, transparency
from jaxacts.experiments.data.bit_depth import HIGH_BYTE, Scale
from jaxacts.experiments.data.dataset import Dataset, Split
from jaxacts.experiments.data.files import Directory, File, translate_decode_errors
from jaxacts.experiments.data.revisions import Revision
from jaxacts.experiments.errors import UserError

# An allowlist, because Pillow runs an interpreter for some formats (EPS).
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "PPM", "TIFF", "WEBP", "AVIF")
_TRANSPOSING_ORIENTATIONS = (5, 6, 7, 8)
_THUMBNAIL_OR_MASK = 0b101  # Bits of TIFF's NewSubfileType.

type Shape = tuple[int, int, int]
type EncodedImage = tuple[int, str, bytes]  # Index in its split, name for errors, and contents.
type ImageReader = Callable[[], Iterable[EncodedImage]]


def has_image_header(file: File) -> bool:
    """Returns whether `file` is readable and has the header of a supported image format."""
    try:
        with file.open() as stream:
            Image.open(stream, formats=_FORMATS)
    except UserError:
        return False
    return True


def decode_dataset(
    directory: Directory,
    readers: Sequence[ImageReader],
    labels: Sequence[np.ndarray],
    class_names: tuple[str, ...],
    image_size: int | None,
    revisions: set[Revision],
) -> Dataset:
    """Returns the dataset whose training and test splits have `readers` and `labels`."""
    shape = choose_common_shape(readers[0], image_size)
    outputs = allocate_images(directory.path, list(map(len, labels)), shape)
    decoder = Decoder(directory.path, lambda: itertools.chain(*(read() for read in readers)))
    for reader, output in zip(readers, outputs, strict=True):
        for index, source, encoded in reader():
            output[index] = decoder.decode(source, encoded, shape)
    train, test = map(Split, outputs, labels)
    revisions = revisions | decoder.revisions
    return Dataset(directory.name, train, test, class_names, revisions=frozenset(revisions))


def choose_common_shape(reader: ImageReader, image_size: int | None) -> Shape:
    """Returns (height, width, channels), from the image headers.

    The size is that of the majority or, if there is none, a square of the median shorter side.
    There is one channel only if every image is gray.
    """
    sizes: collections.Counter[tuple[int, int]] = collections.Counter()
    has_color = False
    for _, source, encoded in reader():
        with _open_image(source, encoded) as image:
            sizes[_get_upright_size(image)] += 1
            has_color = has_color or not _is_gray(image)
    (height, width), count = sizes.most_common(1)[0]
    if 2 * count <= sizes.total():
        height = width = statistics.median_low(map(min, sizes.elements()))
    return (*_compute_output_size(height, width, image_size), 3 if has_color else 1)


def allocate_images(source: str, counts: Sequence[int], shape: Shape) -> list[np.ndarray]:
    """Returns an uninitialized array for each of `counts`, if the total is within the limits."""
    limits.check_size(source, sum(counts) * math.prod(shape), sum(counts))
    return [np.empty((count, *shape), np.uint8) for count in counts]


class Decoder:
    """Decodes the images that `reader` yields with one bit depth and one background.

    Each requires a pass over all images, so it is computed on first use.
    """

    def __init__(self, source: str, reader: ImageReader) -> None:
        self._source = source
        self._reader = reader
        self.revisions: set[Revision] = set()

    def decode(self, source: str, encoded: bytes, shape: Shape) -> np.ndarray:
        """Returns an upright, opaque uint8 image of `shape`."""
        height, width, channel_count = shape
        with translate_decode_errors(source):
            image = self._load_8_bit(source, encoded)
            if transparency.is_transparent(image):
                image = transparency.composite_onto(image, self._background)
            elif image.has_transparency_data:
                image = image.convert("RGBA")
            image = image.convert("L" if channel_count == 1 else "RGB")
            return np.asarray(_resize_image(image, height, width)).reshape(shape)

    def _load_8_bit(self, source: str, encoded: bytes) -> Image.Image:
        with _open_image(source, encoded) as image:
            if (frame_count := _count_frames(image)) > 1:
                raise UserError(
                    f"{source} has {frame_count} frames, expected 1. Save the frame to use as a "
                    "separate image, or stack the frames as channels in an .npz."
                )
            # Pillow clips 16-bit gray at 255, but scales full-range 16-bit color correctly.
            if sixteen_bit.is_16_bit(image) and (
                sixteen_bit.is_16_bit_gray(image) or set(self._scales) != {HIGH_BYTE}
            ):
                samples = sixteen_bit.read_samples(source, encoded)
                planes = map(Scale.apply, self._scales, np.unstack(samples, axis=-1))
                pixels = np.dstack(list(planes))
                return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
            if image.mode in ("I", "F"):
                raise UserError(
                    f"{source} has signed, 32-bit or float pixels, whose range is unknown. "
                    "Save it with 8 or 16 bits, or store the values in an .npz as floats."
                )
            ImageOps.exif_transpose(image, in_place=True)
            return image

    @functools.cached_property
    def _scales(self) -> list[Scale]:
        """The scales of 16-bit R, G, B and alpha. Alpha often uses more bits than color."""
        histogram, max_alpha = np.zeros(bit_depth.VALUE_COUNT, np.int64), 0
        for _, source, encoded in self._reader():
            with _open_image(source, encoded) as image:
                if sixteen_bit.is_16_bit(image):
                    samples = sixteen_bit.read_samples(source, encoded, require_low_bytes=False)
                    np.add.at(histogram, samples[..., :3], 1)
                    max_alpha = max(max_alpha, int(samples[..., 3:].max(initial=0)))
        color = bit_depth.choose_scale(histogram, self._source, self.revisions)
        alpha = Scale(bit_depth.compute_shift(max_alpha)) if max_alpha else HIGH_BYTE
        if {color, alpha} != {HIGH_BYTE}:
            self.revisions.add(Revision.BIT_DEPTH)
        return [color, color, color, alpha]

    @functools.cached_property
    def _background(self) -> int:
        background = transparency.choose_background(
            self._load_8_bit(source, encoded) for _, source, encoded in self._reader()
        )
        if background != transparency.WHITE:
            self.revisions.add(Revision.BACKGROUND)
        return background


def resize_dataset(dataset: Dataset, image_size: int | None) -> Dataset:
    """Resizes images that were stored as arrays in the same way as `Decoder.decode`."""
    images = dataset.train.images
    if images.dtype != np.uint8:
        if image_size is not None:
            raise UserError(
                f"image_size={image_size} requires images, but {dataset.name} has floats."
            )
        return dataset
    _, height, width, channel_count = images.shape
    size = _compute_output_size(height, width, image_size)
    if size == (height, width):
        return dataset
    train, test = allocate_images(
        dataset.name, (len(images), len(dataset.test)), (*size, channel_count)
    )
    for originals, results in ((images, train), (dataset.test.images, test)):
        for index, channel in np.ndindex(len(originals), channel_count):
            plane = Image.fromarray(originals[index, :, :, channel])
            results[index, :, :, channel] = _resize_image(plane, *size)
    return dataclasses.replace(
        dataset, train=Split(train, dataset.train.labels), test=Split(test, dataset.test.labels)
    )


@contextlib.contextmanager
def _open_image(source: str, encoded: bytes) -> Iterator[ImageFile.ImageFile]:
    with translate_decode_errors(source):
        try:
            image = Image.open(io.BytesIO(encoded), formats=_FORMATS)
        except UnidentifiedImageError as error:
            cause = f"corrupt, or none of {', '.join(_FORMATS)}" if encoded else "empty"
            raise UserError(f"{source} is not an image: it is {cause}.") from error
        except Image.DecompressionBombError as error:
            raise UserError(f"{source} is too large: {error}") from error
        yield image


def _count_frames(image: Image.Image) -> int:
    """Returns the number of frames or pages, excluding thumbnails and masks."""
    # In a camera's multi-picture JPEG, the other frames are previews, depth maps or gain maps.
    if image.format == "MPO" or not getattr(image, "is_animated", False):
        return 1
    frame_count = 1 + sum(
        not getattr(frame, "tag_v2", {}).get(ExifTags.Base.NewSubfileType, 0) & _THUMBNAIL_OR_MASK
        for frame in itertools.islice(ImageSequence.Iterator(image), 1, None)
    )
    image.seek(0)
    return frame_count


def _get_upright_size(image: Image.Image) -> tuple[int, int]:
    # The base class reads only the header. PNG's override would decode the pixels.
    orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
    if orientation in _TRANSPOSING_ORIENTATIONS and image.format != "TIFF":  # Pillow rotates TIFFs.
        return image.width, image.height
    return image.height, image.width


def _is_gray(image: Image.Image) -> bool:
    if image.mode == "P":
        palette = image.getpalette() or []
        return palette[0::3] == palette[1::3] == palette[2::3]
    return Image.getmodebase(image.mode) == "L"


def _compute_output_size(height: int, width: int, image_size: int | None) -> tuple[int, int]:
    if image_size is not None:
        return image_size, image_size
    scale = min(1, limits.MAX_SIDE / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def _resize_image(image: Image.Image, height: int, width: int) -> Image.Image:
    if image.size == (width, height):
        return image
    return ImageOps.fit(image, (width, height), Image.Resampling.BICUBIC)
