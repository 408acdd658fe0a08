"""Pooling's gradients: each window hands its own to its first maximum, or in equal parts to its elements."""

import math

import numpy as np

from ..common import standard, wide
from ..pool import adaptive_windows, fixed_windows, paddle_windows, pooled
from ..pool import max_pool2d_with_index as with_index


def _of_maximum(dy, x, indices, data_format):
    (dy, restore), shape = standard(wide(dy), data_format), standard(x, data_format)[0].shape
    dx = np.zeros((*shape[:2], math.prod(shape[2:])))
    sample, channel, *_ = np.indices(dy.shape, sparse=True)
    np.add.at(dx, (sample, channel, standard(indices, data_format)[0]), dy)
    return restore(dx.reshape(shape))


def _gradient(dy, x, data_format, find_windows, *window, average=False):
    if not x.size:
        return np.zeros(x.shape)
    if not average:
        return _of_maximum(dy, x, pooled(x, data_format, find_windows, *window, return_indices=True)[1], data_format)
    (dx, restore), sizes = standard(wide(dy), data_format), standard(x, data_format)[0].shape[2:]
    for axis, (windows, divisors) in enumerate(find_windows(sizes, *window), 2):
        outputs = np.moveaxis(dx, axis, 0)
        inputs = np.zeros((sizes[axis - 2], *outputs.shape[1:]))
        for taps, divisor, output in zip(windows, divisors, outputs, strict=True):
            inputs[taps.start : taps.stop : taps.step] += output / divisor
        dx = np.moveaxis(inputs, 0, axis)
    return restore(dx)


def max_pool(
    dy, x, kernel_size, stride=None, padding=0, *, dilation=1, ceil_mode=False, return_indices=False, data_format=None
):
    return _gradient(dy, x, data_format, fixed_windows, kernel_size, stride, padding, dilation, ceil_mode)


def avg_pool(
    dy, x, kernel_size, stride=None, padding=0, *, dilation=1, ceil_mode=False, exclusive=True, data_format=None
):
    window = kernel_size, stride, padding, dilation, ceil_mode, exclusive
    return _gradient(dy, x, data_format, fixed_windows, *window, average=True)


def adaptive_max_pool(dy, x, output_size, *, return_indices=False, data_format=None):
    return _gradient(dy, x, data_format, adaptive_windows, output_size)


def adaptive_avg_pool(dy, x, output_size, *, data_format=None):
    return _gradient(dy, x, data_format, adaptive_windows, output_size, average=True)


def pool2d(dy, x, *window, data_format=None, pooling_type="max", **options):
    data_format = None if data_format == "AnyLayout" else data_format
    windows = paddle_windows(standard(x, data_format)[0].shape[2:], *window, **options)
    return _gradient(dy, x, data_format, *windows, average=pooling_type == "avg")


pool3d = pool2d


def max_pool2d_with_index(dy, x, *window, **options):
    return _of_maximum(dy, x, with_index(x, *window, **options)[1], None) if x.size else np.zeros(x.shape)
