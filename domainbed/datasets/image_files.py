"""Checking and decoding image files, plainly as the benchmarks do or as a viewer shows them."""

import hashlib
import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import ExifTags, Image, ImageFile
from torch import Tensor

from domainbed.errors import DomainBedError
from domainbed.formats.pixels import MEAN, STD
from domainbed.system.devices import to_device
from domainbed.system.image_folders import File

_BILINEAR = Image.Resampling.BILINEAR
_SCALE = 1 / (255 * torch.tensor(STD).view(3, 1, 1))
_SHIFT = -(torch.tensor(MEAN) / torch.tensor(STD)).view(3, 1, 1)


class ImageFacts(NamedTuple):
    digest: bytes
    height: int
    width: int


def inspect_image(path: File, as_shown: bool = False) -> ImageFacts:
    """The file's SHA-256 and size, or an error if it cannot be decoded."""
    with _naming(path):
        content = Path(path).read_bytes()
        with Image.open(io.BytesIO(content)) as image:
            facts = ImageFacts(hashlib.sha256(content).digest(), image.height, image.width)
            image.draft(None, (1, 1))  # a JPEG is still read to its end, at a fraction of the cost
            image.load()
            if as_shown and shown(image) is not image:  # other pixels, for caches and fingerprints
                size = (facts.width, facts.height) if is_turned_sideways(image) else facts[1:]
                return ImageFacts(hashlib.sha256(facts.digest + b"as shown").digest(), *size)
    return facts


def decode(
    path: File, size: int | None = None, as_shown: bool = False, resample: int = _BILINEAR
) -> np.ndarray:
    """The RGB pixels as (height, width, 3) uint8, or if `size` is given, resized and as (3, size, size)."""
    image = open_rgb(path, as_shown)
    if size is None:
        return np.array(image)
    return np.asarray(image.resize((size, size), resample)).transpose(2, 0, 1).copy()


def open_rgb(path: File, as_shown: bool = False) -> Image.Image:
    with _naming(path), Image.open(path) as image:
        return (shown(image) if as_shown else image).convert("RGB")


def read_image(path: File, image_size: int = 224, as_shown: bool = False) -> Tensor:
    """The un-augmented input that an image dataset makes of a file: float32, (3, size, size)."""
    return normalize_(torch.from_numpy(decode(path, image_size, as_shown)).float())


def normalize_(pixels: Tensor) -> Tensor:
    """From floats in 0..255 to a network's input, in place."""
    scale, shift = (to_device(values, pixels.device) for values in (_SCALE, _SHIFT))
    return pixels.mul_(scale).add_(shift)


def image_preprocessing(image_size: int) -> dict[str, Any]:
    return {"kind": "images", "image_size": image_size, "mean": list(MEAN), "std": list(STD)}


@contextmanager
def _naming(path: File) -> Iterator[None]:
    ImageFile.LOAD_TRUNCATED_IMAGES = True  # the benchmarks hold a few
    try:
        yield
    except (OSError, ValueError, SyntaxError, EOFError, Image.DecompressionBombError) as error:
        unknown = isinstance(error, Image.UnidentifiedImageError)
        why = "it is in no known format" if unknown else getattr(error, "strerror", None) or error
        is_gone = isinstance(error, FileNotFoundError)
        advice = (
            "put it back, or if it has moved, prepare the dataset again"
            if is_gone
            else "replace or remove it"
        )
        raise DomainBedError(f"the image {path} cannot be read ({why}): {advice}.") from error


_TURNS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def shown(image: Image.Image) -> Image.Image:
    """Upright, in 8 bits and over white. It is `image` itself if that needs none of these."""
    image.load()  # which already turns a TIFF
    turn = _turn(image)
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if turn is None else image.transpose(turn)


def is_turned_sideways(image: Image.Image) -> bool:
    return _turn(image) in [_TURNS[orientation] for orientation in (5, 6, 7, 8)]


def _turn(image: Image.Image) -> Image.Transpose | None:
    """`ImageOps.exif_transpose` also rewrites the other tags, and fails on a camera's odd ones."""
    try:
        return _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):  # damaged tags leave the pixels usable
        return None
