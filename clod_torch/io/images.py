"""Reads image files."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from torch import Tensor

from clod_torch.errors import ClodError
from clod_torch.io.files import PathLike, list_directory, wrap_file_errors
from clod_torch.structures import ImageSize

IMAGE_SUFFIXES = frozenset(
    {".avif", ".bmp", ".jfif", ".jpeg", ".jpg", ".mpo", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
CONTENT_ID_LENGTH = 16
MAX_PIXELS = 80_000_000
MAX_IMAGE_BYTES = 512 << 20
#: For each EXIF orientation that swaps width and height, the transform from upright to stored.
_INVERSE_TRANSPOSES = {
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_90,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_270,
}


def _check_file_size(path: PathLike) -> None:
    if Path(path).stat().st_size > MAX_IMAGE_BYTES:
        raise ValueError(f"it is larger than the limit of {MAX_IMAGE_BYTES >> 20} MB")


@contextmanager
def _open_image(path: PathLike) -> Iterator[Image.Image]:
    errors = (SyntaxError, Image.DecompressionBombError, Image.DecompressionBombWarning)
    with wrap_file_errors(path, "cannot read the image", *errors):
        _check_file_size(path)
        with Image.open(path) as stored:
            if stored.width * stored.height > MAX_PIXELS:
                raise ValueError(f"it has more than the limit of {MAX_PIXELS:,} pixels")
            yield stored


def _get_orientation(image: Image.Image) -> int:
    return image.getexif().get(ExifTags.Base.Orientation, 1)


def reduce_to_8_bits(values: NDArray[Any]) -> NDArray[np.uint8]:
    """Scale 16-bit pixels to 0..255. Pillow's own conversion would clip them."""
    return (values / 257).round().clip(0, 255).astype(np.uint8)


def decode_image(stored: Image.Image, annotated_size: ImageSize | None = None) -> Tensor:
    """Return `read_image`'s result for a PIL image. Call this inside `wrap_file_errors`."""
    orientation = _get_orientation(stored)  # decoding a TIFF applies and removes the tag
    image: Image.Image = ImageOps.exif_transpose(stored)
    is_annotated_transposed = annotated_size == image.size and image.width != image.height
    if is_annotated_transposed and orientation in _INVERSE_TRANSPOSES:
        image = image.transpose(_INVERSE_TRANSPOSES[orientation])
    if image.mode == "F":
        raise ValueError("floating-point pixels have no agreed range")
    if image.mode.startswith("I"):
        image = Image.fromarray(reduce_to_8_bits(np.asarray(image)))
    if image.mode == "La":  # Pillow converts this mode to no other
        image = image.convert("LA")
    image.info.pop("transparency", None)
    return torch.from_numpy(np.asarray(image.convert("RGB")).transpose(2, 0, 1).copy())


def read_image(path: PathLike, annotated_size: ImageSize | None = None) -> Tensor:
    """Decode an image file and apply its EXIF orientation.

    Args:
        path: The file. Transparency is ignored, and 16-bit grayscale is scaled to 8 bits.
        annotated_size: The size in the image's annotation. If only the unrotated image has this
            size, the orientation is not applied.

    Returns:
        Uint8 RGB tensor [3, H, W].
    """
    with _open_image(path) as stored:
        return decode_image(stored, annotated_size)


def read_image_size(path: PathLike) -> ImageSize:
    """Return the size of the upright image, from its header."""
    with _open_image(path) as stored:
        # Pillow reports the upright size of a TIFF, and the stored size of other formats.
        if stored.format != "TIFF" and _get_orientation(stored) in _INVERSE_TRANSPOSES:
            return ImageSize(height=stored.width, width=stored.height)
        return ImageSize(stored.height, stored.width)


def check_size(path: Path, size: ImageSize, annotated_size: ImageSize | None) -> None:
    """Raise `ClodError` if the image at `path` was annotated at another size."""
    if annotated_size and annotated_size != size:
        actual, expected = (f"{sides.width} x {sides.height}" for sides in (size, annotated_size))
        raise ClodError(f"{path}: it is {actual}, but annotated as {expected}")


def check_header(path: Path, annotated_size: ImageSize | None = None) -> None:
    """Raise `ClodError` for what can be known without decoding: a bad header, limits or size."""
    with _open_image(path) as stored:
        sides = sorted(stored.size)  # EXIF data may swap them
    if annotated_size and sides != sorted(annotated_size):
        check_size(path, read_image_size(path), annotated_size)


def hash_image_file(path: Path) -> str:
    """Return the file's SHA-256."""
    with wrap_file_errors(path, "cannot read the image"), path.open("rb") as file:
        _check_file_size(path)
        return hashlib.file_digest(file, "sha256").hexdigest()


def get_content_id(path: Path) -> str:
    """Return the 16 hexadecimal digits by which a model records an image file."""
    return hash_image_file(path)[:CONTENT_ID_LENGTH]


def list_images(directory: Path) -> list[Path]:
    """Return the image files directly inside a directory, sorted by name."""
    return [path for path in list_directory(directory) if path.suffix.lower() in IMAGE_SUFFIXES]
