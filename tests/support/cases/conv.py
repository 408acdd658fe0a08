"""Valid calls of `conv` and `conv_transpose`."""

import contextlib
import math

import numpy as np

import reference

from .draw import generates


def _zero_padded(draw):
    rank, style = draw.rank(), draw.pick("3x3", "any", "pointwise", "depthwise", "grouped")
    kernel = {"3x3": 3, "pointwise": 1}.get(style) or draw.each_axis(rank, 3, 1, 2, 4, *[5, 7][: 3 - rank])
    stride, dilation = (
        draw.each_axis(rank, 1, 1, 1, 2, 2, 3),
        1 if style == "3x3" else draw.each_axis(rank, 1, 1, 1, 2, 3),
    )
    padding, least = draw.window(rank, kernel, stride, dilation, overhang=2)
    kernel = reference.per_axis(kernel, rank)
    widest = min(draw.elements // 150 // rank, 520)
    if style == "depthwise":
        groups, inputs, outputs = *draw.lengths(1, widest), 1, draw.pick(1, 1, 1, 2, 3)
    else:
        groups = draw.pick(2, 3, 4) if style == "grouped" else 1
        inputs, outputs = (draw.lengths(1, widest // groups)[0] for _ in "io")
    pixels = min(
        draw.elements * 2 // max(inputs, outputs), draw.elements * 500 // (inputs * outputs * math.prod(kernel))
    )
    batch, sizes = draw.sizes(least, pixels // groups)
    image = draw.image(batch, inputs * groups, sizes, needs_channels=outputs > 1)
    counts = [len(taps) for taps, _ in reference.windows(sizes, kernel, stride, padding, dilation)]
    restore = reference.standard(image["x"], image["data_format"])[1]
    return {
        **image,
        **draw.epilogue(restore(np.empty((batch, outputs * groups, *counts))).shape),
        "weight": draw.weight(outputs * groups, inputs, kernel),
        "bias": draw.optional(outputs * groups),
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
    }


@generates("conv")
def conv(draw):
    mode = draw.pick("zeros", "zeros", draw.pick("reflect", "symmetric", "edge", "wrap"))
    return _zero_padded(draw) | ({} if mode == "zeros" else {"padding_mode": mode})


@generates("conv_transpose")
def conv_transpose(draw):
    """The adjoint of a drawn convolution."""
    while True:
        arguments = _zero_padded(draw)
        rank = arguments["weight"].ndim - 2
        limits = map(max, *(reference.per_axis(arguments[key], rank) for key in ("stride", "dilation")))
        window = {key: arguments[key] for key in ("stride", "padding", "dilation", "groups")}
        extras = 0 if window["padding"] == "same" else tuple(map(draw.random.randrange, limits))
        data, restore = reference.standard(arguments["x"], arguments["data_format"])
        weight, kernel = arguments["weight"], arguments["weight"].shape[2:]
        outs = reference.conv_taps(data.shape[2:], kernel, **window).outs
        with contextlib.suppress(reference.Refused):  # the padding may leave nothing
            sizes = reference.transposed_taps(outs, kernel, output_padding=extras, **window).sizes
            break
    channels, terms = data.shape[1], len(weight) // window["groups"] * math.prod(kernel)
    return {
        "x": draw.array(restore(np.empty((len(data), len(weight), *outs))).shape),
        "data_format": arguments["data_format"],
        "weight": draw.parameter(weight.shape, terms**-0.5),
        "bias": draw.optional(channels),
        "output_padding": extras,
        **window,
        **draw.epilogue(restore(np.empty((len(data), channels, *sizes))).shape),
    }
