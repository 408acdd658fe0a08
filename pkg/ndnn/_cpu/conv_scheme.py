"""A way to compute a convolution, and the geometry that follows from it. pyx/product/box.pxi defines the terms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from .._backend import Axis
from .._geometry import ceil_div
from .fc import CHUNK


class Staging(NamedTuple):
    """What a box reads along one axis."""

    segments: int
    segment_step: int
    length: int
    step: int
    advance: int

    @property
    def extent(self) -> int:
        return self.segments * self.length


class AxisScheme:
    """One axis, computed directly, by Winograd with `points` points, or `lanes` outputs at a time.

    A filter too long for the points is cut into `pieces` a tile long, each of which reads the next tile's transform.
    """

    def __init__(self, axis: Axis, points: int = 1, lanes: int = 1) -> None:
        self.axis, self.points, self.lanes = axis, points, lanes
        self.tile = self.interleave = self.unit_rows = self.pieces = 1
        self.unit, self.slots = lanes, axis.kernel
        if points > 1:
            taps = ceil_div(axis.kernel, axis.stride)
            self.tile = points + 1 - taps if taps < points else points // 2
            self.pieces = 1 if taps < points else taps // self.tile
            self.interleave = axis.stride * axis.dilation
            self.unit, self.unit_rows = self.tile * axis.dilation, axis.dilation
            self.slots = sum(map(len, self.slots_by_point()))
        self.units = ceil_div(axis.out, self.unit)

    def slots_by_point(self) -> list[Sequence[int]]:
        """What is summed at each point: the taps of a direct axis, or else each piece's phases of the stride."""
        if self.points == 1:
            return [range(self.axis.kernel)]
        stride = self.axis.stride
        slots = [piece * self.interleave + phase for piece in range(self.pieces) for phase in range(stride)]
        # Infinity picks the last tap that the points have room for, which only the longest phases have.
        return [*[slots] * (self.points - 1), slots[-stride:][: (self.axis.kernel - 1) % stride + 1]]

    def staging(self, units: int) -> Staging:
        _, _, kernel, stride, dilation, _, _ = self.axis
        if self.points > 1:
            return Staging(1, 0, ((units + self.pieces - 2) * self.tile + self.points) * self.interleave, 1, stride)
        outputs, reach = units * self.unit, (kernel - 1) * dilation
        if self.lanes > 1:  # a segment for each phase makes every tap contiguous
            shared = Staging(min(stride, reach + 1), 1, outputs + reach // stride, stride, 1)
        else:
            shared = Staging(1, 0, (outputs - 1) * stride + reach + 1, 1, stride)
        return shared if shared.extent <= kernel * outputs else Staging(kernel, dilation, outputs, stride, 1)

    def tap_positions(self, units: int) -> list[int]:
        """Where each tap of the first output is staged."""
        staging = self.staging(units)
        offsets = range(0, self.axis.kernel * self.axis.dilation, self.axis.dilation)
        if staging.segment_step == self.axis.dilation and staging.segments == self.axis.kernel:
            return [tap * staging.length for tap in range(self.axis.kernel)]
        return [offset % staging.step * staging.length + offset // staging.step for offset in offsets]

    def operand_extent(self, units: int) -> int:
        """The length of this axis in the product's operand: as staged, or at one point after the transform."""
        return (units + self.pieces - 1) * self.interleave if self.points > 1 else self.staging(units).extent


class Scheme(NamedTuple):
    method: int
    axes: tuple[AxisScheme, ...]  # batch, depth, height, width
    units: tuple[int, ...]  # in a box, along each axis
    box_groups: int
    block: int

    @property
    def points(self) -> int:
        return self.axes[2].points * self.axes[3].points

    @property
    def chunk(self) -> int:
        """The most terms summed in one register. Winograd's transforms magnify what that rounds off."""
        return CHUNK if self.points == 1 else CHUNK // 2 if self.points <= 16 else CHUNK * 3 // 8

    @property
    def slides(self) -> bool:
        """Whether a tile is several rows of a staged box."""
        return self.axes[2].lanes > 1

    @property
    def slots(self) -> int:
        return math.prod([axis.slots for axis in self.axes])

    def box_sizes(self) -> tuple[int, int, int, int]:
        """A box's staged pixels, operand pixels, product rows and outputs."""
        staged = operand = rows = outputs = 1
        for axis, units in zip(self.axes, self.units, strict=True):
            extent = axis.staging(units).extent
            staged *= extent
            operand *= axis.operand_extent(units) if axis.points > 1 else extent
            rows *= units * axis.unit_rows
            outputs *= units * axis.unit
        return staged, operand, rows, outputs
