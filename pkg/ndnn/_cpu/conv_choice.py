"""Chooses a convolution's scheme by an estimate of its cost, from shapes alone and never from the thread count.

Costs are in cycles of a core that does two vector FMAs in each.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from .._backend import FLOAT16, FLOAT32, WIDE, Axis, ConvProblem
from .conv_scheme import AxisScheme, Scheme
from .fc import CHUNK
from .scratch import ceil_div, even_part, round_up

_OWN_CACHE = 384 * 1024  # bytes that a task can count on in its core's cache
_SHARED_CACHE = 10 * 1024 * 1024
_SHARED_BYTES_PER_CYCLE, _MEMORY_BYTES_PER_CYCLE = 16, 5
_MOST_SCRATCH = 10 * 1024 * 1024
_CORES = 4  # that uneven shares and staging a box twice are priced for
_MOST_TAPS = 512  # for the methods that do not cut a window into chunks
_MOST_FLOAT32_POINTS = 36  # in both axes together; more lose too much precision


def _winograd_choices(axis: Axis) -> list[AxisScheme]:
    choices = [AxisScheme(axis)]
    if axis.kernel > axis.stride and 1 in (axis.stride, axis.dilation):
        choices += [AxisScheme(axis, points) for points in (4, 6, 8) if points > ceil_div(axis.kernel, axis.stride)]
    return choices


def smallest_schemes(kernels: Any, problem: ConvProblem, winograd: bool = True) -> Iterator[Scheme]:
    """Every method that applies, each with its smallest box."""
    method, panel, groups = kernels.Method, kernels.panel, problem.groups
    channels, outputs = problem.in_channels // groups, problem.out_channels // groups
    batch, depth, height, width = map(AxisScheme, (Axis(problem.batch, problem.batch), *problem.axes))
    unit_box = (1, 1, 1, 1)

    yield Scheme(method.DIRECT, (batch, depth, height, width), unit_box, 1, even_part(outputs, 64, panel))
    taps = math.prod(axis.kernel for axis in problem.axes)
    if channels == outputs == 1 < groups and problem.x_channels_last and problem.y_channels_last and taps <= _MOST_TAPS:
        together = even_part(groups, 256, panel)
        axes = batch, depth, height, AxisScheme(width.axis, lanes=kernels.widest)
        yield Scheme(method.DEPTHWISE, axes, unit_box, min(together, groups), together)
    transposes = problem.x_channels_last or problem.y_channels_last
    together = even_part(groups, 2 * kernels.lanes // min(channels, outputs) if transposes else 1)
    planar = AxisScheme(width.axis, lanes=kernels.lanes)
    yield Scheme(method.PLANAR, (batch, depth, height, planar), unit_box, together, _planar_block(together, outputs))
    if outputs <= 4 and height.axis.kernel > 1 and taps * channels <= _MOST_TAPS:
        axes = batch, depth, AxisScheme(height.axis, lanes=kernels.widest), planar
        yield Scheme(method.PLANAR, axes, unit_box, together, together * outputs)
    if winograd and taps <= _MOST_TAPS:
        for down in _winograd_choices(height.axis):
            for across in _winograd_choices(width.axis):
                points = down.points * across.points
                if points > 1 and (points <= _MOST_FLOAT32_POINTS or problem.dtype != FLOAT32):
                    block = even_part(outputs, panel if points > 8 else 64, panel)
                    yield Scheme(method.WINOGRAD, (batch, depth, down, across), unit_box, 1, block)


def _planar_block(groups: int, outputs: int) -> int:
    return groups * outputs if groups > 1 else min(outputs, even_part(outputs, 48, 6))


def _larger_box(kernels: Any, problem: ConvProblem, scheme: Scheme) -> Scheme | None:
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


def reads_in_place(kernels: Any, problem: ConvProblem, scheme: Scheme) -> bool:
    """Whether x is one row of pixels that a pointwise filter can read as it is."""
    pixels = problem.axes[2].size
    plain = problem.batch == problem.groups == 1 and problem.axes == (Axis(), Axis(), Axis(pixels, pixels))
    return plain and problem.x_channels_last and problem.dtype != FLOAT16 and scheme.method == kernels.Method.DIRECT


def _tile_cycles(rows: int, vectors: int, kernels: Any) -> float:
    """Cycles for one term of each sum. A tile with few sums waits on their latency."""
    tiles, across = ceil_div(rows, kernels.tile_rows), ceil_div(vectors * kernels.lanes, kernels.panel)
    return max(rows * vectors / 2, 4.5 * tiles * across)


def estimate(kernels: Any, problem: ConvProblem, scheme: Scheme) -> tuple[float, int]:
    """The cycles that a scheme takes, and the bytes that a task keeps in use."""
    method, lanes, itemsize, groups = kernels.Method, kernels.lanes, WIDE[problem.dtype].itemsize, problem.groups
    channels, outputs = problem.in_channels // groups, problem.out_channels // groups
    staged, operand, rows, pixels = scheme.box_sizes()
    planar, points, depth = scheme.method == method.PLANAR, scheme.points, scheme.slots * channels
    box_channels, box_outputs = scheme.box_groups * channels, scheme.box_groups * outputs
    vectors, blocks = ceil_div(box_outputs, lanes), ceil_div(box_outputs, scheme.block)
    width = scheme.axes[3].staging(scheme.units[3])

    lines = staged // width.length
    if planar == problem.x_channels_last:
        stage = lines * (60 + ceil_div(width.length, lanes) * ceil_div(box_channels, lanes) * lanes * 3)
    else:
        stage = lines * (60 + 4 * box_channels * planar) + staged * box_channels / lanes * 1.5
    if width.step > 2 and not problem.x_channels_last:
        stage += staged * box_channels
    out_width = scheme.units[3] * scheme.axes[3].unit
    if planar == problem.y_channels_last:
        emit = pixels / out_width * (40 * blocks + ceil_div(out_width, lanes) * vectors * lanes * 4)
    else:
        emit = pixels / out_width * 40 * blocks + 2 * (rows * box_outputs if planar else pixels * vectors)

    if reads_in_place(kernels, problem, scheme):
        stage = 0
    if scheme.slides:
        emit += 2 * (pixels // lanes - rows) * box_outputs
        product = pixels / lanes * box_outputs * (depth * 0.55 + 2)
    elif planar:
        tile_rows = min(outputs, kernels.tile_rows)
        product = round_up(rows, {1: 8, 2: 4}.get(tile_rows, 2)) * box_outputs * (depth * (0.53 + 0.2 / tile_rows) + 3)
    elif scheme.method == method.DEPTHWISE:
        stage, emit, product = staged * vectors, 0, pixels * (vectors * (depth * 0.6 + 3) + depth)
    else:
        runs = scheme.slots // (scheme.axes[3].slots if width.segments == scheme.axes[3].axis.dilation == 1 else 1)
        product = _tile_cycles(rows, vectors, kernels) * (depth + 3 * (points + depth // CHUNK) + runs)
        product += 40 * points * blocks

    in_use = staged * box_channels + pixels * scheme.block
    if points > 1:
        passes = (scheme.axes[2].points > 1) + (scheme.axes[3].points > 1)
        padded = round_up(channels, lanes) / lanes
        stage += staged * (padded * 1.5 + 5) + passes * 1.3 * points * operand * (
            padded if channels > 4 else channels / lanes
        )
        emit += passes * 1.1 * points * rows * vectors
        in_use = points * (operand * channels + rows * scheme.block) + pixels * scheme.block
    in_use *= itemsize
    if in_use > _OWN_CACHE:
        stage *= min(1 + 0.5 * math.log2(in_use / _OWN_CACHE), 2)
        product *= 1 + min(0.03 * math.log2(in_use / _OWN_CACHE), 0.08)

    weight_bytes = problem.out_channels * depth * itemsize
    bandwidth = _SHARED_BYTES_PER_CYCLE if weight_bytes <= _SHARED_CACHE else _MEMORY_BYTES_PER_CYCLE
    fetch = box_outputs * depth * itemsize / bandwidth if weight_bytes + in_use > _OWN_CACHE else 0
    compute = max(product, fetch) + 0.25 * min(product, fetch) + emit + 150 * blocks

    boxes = ceil_div(groups, scheme.box_groups)
    whole_boxes = groups / scheme.box_groups
    for axis, units in zip(scheme.axes, scheme.units, strict=True):
        boxes *= ceil_div(axis.units, units)
        whole_boxes *= axis.units / units
    cycles = (0.85 * whole_boxes + 0.15 * boxes) * (stage + compute) + 300 * boxes
    cycles += (_CORES - 1) / 2 * (stage + compute / blocks)
    if not problem.prepared and not planar:
        taps = math.prod(axis.kernel for axis in problem.axes)
        cycles += problem.out_channels / lanes * (4 * taps * channels + (5 * depth if points > 1 else 0))
        cycles += 30_000 * (points > 1)
    return cycles, in_use + itemsize * staged * box_channels


def best_box(kernels: Any, problem: ConvProblem, smallest: Scheme) -> tuple[float, Scheme]:
    best, scheme = (math.inf, smallest), smallest
    while True:
        cycles, in_use = estimate(kernels, problem, scheme)
        if in_use > _MOST_SCRATCH and (scheme is not smallest or scheme.method != kernels.Method.DIRECT):
            return best
        if cycles < best[0]:
            best = cycles, scheme
        larger = _larger_box(kernels, problem, scheme)
        if larger is None or cycles > 1.2 * best[0]:
            return best
        scheme = larger


def choose(kernels: Any, problem: ConvProblem, winograd: bool = True) -> tuple[float, Scheme]:
    """The cheapest scheme, and its cycles."""
    boxed = (best_box(kernels, problem, scheme) for scheme in smallest_schemes(kernels, problem, winograd))
    return min(boxed, key=lambda choice: choice[0])
