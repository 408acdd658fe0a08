"""A pooling problem in the form that the CPU's passes take: planes, a sweep for each of three axes, and channels."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from ..._core.geometry import ceil_div
from ..._core.problems import Axis, PoolProblem
from ..._core.types import FLOAT16
from ..boxes import AXES
from ..compiled import Kernels

_LEAST_ROWS = 4  # that a global window is cut into, to repay the second pass
_LONGEST_ROW = 4096  # which bounds the search for a divisor


class Reduction(IntEnum):
    MAX = 0
    MEAN = 1
    ARGMAX = 2  # the maximum and its index


class Sweep(NamedTuple):
    """How one axis is pooled."""

    axis: Axis = Axis()
    remainder: int = 0  # if not 0, windows are adaptive: size is out * stride + remainder, and `kernel` is a bound
    pooled: bool = False  # or else each output is the input at its place

    @property
    def most_taps(self) -> int:
        """In a window."""
        return min(self.axis.kernel, ceil_div(self.axis.size, self.axis.dilation))

    @property
    def is_global(self) -> bool:
        axis = self.axis
        return axis.out == 1 and axis.kernel == axis.size and axis.dilation == 1 and not axis.before

    @property
    def interior(self) -> int:
        """How many windows are evenly spaced and clear of both edges."""
        if self.remainder:
            return 0
        axis = self.axis
        last = min((axis.size - axis.span + axis.before) // axis.stride, axis.out - 1)
        return max(last + 1 - ceil_div(axis.before, axis.stride), 0)

    def reach(self, outputs: int, taps: int) -> int:
        """The most inputs that consecutive windows span, each cut to `taps`."""
        axis = self.axis
        starts = (outputs - 1) * axis.stride + ceil_div((outputs - 1) * self.remainder, axis.out)
        clipping = axis.dilation - 1 if axis.before and outputs > 1 else 0
        return min(axis.size, starts + clipping + (taps - 1) * axis.dilation + 1)


class Pooling(NamedTuple):
    planes: int
    sweeps: tuple[Sweep, ...]  # three, of which at least one is pooled
    channels: int
    is_float16: bool


def _sweep(axis: Axis, adaptive: bool) -> Sweep:
    remainder = 0
    if adaptive:
        stride, remainder = divmod(axis.size, axis.out)
        longest = stride + 2 if remainder else stride  # a window's ends are rounded outwards
        axis = Axis(size=axis.size, out=axis.out, kernel=longest, stride=stride)
    unchanged = axis.out == axis.size and axis.kernel == 1 and not axis.before  # so the stride is moot
    return Sweep(axis=axis, remainder=remainder, pooled=not unchanged)


def _global(size: int) -> Sweep:
    return Sweep(axis=Axis(size=size, out=1, kernel=size), pooled=True)


def arrange(kernels: Kernels, problem: PoolProblem) -> Pooling:
    """Use as few passes as will do, with rows that fill vectors."""
    planes = problem.outer
    channels = problem.inner
    unrolled = kernels.unroll * kernels.lanes
    sweeps = [_sweep(axis, problem.adaptive) for axis in problem.axes]
    sweeps = [sweep for sweep in sweeps if sweep.pooled or sweep.axis.size > 1]
    if not problem.indices:
        while sweeps and not sweeps[-1].pooled:
            channels *= sweeps.pop().axis.size
        while sweeps and not sweeps[0].pooled:
            planes *= sweeps.pop(0).axis.size
    while len(sweeps) > 1 and sweeps[-1].is_global and sweeps[-2].is_global:  # a volume's slices, each taken whole
        sweeps[-2:] = [_global(sweeps[-2].axis.size * sweeps[-1].axis.size)]
    if 0 < len(sweeps) < AXES and sweeps[-1].is_global and 1 < channels < unrolled:
        # A few channels fill vectors only if several pixels make a row. A photo's mean is then 20 times as fast.
        size = sweeps[-1].axis.size
        rows = range(ceil_div(2 * unrolled, channels), min(size // _LEAST_ROWS, _LONGEST_ROW))
        if row := next((row for row in rows if size % row == 0), None):
            sweeps[-1:] = _global(size // row), _global(row)
    sweeps = [Sweep()] * (AXES - len(sweeps)) + sweeps
    if not any(sweep.pooled for sweep in sweeps):
        sweeps[-1] = sweeps[-1]._replace(pooled=True)
    return Pooling(planes=planes, sweeps=tuple(sweeps), channels=channels, is_float16=problem.dtype == FLOAT16)
