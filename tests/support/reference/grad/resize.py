"""Resizing's gradient: each output hands its own to the inputs that it read."""

import numpy as np

from ..common import standard, wide
from ..resize import resize_taps, weighed


def resize(dy, x, output_size, *, mode="linear", align_corners=False, antialias=False, data_format=None):
    dx, restore = standard(wide(dy), data_format)
    for axis, size in enumerate(standard(x, data_format)[0].shape[2:], 2):
        outputs = np.moveaxis(dx, axis, -1)
        taps, weights = resize_taps(size, outputs.shape[-1], mode, align_corners, antialias)
        inputs = np.zeros((*outputs.shape[:-1], size))
        np.add.at(inputs, (..., taps), weighed(outputs[..., None], weights))
        dx = np.moveaxis(inputs, -1, axis)
    return restore(dx)
