"""Filter and shrink a uint8 photo, and save four versions of it side by side."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
from PIL import Image, ImageOps

import ndnn

Array = Any

WIDTH = 300
SHARPEN = np.array([[0, -1, 0], [-1, 5, -1], [0, -1, 0]])


def versions(photo: Array) -> list[Array]:
    """An (H, W, 3) uint8 photo made small, and then also blurred, sharpened and dilated."""
    size = max(round(WIDTH * photo.shape[0] / photo.shape[1]), 1), WIDTH
    # Pooling reads uint8 as it is. An average is float32, and a maximum stays uint8.
    small = ndnn.adaptive_avg_pool(photo, size, data_format="HWC")
    dilated = ndnn.adaptive_max_pool(photo, size, data_format="HWC")
    blurred = ndnn.avg_pool(small, 7, stride=1, padding="same", data_format="HWC")
    filters = np.broadcast_to(SHARPEN, (3, 1, 3, 3))  # one for each colour
    sharpened = ndnn.conv(small, filters, padding="same", padding_mode="edge", groups=3, data_format="HWC")
    return [small, blurred, sharpened, dilated]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", type=argparse.FileType("rb"), help="an image file (default: a sample)")
    parser.add_argument("--output", type=Path, default="filtered.png", help="the picture (default: %(default)s)")
    options = parser.parse_args()
    if options.photo:
        photo = np.asarray(ImageOps.exif_transpose(Image.open(options.photo)).convert("RGB"))
    else:
        photo = skimage.data.coffee()
    Image.fromarray(np.hstack(versions(photo)).round().clip(0, 255).astype(np.uint8)).save(options.output)
    print(f"saved {options.output}")
