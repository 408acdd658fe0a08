"""Valid calls of `conv` and `conv_transpose`."""

import contextlib
import math
from typing import NamedTuple

import numpy as np

import reference

from . import edges
from .draw import generates

MOST_TAPS = 400  # of a large kernel


class Channels(NamedTuple):
    groups: int
    inputs: int  # of each group, as are the outputs
    outputs: int


def _channels(draw, style, widest):
    if style == "depthwise":
        return Channels(*draw.lengths(1, widest), inputs=1, outputs=draw.pick(1, 1, 1, 2, 3))
    if style == "few channels":
        return Channels(draw.pick(1, 1, 1, 2, 3), draw.pick(1, 1, 2, 3), draw.pick(1, 1, 2, 5))
    groups = draw.pick(2, 3, 4) if style == "grouped" else 1
    return Channels(groups, *draw.lengths(1, widest // groups), *draw.lengths(1, widest // groups))


def _large_kernel(draw, rank):
    """One axis may have nearly all of its taps."""
    kernel, most = [], min(MOST_TAPS, draw.elements // 20)
    for axes_left in range(rank, 0, -1):
        longest = draw.pick(round(most ** (1 / axes_left)), most)
        kernel.append(draw.random.randint(math.ceil(longest / 3), longest))
        most //= kernel[-1]
    return draw.random.sample(kernel, rank)


def _usual_shape(draw, rank):
    """The batch, the channels, the sizes, the kernel and the window's other options."""
    style = draw.pick("3x3", "any", "pointwise", "depthwise", "grouped", "few channels")
    if style == "few channels":
        kernel = _large_kernel(draw, rank)
    else:
        kernel = {"3x3": 3, "pointwise": 1}.get(style) or draw.each_axis(rank, 3, 1, 2, 4, *[5, 7][: 3 - rank])
    stride = draw.each_axis(rank, 1, 1, 1, 2, 2, 3)
    dilation = 1 if style == "3x3" else draw.each_axis(rank, 1, 1, 1, 2, 3)
    padding, least = draw.window(rank, kernel, stride, dilation, overhang=2)
    kernel = reference.per_axis(kernel, rank)
    groups, inputs, outputs = channels = _channels(draw, style, min(draw.elements // 150 // rank, 520))
    pixels_for_memory = draw.elements * 2 // max(inputs, outputs)
    pixels_for_time = draw.elements * 500 // (inputs * outputs * math.prod(kernel))
    batch, sizes = draw.sizes(least, min(pixels_for_memory, pixels_for_time) // groups)
    return batch, channels, sizes, kernel, {"stride": stride, "padding": padding, "dilation": dilation}


def _shape_at_edges(draw, rank):
    """As `_usual_shape`."""
    axes = edges.joined([edges.axis(draw, rank) for _ in range(rank)])
    padding = draw.pick(axes.padding, axes.padding, axes.padding, "same")
    style = draw.pick("any", "any", "few channels", "depthwise", "grouped")
    taps_or_pixels = max(math.prod(axes.kernel), math.prod(axes.size))
    channels = _channels(draw, style, min(draw.elements // 8 // taps_or_pixels, 70))
    window = {"stride": axes.stride, "padding": padding, "dilation": axes.dilation}
    return draw.pick(1, 1, 2, 3), channels, axes.size, axes.kernel, window


def _zero_padded(draw):
    shape = _shape_at_edges if draw.at_edges else _usual_shape
    batch, (groups, inputs, outputs), sizes, kernel, window = shape(draw, draw.rank())
    image = draw.image(batch, inputs * groups, sizes, needs_channels=outputs > 1)
    counts = [len(taps) for taps, _ in reference.windows(sizes, kernel, **window)]
    restore = reference.standard(image["x"], image["data_format"])[1]
    return {
        **image,
        **draw.epilogue(restore(np.empty((batch, outputs * groups, *counts))).shape),
        "weight": draw.weight(outputs * groups, inputs, kernel),
        "bias": draw.optional(outputs * groups),
        **window,
        "groups": groups,
    }


@generates("conv")
def conv(draw):
    mode = draw.pick("zeros", "zeros", draw.pick("reflect", "symmetric", "edge", "wrap"))
    return _zero_padded(draw) | ({} if mode == "zeros" else {"padding_mode": mode})


def _output_padding(draw, sizes, kernel, stride, padding, dilation):
    """Often that which gives `sizes` back, so that the result has the edges that were drawn for them."""
    if padding == "same":
        return 0
    extras = []
    axes = reference.windows(sizes, kernel, stride, padding, dilation)
    strides, dilations = (reference.per_axis(value, len(sizes)) for value in (stride, dilation))
    for size, step, gap, (windows, (_, after)) in zip(sizes, strides, dilations, axes, strict=True):
        unread = size + after - 1 - windows[-1][-1]
        extras.append(draw.pick(unread, unread, draw.random.randrange(max(step, gap))))
    return tuple(extras)


@generates("conv_transpose")
def conv_transpose(draw):
    """The adjoint of a drawn convolution."""
    while True:
        arguments = _zero_padded(draw)
        window = {key: arguments[key] for key in ("stride", "padding", "dilation")}
        data, restore = reference.standard(arguments["x"], arguments["data_format"])
        weight, kernel = arguments["weight"], arguments["weight"].shape[2:]
        extras = _output_padding(draw, data.shape[2:], kernel, **window)
        outs = reference.conv_taps(data.shape[2:], kernel, **window).outs
        with contextlib.suppress(reference.Refused):  # the padding may leave nothing
            sizes = reference.transposed_taps(outs, kernel, output_padding=extras, **window).sizes
            break
    channels, terms = data.shape[1], len(weight) // arguments["groups"] * math.prod(kernel)
    return {
        "x": draw.array(restore(np.empty((len(data), len(weight), *outs))).shape),
        "data_format": arguments["data_format"],
        "weight": draw.parameter(weight.shape, terms**-0.5),
        "bias": draw.optional(channels),
        "output_padding": extras,
        **window,
        "groups": arguments["groups"],
        **draw.epilogue(restore(np.empty((len(data), channels, *sizes))).shape),
    }
