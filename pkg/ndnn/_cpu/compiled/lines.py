"""The types of pyx/lines/lines.pyx."""

from __future__ import annotations

from typing import Protocol, TypedDict

from ..._core.device import Kernel
from ..._core.types import DType
from . import Cpu, variant


class LinePlan(TypedDict):
    outer: int
    length: int
    inner: int
    by_column: bool
    transposed: bool
    band_outers: int
    band_inners: int
    task_bands: int
    parts: int
    box_length: int
    line_room: int
    box_room: int
    place_room: int
    ahead: int
    storage: int
    threaded: bool


class Lines(Protocol):
    softmax: Kernel  # first takes the problem's `log`
    softmax_gradient: Kernel  # first takes its `log` and `from_result`
    layer_norm: Kernel
    layer_norm_gradient: Kernel


class Kernels(Protocol):
    lanes: int

    def Lines(self, plan: LinePlan, /) -> Lines: ...


def load(cpu: Cpu, dtype: DType) -> Kernels:
    return variant("lines", cpu.isa, dtype)
