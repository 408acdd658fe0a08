"""Types, data formats and windows, as every family reads them."""

import math

import numpy as np


class Refused(ValueError):
    pass


def wide(array, rounded_to=None, default=None):
    array = np.asarray(default if array is None else array)
    return array.astype(rounded_to or array.dtype).astype(np.float64)


def standard(x, data_format):
    """`x` as (N, C, *spatial), and the function that gives such an array the axes of `x` again."""
    if data_format is None:
        return x, lambda y: y
    names = data_format.upper()
    missing = "".join(name for name in "NC" if name not in names)
    places = [(missing + names).index(name) for name in "NC"]
    x = np.moveaxis(x[(None,) * len(missing)], places, (0, 1))
    return np.ascontiguousarray(x), lambda y: np.moveaxis(y, (0, 1), places)[(0,) * len(missing)]


def per_channel(values, default, ndim):
    """One value for each channel, or a row of them for each sample."""
    values = np.atleast_1d(wide(values, default=default))
    return values.reshape(values.shape + (1,) * (ndim - 2))


def per_axis(value, rank):
    return [int(item) for item in value] if np.ndim(value) else [int(value)] * rank


def windows(sizes, kernel, stride, padding, dilation, ceil_mode=False):
    """For each axis: every window's taps as a range of positions in the data, and the padding (before, after)."""
    rank = len(sizes)
    pads = padding if isinstance(padding, list | tuple | np.ndarray) else [padding] * rank
    for size, taps, step, gap, pad in zip(
        sizes, *(per_axis(v, rank) for v in (kernel, stride, dilation)), pads, strict=True
    ):
        span = gap * (taps - 1) + 1
        if isinstance(pad, str):
            total = max((math.ceil(size / step) - 1) * step + span - size, 0) if pad.lower() == "same" else 0
            pad = total // 2, total - total // 2
        before, after = per_axis(pad, 2)
        room = size + before + after - span
        starts = range(-before, (-(-room // step) if ceil_mode else room // step) * step - before + 1, step)
        if ceil_mode and starts and starts[-1] >= size:
            starts = starts[:-1]
        if not starts:
            raise Refused("no output")
        yield [range(start, start + span, gap) for start in starts], (before, after)
