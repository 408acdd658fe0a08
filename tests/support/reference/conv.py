"""Convolution, as a matrix product for each tap."""

import math

import numpy as np

from .activation import epilogue
from .common import per_channel, standard, wide, windows


def conv(
    x, weight, bias=None, *, stride=1, padding=0, dilation=1, groups=1, activation=None, residual=None, data_format=None
):
    data, restore = standard(wide(x), data_format)
    weight = wide(weight, x.dtype)
    (batch, _, *sizes), (outputs, inputs, *kernel) = data.shape, weight.shape
    axes = [np.array(taps) for taps, _ in windows(sizes, kernel, stride, padding, dilation)]
    axes = [np.where((taps >= 0) & (taps < size), taps, size) for taps, size in zip(axes, sizes, strict=True)]
    data = np.pad(data, [(0, 0)] * 2 + [(0, 1)] * len(sizes))  # one zero, past each axis, stands for all padding
    shape = [len(taps) for taps in axes]
    y = np.zeros((batch, groups, outputs // groups, math.prod(shape)))
    for tap in np.ndindex(*kernel):
        seen = data
        for axis, taps in enumerate(axes):
            seen = seen.take(taps[:, tap[axis]], axis + 2)
        matrix = np.ascontiguousarray(weight[(..., *tap)]).reshape(groups, -1, inputs)
        y += matrix @ seen.reshape(batch, groups, inputs, y.shape[-1])
    y = y.reshape(batch, outputs, *shape) + per_channel(bias, 0, data.ndim)
    return epilogue(restore(y), x, activation, residual)
