"""Turns a convolution's scheme into the tables and scratch layout that its kernel runs on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from .._backend import WIDE, Array, Axis, ConvKernel, ConvProblem, Weights
from . import _runtime, conv_choice
from .conv_cost import reads_in_place
from .conv_scheme import Scheme, Staging
from .conv_weights import Packer, filter_sizes
from .fc import CHUNK
from .scratch import ceil_div, even_part, lay_out, odd_lines, round_up

_THREADED_CYCLES = 20_000
_FETCHED_FROM = 3 * 1024 * 1024
_CLASHING_STRIDE = 16384


def _pitches(extents: Sequence[int]) -> list[int]:
    return [math.prod(extents[index + 1 :]) for index in range(len(extents))]


def _offsets(positions: Iterable[Iterable[int]], pitches: Sequence[int]) -> list[int]:
    scaled = [[position * pitch for position in axis] for axis, pitch in zip(positions, pitches, strict=True)]
    return [sum(parts) for parts in itertools.product(*scaled)]


def _runs(pixels: Iterable[int], channels: int, chunk: int) -> list[int]:
    """The channels of `pixels` as flat (start, length) pairs: joined where they touch, and cut at each chunk's end."""
    runs: list[int] = []
    done = 0
    for pixel in pixels:
        start, stop = pixel * channels, (pixel + 1) * channels
        while start < stop:
            length = min(stop - start, chunk - done % chunk)
            if done % chunk and runs[-2] + runs[-1] == start:
                runs[-1] += length
            else:
                runs += start, length
            start, done = start + length, done + length
    return runs


def _tap_groups(
    scheme: Scheme, positions: Sequence[Sequence[int]], pitches: Sequence[int], channels: int, plane_stride: int
) -> list[tuple[int, int, int, int]]:
    """A window as TapGroups: up to three taps of a column that are staged in neighbouring rows."""
    _, depths, heights, widths = positions
    stride, most = scheme.axes[2].axis.stride, 3 if scheme.axes[2].axis.dilation == 1 else 1
    phases = [range(phase, len(heights), stride) for phase in range(min(stride, len(heights)))]
    columns = [phase[start : start + most] for phase in phases for start in range(0, len(phase), most)]
    return [
        (
            channel * plane_stride + depths[z] * pitches[1] + heights[column[0]] * pitches[2] + widths[x],
            ((channel * len(depths) + z) * len(heights) + column[0]) * len(widths) + x,
            len(column),
            0,
        )
        for channel, z, column, x in itertools.product(range(channels), range(len(depths)), columns, range(len(widths)))
    ]


def _box_axes(scheme: Scheme, stagings: Sequence[Staging], pitches: Sequence[int], operand: Sequence[int]) -> list[Any]:
    return [
        axis.axis._asdict()
        | staging._asdict()
        | {name: getattr(axis, name) for name in ("unit", "unit_rows", "points", "tile", "interleave")}
        | {"box": units * axis.unit, "pitch": pitch, "row_step": staging.advance * axis.lanes * operand_pitch}
        for axis, units, staging, pitch, operand_pitch in zip(
            scheme.axes, scheme.units, stagings, pitches, operand, strict=True
        )
    ]


def _scratch(
    kernels: Any, problem: ConvProblem, scheme: Scheme, plane_stride: int, point_stride: int
) -> dict[str, int]:
    if scheme.method == kernels.Method.DEPTHWISE:
        unused = dict.fromkeys("fetched staged sums spectrum products between energy suspects panels".split(), 0)
        return unused | lay_out(state=kernels.state_bytes, row_at=64 * scheme.slots, epilogue=16 * scheme.block)
    lanes, itemsize, channels = kernels.lanes, WIDE[problem.dtype].itemsize, problem.in_channels // problem.groups
    staged, _, rows, pixels = scheme.box_sizes()
    block, height, width = round_up(scheme.block, lanes), *scheme.axes[2:]
    planar, winograd = scheme.method == kernels.Method.PLANAR, scheme.points > 1
    item = max(width.interleave * channels, width.unit_rows * block)
    elements = {
        "staged": scheme.box_groups * channels * (plane_stride if planar else staged + lanes),
        "sums": block * (pixels + kernels.widest * (lanes if planar else 1)),
        "epilogue": 2 * block,
    }
    for_winograd = {
        "spectrum": scheme.points * point_stride,
        "products": scheme.points * (rows * block + 3 * kernels.panel),
        "between": kernels.between_size + 2 * height.points * (width.points * item + lanes),
        "energy": 3 * (staged + 4 * lanes),
        "panels": math.prod(axis.kernel for axis in problem.axes) * channels * kernels.panel,
    }
    elements |= {name: count * winograd for name, count in for_winograd.items()}
    sizes = {name: count * itemsize for name, count in elements.items()}
    return lay_out(
        state=kernels.state_bytes,
        fetched=8 * kernels.most_fetched,
        row_at=8 * (rows + kernels.widest),
        suspects=16 * pixels * winograd,
        **sizes,
    )


def _fetching_tiles(kernels: Any, problem: ConvProblem, scheme: Scheme, chunks: int) -> int:
    """The tiles in a task, if fetching x and y ahead pays: they come from memory, and the product takes long enough."""
    itemsize, axes = problem.dtype.itemsize, problem.axes
    x_plane, y_plane = itemsize * math.prod(a.size for a in axes), itemsize * math.prod(a.out for a in axes)
    is_large = problem.batch * (problem.in_channels * x_plane + problem.out_channels * y_plane) > _FETCHED_FROM
    # Planes a large power of two apart would evict each other before they were used.
    clash = (not problem.x_channels_last and x_plane % _CLASHING_STRIDE == 0) or (
        not problem.y_channels_last and y_plane % _CLASHING_STRIDE == 0
    )
    if scheme.method != kernels.Method.WINOGRAD or not is_large or clash:
        return 0
    return ceil_div(scheme.box_sizes()[2], kernels.tile_rows) * ceil_div(scheme.block, kernels.panel) * chunks


def _compile(kernels: Any, problem: ConvProblem, scheme: Scheme, threaded: bool) -> Any:
    method, itemsize, channels = kernels.Method, WIDE[problem.dtype].itemsize, problem.in_channels // problem.groups
    stagings = [axis.staging(units) for axis, units in zip(scheme.axes, scheme.units, strict=True)]
    pitches = _pitches([staging.extent for staging in stagings])
    operand_pitches = _pitches(
        [axis.operand_extent(*box) for axis, *box in zip(scheme.axes, scheme.units, stagings, strict=True)]
    )
    staged, operand, _, _ = scheme.box_sizes()
    plane_stride, point_stride = odd_lines(staged, itemsize), odd_lines(operand * channels, itemsize)
    positions = [axis.tap_positions(staging) for axis, staging in zip(scheme.axes, stagings, strict=True)]
    taps = _offsets(positions, pitches)
    # For each point, the operand's pixels that a row sums over.
    slots = [
        axis.slots_by_point() if axis.points > 1 else [each] for axis, each in zip(scheme.axes, positions, strict=True)
    ]
    by_point = [_offsets(point, operand_pitches) for point in itertools.product(*slots)]
    depth = len(by_point[0]) * channels
    chunk = even_part(depth, max(CHUNK, math.isqrt(depth))) if depth > CHUNK else CHUNK

    tables: list[Any]
    if scheme.slides:
        tables = [_tap_groups(scheme, positions, pitches, channels, plane_stride)]
    elif scheme.method == method.PLANAR:
        tables = [np.add.outer(np.arange(channels) * plane_stride, taps)]
    else:
        tables = [_runs(taps, channels, chunk)]
    if scheme.method == method.WINOGRAD:
        tables += [
            [position * pitch for axis, pitch in zip(positions[1:], pitches[1:], strict=True) for position in axis],
            [number for pixels in by_point for number in _runs(pixels, channels, chunk)],
            [len(pixels) * channels for pixels in by_point],
        ]
    plan = problem._asdict() | scheme._asdict() | _scratch(kernels, problem, scheme, plane_stride, point_stride)
    plan |= {"axes": _box_axes(scheme, stagings, pitches, operand_pitches), "filters": filter_sizes(problem)}
    plan |= {"chunk": chunk, "plane_stride": plane_stride, "point_stride": point_stride, "threaded": threaded}
    plan["tap_groups"], plan["in_place"] = (
        len(tables[0]) * scheme.slides,
        reads_in_place(kernels, problem, scheme),
    )
    plan["panel_depth"] = scheme.slots * channels
    plan["tiles"] = _fetching_tiles(kernels, problem, scheme, sum(ceil_div(len(p) * channels, chunk) for p in by_point))
    return kernels.Conv(plan, *(np.array(table, np.intp) for table in tables))


class _Kernel:
    def __init__(self, kernels: Any, problem: ConvProblem, winograd: bool) -> None:
        self._kernels, self._problem = kernels, problem
        cycles, scheme = conv_choice.choose(kernels, problem, winograd)
        self._run, self._pack = (
            _compile(kernels, problem, scheme, cycles > _THREADED_CYCLES),
            Packer(kernels, problem, scheme),
        )

    @cached_property
    def _without_winograd(self) -> _Kernel:
        return _Kernel(self._kernels, self._problem, winograd=False)

    def __call__(self, x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        pack = self._pack
        packed, power = weights.packed.get(pack.key, pack, weights) if weights.packed else pack(weights)
        if packed is None:
            self._without_winograd(x, weights, residual, y)
        else:
            self._run(x, weights.weight, packed, power, weights.scale, weights.bias, residual, y, _runtime.thread_count())


def _with_long_rows(problem: ConvProblem) -> ConvProblem:
    """The same problem, without the trailing axes that the filter merely passes along."""
    axes = list(problem.axes)

    def is_plain(axis: Axis) -> bool:
        return axis.kernel == 1 and axis.before == 0 and axis.size == axis.out and (axis.stride == 1 or axis.size == 1)

    for _ in range(2):
        if is_plain(axes[2]) and axes[2].size == 1:
            axes = [Axis(), *axes[:2]]
        elif is_plain(axes[2]) and is_plain(axes[1]):
            axes = [Axis(), axes[0], Axis(axes[1].size * axes[2].size, axes[1].size * axes[2].size)]
    if problem.x_channels_last and problem.y_channels_last and all(map(is_plain, axes)):
        pixels = problem.batch * axes[2].size
        return problem._replace(batch=1, axes=(Axis(), Axis(), Axis(pixels, pixels)))
    return problem._replace(axes=tuple(axes))


def plan(kernels: Any, problem: ConvProblem) -> ConvKernel:
    return _Kernel(kernels, _with_long_rows(problem), winograd=True)
