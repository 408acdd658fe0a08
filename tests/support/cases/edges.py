"""Windows at the edge of what is valid. Each axis is drawn by itself, so that one call has several edges at once."""

from typing import NamedTuple

import reference

LONGEST = {1: 40, 2: 17, 3: 5}  # axis, by rank. A kernel may be as long, and the reference takes a step for each tap.


class Axis(NamedTuple):
    size: int
    kernel: int
    stride: int
    dilation: int
    padding: tuple[int, int]

    @property
    def span(self):
        return self.dilation * (self.kernel - 1) + 1


def split(draw, total):
    """So much padding, mostly on one side."""
    before = draw.pick(0, total, total // 2, draw.random.randint(0, total))
    return before, total - before


def length(draw, rank):
    return draw.pick(1, 1, 2, 3, draw.random.randint(1, 5), draw.random.randint(1, LONGEST[rank]))


def axis(draw, rank):
    """One with at least one window. Some taps, or whole windows, may meet only padding."""
    size = length(draw, rank)
    past_the_input = size + draw.pick(1, 2)
    stride = draw.pick(1, 1, 1, 2, 2, 3, past_the_input)
    kernel = draw.pick(1, 2, 3, stride, stride, size)
    dilation = draw.pick(1, 1, 1, 1, 2, draw.pick(size, past_the_input) if kernel <= 3 else 1)
    unpadded = Axis(size, kernel, stride, dilation, (0, 0))
    least = max(unpadded.span - size, 0)
    keeps_the_size = unpadded.span - 1
    return unpadded._replace(padding=split(draw, draw.pick(least, least, least + 1, least + stride, keeps_the_size)))


def axis_with_data_in_each_window(draw, rank, dilated, ceil_mode):
    while True:
        drawn = axis(draw, rank)
        if not dilated:
            drawn = drawn._replace(dilation=1)
        window = drawn.kernel, drawn.stride, [drawn.padding], drawn.dilation
        [(data, _)] = reference.fixed_windows([drawn.size], *window, ceil_mode)
        if all(data):
            return drawn


def same_padding(draw, drawn):
    """As much padding as "same" gives the axis, but on any side."""
    [(_, padding)] = reference.windows([drawn.size], drawn.kernel, drawn.stride, "same", drawn.dilation)
    return split(draw, sum(padding))


def output_size(draw, size):
    """For an axis that is resized or pooled adaptively."""
    return draw.pick(1, size, size + 1, max(size - 1, 1), 2 * size, 2)


def joined(axes):
    """An `Axis` whose every field is a tuple, with an item for each axis."""
    return Axis(*zip(*axes, strict=True))
