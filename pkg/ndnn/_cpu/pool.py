"""Plans for pyx/_pool.pyx: the simplest form of a problem, what the lanes of vectors hold, and the tiles."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from .._backend import Axis, PoolKernel, PoolProblem

PASS_BYTES = 16 << 10  # so that a pass's result is still in the first-level cache for the next
SCRATCH_ELEMENTS = 1 << 19  # at most 8 MB, with indices
LEAST_TASK_BYTES, MOST_TASK_BYTES = 32 << 10, 256 << 10  # of input
THREADED_FROM = 20_000  # estimated cycles
ENOUGH_TASKS = 64
LONGEST_SUM = 128  # terms added in turn, for a relative error under 3e-6 in float32
WITHIN_SUMS = 4  # vectors of sums that a window is spread over, when its taps fill the lanes


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Windows(NamedTuple):
    """An `Axis`. If `spare` is not 0, its windows are adaptive, and `kernel` bounds their length."""

    size: int = 1
    out: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    spare: int = 0
    pooled: bool = False

    @property
    def taps(self) -> int:
        return min(self.kernel, _ceil_div(self.size, self.dilation))

    @property
    def is_global(self) -> bool:
        return self.out == 1 and self.kernel == self.size and self.dilation == 1 and not self.before

    @property
    def interior(self) -> int:
        """How many windows are evenly spaced and clear of both edges."""
        last = min((self.size - 1 - (self.kernel - 1) * self.dilation + self.before) // self.stride, self.out - 1)
        return 0 if self.spare else max(last + 1 - _ceil_div(self.before, self.stride), 0)

    def reach(self, outputs: int, taps: int) -> int:
        """The most inputs that consecutive windows span, each cut to `taps`."""
        starts = (outputs - 1) * self.stride + _ceil_div((outputs - 1) * self.spare, self.out)
        clipping = self.dilation - 1 if self.before and outputs > 1 else 0
        return min(self.size, starts + clipping + (taps - 1) * self.dilation + 1)


def _windows(axis: Axis, adaptive: bool) -> Windows:
    windows = Windows(*axis)
    if adaptive:
        stride, spare = divmod(axis.size, axis.out)
        windows = Windows(axis.size, axis.out, stride + 2 * (spare > 0), stride, spare=spare)
    unchanged = windows.out == windows.size and windows.kernel == 1 and not windows.before
    return windows._replace(pooled=not unchanged or (windows.stride > 1 and windows.size > 1))


def _simplified(problem: PoolProblem, lanes: int) -> tuple[int, tuple[Windows, ...], int]:
    """Planes, three axes and channels, with as few axes in use as can be."""
    planes, channels = problem.outer, problem.inner
    axes = [_windows(axis, problem.adaptive) for axis in problem.axes]
    axes = [axis for axis in axes if axis.pooled or axis.size > 1]
    if not problem.indices:
        while axes and not axes[-1].pooled:
            channels *= axes.pop().size
        while axes and not axes[0].pooled:
            planes *= axes.pop(0).size
    # With a few channels, rows are what fills the vectors.
    while len(axes) > 1 and axes[-1].is_global and axes[-2].is_global and not 1 < channels < 4 * lanes:
        size = axes.pop().size * axes.pop().size
        axes.append(Windows(size, 1, size, pooled=True))
    axes = [Windows()] * (3 - len(axes)) + axes
    if not any(axis.pooled for axis in axes):
        axes[-1] = axes[-1]._replace(pooled=True)
    return planes, tuple(axes), channels


def _within_cost(axis: Windows, width: int, lanes: int) -> float:
    """Cycles for one row, with the taps of one window in the lanes."""
    usable = width == 1 and axis.dilation == 1 and axis.taps >= lanes
    return axis.out * (axis.taps / lanes + 8) if usable else math.inf


def _beside_cost(axis: Windows, width: int, lanes: int) -> float:
    """Cycles for one row, with different windows in the lanes."""
    vector = 0.6 * axis.taps + 1
    flat = axis.interior if axis.stride == 1 or (axis.stride == 2 and width == 1) else 0
    flat_vectors = flat * width / lanes
    if axis.size != axis.out * axis.stride or 2 * flat <= axis.out:  # each row ends on its own
        flat *= axis.stride == 1 or flat >= lanes
        flat_vectors = _ceil_div(flat * width, lanes) + 1
    return flat_vectors * axis.stride * vector * (flat > 0) + (axis.out - flat) * (_ceil_div(width, lanes) * vector + 2)


def _cost(planes: int, axes: Sequence[Windows], channels: int, transposed_axis: int | None, lanes: int) -> float:
    """Estimated cycles for all passes."""
    cost, rows = 0.0, planes
    for at, axis in enumerate(axes):
        width = channels * math.prod(later.size for later in axes[at + 1 :])
        if at == transposed_axis:
            columns = axis.size * width, channels * math.prod(later.out for later in axes[at:])
            blocks = _ceil_div(rows, lanes) * sum(_ceil_div(count, lanes) for count in columns if count > 1)
            return cost + 3 * lanes * blocks + _cost(1, axes[at:], channels * rows, None, lanes)
        if axis.pooled:
            cost += rows * min(_beside_cost(axis, width, lanes), _within_cost(axis, width, lanes))
        rows *= axis.out
    return cost


class Plan:
    """How to cut a problem into tasks. A tile is (planes, depth, height, width, channels) of the result."""

    def __init__(self, problem: PoolProblem, lanes: int) -> None:
        self.planes, self.axes, self.channels = planes, axes, channels = _simplified(problem, lanes)
        self.shape = planes, *(axis.out for axis in axes), channels
        pooled = [at for at, axis in enumerate(axes) if axis.pooled]
        choices = [None, *pooled] if channels < 2 * lanes else [None]
        costs = {choice: _cost(planes, axes, channels, choice, lanes) for choice in choices}
        self.transposed_axis = min(costs, key=costs.__getitem__)
        self.within = self.transposed_axis is None and (
            _within_cost(axes[-1], channels, lanes) < _beside_cost(axes[-1], channels, lanes)
        )
        self.threaded = costs[self.transposed_axis] >= THREADED_FROM
        self.pieces = [min(axis.taps, LONGEST_SUM) if problem.average else axis.taps for axis in axes]
        if self.within:
            self.pieces[-1] = min(axes[-1].taps, self.pieces[-1] * WITHIN_SUMS * lanes)
        self.tile = list(self.shape)
        self._fit_cache(pooled[0], lanes, max(problem.dtype.itemsize, 4))
        self._fit_scratch()
        self.parted_axis = max(pooled, key=lambda at: min(axes[at].taps, ENOUGH_TASKS // 4))
        self.parts = self._parts(costs[self.transposed_axis])

    def _inputs(self) -> list[int]:
        """The shape of what one round of passes reads."""
        reaches = map(Windows.reach, self.axes, self.tile[1:4], self.pieces)
        return [self.tile[0], *reaches, self.tile[4]]

    @property
    def pass_size(self) -> int:
        """The most elements that a pass writes."""
        shape, most = self._inputs(), 0
        for at, axis in enumerate(self.axes):
            if at == self.transposed_axis:
                most = max(most, math.prod(shape))
            shape[at + 1] = self.tile[at + 1]
            if axis.pooled:
                most = max(most, math.prod(shape))
        return most

    @property
    def held_tiles(self) -> int:
        """How many results for a tile a task may hold at once: two for each halving of its windows."""
        counts = (_ceil_div(axis.taps, piece) for axis, piece in zip(self.axes, self.pieces, strict=True))
        return 1 + 2 * sum((count - 1).bit_length() for count in counts)

    def _least_tile(self, first_axis: int, lanes: int) -> list[int]:
        """Below this, vectors would be part empty, or neighbouring tiles would repeat much of each other's work."""
        least = [1, 1, 1, 1, 256]
        for at, axis in enumerate(self.axes):
            if at > first_axis or at == self.transposed_axis:
                least[at + 1] = min(4 * (axis.reach(1, axis.taps) - 1) // max(axis.stride, 1), 1024) or 1
        least[3] = max(least[3], _ceil_div(4 * lanes, self.channels))
        if self.transposed_axis is not None:
            rows = 2 * lanes
            for dim in reversed(range(self.transposed_axis + 1)):
                least[dim] = max(least[dim], rows)
                rows = _ceil_div(rows, self.shape[dim])
        return least

    def _fit_cache(self, first_axis: int, lanes: int, itemsize: int) -> None:
        """Shrink the tile, outermost dimension first."""
        total = self.planes * self.channels * math.prod(axis.size for axis in self.axes)
        share = min(max(total * itemsize // ENOUGH_TASKS, LEAST_TASK_BYTES), MOST_TASK_BYTES)
        for dim, least in enumerate(self._least_tile(first_axis, lanes)):
            while self.tile[dim] > least:
                reads = math.prod(self._inputs()) * (self.held_tiles // 2 + 1) * itemsize
                excess = max(self.pass_size * itemsize / PASS_BYTES, reads / share)
                if excess <= 1:
                    break
                self.tile[dim] = max(int(self.tile[dim] / excess), least)
            even = _ceil_div(self.shape[dim], _ceil_div(self.shape[dim], self.tile[dim]))
            whole_vectors = dim == 4 or (
                dim == self.transposed_axis or (dim == 0 and self.transposed_axis == first_axis)
            )
            self.tile[dim] = min(_ceil_div(even, lanes) * lanes, self.shape[dim]) if whole_vectors else even

    def _fit_scratch(self) -> None:
        """Halve whatever makes the tile's input longest, until the buffers fit."""
        while 2 * self.pass_size + self.held_tiles * math.prod(self.tile) > SCRATCH_ELEMENTS:
            extents = list(map(max, self._inputs(), self.tile))
            dim = extents.index(max(extents))
            if 1 <= dim <= 3 and self.tile[dim] < self.pieces[dim - 1]:
                self.pieces[dim - 1] = _ceil_div(self.pieces[dim - 1], 2)
            else:
                self.tile[dim] = _ceil_div(self.tile[dim], 2)

    def _parts(self, cost: float) -> int:
        """Among how many tasks to share each window, where a few long ones would leave threads idle."""
        tiles = math.prod(map(_ceil_div, self.shape, self.tile))
        if 2 * tiles > ENOUGH_TASKS:
            return 1
        wanted = min(ENOUGH_TASKS, int(cost) // THREADED_FROM * 2) // tiles
        room = SCRATCH_ELEMENTS // 2 // (tiles * math.prod(self.tile))
        return max(min(wanted, room, self.axes[self.parted_axis].taps // 8), 1)


def plan(module: Any, problem: PoolProblem) -> PoolKernel:
    return module.Kernel(problem, Plan(problem, module.lanes))
