"""Chooses a convolution's scheme from shapes alone, and never from the thread count."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from operator import itemgetter
from typing import Any

from .._backend import FLOAT32, Axis, ConvProblem
from .._geometry import ceil_div
from .conv_cost import Estimate
from .conv_scheme import AxisScheme, Scheme
from .scratch import even_part, round_up

_UNIT_BOX = (1, 1, 1, 1)
_EXACT_UP_TO = 64
_CYCLES_OF = itemgetter(0)
_BLOCKS = (32, 16, 64)  # output channels in a task; the first is tried first
MOST_SCRATCH = 8 * 1024 * 1024
_MOST_TAPS = 512  # for the methods that do not cut a window into chunks
_MOST_FLOAT32_POINTS = 36  # in both axes together; more lose too much precision


def _winograd_choices(axis: Axis) -> list[AxisScheme]:
    choices = [AxisScheme(axis)]
    if axis.kernel > axis.stride and 1 in (axis.stride, axis.dilation):
        taps = ceil_div(axis.kernel, axis.stride)
        # Pieces must fill their tiles, or the transform would read inputs that the guard does not look at.
        choices += [AxisScheme(axis, points) for points in (4, 6, 8) if taps < points or taps % (points // 2) == 1]
    return choices


def smallest_schemes(kernels: Any, problem: ConvProblem, winograd: bool = True) -> Iterator[Scheme]:
    """Every method that applies, each with its smallest box."""
    method, panel, groups = kernels.Method, kernels.panel, problem.groups
    channels, outputs = problem.in_channels // groups, problem.out_channels // groups
    batch, depth, height, width = map(AxisScheme, (Axis(problem.batch, problem.batch), *problem.axes))
    block = even_part(outputs, _BLOCKS[0], panel)

    yield Scheme(method.DIRECT, (batch, depth, height, width), _UNIT_BOX, 1, block)
    taps = math.prod(axis.kernel for axis in problem.axes)
    sliding = AxisScheme(height.axis, lanes=kernels.widest)
    if channels == outputs == 1 < groups and taps <= _MOST_TAPS:
        if problem.x_channels_last and problem.y_channels_last:
            together = even_part(groups, 256, panel)
            axes = batch, depth, height, AxisScheme(width.axis, lanes=kernels.widest)
            yield Scheme(method.DEPTHWISE, axes, _UNIT_BOX, min(together, groups), together)
        else:
            yield Scheme(method.STAGED_DEPTHWISE, (batch, depth, sliding, width), _UNIT_BOX, min(panel, groups), panel)
    transposes = problem.x_channels_last or problem.y_channels_last
    together = even_part(groups, 2 * kernels.lanes // min(channels, outputs) if transposes else 1)
    planar = AxisScheme(width.axis, lanes=kernels.lanes)
    yield Scheme(method.PLANAR, (batch, depth, height, planar), _UNIT_BOX, together, _planar_block(together, outputs))
    if outputs <= 4 and height.axis.kernel > 1 and taps * channels <= _MOST_TAPS:
        yield Scheme(method.PLANAR, (batch, depth, sliding, planar), _UNIT_BOX, together, together * outputs)
    if winograd and taps <= _MOST_TAPS:
        for down in _winograd_choices(height.axis):
            for across in _winograd_choices(width.axis):
                points = down.points * across.points
                if points > 1 and (points <= _MOST_FLOAT32_POINTS or problem.dtype != FLOAT32):
                    yield Scheme(method.WINOGRAD, (batch, depth, down, across), _UNIT_BOX, 1, block)


def _planar_block(groups: int, outputs: int) -> int:
    return groups * outputs if groups > 1 else min(outputs, even_part(outputs, 48, 6))


def larger_box(kernels: Any, problem: ConvProblem, scheme: Scheme) -> Scheme | None:
    """Grow the box along the axis where that saves most of what neighbouring boxes both read."""

    def grown(count: int, total: int) -> int:
        return ceil_div(total, max(total // (count + ceil_div(count, 3)), 1))

    best, best_saving = None, 0.0
    for index in (3, 2, 1):
        axis, units = scheme.axes[index], scheme.units[index]
        if units < axis.units:
            more = max(grown(units, axis.units), units + 1)
            overhead = 24 if index == 3 else 0  # short rows are slow to stage and emit
            saving = (axis.staging(units).extent + overhead) / units / ((axis.staging(more).extent + overhead) / more)
            saving **= 1 / math.log(more / units)
            if saving > best_saving:
                best, best_saving = (index, more), saving
    if best is None:
        if scheme.method == kernels.Method.PLANAR and scheme.box_groups < problem.groups:
            groups = max(grown(scheme.box_groups, problem.groups), scheme.box_groups + 1)
            return scheme._replace(box_groups=groups, block=groups * (problem.out_channels // problem.groups))
        if scheme.units[0] == problem.batch:
            return None
        best = 0, max(grown(scheme.units[0], problem.batch), scheme.units[0] + 1)
    index, more = best
    return scheme._replace(units=(*scheme.units[:index], more, *scheme.units[index + 1 :]))


def best_box(kernels: Any, problem: ConvProblem, smallest: Scheme) -> tuple[float, Scheme]:
    best, scheme = (math.inf, smallest), smallest
    while True:
        estimate = Estimate(kernels, problem, scheme)
        is_last_resort = scheme is smallest and scheme.method == kernels.Method.DIRECT
        if estimate.scratch_bytes > MOST_SCRATCH and not is_last_resort:
            return best
        cycles = estimate.cycles()
        if cycles < best[0]:
            best = cycles, scheme
        larger = larger_box(kernels, problem, scheme) if estimate.has_room_to_grow else None
        if larger is None or cycles > 1.15 * best[0]:
            return best
        scheme = larger


def _least_cycles(kernels: Any, problem: ConvProblem, scheme: Scheme) -> float:
    """What the multiplications alone take."""
    tiles = math.prod([axis.units * axis.unit_rows * axis.lanes for axis in scheme.axes])
    outputs = problem.out_channels // problem.groups
    if scheme.method in (kernels.Method.DIRECT, kernels.Method.WINOGRAD):
        outputs = round_up(outputs, kernels.lanes)
    return tiles * scheme.slots * problem.in_channels * outputs / kernels.lanes / 2


@lru_cache(maxsize=1024)
def _search(kernels: Any, problem: ConvProblem, winograd: bool) -> tuple[float, Scheme]:
    bounds = [(_least_cycles(kernels, problem, each), each) for each in smallest_schemes(kernels, problem, winograd)]
    choices = [(math.inf, bounds[0][1])]
    for least, scheme in sorted(bounds, key=_CYCLES_OF):
        if 1.1 * least < min(map(_CYCLES_OF, choices)):
            choices.append(best_box(kernels, problem, scheme))
    _, scheme = min(choices, key=_CYCLES_OF)
    if scheme.method in (kernels.Method.DIRECT, kernels.Method.WINOGRAD):
        blocks = {even_part(problem.out_channels // problem.groups, most, kernels.panel) for most in _BLOCKS}
        for block in sorted(blocks - {scheme.block}):
            choices.append(best_box(kernels, problem, scheme._replace(block=block, units=_UNIT_BOX)))
    return min(choices, key=_CYCLES_OF)


def _rounded(axis: Axis) -> Axis:
    """A long axis, lengthened to one of four sizes in its octave."""
    out = axis.out if axis.out <= _EXACT_UP_TO else round_up(axis.out, 1 << axis.out.bit_length() - 3)
    return axis._replace(size=axis.size + (out - axis.out) * axis.stride, out=out)


def choose(kernels: Any, problem: ConvProblem, winograd: bool = True) -> tuple[float, Scheme]:
    """The cheapest scheme, and its cycles. A search takes milliseconds, so inputs of like size share one."""
    cycles, found = _search(kernels, problem._replace(axes=tuple(map(_rounded, problem.axes))), winograd)
    real = Axis(problem.batch, problem.batch), *problem.axes
    axes = tuple(AxisScheme(axis, like.points, like.lanes) for axis, like in zip(real, found.axes, strict=True))
    units = tuple(even_part(axis.units, most) for axis, most in zip(axes, found.units, strict=True))
    return cycles, found._replace(axes=axes, units=units)
