"""Pooling, one axis at a time, and Paddle's forms of it."""

import math

import numpy as np

from .common import Refused, per_axis, standard, wide, windows


def _within(taps, low, high):
    return taps[max(0, -((taps.start - low) // taps.step)) : max(0, -((taps.start - high) // taps.step))]


def fixed_windows(sizes, kernel_size, stride, padding, dilation, ceil_mode, exclusive=True):
    """For each axis: the positions of each window's data, and each window's divisor."""
    axes = windows(sizes, kernel_size, kernel_size if stride is None else stride, padding, dilation, ceil_mode)
    for size, (taps, (before, after)) in zip(sizes, axes, strict=True):
        counted = (0, size) if exclusive else (-before, size + after)
        yield [_within(each, 0, size) for each in taps], [len(_within(each, *counted)) for each in taps]


def adaptive_windows(sizes, output_size):
    for size, count in zip(sizes, per_axis(output_size, len(sizes)), strict=True):
        taps = [range(i * size // count, -(-(i + 1) * size // count)) for i in range(count)]
        yield taps, [len(each) for each in taps]


def pooled(x, data_format, find_windows, *window, average=False, return_indices=False):
    y, restore = standard(wide(x), data_format)
    sizes = y.shape[2:]
    indices = np.broadcast_to(np.arange(math.prod(sizes)).reshape(sizes), y.shape)
    # The last axis goes first, so that the first maximum is the first in row-major order.
    for axis, (taps, divisors) in reversed(list(enumerate(find_windows(sizes, *window), 2))):
        if not all(taps):
            raise Refused("a window with no data")
        lengths, (starts, steps) = np.array([len(each) for each in taps]), np.array([(t.start, t.step) for t in taps]).T
        slots = np.arange(lengths.max())
        places = starts[:, None] + np.minimum(slots, lengths[:, None] - 1) * steps[:, None]  # short ones repeat a tap
        values = np.moveaxis(y, axis, -1).take(places, -1)
        if average:
            y = np.moveaxis(np.where(slots < lengths[:, None], values, 0).sum(-1) / divisors, -1, axis)
        else:
            best = np.moveaxis(places[np.arange(len(taps)), values.argmax(-1)], -1, axis)
            y, indices = np.take_along_axis(y, best, axis), np.take_along_axis(indices, best, axis)
    return (restore(y), restore(indices)) if return_indices else restore(y)


def max_pool(
    x, kernel_size, stride=None, padding=0, *, dilation=1, ceil_mode=False, return_indices=False, data_format=None
):
    return pooled(
        x, data_format, fixed_windows, kernel_size, stride, padding, dilation, ceil_mode, return_indices=return_indices
    )


def avg_pool(x, kernel_size, stride=None, padding=0, *, dilation=1, ceil_mode=False, exclusive=True, data_format=None):
    return pooled(
        x, data_format, fixed_windows, kernel_size, stride, padding, dilation, ceil_mode, exclusive, average=True
    )


def adaptive_max_pool(x, output_size, *, return_indices=False, data_format=None):
    return pooled(x, data_format, adaptive_windows, output_size, return_indices=return_indices)


def adaptive_avg_pool(x, output_size, *, data_format=None):
    return pooled(x, data_format, adaptive_windows, output_size, average=True)


def _or_filled(x, data_format, value):
    """`x`, or if a spatial axis is empty, one element of `value` in each channel."""
    data, restore = standard(x, data_format)
    return x if all(data.shape[2:]) else restore(np.full(data.shape[:2] + (1,) * (data.ndim - 2), float(value)))


def paddle_pairs(paddings, rank):
    flat = isinstance(paddings, list | tuple) and len(paddings) == 2 * rank
    return np.reshape(paddings, (rank, 2)) if flat else paddings


def paddle_windows(
    sizes,
    kernel_size,
    strides=1,
    paddings=0,
    *,
    ceil_mode=False,
    exclusive=True,
    global_pooling=False,
    adaptive=False,
    padding_algorithm="EXPLICIT",
):
    """The function that finds the windows, and its arguments."""
    if global_pooling or adaptive:
        return adaptive_windows, 1 if global_pooling else kernel_size
    padding = paddle_pairs(paddings, len(sizes)) if padding_algorithm == "EXPLICIT" else padding_algorithm
    pads = [pad for _, pad in windows(sizes, 1, 2**31, padding, 1)]
    if str(padding).lower() != "same":
        kernel_size = np.minimum(kernel_size, np.add(sizes, np.sum(pads, 1)))
    return fixed_windows, kernel_size, strides, padding, 1, ceil_mode, exclusive


def pool2d(x, *window, data_format=None, pooling_type="max", **options):
    data_format = None if data_format == "AnyLayout" else data_format
    sizes, average = standard(x, data_format)[0].shape[2:], pooling_type == "avg"
    find_windows, *window = paddle_windows(sizes, *window, **options)
    if find_windows is adaptive_windows:
        x = _or_filled(x, data_format, np.nan if average and len(sizes) == 2 else 0)
    return pooled(x, data_format, find_windows, *window, average=average)


pool3d = pool2d


def max_pool2d_with_index(
    x, kernel_size, strides=1, paddings=0, *, dilations=1, global_pooling=False, adaptive=False, ceil_mode=False
):
    if global_pooling or adaptive:
        return adaptive_max_pool(_or_filled(x, None, np.nan), 1 if global_pooling else kernel_size, return_indices=True)
    return pooled(
        x,
        None,
        fixed_windows,
        kernel_size,
        strides,
        paddle_pairs(paddings, 2),
        dilations,
        ceil_mode,
        return_indices=True,
    )
