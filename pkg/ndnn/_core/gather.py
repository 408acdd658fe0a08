"""Weighted gathers along one axis, which are what resizing, its gradient and pooling's gradients have in common.

Each *target* is a weighted sum of a few evenly spaced *sources*, its taps. In a resize, the sources are inputs and the
targets are outputs. In a gradient it is the other way round. A tap whose weight is 0 plays no part.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

from .device import Device, Kernel, make_kernel
from .geometry import ceil_div
from .problems import Axis, PoolProblem
from .types import INT32, Array, DType, pooled_type


class Rule(IntEnum):
    NEAREST = 0  # the input at the whole part of the output's position
    LINEAR = 1  # the inputs on both sides of it
    NEAREST_ADJOINT = 2
    LINEAR_ADJOINT = 3
    WINDOWS = 4  # the windows that hold the input, each over its divisor
    ADAPTIVE_WINDOWS = 5
    WINDOW_STARTS = 6  # the window that starts at this place of the padded axis, times `kernel` over its divisor
    FILTERED = 7  # the inputs within the `radius` of the output's position, weighed by a `Filter` of their distance
    FILTERED_ADJOINT = 8


class Filter(IntEnum):
    """A function of the distance in `width`s. The cubic ones are Keys's, with a slope of `a` at a distance of 1."""

    NONE = 0
    CUBIC = 1  # with an `a` of -3/4. Taps beyond the data give their weights to its ends.
    # These widen as an axis shrinks. Taps beyond the data are dropped, and the others are scaled to a sum of 1.
    ANTIALIASED_LINEAR = 2
    ANTIALIASED_CUBIC = 3  # with an `a` of -1/2


_RESIZING = Rule.NEAREST, Rule.LINEAR, Rule.FILTERED  # whose sources are inputs


class Gather(NamedTuple):
    """By default, that of an axis which the array lacks."""

    rule: Rule = Rule.NEAREST
    axis: Axis = Axis()  # of the forward operator
    # In a resize, output i lies at (i * step + start) / unit. Unless it has a filter, that is clipped to the data.
    step: int = 1
    start: int = 0
    unit: int = 1
    exclusive: bool = True  # whether a window's divisor leaves out padding
    filter: Filter = Filter.NONE

    @property
    def width(self) -> int:
        """Of each lobe of the filter, as a multiple of 1 / unit."""
        return self.unit if self.filter == Filter.CUBIC else max(self.unit, self.step)

    @property
    def radius(self) -> int:
        """The distance at which the filter ends, as a multiple of 1 / unit."""
        return self.width if self.filter == Filter.ANTIALIASED_LINEAR else 2 * self.width

    @property
    def sources(self) -> int:
        return self.axis.size if self.rule in _RESIZING else self.axis.out

    @property
    def targets(self) -> int:
        axis = self.axis
        if self.rule == Rule.WINDOW_STARTS:  # up to the last window, and to a start that would hold each input
            end = axis.before + axis.size
            return max((axis.out - 1) * axis.stride + 1, end - axis.span + 1, min(axis.dilation, end))
        return axis.out if self.rule in _RESIZING else axis.size

    @property
    def is_identity(self) -> bool:
        return self.axis == Axis(size=self.axis.size, out=self.axis.size)

    @property
    def tap_step(self) -> int:
        """The sources from one tap to the next."""
        axis = self.axis
        return axis.dilation // math.gcd(axis.dilation, axis.stride) if self.rule == Rule.WINDOWS else 1

    @property
    def stride_inverse(self) -> int:
        """Modulo `tap_step`, and of the stride without the factors that it shares with the dilation."""
        axis = self.axis
        return pow(axis.stride // math.gcd(axis.dilation, axis.stride), -1, self.tap_step)

    @property
    def extent(self) -> int:
        """A bound on the sources from a target's first tap to its last."""
        axis = self.axis
        extents = {
            Rule.LINEAR: 2,
            Rule.NEAREST_ADJOINT: ceil_div(self.unit, self.step),
            Rule.LINEAR_ADJOINT: ceil_div(2 * self.unit, self.step),
            Rule.FILTERED: ceil_div(2 * self.radius, self.unit),
            Rule.FILTERED_ADJOINT: ceil_div(2 * self.radius, self.step),
            Rule.WINDOWS: ceil_div(axis.span, axis.stride),
            Rule.ADAPTIVE_WINDOWS: ceil_div(axis.out, axis.size) + 1,
        }
        return min(extents.get(self.rule, 1), self.sources)

    @property
    def most_taps(self) -> int:
        return ceil_div(self.extent, self.tap_step)

    @property
    def period(self) -> tuple[int, int]:
        """Away from the ends, the weights repeat after so many targets, and so many sources."""
        if self.rule in (Rule.WINDOWS, Rule.WINDOW_STARTS):
            return self.axis.stride, 1
        if self.rule == Rule.ADAPTIVE_WINDOWS:
            targets, sources = self.axis.size, self.axis.out
        else:
            targets, sources = (self.unit, self.step) if self.rule in _RESIZING else (self.step, self.unit)
        common = math.gcd(targets, sources)
        return targets // common, sources // common

    @property
    def margin(self) -> int:
        """A bound on the targets at each end whose weights do not repeat."""
        if self.rule == Rule.FILTERED:
            return ceil_div(self.radius + self.unit, self.step)
        if self.rule == Rule.FILTERED_ADJOINT:  # the inputs of those outputs
            return ceil_div(2 * self.radius + self.step, self.unit) + 1
        return self.axis.span + self.targets // self.sources + 1

    def reach(self, targets: int) -> int:
        """A bound on the sources from the first tap of so many neighbouring targets to their last."""
        period, shift = self.period
        return min(ceil_div((targets - 1) * shift, period) + self.extent + 1, self.sources)


class GatherProblem(NamedTuple):
    """A gather along each axis of (outer, depth, height, width, inner). Make it with `gather_problem`."""

    dtype: DType  # of the source, which may be one of IMAGE_INTEGERS
    outer: int
    gathers: tuple[Gather, ...]  # always three
    inner: int
    widens: bool = False  # whether integers become float32. If not, every rule is NEAREST.

    @property
    def target_dtype(self) -> DType:
        return pooled_type(self.dtype, self.widens)

    def kernel(self, source: Array, target: Array, /) -> None:
        """A target with no taps is 0, and one whose only weight is 1 is an exact copy."""


def gather_problem(dtype: DType, outer: int, gathers: Sequence[Gather], inner: int) -> GatherProblem:
    """Axes at either end that stay as they are join `outer` and `inner`."""
    gathers = list(gathers)
    while gathers and gathers[-1].is_identity:
        inner *= gathers.pop().targets
    while gathers and gathers[0].is_identity:
        outer *= gathers.pop(0).targets
    if not gathers:
        outer, inner = 1, outer * inner
    return GatherProblem(dtype=dtype, outer=outer, gathers=(Gather(),) * (3 - len(gathers)) + (*gathers,), inner=inner)


def window_gathers(pool: PoolProblem) -> list[Gather]:
    """For each axis, the windows that hold each input."""

    def along(axis: Axis) -> Gather:
        if pool.adaptive and axis.size % axis.out:
            return Gather(rule=Rule.ADAPTIVE_WINDOWS, axis=Axis(size=axis.size, out=axis.out))
        if pool.adaptive:
            axis = Axis(size=axis.size, out=axis.out, kernel=axis.size // axis.out, stride=axis.size // axis.out)
        return Gather(rule=Rule.WINDOWS, axis=axis, exclusive=pool.exclusive)

    return [along(axis) for axis in pool.axes]


def finding_indices(device: Device, pool: PoolProblem, by_indices: Kernel) -> Kernel:
    """The kernel of a MaxPoolGradientProblem, from one that needs indices. It pools `x` again if there are none."""
    find = make_kernel(device, pool._replace(indices=True))

    def kernel(dy: Array, x: Array | None, indices: Array | None, dx: Array, /) -> None:
        if indices is None:
            indices = device.empty(dy.shape, INT32)
            find(x, device.empty(dy.shape, pool.dtype), indices)
        by_indices(dy, None, indices, dx)

    return kernel
