"""Estimates what a convolution's scheme costs, by counting each kind of work that it does."""

from __future__ import annotations

import math
from typing import Any

from .._backend import FLOAT16, WIDE, Axis, ConvProblem
from .._geometry import ceil_div
from .conv_prices import prices_for
from .conv_scheme import Scheme
from .scratch import round_up

_SHARED_CACHE = 10 * 1024 * 1024
_TASKS = 32  # enough for 16 cores

Work = dict[str, float]


def reads_in_place(kernels: Any, problem: ConvProblem, scheme: Scheme) -> bool:
    """Whether x is one row of pixels that a pointwise filter can read as it is."""
    pixels = problem.axes[2].size
    plain = problem.batch == problem.groups == 1 and problem.axes == (Axis(), Axis(), Axis(pixels, pixels))
    return plain and problem.x_channels_last and problem.dtype != FLOAT16 and scheme.method == kernels.Method.DIRECT


def _miss_rate(size: float, cache: float) -> float:
    return max(1 - cache / size, 0) if size else 0


class Estimate:
    def __init__(self, kernels: Any, problem: ConvProblem, scheme: Scheme, prices: Work | None = None) -> None:
        self._kernels, self._problem, self._scheme = kernels, problem, scheme
        self._lanes, self._itemsize = kernels.lanes, WIDE[problem.dtype].itemsize
        self._vector_bytes = self._lanes * self._itemsize
        self._prices = prices or prices_for(self._vector_bytes)
        self._planar = scheme.method == kernels.Method.PLANAR
        self._staged, self._operand, self._rows, self._pixels = scheme.box_sizes()
        self._width = scheme.axes[3].staging(scheme.units[3])
        self._inputs = scheme.box_groups * problem.in_channels // problem.groups
        self._outputs = scheme.box_groups * problem.out_channels // problem.groups
        self._depth = scheme.slots * problem.in_channels // problem.groups
        self._vectors, self._blocks = ceil_div(self._outputs, self._lanes), ceil_div(self._outputs, scheme.block)
        in_use = scheme.points * (self._operand * self._inputs + self._rows * scheme.block)
        self._misses = _miss_rate(self._itemsize * (in_use + self._pixels * scheme.block), self._prices["own_cache"])
        self.scratch_bytes = self._itemsize * (in_use + self._pixels * scheme.block + self._staged * self._inputs)

    @property
    def has_room_to_grow(self) -> bool:
        """Only reading large weights fewer times is worth a box that overflows the core's cache."""
        return self.scratch_bytes < max(self._prices["own_cache"], self._outputs * self._depth * self._itemsize)

    def _staging(self) -> Work:
        problem, lanes, width, inputs = self._problem, self._lanes, self._width, self._inputs
        lines, points = self._staged // width.length, self._scheme.points
        work: Work = {"box": 1}
        if self._scheme.method == self._kernels.Method.DEPTHWISE or reads_in_place(
            self._kernels, problem, self._scheme
        ):
            return work
        work["row_in"] = lines
        if self._planar == problem.x_channels_last:
            work["transpose_in"] = lines * round_up(width.length, lanes) * ceil_div(inputs, lanes)
        else:
            work["copy_in"] = self._staged * inputs / lanes
            work["copy_in"] += 2 * lines * inputs * self._planar  # each row of a plane ends in part of a vector
        if width.step > 1 and not problem.x_channels_last:
            work["gather"] = self._staged * inputs / (lanes / 2 if width.step == 2 else 1)
        if points > 1:
            down, across = self._scheme.axes[2:]
            item = across.interleave * inputs if across.points > 1 else width.extent * inputs
            passes = (down.points > 1) + (across.points > 1)
            work["forward"] = passes * points * self._operand * inputs / item * ceil_div(item, lanes)
            work["guard_vector"], work["guard_pixel"] = self._staged * ceil_div(inputs, lanes), self._staged
        return work

    def _product(self) -> Work:
        kernels, scheme, rows, depth = self._kernels, self._scheme, self._rows, self._depth
        if scheme.method in (kernels.Method.DEPTHWISE, kernels.Method.STAGED_DEPTHWISE):
            return {"sliding_fma": self._pixels * self._vectors * depth}
        if scheme.slides:
            return {"sliding_fma": self._pixels / self._lanes * self._outputs * depth}
        if self._planar:
            tile_rows = min(self._outputs // scheme.box_groups, kernels.tile_rows)
            fmas = round_up(rows, {1: 8, 2: 4}.get(tile_rows, 2)) * self._outputs * depth
            return {"planar_fma": fmas, "planar_load": fmas / tile_rows}
        tiles = ceil_div(rows, kernels.tile_rows) * ceil_div(self._outputs, kernels.panel)
        fmas, across = rows * self._vectors, scheme.axes[3]
        joined = across.points > 1 or self._width.segments == across.axis.dilation == 1
        operand_bytes = scheme.points * self._operand * self._inputs * self._itemsize
        return {
            "fma": fmas * depth,
            "latency": max(10 * tiles - fmas, 0) * depth,
            "tile": tiles * scheme.points * ceil_div(depth // scheme.points, scheme.chunk),
            "run": tiles * (scheme.slots / across.slots * across.points if joined else scheme.slots),
            "point": scheme.points * self._blocks,
            "far_operand": self._misses * self._blocks * operand_bytes / self._vector_bytes,
        }

    def _finishing(self) -> Work:
        problem, scheme, lanes = self._problem, self._scheme, self._lanes
        if scheme.method == self._kernels.Method.DEPTHWISE:
            return {"depthwise_out": self._pixels * self._vectors}
        width = scheme.units[3] * scheme.axes[3].unit
        lines = self._pixels // width
        work: Work = {"task": self._blocks, "row_out": lines * self._blocks}
        if self._planar == problem.y_channels_last:
            work["transpose_out"] = lines * round_up(width, lanes) * self._vectors
        else:
            work["copy_out"] = self._pixels * self._outputs / lanes + lines * self._outputs * self._planar
        if problem.y_channels_last:
            work["pixel_out"] = self._pixels * self._blocks
        if scheme.points > 1:
            passes = (scheme.axes[2].points > 1) + (scheme.axes[3].points > 1)
            work["backward"] = passes * scheme.points * self._rows * self._vectors
        return work

    def _weights(self) -> Work:
        total, box = (outputs * self._depth * self._itemsize for outputs in (self._problem.out_channels, self._outputs))
        shared, far = (
            box / self._vector_bytes * _miss_rate(total, cache)
            for cache in (self._prices["own_cache"] / 2, _SHARED_CACHE)
        )
        return {"shared_weight": shared, "far_weight": far, "cycle": self._starved(far)}

    def _starved(self, vectors: float) -> float:
        """Cycles that a box waits for so many vectors of weights from memory, beyond those that its product hides."""
        return max(vectors * self._prices["memory_weight"] - self._rows * self._vectors * self._depth / 2, 0)

    def _packing(self) -> Work:
        problem = self._problem
        if problem.prepared or self._planar:
            return {}
        vectors = problem.out_channels / self._lanes
        work = {"pack": vectors * problem.in_channels // problem.groups * math.prod(a.kernel for a in problem.axes)}
        return work | {"mix": vectors * self._depth, "mixed_call": 1} if self._scheme.points > 1 else work

    def cycles(self) -> float:
        def priced(*parts: Work) -> float:
            return sum([self._prices[name] * count for part in parts for name, count in part.items()])

        scheme = self._scheme
        shares = [axis.units / units for axis, units in zip(scheme.axes, scheme.units, strict=True)]
        shares.append(self._problem.groups / scheme.box_groups)
        boxes, whole_boxes = math.prod(map(math.ceil, shares)), math.prod(shares)
        staging, rest = priced(self._staging()), priced(self._product(), self._finishing())
        # A box at an edge does less work, but reads all the weights.
        cycles = (0.9 * whole_boxes + 0.1 * boxes) * (staging + rest) + boxes * priced(self._weights())
        cycles += (staging + rest / self._blocks) / 2  # threads stage a box twice, and do not finish together
        # In a network, the first pass over the weights finds them in no cache.
        cycles += min(boxes, 2) * self._starved(self._vectors * self._depth)
        return (cycles + priced(self._packing())) * (1 + 0.01 * max(math.log2(_TASKS / (boxes * self._blocks)), 0))
