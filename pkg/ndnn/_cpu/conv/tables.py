"""Turns a convolution's scheme into the plan, tables and scratch layout that its kernel runs on."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from ..._core.epilogue import Activation
from ..._core.geometry import ceil_div
from ..._core.problems import ConvProblem, Placement
from ..._core.types import WIDE
from ..compiled import activation_of
from ..compiled.conv import Conv, ConvPlan, Kernels
from ..machine import OWN_CACHE, SHARED_CACHE
from ..scratch import INDEX_BYTES, even_part, lay_out, odd_lines, round_up
from .scheme import Method, Scheme
from .slots import places_by_point
from .weights import filter_sizes

_FETCHED_FROM = 6 * OWN_CACHE  # bytes of x and y; less is soon in the cores' own caches anyway
_DEPTHWISE_FETCHED_FROM = SHARED_CACHE * 3 // 8  # its tiles are too short to gain from fetching out of a cache
_CLASHING_STRIDE = 16384  # planes a multiple of this apart would evict each other between fetch and use


def _scaled(positions: Iterable[Iterable[int]], pitches: Sequence[int]) -> list[list[int]]:
    return [[position * pitch for position in axis] for axis, pitch in zip(positions, pitches, strict=True)]


def _window(offsets: Iterable[Iterable[int]]) -> list[int]:
    return [sum(parts) for parts in itertools.product(*offsets)]


class Tables:
    def __init__(self, kernels: Kernels, problem: ConvProblem, scheme: Scheme) -> None:
        self.kernels, self.problem, self.scheme = kernels, problem, scheme
        self.itemsize, self.channels = WIDE[problem.dtype].itemsize, problem.in_channels // problem.groups
        axes = scheme.axes
        self.pitches = [axis.pitch for axis in axes]
        self.operand_pitches = [axis.operand_pitch for axis in axes]
        self.taps = _scaled([axis.tap_positions() for axis in axes], self.pitches)
        # For each point, the operand's pixels that a row of the product sums over.
        slots = [axis.slot_layout().by_point() if axis.points > 1 else [axis.tap_positions()] for axis in axes]
        slots = [
            _scaled(points, [pitch] * len(points)) for points, pitch in zip(slots, self.operand_pitches, strict=True)
        ]
        self.by_point = [_window(point) for point in itertools.product(*slots)]
        self.staged, operand = axes[0].extent * self.pitches[0], axes[0].operand_extent * self.operand_pitches[0]
        self.rows = math.prod([axis.box_units * axis.unit_rows for axis in axes])
        self.needed = 2 * self.rows * 3 ** sum(axis.points > 1 for axis in axes)  # the lists of edges.pxd
        self.pixels = math.prod([axis.box_units * axis.unit for axis in axes])
        self.plane_stride = odd_lines(self.staged, self.itemsize)
        self.point_stride = odd_lines(operand * self.channels, self.itemsize)
        # Chunks divide the usual stretch of weights evenly. One ends at each weight that points share.
        down, across = (axis.stored < axis.slots for axis in axes[2:])
        depth = self.channels * (1 if across else len(slots[3][0]) if down else len(self.by_point[0]))
        unit = kernels.lanes if scheme.method == Method.DOTS else 1
        self.chunk = even_part(depth, max(scheme.chunk, math.isqrt(depth)), unit)

    def runs(self, pixels: Iterable[int]) -> list[int]:
        """The channels of `pixels` as flat Runs: joined where they touch, and cut at each chunk's end."""
        runs: list[int] = []
        done = 0
        for pixel in pixels:
            start, stop = pixel * self.channels, (pixel + 1) * self.channels
            while start < stop:
                length = min(stop - start, self.chunk - done % self.chunk)
                if done % self.chunk and runs[-2] + runs[-1] == start:
                    runs[-1] += length
                else:
                    runs += start, length
                start, done = start + length, done + length
        return runs

    def tap_groups(self) -> list[tuple[int, int, int, int]]:
        """A window as TapGroups: taps of one column that are staged in neighbouring rows."""
        window = self.scheme.axes[2].window
        height, stride, dilation = window.kernel, window.stride, window.dilation
        most, width = self.kernels.sharing_taps if dilation == 1 else 1, len(self.taps[3])
        phases = [range(phase, height, stride) for phase in range(min(stride, height))]
        columns = [phase[start : start + most] for phase in phases for start in range(0, len(phase), most)]
        planes = _window([range(0, self.channels * self.plane_stride, self.plane_stride), self.taps[1]])
        is_planar = self.scheme.method == Method.PLANAR
        pixel, weight = (1, 1) if is_planar else (self.scheme.box_groups, self.kernels.panel)
        return [
            (
                (plane + self.taps[2][column[0]] + across) * pixel,
                ((index * height + column[0]) * width + x) * weight,
                len(column),
                -1,
            )
            for index, plane in enumerate(planes)
            for column in columns
            for x, across in enumerate(self.taps[3])
        ]

    def tables(self) -> list[Any]:
        if self.scheme.slides:
            return [self.tap_groups()]
        if self.scheme.method == Method.PLANAR:
            return [np.add.outer(np.arange(self.channels) * self.plane_stride, _window(self.taps))]
        if self.scheme.method == Method.DOTS:
            return [[pixel * self.channels for pixel in _window(self.taps)]]
        if self.scheme.points == 1:
            return [self.runs(_window(self.taps))]
        return [self.runs(_window(self.taps)), [*itertools.chain(*self.taps[1:])], *self.point_tables()]

    def point_tables(self) -> tuple[list[int], list[int]]:
        """The flat Runs and Stretches of all points in turn."""
        runs: list[int] = []
        stretches: list[int] = []
        for point, slots in enumerate(places_by_point(self.scheme.slot_layouts(), True)):
            places = list(slots.values())
            starts = [at for at, place in enumerate(places) if not at or place != places[at - 1] + 1]
            for start, stop in itertools.pairwise([*starts, len(places)]):
                runs += self.runs(self.by_point[point][start:stop])
                stretches += point, places[start] * self.channels, (stop - start) * self.channels
        return runs, [*stretches, -1, self.scheme.stored * self.channels, 0]

    def staged_size(self) -> int:
        is_planar = self.scheme.method == Method.PLANAR
        pixels = self.plane_stride if is_planar else self.staged + self.kernels.lanes
        return 0 if self.scheme.reads_in_place else self.scheme.box_groups * self.channels * pixels

    def has_fixed_padding(self) -> bool:
        is_padded = any(axis.before or axis.after for axis in self.problem.axes) and not self.problem.padding_mode
        return is_padded and all(axis.box_units == axis.units for axis in self.scheme.axes[1:])

    def needs_spare(self) -> bool:
        """Whether values pass through scratch once more on their way to y."""
        problem = self.problem
        return problem.epilogue.activation > Activation.RELU or bool(problem.placements and not problem.y_channels_last)

    def woven_size(self) -> int:
        """A row of the box, with the width's phases interleaved."""
        problem, width = self.problem, self.scheme.axes[3]
        if problem.y_channels_last or not problem.placements or problem.placements[2].phases == 1:
            return 0
        return width.box_units * width.unit * problem.placements[2].phases * round_up(problem.block, self.kernels.lanes)

    def scratch(self) -> dict[str, int]:
        kernels, scheme, lanes, channels = self.kernels, self.scheme, self.kernels.lanes, self.channels
        outputs, height, width = round_up(scheme.task_outputs, lanes), *scheme.axes[2:]
        taps = math.prod(map(len, self.taps))
        planar, stages = scheme.method == Method.PLANAR, scheme.method != Method.DEPTHWISE
        item = max(width.interleave * channels, width.unit_rows * outputs)
        spare_pixels = self.pixels * self.needs_spare() if stages else kernels.widest
        mixed = kernels.widest * lanes
        tap_sums = scheme.slides * taps * channels * lanes  # of a weight's gradient
        reals = {
            "staged": stages * self.staged_size(),
            "sums": stages * max(outputs * (self.pixels + kernels.widest * (lanes if planar else 1)), tap_sums),
            "epilogue": outputs * (2 + spare_pixels),  # scales, biases, and values that await their activation
            "windows": self.rows * odd_lines(taps * channels, self.itemsize) * (scheme.method == Method.DOTS),
            "woven": self.woven_size(),
            "packed": scheme.packs_in_task * scheme.stored * channels * round_up(outputs, kernels.panel),
        }
        for_winograd = {
            "spectrum": scheme.points * self.point_stride,  # the transformed box
            "products": scheme.points * (self.rows * outputs + 3 * kernels.panel),  # at each point
            "between": kernels.between_size + 2 * height.points * (width.points * item + lanes),  # the two transforms
            "energy": 4 * (self.staged + 4 * lanes),  # for the guard
            "panels": taps * channels * kernels.panel,  # of plain weights, for what the guard computes again
            "mixed": scheme.packs_in_task * (kernels.mix_piece * taps * kernels.panel + width.window.kernel * mixed),
        }
        reals |= {name: count * (scheme.points > 1) for name, count in for_winograd.items()}
        indices = {
            "row_at": self.rows + kernels.widest if stages else 8 * taps,  # or else two windows of TapGroups
            "y_at": (self.rows + kernels.widest) * scheme.writes_in_place,
            "needed": self.needed * (scheme.points > 1),
            "fetched": kernels.most_fetched,
            "suspects": 2 * self.pixels * (scheme.points > 1),
        }
        return lay_out(
            box=kernels.box_bytes,
            **{name: count * INDEX_BYTES for name, count in indices.items()},
            **{name: count * self.itemsize for name, count in reals.items()},
        )

    def fetching_tiles(self) -> int:
        """The tiles in a task if fetching x and y ahead pays, which is where they are large and reused little."""
        problem, kernels = self.problem, self.kernels
        x_plane = problem.dtype.itemsize * math.prod(axis.size for axis in problem.axes)
        y_plane = problem.dtype.itemsize * math.prod(axis.out for axis in problem.axes)
        size = problem.batch * (problem.in_channels * x_plane + problem.out_channels * y_plane)
        if self.scheme.method == Method.DEPTHWISE:
            return self.rows * (size > _DEPTHWISE_FETCHED_FROM)
        planes = (x_plane, problem.x_channels_last), (y_plane, problem.y_channels_last)
        clashes = any(plane % _CLASHING_STRIDE == 0 and not last for plane, last in planes)
        if self.scheme.points == 1 or size < _FETCHED_FROM or clashes or problem.placements:
            return 0
        chunks = sum(ceil_div(len(pixels) * self.channels, self.chunk) for pixels in self.by_point)
        return ceil_div(self.rows, kernels.tile_rows) * ceil_div(self.scheme.task_outputs, kernels.panel) * chunks

    def plan(self, threaded: bool) -> ConvPlan:
        problem, scheme = self.problem, self.scheme
        placements = problem.placements or [Placement(axis.out) for axis in problem.axes]
        return ConvPlan(
            axes=[axis.as_struct() for axis in scheme.axes],
            placements=[placement._asdict() for placement in (Placement(problem.batch), *placements)],
            y_channels=problem.out_channels // problem.phases,
            phases=problem.phases,
            block=problem.block,
            padding_mode=problem.padding_mode,
            filters=filter_sizes(problem),
            activation=activation_of(problem.epilogue),
            method=scheme.method,
            x_channels_last=problem.x_channels_last,
            y_channels_last=problem.y_channels_last,
            threaded=threaded,
            reads_in_place=scheme.reads_in_place,
            writes_in_place=scheme.writes_in_place,
            box_groups=scheme.box_groups,
            task_outputs=scheme.task_outputs,
            chunk=self.chunk,
            fetching_tiles=self.fetching_tiles(),
            tap_groups=len(self.tap_groups()) if scheme.slides else 0,
            padded_once=self.staged_size() * self.has_fixed_padding(),
            panel_depth=scheme.stored * self.channels,
            plane_stride=self.plane_stride,
            point_stride=self.point_stride,
            window_stride=odd_lines(scheme.slots * self.channels, self.itemsize),
            scratch=self.scratch(),
        )


def compile_scheme(kernels: Kernels, problem: ConvProblem, scheme: Scheme, threaded: bool) -> Conv:
    made = Tables(kernels, problem, scheme)
    return kernels.Conv(made.plan(threaded), *[np.array(table, np.intp) for table in made.tables()])
