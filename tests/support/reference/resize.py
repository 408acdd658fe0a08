"""Resizing, one axis at a time."""

import numpy as np

from .common import per_axis, standard, wide


def resize_taps(size, count, mode, align_corners):
    """For each output: the input at or before its position, and the weight of the input after that."""
    i = np.arange(count)
    if mode == "nearest":
        return i * size // count, np.zeros(count)
    if mode == "nearest_exact":
        return (2 * i + 1) * size // (2 * count), np.zeros(count)
    above, below = (i * (size - 1), max(count - 1, 1)) if align_corners else ((2 * i + 1) * size - count, 2 * count)
    whole, rest = np.divmod(np.clip(above, 0, (size - 1) * below), below)
    return whole, rest / below


def resize(x, output_size, *, mode="linear", align_corners=False, data_format=None):
    y, restore = standard(wide(x), data_format)
    for axis, count in enumerate(per_axis(output_size, y.ndim - 2), 2):
        y = np.moveaxis(y, axis, -1)
        first, weight = resize_taps(y.shape[-1], count, mode, align_corners)
        second = np.where(weight > 0, y.take(first + 1, -1, mode="clip"), 0)
        y = np.moveaxis((1 - weight) * y.take(first, -1) + weight * second, -1, axis)
    return restore(y)
