"""Valid calls of resize."""

import math

import reference

from . import edges
from .draw import generates


@generates("resize")
def resize(draw):
    rank = draw.rank()
    (channels,) = draw.lengths(1, draw.pick(4, 4, 20, 70, 1100))
    budget = max(draw.elements // channels, 1)
    batch, sizes = draw.sizes([1] * rank, max(budget // 2**rank, 1))
    factors = reference.per_axis(draw.each_axis(rank, 2, 2, 1, 3, 4), rank)
    output_size = draw.pick(
        tuple(size * factor for size, factor in zip(sizes, factors, strict=True)),
        tuple(math.ceil(size / factor) for size, factor in zip(sizes, factors, strict=True)),
        tuple(draw.lengths(rank, budget // batch)),
        draw.pick(1, 2, 5),
    )
    if draw.at_edges:
        output_size = tuple(edges.output_size(draw, size) for size in sizes)
    mode = draw.pick("linear", "linear", "cubic", "cubic", "nearest", "nearest_exact")
    flag = None if mode.startswith("nearest") else draw.pick(None, "align_corners", "antialias")
    options = {"output_size": output_size, "mode": mode, "align_corners": False, "antialias": False}
    if flag:
        options[flag] = True
    return draw.image(batch, channels, sizes, least_rank=4) | options
