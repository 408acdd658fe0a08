"""Valid calls of `conv`."""

import math

import numpy as np

import reference

from .draw import generates


@generates("conv")
def conv(draw):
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
