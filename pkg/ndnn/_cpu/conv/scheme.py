"""A way to compute a convolution, as the search gives it. pyx/conv/scheme.pxd defines the fields."""

from __future__ import annotations

import math
from enum import IntEnum
from typing import Any, NamedTuple

from ..._core.geometry import ceil_div
from ..._core.problems import Axis
from .slots import AxisSlots


class Method(IntEnum):
    DIRECT = 0
    WINOGRAD = 1
    DOTS = 2
    DEPTHWISE = 3
    STAGED_DEPTHWISE = 4
    PLANAR = 5


class AxisScheme(NamedTuple):
    window: Axis
    lanes: int
    unit: int
    units: int
    box_units: int
    unit_rows: int
    points: int
    tile: int
    interleave: int
    pieces: int
    slots: int
    stored: int
    lead: int
    ends_short: bool
    segments: int
    segment_step: int
    length: int
    step: int
    extent: int
    advance: int
    operand_extent: int
    pitch: int
    operand_pitch: int
    inner_start: int
    inner_stop: int

    def as_struct(self) -> dict[str, Any]:
        return self._asdict() | {"window": self.window._asdict()}

    def slot_layout(self) -> AxisSlots:
        return AxisSlots(
            kernel=self.window.kernel,
            stride=self.window.stride,
            points=self.points,
            tile=self.tile,
            pieces=self.pieces,
            interleave=self.interleave,
        )

    def tap_positions(self) -> list[int]:
        """Where each tap of the first output is staged."""
        kernel, dilation = self.window.kernel, self.window.dilation
        if self.segment_step == dilation and self.segments == kernel:
            return [tap * self.length for tap in range(kernel)]
        offsets = range(0, kernel * dilation, dilation)
        return [offset % self.step * self.length + offset // self.step for offset in offsets]


class Scheme(NamedTuple):
    method: Method
    axes: tuple[AxisScheme, ...]  # batch, depth, height, width
    box_groups: int
    task_outputs: int
    chunk: int  # the most terms that are summed in one go
    reads_in_place: bool  # whether x is already as it would be staged
    writes_in_place: bool  # whether the micro-kernel stores into y
    packs_in_task: bool
    needed_share: float  # of the multiplications that whole Winograd tiles would take
    cycles: float
    scratch_bytes: float

    @classmethod
    def from_search(cls, fields: dict[str, Any]) -> Scheme:
        axes = tuple([AxisScheme(**axis | {"window": Axis(**axis["window"])}) for axis in fields["axes"]])
        fields.update(method=Method(fields["method"]), axes=axes)
        return cls(**fields)

    def slot_layouts(self) -> tuple[AxisSlots, ...]:
        return tuple([axis.slot_layout() for axis in self.axes[1:]])

    @property
    def points(self) -> int:
        return self.axes[2].points * self.axes[3].points

    @property
    def boxes(self) -> int:
        """In a group."""
        return math.prod([ceil_div(axis.units, axis.box_units) for axis in self.axes])

    @property
    def slides(self) -> bool:
        """Whether a tile is several rows of a staged box."""
        return self.axes[2].lanes > 1

    @property
    def slots(self) -> int:
        return math.prod([axis.slots for axis in self.axes])

    @property
    def stored(self) -> int:
        return math.prod([axis.stored for axis in self.axes])
