"""From an image file to a model's input."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from .._backend import Array
from .errors import UserError, reason

LARGEST_SIZE = 2048
DRAFT_MARGIN = 4  # a large JPEG is decoded at a smaller scale, down to this many times the size needed


@dataclass(frozen=True)
class Preprocessing:
    """timm's evaluation transform: scale the short side to `size / crop_fraction`, crop the centre, normalise."""

    size: int
    crop_fraction: float
    resampling: Image.Resampling
    mean: Array
    std: Array

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Preprocessing:
        """From a timm model's `pretrained_cfg`, with timm's defaults for what it leaves out."""
        size, crop_fraction = int(config.get("input_size", [224])[-1]), float(config.get("crop_pct", 0.875))
        if not (1 <= size <= LARGEST_SIZE and 0.1 <= crop_fraction <= 1):
            raise ValueError(f"expected an input_size of 1 to {LARGEST_SIZE} and a crop_pct of 0.1 to 1")
        return cls(
            size,
            crop_fraction,
            Image.Resampling[config.get("interpolation", "bicubic").upper()],
            np.array(config.get("mean", (0.485, 0.456, 0.406)), np.float32).reshape(3),
            np.array(config.get("std", (0.229, 0.224, 0.225)), np.float32).reshape(3),
        )

    def read(self, path: str) -> Array:
        """The photo as (3, size, size) float32."""
        short_side = math.floor(self.size / self.crop_fraction)
        try:
            with Image.open(path) as image:
                image.draft(None, (DRAFT_MARGIN * short_side,) * 2)
                ImageOps.exif_transpose(image, in_place=True)
                pixels = np.asarray(self._centre(_as_rgb(image), short_side), np.float32)
        except UnidentifiedImageError:
            raise UserError(f"cannot read {path}: not an image in a format that Pillow knows") from None
        except Exception as error:  # decoders raise many types for a damaged file
            raise UserError(f"cannot read {path}: {reason(error)}") from None
        return ((pixels / 255 - self.mean) / self.std).transpose(2, 0, 1)

    def _centre(self, image: Image.Image, short_side: int) -> Image.Image:
        """Scales only the part that is kept, so that a long thin image takes no more memory than another."""

        def bounds(length: int) -> tuple[float, float]:
            scaled = short_side * length // min(image.size)
            start = round((scaled - self.size) / 2)
            return start * length / scaled, (start + self.size) * length / scaled

        (left, right), (top, bottom) = map(bounds, image.size)
        return image.resize((self.size, self.size), self.resampling, (left, top, right, bottom))


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):  # convert() would clip at 255
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise ValueError("32-bit pixels have no standard range; save it with 8 or 16 bits")
    if image.has_transparency_data:  # as a viewer shows it: hidden pixels may hold anything
        layer = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.new("RGB", image.size, "white")
        image.paste(layer, mask=layer)
    return image if image.mode == "RGB" else image.convert("RGB")
