"""The types of pyx/gather/gather.pyx."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, Protocol, TypedDict

from ..._core.device import Kernel
from ..._core.types import DType
from . import Cpu, variant


class Walk(IntEnum):
    """What the lanes of a vector hold."""

    BESIDE = 0  # the neighbouring elements that follow the axis, which share their weights
    ALONG = 1  # neighbouring targets, where few elements follow the axis
    WITHIN = 2  # neighbouring taps of one target
    SINGLY = 3  # one target, where so few lines share a table that listing its terms would not pay


class Division(TypedDict):
    source_shape: list[int]
    target_shape: list[int]
    box: list[int]
    boxes: list[int]
    gathers: list[dict[str, Any]]
    storage: int
    in_totals: bool
    scratch_bytes: int
    threaded: bool


class Pass(TypedDict):
    axis: int
    piece: int
    walk: Walk
    taps: int
    weights: int
    terms: int
    result: int


class Route(TypedDict):
    passes: list[Pass]
    count: int
    fused: bool
    transposed: bool
    tables: int
    staged: int


class Kernels(Protocol):
    lanes: int
    unroll: int  # lines that the walk ALONG takes at once
    most_followed_taps: int  # of a window, for a maximum's gradient to be summed pixel by pixel
    tables_bytes: int
    taps_bytes: int
    term_bytes: int

    def WeightedGather(self, division: Division, route: Route, /) -> Kernel: ...

    def MaxPoolGradient(self, division: Division, by_pixel: bool, /) -> Kernel: ...


def load(cpu: Cpu, dtype: DType) -> Kernels:
    return variant("gather", cpu.isa, dtype)
