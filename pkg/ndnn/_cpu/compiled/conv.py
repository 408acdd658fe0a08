"""The types of pyx/conv/conv.pyx."""

from __future__ import annotations

from typing import Any, Protocol, TypedDict

from ..._core.types import Array, DType
from . import Activation, Cpu, variant


class Filters(TypedDict):
    groups: int
    outputs: int
    channels: int
    depth: int
    height: int
    width: int
    storage: int


class ConvPlan(TypedDict):
    axes: list[dict[str, Any]]
    placements: list[dict[str, int]]
    y_channels: int
    phases: int
    block: int
    padding_mode: int
    filters: Filters
    activation: Activation
    method: int
    x_channels_last: bool
    y_channels_last: bool
    threaded: bool
    reads_in_place: bool
    writes_in_place: bool
    box_groups: int
    task_outputs: int
    chunk: int
    fetching_tiles: int
    tap_groups: int
    padded_once: int
    panel_depth: int
    plane_stride: int
    point_stride: int
    window_stride: int
    scratch: dict[str, int]


class GradientPlan(TypedDict):
    patch: ConvPlan
    filters: Filters
    is_depthwise: bool
    patch_channels: int
    patch_outputs: int
    boxes: int
    parts: int
    tasks: int
    flushed_chunks: int
    dy_point_stride: int
    scratch: dict[str, int]


class FoldPlan(TypedDict):
    axes: list[dict[str, int]]
    mode: int
    storage: int
    inner: int
    rows: int
    task_rows: int
    task_width: int
    tasks: int
    scratch_bytes: int


class WeightGradient(Protocol):
    def __call__(self, x: Array, dy: Array, parts: Array, levels: Array, /) -> None: ...


class Conv(Protocol):
    def __call__(
        self,
        x: Array,
        weight: Array,
        packed: Array | None,
        mixes: tuple[Array, ...],
        amplitudes: Array | None,
        scale: Array | None,
        bias: Array | None,
        residual: Array | None,
        y: Array,
        threads: int,
        /,
    ) -> None: ...

    def sliding_gradient(self, x: Array, dy: Array, parts: Array, /) -> None: ...


class Kernels(Protocol):
    lanes: int
    panel: int
    tile_rows: int
    widest: int
    few_channels: int  # or fewer are transposed cheaply
    sharing_taps: int
    between_size: int
    box_bytes: int
    most_fetched: int
    mix_piece: int
    winograd_points: dict[int, list[float]]

    def __hash__(self) -> int: ...

    def Conv(self, plan: ConvPlan, /, *tables: Array) -> Conv: ...

    def WeightGradient(self, plan: GradientPlan, /, *tables: Array) -> WeightGradient: ...

    def add_parts(self, parts: Array, total: Array, threaded: bool, /) -> None: ...

    def fold_padding(self, plan: FoldPlan, padded: Array, folded: Array, /) -> None: ...

    def pack(
        self, filters: Filters, weight: Array, packed: Array, threaded: bool, mixes: tuple[Array, ...], /
    ) -> None: ...

    def measure_amplitudes(
        self, filters: Filters, weight: Array, scale: Array | None, amplitudes: Array, threaded: bool, /
    ) -> bool: ...

    def is_hand_made(self, filters: Filters, weight: Array, /) -> bool: ...


def load(cpu: Cpu, dtype: DType) -> Kernels:
    return variant("conv", cpu.isa, dtype)
