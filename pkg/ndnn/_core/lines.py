"""The lines that an `axis` argument picks out of an array."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from .options import integer
from .problems import LineShape
from .types import Shape


class Lines(NamedTuple):
    shape: LineShape
    along: Shape  # of the axes that make up a line
    across: Shape  # of the others


def freeze_axes(axis: Any) -> int | tuple[int, ...]:
    if isinstance(axis, (tuple, list)):
        return tuple([integer("axis", item) for item in axis])
    return integer("axis", axis)


def read_lines(shape: Shape, axis: int | tuple[int, ...]) -> Lines:
    rank = len(shape)
    given = axis if isinstance(axis, tuple) else (axis,)
    if not all(-rank <= each < rank for each in given):
        expected = f"{-rank} to {rank - 1}" if rank else "x to have at least one axis"
        raise ValueError(f"axis is {axis}, and x has shape {shape}; expected {expected}")
    axes = sorted(each % rank for each in given)
    if not axes or axes != list(range(axes[0], axes[0] + len(axes))):
        raise ValueError(f"axis is {axis}; expected one axis, or several different ones that are neighbours")
    before, along, after = shape[: axes[0]], shape[axes[0] : axes[-1] + 1], shape[axes[-1] + 1 :]
    lines = LineShape(outer=math.prod(before), length=math.prod(along), inner=math.prod(after))
    return Lines(shape=lines, along=along, across=before + after)
