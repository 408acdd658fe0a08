"""Plans a convolution's weight gradient. pyx/conv/weight_gradient.pxd has the algorithm."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from ..._core.budget import counted
from ..._core.device import Kernel
from ..._core.epilogue import PLAIN
from ..._core.geometry import ceil_div
from ..._core.problems import ConvProblem, WeightGradientProblem
from ..._core.types import FLOAT32, FLOAT64, WIDE, Array
from ..compiled import Cpu, arrays
from ..compiled.conv import Filters, GradientPlan, Kernels, load
from ..machine import OWN_CACHE, PLANNED_CORES
from ..scratch import INDEX_BYTES, even_part, lay_out, odd_lines, round_up
from . import sliding_gradient
from .choice import Search
from .forward import THREADED_CYCLES, with_long_rows
from .prices import prices_for
from .scheme import Method, Scheme
from .slots import mixes_for
from .tables import Tables
from .weights import filter_sizes

_PATCH_SIDES = 256, 128, 64, 32, 16  # channels
_DEPTHWISE_PATCHES = 32, 256  # channels first and last, so that memory is read in long runs
_CLASHING_STRIDE = 512  # bytes; pixels a multiple of this apart compete for a few sets of the nearest cache
_MOST_SCRATCH = 12 << 20
_MOST_PARTS_BYTES, _FEWEST_PARTS = 4 << 20, 2  # so many are allowed however large the weight is
_WINOGRAD_ROWS, _DIRECT_ROWS = 56, 2048  # in a box. Each box reads and writes all the sums, which Winograd has many of.
# Terms in a register, and such chunks in the sums. Winograd's transforms magnify what those round off.
_CHUNK, _FLUSHED_CHUNKS, _FLUSHED_WINOGRAD_CHUNKS = 128, 32, 12
# The most by which unpacking may shrink the largest magnitude. On random data that is up to 5 for float32's
# forms, and each unit of it costs up to 8e-7 there.
_MOST_CANCELLATION = {FLOAT32: 8, FLOAT64: 256}

# Cycles for each vector of the sums, when a box adds to it and when it is flushed, and for each vector of a part.
_ADDING, _UNMIXING, _WRITING = 4, 6, 12


class _Choice(NamedTuple):
    cycles: float
    patch: ConvProblem  # with the type and the channels of the pixels in scratch
    scheme: Scheme
    channels: int
    outputs: int
    boxes: int
    parts: int
    patches: int


def _filters(conv: ConvProblem) -> tuple[Filters, bool]:
    """And whether they are depthwise, which makes their groups the outputs of a single one."""
    filters = filter_sizes(conv)
    is_depthwise = filters["channels"] == filters["outputs"] == 1 < conv.groups
    if is_depthwise:
        filters["groups"], filters["outputs"] = 1, conv.groups
    return filters, is_depthwise


def _pixel_length(channels: int, kernels: Kernels, itemsize: int) -> int:
    return channels + kernels.lanes * (channels * itemsize % _CLASHING_STRIDE == 0)


def _schemes(kernels: Kernels, patch: ConvProblem, winograd: bool) -> Iterator[Scheme]:
    search = Search(kernels, patch)
    for index, form in enumerate(search.forms):
        if form.method == Method.DIRECT:
            x_bytes = OWN_CACHE * patch.in_channels // (patch.in_channels + patch.out_channels)
            yield search.filled(index, _DIRECT_ROWS, x_bytes // 2)
        elif form.method == Method.WINOGRAD and winograd:
            yield (scheme := search.filled(index, _WINOGRAD_ROWS, _MOST_SCRATCH // 4))
            if scheme.boxes < PLANNED_CORES // 2:  # smaller ones may be shared out more evenly
                yield search.filled(index, _WINOGRAD_ROWS // 2, _MOST_SCRATCH // 4)


def _choices(kernels: Kernels, conv: ConvProblem, winograd: bool) -> Iterator[_Choice]:
    (filters, is_depthwise), itemsize, lanes = _filters(conv), WIDE[conv.dtype].itemsize, kernels.lanes
    prices, taps = prices_for(lanes * itemsize), math.prod(axis.kernel for axis in conv.axes)
    weight_bytes = filters["groups"] * filters["outputs"] * filters["channels"] * taps * itemsize
    sides = [_DEPTHWISE_PATCHES[conv.x_channels_last]] if is_depthwise else _PATCH_SIDES
    sizes = {
        (
            even_part(filters["channels"], side),
            even_part(filters["outputs"], side, lanes if side < kernels.panel else kernels.panel),
        )
        for side in sides
    }
    for channels, outputs in sorted(sizes):
        outputs = min(outputs, round_up(filters["outputs"], lanes))
        dy_pixel = _pixel_length(outputs, kernels, itemsize)
        x_pixel = dy_pixel if is_depthwise else _pixel_length(channels, kernels, itemsize)
        patch = conv._replace(dtype=WIDE[conv.dtype], in_channels=x_pixel, out_channels=dy_pixel, groups=1)
        patches = filters["groups"] * ceil_div(filters["channels"], channels) * ceil_div(filters["outputs"], outputs)
        for scheme in _schemes(kernels, patch, winograd and not is_depthwise):
            axes, points, vectors = scheme.axes, scheme.points, outputs // lanes
            boxes = scheme.boxes
            full_boxes = math.prod([axis.units / axis.box_units for axis in axes])
            rows = math.prod([axis.box_units * axis.unit_rows for axis in axes])
            staged = math.prod([axis.extent for axis in axes]) * x_pixel
            staged += math.prod([axis.box_units * axis.unit for axis in axes]) * dy_pixel
            operands = math.prod([axis.operand_extent for axis in axes]) * x_pixel + rows * dy_pixel
            sums, passes = scheme.slots * channels * vectors, sum(axis.points > 1 for axis in axes)
            scratch = itemsize * (
                staged + points * operands * (passes > 0) + (sums + 2 * taps * channels * vectors) * lanes
            )
            box = (prices["copy_in"] * staged + prices["input_transform"] * passes * points * operands) / lanes
            box += prices["fma"] * rows * sums * scheme.needed_share
            most_parts = max(
                min(boxes, max(_MOST_PARTS_BYTES // weight_bytes, _FEWEST_PARTS), ceil_div(PLANNED_CORES, patches)), 1
            )
            for parts in (1 << power for power in range(most_parts.bit_length())):
                tasks, flushes = patches * parts, ceil_div(boxes, parts * _FLUSHED_WINOGRAD_CHUNKS) * (passes > 0)
                task = ceil_div(boxes, parts) * (full_boxes / boxes * box + _ADDING * sums + prices["box"])
                task += _UNMIXING * flushes * sums + _WRITING * taps * channels * vectors
                # Two threads must finish together, and each halving of the tasks costs a little, for the sake of more.
                cycles = task * round_up(tasks, 2) * (1 + 0.02 * max(math.log2(PLANNED_CORES / tasks), 0))
                cycles *= max(scratch / _MOST_SCRATCH, 1) ** 8
                yield _Choice(cycles, patch, scheme, channels, outputs, boxes, parts, patches)


class _Kernel:
    def __init__(self, kernels: Kernels, conv: ConvProblem, winograd: bool) -> None:
        self._kernels, self._conv = kernels, conv
        self.choice = choice = min(_choices(kernels, conv, winograd), key=attrgetter("cycles"))
        scheme, wide, lanes, panel = choice.scheme, WIDE[conv.dtype], kernels.lanes, kernels.panel
        made, (filters, is_depthwise) = Tables(kernels, choice.patch, scheme), _filters(conv)
        x_pixel, dy_pixel, transforms = choice.patch.in_channels, choice.patch.out_channels, scheme.points > 1
        patch = made.plan(threaded=choice.cycles > 2 * THREADED_CYCLES)
        patch["chunk"], patch["panel_depth"] = _CHUNK, scheme.slots * choice.channels
        dy_point_stride, (height, width) = odd_lines(made.rows * dy_pixel, wide.itemsize), scheme.axes[2:]
        totals = filters["depth"] * filters["height"] * filters["width"] * choice.channels * choice.outputs
        item = max(width.interleave * x_pixel, width.unit_rows * dy_pixel)
        reals = {
            "x": (made.staged + lanes) * x_pixel,
            "dy": made.pixels * dy_pixel,
            "x_points": transforms * scheme.points * made.point_stride,
            "dy_points": transforms * scheme.points * dy_point_stride,
            "between": transforms * (kernels.between_size + 2 * height.points * (width.points * item + lanes)),
            "sums": patch["panel_depth"] * round_up(choice.outputs, panel),
            "totals": totals,
            "lost": totals,
            "mixed": transforms * (width.slots + height.slots * filters["width"]) * kernels.widest * lanes,
            "epilogue": 2 * choice.outputs,
        }
        sizes = {name: count * wide.itemsize for name, count in reals.items()}
        planned = GradientPlan(
            patch=patch,
            filters=filters,
            is_depthwise=is_depthwise,
            patch_channels=choice.channels,
            patch_outputs=choice.outputs,
            boxes=choice.boxes,
            parts=choice.parts,
            tasks=choice.parts * choice.patches,
            flushed_chunks=_FLUSHED_WINOGRAD_CHUNKS if transforms else _FLUSHED_CHUNKS,
            dy_point_stride=dy_point_stride,
            scratch=lay_out(
                row_at=(made.rows + kernels.widest) * INDEX_BYTES, needed=made.needed * INDEX_BYTES, **sizes
            ),
        )
        runs = [run for pixels in made.by_point for run in _runs(pixels, x_pixel, choice.channels)]
        tables = [np.array(each, np.intp) for each in (runs, [len(at) * choice.channels for at in made.by_point])]
        if transforms:
            mixes = mixes_for(kernels, scheme.slot_layouts(), False, wide)
            down, across = mixes.height.T.copy(), mixes.width.T.copy()
            tables += mixes.places, down, across, np.outer(abs(down).max(0), abs(across).max(0))
        self._run = kernels.WeightGradient(planned, *tables, *[None] * (6 - len(tables)))
        self._threaded = patch["threaded"]

    @cached_property
    def _without_winograd(self) -> _Kernel:
        return counted(_Kernel(self._kernels, self._conv, winograd=False))

    def __call__(self, x: Array, dy: Array, dweight: Array, /) -> None:
        count, wide = self.choice.parts, dweight.dtype
        parts = arrays.empty((count, dweight.size), wide) if count > 1 else dweight
        levels = np.empty((count * self.choice.patches, 2), wide)
        self._run(x, dy, parts, levels)
        if self.choice.scheme.points > 1:
            before, after = levels.max(axis=0).tolist()
            if not before <= _MOST_CANCELLATION[wide] * after < math.inf:
                del parts
                self._without_winograd(x, dy, dweight)
                return
        if count > 1:
            self._kernels.add_parts(parts, dweight, self._threaded)


def _runs(pixels: list[int], pixel_length: int, channels: int) -> list[list[int]]:
    """The start and length of each run of the pixels' channels, joined where they touch."""
    runs: list[list[int]] = []
    for pixel in pixels:
        if runs and sum(runs[-1]) == pixel * pixel_length:
            runs[-1][1] += channels
        else:
            runs.append([pixel * pixel_length, channels])
    return runs


def plan(cpu: Cpu, problem: WeightGradientProblem) -> Kernel:
    conv = with_long_rows(problem.conv._replace(epilogue=PLAIN, prepared=True))
    kernels = load(cpu, conv.dtype)
    if scheme := sliding_gradient.choose(kernels, conv):
        return sliding_gradient.plan(kernels, conv, scheme, lambda *arrays: _Kernel(kernels, conv, False)(*arrays))
    return _Kernel(kernels, conv, winograd=True)
