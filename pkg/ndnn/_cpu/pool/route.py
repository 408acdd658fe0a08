"""The simplest form of a pooling problem, and the cheapest passes through it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import product
from typing import NamedTuple

from ..._core.geometry import ceil_div
from ..._core.problems import Axis, PoolProblem

UNROLL = 4  # vectors that the kernels reduce side by side
LONGEST_SUM = 128  # terms added in turn, for a relative error under 3e-6 in float32
CACHED_ELEMENTS = 8192  # what the first-level cache holds

# Cycles for one vector, measured on Zen 3.
TAP_CYCLES = 0.75
STORE_CYCLES = 1.5
SCAN_CYCLES = 6.5
TRANSPOSE_CYCLES = 4
MEMORY_CYCLES = 2.5
RAGGED_SLOWDOWN = 5
SHORT_FUSED_SLOWDOWN = 1.7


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
    pooled: bool = False  # or else each output is the input at its place

    @property
    def taps(self) -> int:
        """No window holds more elements."""
        return min(self.kernel, ceil_div(self.size, self.dilation))

    @property
    def is_global(self) -> bool:
        return self.out == 1 and self.kernel == self.size and self.dilation == 1 and not self.before

    @property
    def interior(self) -> int:
        """How many windows are evenly spaced and clear of both edges."""
        if self.spare:
            return 0
        last = min((self.size - 1 - (self.kernel - 1) * self.dilation + self.before) // self.stride, self.out - 1)
        return max(last + 1 - ceil_div(self.before, self.stride), 0)

    def reach(self, outputs: int, taps: int) -> int:
        """The most inputs that consecutive windows span, each cut to `taps`."""
        starts = (outputs - 1) * self.stride + ceil_div((outputs - 1) * self.spare, self.out)
        clipping = self.dilation - 1 if self.before and outputs > 1 else 0
        return min(self.size, starts + clipping + (taps - 1) * self.dilation + 1)


class Geometry(NamedTuple):
    planes: int
    axes: tuple[Windows, ...]  # three, of which at least one is pooled
    channels: int


class Route(NamedTuple):
    """The passes that a tile takes."""

    cycles: float  # estimated for the whole problem
    transposed_axis: int | None  # from this axis on, the dimensions before it lie in the lanes
    fused_axis: int | None  # reduced in the next axis's pass
    walks: tuple[str, ...]  # for each axis, as in pyx/pool/fold.pxi


def _windows(axis: Axis, adaptive: bool) -> Windows:
    windows = Windows(*axis)
    if adaptive:
        stride, spare = divmod(axis.size, axis.out)
        windows = Windows(axis.size, axis.out, stride + 2 * (spare > 0), stride, spare=spare)
    unchanged = windows.out == windows.size and windows.kernel == 1 and not windows.before  # so the stride is moot
    return windows._replace(pooled=not unchanged)


def _global(size: int) -> Windows:
    return Windows(size, 1, size, pooled=True)


def simplify(problem: PoolProblem, lanes: int) -> Geometry:
    planes, channels = problem.outer, problem.inner
    axes = [_windows(axis, problem.adaptive) for axis in problem.axes]
    axes = [axis for axis in axes if axis.pooled or axis.size > 1]
    if not problem.indices:
        while axes and not axes[-1].pooled:
            channels *= axes.pop().size
        while axes and not axes[0].pooled:
            planes *= axes.pop(0).size
    while len(axes) > 1 and axes[-1].is_global and axes[-2].is_global:
        axes.append(_global(axes.pop().size * axes.pop().size))
    if 0 < len(axes) < 3 and axes[-1].is_global and 1 < channels < UNROLL * lanes:
        # A few channels fill vectors only if several pixels make a row.
        size, least = axes[-1].size, ceil_div(2 * UNROLL * lanes, channels)
        if row := next((row for row in range(least, min(size // 4, 4096)) if size % row == 0), None):
            axes[-1:] = _global(size // row), _global(row)
    axes = [Windows()] * (3 - len(axes)) + axes
    if not any(axis.pooled for axis in axes):
        axes[-1] = axes[-1]._replace(pooled=True)
    return Geometry(planes, tuple(axes), channels)


def _beside_cycles(axis: Windows, width: int, above: Windows, lanes: int) -> float:
    waiting = 3 if axis.taps > 16 and width < UNROLL * lanes else 1  # each tap for the one before it
    alone = above.taps * (TAP_CYCLES * waiting * axis.taps + (axis.taps > 3 + (width == 1))) + STORE_CYCLES
    # Windows that follow each other in memory are taken as one flat row.
    flat = axis.interior if axis.stride == 1 or (axis.stride == 2 and width == axis.dilation == 1) else 0
    flat_vectors = flat * width / lanes
    if axis.size != axis.out * axis.stride or 2 * flat <= axis.out or above.stride > 1:  # each row ends on its own
        flat *= flat * width >= lanes
        flat_vectors = ceil_div(flat * width, lanes) + 0.5 if flat else 0
    packed = (lanes - width) // max(axis.stride * width, 1) + 1
    if not flat and lanes >= 8 and packed > 1:  # or else a vector may yet hold several
        flat = max(axis.interior - lanes // width, 0)
        return flat / packed * (alone + 2 * (above.taps - 1)) + (axis.out - flat) * alone
    dealing = (axis.stride == 2) * above.taps * (0.5 + axis.taps % 2 * 2.5 * TAP_CYCLES)
    border = 1.5 * alone if flat and axis.taps > 3 else alone  # each has a length of its own
    return flat_vectors * (alone + dealing) + (axis.out - flat) * ceil_div(width, lanes) * border


def _best_walk(axis: Windows, width: int, above: Windows, lanes: int, reduction: str) -> tuple[float, str]:
    """The cycles for one row, and the walk that takes the fewest. `above` is an axis that shares the pass."""
    walks = [(_beside_cycles(axis, width, above, lanes), "beside")]
    if axis.dilation == 1 and not above.pooled:
        if width == 1 and axis.taps >= lanes:
            walks.append((axis.out * (axis.taps / lanes + (4 if axis.out == 1 else 10)), "within"))
        cluster = min(axis.taps // max(axis.stride, 1), axis.out)
        if cluster > 1 and reduction != "argmax":
            waiting = 2 if width < UNROLL * lanes else 1
            vector = waiting * (axis.taps / cluster + axis.stride + SCAN_CYCLES)
            walks.append((axis.out * ceil_div(width, lanes) * vector, "scan"))
    return min(walks)


def _route(geometry: Geometry, transposed: int | None, fused: int | None, lanes: int, reduction: str) -> Route:
    rows, axes, channels = geometry
    reading = MEMORY_CYCLES * rows * channels * math.prod(min(axis.size, axis.out * axis.taps) for axis in axes) / lanes
    passes, walks = [], []
    for at, axis in enumerate(axes):
        later = math.prod(each.size for each in axes[at + 1 :])
        if at == transposed:
            columns = axis.size * later * channels, channels * math.prod(each.out for each in axes[at:])
            blocks = ceil_div(rows, lanes) * sum(ceil_div(count, lanes) for count in columns if count > 1)
            spilling = 1 + (later > 1) * columns[0] * lanes / CACHED_ELEMENTS  # whole planes are transposed
            # Rows that windows do not read to the end are transposed one by one.
            is_ragged = any(each.reach(each.out, each.taps) < each.size for each in axes[at + 1 :])
            passes.append(TRANSPOSE_CYCLES * lanes * blocks * spilling * (RAGGED_SLOWDOWN if is_ragged else 1))
            rows, channels = 1, channels * rows
        cycles, walk = _best_walk(
            axis, later * channels, axes[at - 1] if at - 1 == fused else Windows(), lanes, reduction
        )
        if axis.pooled and at != fused:
            is_short = at - 1 == fused and transposed is None and axis.out * later * channels < 2 * lanes
            passes.append(rows * cycles * (SHORT_FUSED_SLOWDOWN if is_short else 1))
        walks.append(walk)
        rows *= axis.out
    # The first pass works while it waits for memory.
    return Route(math.hypot(passes[0], reading) + sum(passes[1:]), transposed, fused, tuple(walks))


def routes(geometry: Geometry, lanes: int, reduction: str) -> Iterator[Route]:
    pooled = [at for at, axis in enumerate(geometry.axes) if axis.pooled]
    transposable = pooled if geometry.channels < 2 * lanes else []
    for transposed, fused in product([None, *transposable], [None, *(at for at in pooled if at + 1 in pooled)]):
        if fused is None or transposed != fused + 1:
            yield _route(geometry, transposed, fused, lanes, reduction)
