"""From an image file to a model's input."""

from __future__ import annotations

import math
import os
import struct
from dataclasses import dataclass
from typing import BinaryIO, NoReturn

import numpy as np
from PIL import ExifTags, Image, JpegImagePlugin, PngImagePlugin, TiffImagePlugin, UnidentifiedImageError

from .._core.types import Array
from .errors import UserError, reason

CROP_MODES = "center", "squash", "border"
DRAFT_MARGIN = 4  # a large JPEG is decoded at a smaller scale, down to this many times the size needed
_UNREAD_SUFFIXES = ".heic", ".heif"  # phones' photos, which Pillow lacks: better reported than left out in silence
_MOST_METADATA_BYTES = 256 << 20  # less than the pixels of the largest image that Pillow takes
_TIFF_SIGNED, _TIFF_WHITE_IS_ZERO = 2, 0
_TO_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Pillow takes a JPEG for no image at all if its resolution tag is one byte long. The command has no use for that tag.
JpegImagePlugin.JpegImageFile._read_dpi_from_exif = lambda self: None  # type: ignore[method-assign]
# Pillow refuses a PNG whose text or colour profile unpacks to over 1 MB, which editors' metadata often does.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = _MOST_METADATA_BYTES


def find_photos(path: str) -> list[str]:
    """A file itself, or the images in a folder and its subfolders, by name. Hidden ones are left out."""

    def refuse(error: OSError) -> NoReturn:
        raise UserError(f"cannot read {error.filename}: {reason(error)}")

    if not os.path.exists(path):
        raise UserError(f"cannot read {path}: no such file")
    if not os.path.isdir(path):
        return [path]
    formats = Image.registered_extensions()
    suffixes = *(key for key in formats if Image.MIME.get(formats[key], "").startswith("image/")), *_UNREAD_SUFFIXES
    photos = []
    for folder, subfolders, names in os.walk(path, onerror=refuse):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        visible = sorted(name for name in names if not name.startswith("."))
        photos += [os.path.join(folder, name) for name in visible if name.lower().endswith(suffixes)]
    if not photos:
        raise UserError(f"the folder {path} holds no file named as an image, such as photo.jpg")
    return photos


@dataclass(frozen=True)
class Preprocessing:
    """timm's evaluation transform: scale to a frame of `size / crop_fraction`, crop the centre, normalise.

    By `crop_mode`, the photo covers the frame ("center"), is stretched to it ("squash") or fits inside it ("border").
    """

    size: tuple[int, int]  # width and height
    crop_fraction: float
    crop_mode: str
    resampling: Image.Resampling
    mean: Array
    std: Array

    @property
    def _frame(self) -> list[int]:
        return [math.floor(length / self.crop_fraction) for length in self.size]

    def read(self, path: str) -> Array:
        """The photo as (3, height, width) float32."""
        try:
            # Given a path, Pillow maps an uncompressed TIFF into memory, and scrambles it if it is also turned.
            with open(path, "rb") as file:
                is_tiff = file.peek().startswith(tuple(TiffImagePlugin.PREFIXES))
                with Image.open(file) as image:
                    image.draft(None, (DRAFT_MARGIN * max(self._frame),) * 2)
                    pixels = np.asarray(self._crop(_upright_rgb(image, file)), np.float32)
        except UnidentifiedImageError:
            why = "not an image in a format that Pillow knows"
            if is_tiff:
                why = "a damaged TIFF, or a kind that Pillow lacks, such as 12-bit colour; save it with 8 or 16 bits"
            raise UserError(f"cannot read {path}: {why}") from None
        except Exception as error:  # decoders raise many types for a damaged file
            raise UserError(f"cannot read {path}: {reason(error)}") from None
        return ((pixels / 255 - self.mean) / self.std).transpose(2, 0, 1)

    def _scaled(self, size: tuple[int, int]) -> list[int]:
        """The size that a whole photo is scaled to."""
        frame = self._frame
        if self.crop_mode == "squash":
            return frame
        if self.crop_mode == "center" and frame[0] == frame[1]:  # timm rounds down only here
            return [frame[0] * length // min(size) for length in size]
        ratios = size[0] / frame[0], size[1] / frame[1]
        ratio = max(ratios) if self.crop_mode == "border" else min(ratios)
        return [max(round(length / ratio), 1) for length in size]

    def _crop(self, image: Image.Image) -> Image.Image:
        """Scales only the part that is kept, so that a long thin image takes no more memory than another."""
        scaled = self._scaled(image.size)
        width, height = map(min, scaled, self.size)

        def bounds(length: int, scaled: int, kept: int) -> tuple[float, float]:
            start = round((scaled - kept) / 2)
            return start * length / scaled, (start + kept) * length / scaled

        (left, right), (top, bottom) = map(bounds, image.size, scaled, (width, height))
        crop = Image.new("RGB", self.size, tuple(round(255 * float(level)) for level in self.mean))
        corner = (crop.width - width) // 2, (crop.height - height) // 2
        crop.paste(image.resize((width, height), self.resampling, (left, top, right, bottom)), corner)
        return crop


def _orientation(image: Image.Image) -> int:
    """1 where the EXIF data is unreadable, as a viewer would have it."""
    try:
        value = image.getexif().get(ExifTags.Base.Orientation, 1)
        return ord(value) if isinstance(value, bytes) else int(value)
    except (SyntaxError, ValueError, TypeError, ArithmeticError, struct.error):
        return 1


def _upright_rgb(image: Image.Image, file: BinaryIO) -> Image.Image:
    """Pillow's exif_transpose also writes the other tags again, and fails on one of an odd type."""
    image.load()  # which turns a TIFF, and drops its tag
    turn = _TO_UPRIGHT.get(_orientation(image))
    if image.format == "PNG" and image.mode in ("I;16", "RGB") and "transparency" in image.info:
        image = _with_alpha(image, file)
    image = _as_rgb(image)
    return image if turn is None else image.transpose(turn)


def _with_alpha(png: Image.Image, file: BinaryIO) -> Image.Image:
    """A PNG that has one transparent colour, as RGBA. Pillow would compare only 8 bits of each sample with it."""
    colour = png.info.pop("transparency")
    is_opaque = (np.atleast_3d(_whole_samples(png, file)) != colour).any(axis=2)
    image = _as_rgb(png)
    image.putalpha(Image.fromarray(is_opaque))
    return image


def _whole_samples(png: Image.Image, file: BinaryIO) -> Array:
    """Of 16-bit colour, Pillow keeps the high bytes. Decoding it again in the other byte order gives the low ones."""
    with Image.open(file) as again:
        if again.tile[0].args != "RGB;16B":
            return np.asarray(png)
        again.tile = [tile._replace(args="RGB;16L") for tile in again.tile]
        return np.asarray(png, np.uint16) << 8 | np.asarray(again)


def _as_rgb(image: Image.Image) -> Image.Image:
    tiff_tags = getattr(image, "tag_v2", {})
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):  # convert() would clip at 255
        bits = tiff_tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
        levels = (np.asarray(image) >> (bits - 8)).astype(np.uint8)
        is_inverted = tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO
        image = Image.fromarray(255 - levels if is_inverted else levels)  # Pillow inverts only up to 8 bits
    elif image.mode in ("I", "F") or _TIFF_SIGNED in tiff_tags.get(ExifTags.Base.SampleFormat, ()):
        raise ValueError("signed and 32-bit pixels have no standard range; save it with 8 or 16 bits, unsigned")
    if image.has_transparency_data:  # as a viewer shows it: hidden pixels may hold anything
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")
