"""Resizing, one axis at a time."""

import math

import numpy as np

from .common import per_axis, standard, wide


def _cubic(distance, a):
    """Keys's kernel."""
    near = (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    far = a * (distance**3 - 5 * distance**2 + 8 * distance - 4)
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def resize_taps(size, count, mode, align_corners, antialias):
    """Two arrays with a row for each output: some inputs, and their weights."""
    i = np.arange(count)[:, None]
    if mode.startswith("nearest"):
        return i * size // count if mode == "nearest" else (2 * i + 1) * size // (2 * count), np.ones(i.shape)
    above, below = (i * (size - 1), max(count - 1, 1)) if align_corners else ((2 * i + 1) * size - count, 2 * count)
    width = max(2 * size, below) if antialias else below
    reach = math.ceil(width / below * (2 if mode == "cubic" else 1))
    inputs = above // below + np.arange(1 - reach, 1 + reach)
    distance = np.abs(inputs * below - above) / width
    weights = _cubic(distance, -0.5 if antialias else -0.75) if mode == "cubic" else np.maximum(1 - distance, 0)
    inside = (inputs >= 0) & (inputs < size)
    if not antialias:  # the ends repeat
        for end, beyond in (0, inputs < 0), (size - 1, inputs >= size):
            weights = weights + (inputs == end) * (weights * beyond).sum(1, keepdims=True)
    weights = weights * inside
    return inputs.clip(0, size - 1), weights / weights.sum(1, keepdims=True)


def weighed(values, weights):
    """A weight of 0 gives 0, even for NaN."""
    return np.where(weights == 0, 0, values) * weights


def resize(x, output_size, *, mode="linear", align_corners=False, antialias=False, data_format=None):
    y, restore = standard(wide(x), data_format)
    for axis, count in enumerate(per_axis(output_size, y.ndim - 2), 2):
        y = np.moveaxis(y, axis, -1)
        inputs, weights = resize_taps(y.shape[-1], count, mode, align_corners, antialias)
        y = np.moveaxis(weighed(y.take(inputs, -1), weights).sum(-1), -1, axis)
    return restore(y)
