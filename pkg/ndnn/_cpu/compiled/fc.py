"""The types of pyx/fc/fc.pyx."""

from __future__ import annotations

from enum import IntEnum
from typing import Protocol, TypedDict

from ..._core.types import Array, DType
from . import Activation, Cpu, variant


class Reading(IntEnum):
    """How a task gets at the weights."""

    PACKED = 0
    IN_PLACE = 1  # their rows are contiguous
    PACK_ROWS = 2  # a chunk at a time, from contiguous rows
    PACK_COLUMNS = 3
    DOTS = 4  # their columns are contiguous


class FCPlan(TypedDict):
    rows: int
    depth: int
    columns: int
    box_rows: int
    box_columns: int
    box_depth: int
    chunk: int
    slab: int
    copy_stride: int
    reading: Reading
    storage: int
    y_storage: int
    x_transposed: bool
    activation: Activation
    threaded: bool
    scratch: dict[str, int]


class FC(Protocol):
    def __call__(self, x: Array, weight: Array, bias: Array | None, residual: Array | None, y: Array, /) -> None: ...


class Kernels(Protocol):
    lanes: int
    panel: int
    tile_rows: int
    widest: int

    def FC(self, plan: FCPlan, /) -> FC: ...

    def pack(self, weight: Array, packed: Array, storage: int, /) -> None: ...


def load(cpu: Cpu, dtype: DType) -> Kernels:
    return variant("fc", cpu.isa, dtype)
