"""Convolution and its transpose, as a matrix product for each tap."""

import math

import numpy as np

from .activation import epilogue
from .common import Refused, per_axis, per_channel, standard, wide, windows


class Taps:
    """For each axis, the element of x that each tap of each output reads. One past the end stands for a zero."""

    def __init__(self, sizes, positions, groups, padding_mode="zeros"):
        self.sizes, self.groups, self.axes = list(sizes), int(groups), []
        for size, taps in zip(sizes, map(np.array, positions), strict=True):
            if padding_mode == "zeros":
                self.axes.append(np.where((taps >= 0) & (taps < size), taps, size))
            else:  # any mode repeats itself after this period, or else is constant
                period = {"reflect": max(2 * size - 2, 1), "symmetric": 2 * size, "wrap": size}.get(padding_mode)
                places = taps % period if period else taps.clip(0, size - 1)
                self.axes.append(np.pad(np.arange(size), (0, size), padding_mode)[places])
        self.outs, self.kernel = zip(*(taps.shape for taps in self.axes), strict=True)

    def _grouped(self, array):
        return array.reshape(len(array), self.groups, array.shape[1] // self.groups, math.prod(array.shape[2:]))

    def _matrix(self, weight, tap):
        return np.ascontiguousarray(weight[(..., *tap)]).reshape(self.groups, -1, weight.shape[1])

    def _read(self, x):
        """Each tap, and what it reads."""
        padded = np.pad(x, [(0, 0)] * 2 + [(0, 1)] * len(self.sizes))
        for tap in np.ndindex(*self.kernel):
            seen = padded
            for axis, taps in enumerate(self.axes):
                seen = seen.take(taps[:, tap[axis]], axis + 2)
            yield tap, self._grouped(seen)

    def convolve(self, x, weight):
        y = self._grouped(np.zeros((len(x), len(weight), *self.outs)))
        for tap, seen in self._read(x):
            y += self._matrix(weight, tap) @ seen
        return y.reshape(len(x), len(weight), *self.outs)

    def scatter(self, dy, weight):
        """The adjoint of `convolve`."""
        shape = len(dy), weight.shape[1] * self.groups
        dx = np.zeros((*(size + 1 for size in self.sizes), *shape))
        for tap in np.ndindex(*self.kernel):
            terms = (self._matrix(weight, tap).swapaxes(1, 2) @ self._grouped(dy)).reshape(*shape, *self.outs)
            places = np.ix_(*(taps[:, index] for taps, index in zip(self.axes, tap, strict=True)))
            np.add.at(dx, places, np.moveaxis(terms, (0, 1), (-2, -1)))
        return np.moveaxis(dx[tuple(map(slice, self.sizes))], (-2, -1), (0, 1))

    def correlate(self, x, dy):
        """The gradient of `convolve` for the weight."""
        dweight = np.zeros((dy.shape[1], x.shape[1] // self.groups, *self.kernel))
        for tap, seen in self._read(x):
            dweight[(..., *tap)] = (self._grouped(dy) @ seen.swapaxes(2, 3)).sum(0).reshape(dweight.shape[:2])
        return dweight


def conv_taps(sizes, kernel, stride=1, padding=0, padding_mode="zeros", dilation=1, groups=1):
    if padding_mode != "zeros" and 0 in sizes:
        raise Refused("nothing to repeat")
    return Taps(sizes, [taps for taps, _ in windows(sizes, kernel, stride, padding, dilation)], groups, padding_mode)


def transposed_taps(outs, kernel, stride=1, padding=0, output_padding=0, dilation=1, groups=1):
    """Those of the convolution that gives `outs`."""
    sizes, positions = [], []
    strides, gaps, extras = (per_axis(value, len(outs)) for value in (stride, dilation, output_padding))
    pads = padding if isinstance(padding, list | tuple | np.ndarray) else [padding] * len(outs)
    for out, taps, step, gap, extra, pad in zip(outs, kernel, strides, gaps, extras, pads, strict=True):
        if str(pad).lower() == "same":
            size = out * step
            [(_, (before, _))] = windows([size], taps, step, pad, gap)
        else:
            before, after = per_axis(0 if isinstance(pad, str) else pad, 2)
            size = (out - 1) * step + gap * (taps - 1) + 1 - before - after + extra
        if min(size, out) < 1:
            raise Refused("no output")
        sizes.append(size)
        positions.append(np.add.outer(np.arange(out) * step, np.arange(taps) * gap) - before)
    return Taps(sizes, positions, groups)


def conv(x, weight, bias=None, *, activation=None, residual=None, data_format=None, **window):
    data, restore = standard(wide(x), data_format)
    weight = wide(weight, x.dtype)
    y = conv_taps(data.shape[2:], weight.shape[2:], **window).convolve(data, weight)
    return epilogue(restore(y + per_channel(bias, 0, data.ndim)), x, activation, residual)


def conv_transpose(x, weight, bias=None, *, activation=None, residual=None, data_format=None, **window):
    data, restore = standard(wide(x), data_format)
    weight = wide(weight, x.dtype)
    y = transposed_taps(data.shape[2:], weight.shape[2:], **window).scatter(data, weight)
    return epilogue(restore(y + per_channel(bias, 0, data.ndim)), x, activation, residual)
