"""The layout of a thread's scratch memory, and the integer arithmetic of tiling."""

from __future__ import annotations

from .._core.geometry import ceil_div
from .machine import CACHE_LINE

INDEX_BYTES = 8


def round_up(a: int, b: int) -> int:
    return ceil_div(a, b) * b


def even_part(total: int, most: int, unit: int = 1) -> int:
    """The size, in whole units, that cuts `total` most evenly into parts of about `most` or less."""
    return round_up(ceil_div(total, ceil_div(total, max(most, 1))), unit)


def odd_lines(elements: int, itemsize: int) -> int:
    """A stride with a vector to spare, of an odd number of cache lines so that rows fall in different cache sets."""
    line = CACHE_LINE // itemsize
    return (ceil_div(elements, line) + 1 | 1) * line


def lay_out(**sizes: int) -> dict[str, int]:
    """Each region's offset in bytes, with room after it for a vector to spill, and the `end` of them all."""
    offsets, end = {}, 0
    for name, size in sizes.items():
        offsets[name] = end
        end += round_up(size, CACHE_LINE) + CACHE_LINE
    return offsets | {"end": end}
