"""The types of pyx/norm/norm.pyx."""

from __future__ import annotations

from typing import Protocol, TypedDict

from ..._core.device import Kernel
from ..._core.problems import Running, StatsArrays
from ..._core.types import Array, DType
from . import Activation, Cpu, variant


class NormPlan(TypedDict):
    outer: int
    channels: int
    inner: int
    group: int
    band_size: int
    sample_bands: int
    bands: int
    part_rows: int
    part_length: int
    parts_of_a_row: int
    parts: int
    part_channels: int
    round_bands: int
    task_boxes: int
    by_column: bool
    joined_rows: int
    channel_room: int
    column_room: int
    storage: int
    activation: Activation
    threaded: bool


class Affine(Protocol):
    def __call__(
        self,
        x: Array,
        mean: Array | None,
        var: Array | None,
        scale: Array | None,
        bias: Array | None,
        epsilon: float,
        residual: Array | None,
        y: Array,
        /,
    ) -> None: ...


class Standardize(Protocol):
    def __call__(
        self,
        x: Array,
        scale: Array | None,
        bias: Array | None,
        epsilon: float,
        residual: Array | None,
        y: Array | None,
        stats: StatsArrays | None,
        running: Running | None,
        /,
    ) -> None: ...


class Kernels(Protocol):
    lanes: int
    unroll: int  # vectors that are taken side by side

    def Affine(self, plan: NormPlan, /) -> Affine: ...

    def Standardize(self, plan: NormPlan, /) -> Standardize: ...

    def Gradient(self, plan: NormPlan, /) -> Kernel: ...

    def ChannelSum(self, plan: NormPlan, /) -> Kernel: ...

    def fold(
        self,
        mean: Array,
        var: Array,
        scale: Array | None,
        bias: Array | None,
        epsilon: float,
        folded_scale: Array,
        folded_bias: Array,
        /,
    ) -> None: ...

    def abs_max(self, x: Array, storage: int, least_share: int, /) -> float: ...


def load(cpu: Cpu, dtype: DType) -> Kernels:
    return variant("norm", cpu.isa, dtype)
