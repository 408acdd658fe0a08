"""Plans for pyx/_pool.pyx: a route of passes, and the tiles that take it."""

from __future__ import annotations

import math
from typing import Any

from ..._core.device import Kernel
from ..._core.geometry import ceil_div
from ..._core.problems import PoolProblem
from ..._core.types import WIDE
from ..compiled import Cpu, variant
from ..scratch import even_part
from .route import LONGEST_SUM, UNROLL, Windows, routes, simplify

PASS_BYTES = 64 << 10  # so that a pass's result is still in cache for the next
SCRATCH_ELEMENTS = 1 << 19  # at most 8 MB, with indices
MOST_TASK_BYTES = 512 << 10  # of input
LEAST_TASK_CYCLES = 10_000
ENOUGH_TASKS = 32
MOST_OVERLAPPING = 1 << 16  # windows of a tile along one axis; each may need an entry in a list of runs
STREAMED_CHANNELS = 256  # fewer, cut from a longer row, come slowly from memory


class Plan:
    """A tile is (planes, depth, height, width, channels) of the result. Long windows are reduced in `pieces`."""

    def __init__(self, problem: PoolProblem, lanes: int) -> None:
        self.reduction = "mean" if problem.average else "argmax" if problem.indices else "max"
        self.planes, self.axes, self.channels = geometry = simplify(problem, lanes)
        self.route = min(routes(geometry, lanes, self.reduction), key=lambda route: route.cycles)
        self.shape = self.planes, *(axis.out for axis in self.axes), self.channels
        self.tile = list(self.shape)
        self.pieces = [
            min(axis.taps, LONGEST_SUM * (UNROLL * lanes if walk == "within" else 1))
            if problem.average and walk != "scan"
            else axis.taps
            for axis, walk in zip(self.axes, self.route.walks, strict=True)
        ]
        tasks = min(int(self.route.cycles // LEAST_TASK_CYCLES), ENOUGH_TASKS)
        self.threaded = tasks > 1
        self._fit_cache(tasks, lanes, WIDE[problem.dtype].itemsize)
        self._fit_scratch()

        # Where a few long windows would leave threads idle, several tasks each take a part of every window.
        self.parted_axis = max(range(3), key=lambda at: min(self.axes[at].taps, 8 * ENOUGH_TASKS))
        room = SCRATCH_ELEMENTS // 2 // (self.tiles * math.prod(self.tile))
        self.parts = max(min(tasks // self.tiles, room, self.axes[self.parted_axis].taps // 8), 1)

    @property
    def tiles(self) -> int:
        return math.prod(map(ceil_div, self.shape, self.tile))

    @property
    def pass_size(self) -> int:
        """The most elements that a pass writes."""
        shape, most = self._inputs(), 0
        for at, axis in enumerate(self.axes):
            if at == self.route.transposed_axis:
                most = max(most, math.prod(shape))
            shape[at + 1] = self.tile[at + 1]
            if axis.pooled and at != self.route.fused_axis:
                most = max(most, math.prod(shape))
        return most

    @property
    def held_tiles(self) -> int:
        """How many results for a tile a task may hold at once: two for each halving of its windows."""
        counts = (ceil_div(axis.taps, piece) for axis, piece in zip(self.axes, self.pieces, strict=True))
        return 1 + 2 * sum((count - 1).bit_length() for count in counts)

    def _inputs(self) -> list[int]:
        """The shape of what one round of passes reads."""
        return [self.tile[0], *map(Windows.reach, self.axes, self.tile[1:4], self.pieces), self.tile[4]]

    def _least_tile(self, lanes: int) -> list[int]:
        """Below this, vectors would be part empty, or neighbouring tiles would repeat much of each other's work."""
        _, transposed, fused, walks = self.route
        first = next(at for at, axis in enumerate(self.axes) if axis.pooled)
        first_pass = () if first == transposed else (first, first + (first == fused))
        channels = UNROLL * lanes if "scan" in walks else STREAMED_CHANNELS
        least = [1, 1, 1, ceil_div(UNROLL * lanes, self.channels), channels]
        for at, axis in enumerate(self.axes):
            if at not in first_pass or walks[at] == "scan":
                overlap = (axis.reach(1, axis.taps) - axis.stride) / max(axis.stride, 1)  # in windows
                least[at + 1] = max(least[at + 1], min(math.ceil(4 * overlap), MOST_OVERLAPPING))
        if transposed is not None:
            rows = 2 * lanes
            for dim in reversed(range(transposed + 1)):
                least[dim] = max(least[dim], rows)
                rows = ceil_div(rows, self.shape[dim])
        return least

    def _fit_cache(self, tasks: int, lanes: int, itemsize: int) -> None:
        """Shrink the tile, outermost dimension first."""
        for dim, least in enumerate(self._least_tile(lanes)):
            while self.tile[dim] > least:
                sizes = self.pass_size / PASS_BYTES, math.prod(self._inputs()) / MOST_TASK_BYTES
                excess = max(itemsize * max(sizes), tasks / self.tiles)
                if excess <= 1:
                    break
                self.tile[dim] = max(int(self.tile[dim] / excess), least)
            unit = lanes if self._lies_in_lanes(dim) else 1
            self.tile[dim] = min(even_part(self.shape[dim], self.tile[dim], unit), self.shape[dim])

    def _lies_in_lanes(self, dim: int) -> bool:
        """Whether this dimension alone fills vectors: the channels, or the rows that are transposed."""
        rows = 0 if self.route.transposed_axis is None else self.route.transposed_axis + 1
        return dim == 4 or (dim < rows and math.prod(self.shape[dim + 1 : rows]) == 1)

    def _fit_scratch(self) -> None:
        """Halve whatever makes the tile or its input longest, until the buffers fit."""
        while 2 * self.pass_size + self.held_tiles * math.prod(self.tile) > SCRATCH_ELEMENTS:
            extents = list(map(max, self._inputs(), self.tile))
            dim = extents.index(max(extents))
            if 1 <= dim <= 3 and self.tile[dim] < self.pieces[dim - 1]:
                self.pieces[dim - 1] = ceil_div(self.pieces[dim - 1], 2)
            else:
                self.tile[dim] = ceil_div(self.tile[dim], 2)


def plan(cpu: Cpu, problem: PoolProblem) -> Kernel:
    module = variant("pool", cpu.isa, problem.dtype)
    return module.Kernel(problem, Plan(problem, module.lanes))
