"""The types of pyx/pool/pool.pyx."""

from __future__ import annotations

from enum import IntEnum
from typing import Protocol, TypedDict

from ..._core.types import Array, DType
from . import Cpu, variant

AXES = 3  # in a plan, this also stands for no axis


class Reduction(IntEnum):
    MAX = 0
    MEAN = 1
    ARGMAX = 2  # the maximum and its index


class Walk(IntEnum):
    """What the lanes of a vector hold."""

    BESIDE = 0  # neighbouring elements, each of its own window
    SCAN = 1  # the same, for windows that share most of their taps
    WITHIN = 2  # neighbouring taps of one window


class SweepPlan(TypedDict):
    """The struct `Sweep`."""

    axis: dict[str, int]
    remainder: int
    exclusive: bool
    summed: bool
    pooled: bool
    most_taps: int
    piece: int
    pitch: int
    weight: float


class PoolPlan(TypedDict):
    x_shape: list[int]
    y_shape: list[int]
    box: list[int]
    boxes: list[int]
    sweeps: list[SweepPlan]
    walks: list[Walk]
    how: Reduction
    x_storage: int
    y_storage: int
    last_axis: int
    transposed_axis: int
    fused_axis: int
    pass_size: int
    box_size: int
    held_boxes: int
    parts: int
    parted_axis: int
    threaded: bool


class Pool(Protocol):
    def __call__(self, x: Array, y: Array, indices: Array | None, /) -> None: ...


class Kernels(Protocol):
    lanes: int
    unroll: int  # vectors that are reduced side by side

    def Pool(self, plan: PoolPlan, /) -> Pool: ...


def load(cpu: Cpu, dtype: DType) -> Kernels:
    return variant("pool", cpu.isa, dtype)
