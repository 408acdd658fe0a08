"""Plans weighted gathers, as a pass for each axis, and the gradient of a maximum."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core.device import Kernel
from .._core.gather import Gather, GatherProblem, Rule, finding_indices, window_gathers
from .._core.geometry import ceil_div
from .._core.problems import Axis, MaxPoolGradientProblem, PoolProblem
from .._core.types import FLOAT64, WIDE, Array
from .._core.verbose import announce
from . import pool as pooling
from .boxes import AXES, CHANNELS, DEPTH, HEIGHT, PASS_BYTES, PLANES, WIDTH, Boxes, PassBoxes
from .compiled import Kernels, variant
from .machine import OWN_CACHE
from .scratch import even_part

if TYPE_CHECKING:
    from .device import CpuDevice

LONGEST_SUM = 64  # terms added in turn. Longer sums are made in pieces, whose totals are float64.
_LAST_AXIS = AXES - 1  # the width
_BOX_BYTES = OWN_CACHE // 2
_MOST_ELEMENTS = 1 << 18  # of any one buffer in scratch
_MOST_TOTALS = 1 << 20  # of a maximum's gradient, which has no other buffer
_MOST_WEIGHTS = 1 << 13  # in a table; each may need a term of three vectors
_ELEMENT_CYCLES = 0.4  # for each that is read or written
_STREAMED_ELEMENTS = 512  # fewer, cut from a longer row, come slowly from memory
_WHOLE_ROW = 1 << 15  # elements. Threads that share shorter rows write at half the speed
_OVERLAPS_IN_A_BOX = 8  # neighbouring boxes then repeat at most an eighth of each other's work
_LONG_BLOCK = 4096  # targets of one source
_FOLLOWED_CHANNELS = 16  # that repay finding each pixel's windows; at least a vector
_WEIGHTS_A_LINE, _LEAST_WEIGHTS = 64, 768  # in a table that repeats: what each line repays, and what a task does
_LEAST_LINES = 3  # that repay listing the terms of the walk ALONG
_MOST_FUSED_TAPS = 4  # over two axes: as quick to sum as a pass's result is to store and load again
# In loads of a vector: a term of the walk ALONG; listing it; starting a run, or storing part of a vector.
_TERM_COST, _LISTING_COST, _RUN_COST = 3, 100, 10
_TRANSPOSING_COST = 3  # for each vector


class Walk(IntEnum):
    """What the lanes of a vector hold."""

    BESIDE = 0  # the neighbouring elements that follow the axis, which share their weights
    ALONG = 1  # neighbouring targets, where few elements follow the axis
    WITHIN = 2  # neighbouring taps of one target: 1.5 times as fast for the gradient of enlarging 8 times
    SINGLY = 3  # one target, where too few lines share a table to repay its terms: 1.6 times as fast for one signal


def _described(gather: Gather) -> dict[str, Any]:
    """The struct `Gather`."""
    derived = ("sources", "targets", "most_taps", "tap_step", "stride_inverse", "margin")
    period, shift = gather.period
    fields = gather._asdict() | {name: getattr(gather, name) for name in derived}
    return fields | {"axis": gather.axis._asdict(), "period": period, "shift": shift}


def _least_targets(gather: Gather) -> int:
    """With fewer in a box, its neighbours would read many of the same sources."""
    period, shift = gather.period
    return max(ceil_div(_OVERLAPS_IN_A_BOX * (gather.extent - 1) * period, shift), 1)


def _source_shape(problem: GatherProblem) -> list[int]:
    return [problem.outer, *(gather.sources for gather in problem.gathers), problem.inner]


def _target_shape(problem: GatherProblem) -> list[int]:
    return [problem.outer, *(gather.targets for gather in problem.gathers), problem.inner]


def _cycles(problem: GatherProblem) -> float:
    elements = math.prod(_source_shape(problem)) + math.prod(_target_shape(problem))
    return elements * _ELEMENT_CYCLES


def _gather_plan(problem: GatherProblem, boxes: Boxes, in_totals: bool) -> dict[str, Any]:
    """The struct `GatherPlan`."""
    return {
        "source_shape": _source_shape(problem),
        "grid": boxes.grid(),
        "gathers": list(map(_described, problem.gathers)),
        "storage": problem.dtype.num,
        "in_totals": in_totals,
        "threaded": boxes.threaded,
    }


class _Passes(PassBoxes):
    def __init__(self, kernels: Kernels, problem: GatherProblem) -> None:
        super().__init__(_target_shape(problem), _cycles(problem))
        self.problem, self.source_shape = problem, _source_shape(problem)
        self.lanes, self.gathers = kernels.lanes, problem.gathers
        self.walks = [Walk.BESIDE, Walk.BESIDE, self._width_walk()]
        axes = [at for at, gather in enumerate(self.gathers) if gather != Gather() or at == _LAST_AXIS]
        self.order = min(itertools.permutations(axes), key=self._cost)
        self.pieces = [
            min(gather.most_taps, LONGEST_SUM * (self.lanes if walk == Walk.WITHIN else 1))
            for gather, walk in zip(self.gathers, self.walks, strict=True)
        ]
        self.cost = self._cost(self.order)
        self.fused = len(axes) == 2 and 0 not in axes and self._fused_cost() <= self.cost
        if self.fused:
            self.order, self.cost = tuple(axes), self._fused_cost()
        for at in range(AXES):
            if self.is_pieced(at):  # or else each piece would reach over all the sources
                self.box[at + 1] = 1
            self.box[at + 1] = min(self.box[at + 1], _MOST_WEIGHTS // self.weights(at, 1))
        self._fit_listing()
        self._fit_cache(kernels.unroll)
        if not self.fused:  # or else there are no buffers
            self.fit_scratch(cuts_channels=self.walks[_LAST_AXIS] == Walk.BESIDE)  # the others need whole pixels

    def is_pieced(self, at: int) -> bool:
        return self.pieces[at] < self.gathers[at].most_taps

    def weights(self, at: int, targets: int) -> int:
        """In the table of so many targets."""
        if self.walks[at] == Walk.ALONG:
            targets *= self.problem.inner
        return targets * self.pieces[at]

    def result_sizes(self) -> Iterator[int]:
        """Of each pass, for one box."""
        shape = self.reach()
        for at in self.order:
            shape[at + 1] = self.box[at + 1]
            yield math.prod(shape)

    def staged_size(self) -> int:
        """The elements of a box's sources, if they are transposed in scratch."""
        return 0

    def task_boxes(self) -> Boxes:
        """Those of the result, as it lies in memory."""
        return self

    def overflows_scratch(self) -> bool:
        return max(self.result_sizes()) > _MOST_ELEMENTS

    def taps_outspan_box(self, at: int) -> bool:
        return self.box[at + 1] == 1

    def _width_walk(self) -> Walk:
        width = self.gathers[_LAST_AXIS]
        if self.problem.inner >= self.lanes:
            return Walk.BESIDE
        is_long = width.most_taps >= max(self.lanes, 4) and width.sources >= 2 * width.targets
        if self.problem.inner == 1 and width.tap_step == 1 and is_long:
            return Walk.WITHIN
        lines = math.prod(map(min, self.shape[:WIDTH], self.source_shape[:WIDTH]))
        repeats = width.period[0] * width.most_taps * self.problem.inner <= _MOST_WEIGHTS <= width.targets
        return Walk.ALONG if lines >= _LEAST_LINES or repeats else Walk.SINGLY

    def _fused_cost(self) -> float:
        """Of taking the height and the width in one pass. That is 1.7 times as fast for repeating each pixel twice."""
        _, height, width = self.gathers
        taps, row = height.most_taps * width.most_taps, width.targets * self.problem.inner
        if self.walks[_LAST_AXIS] == Walk.BESIDE:
            shares_rows = height.rule == Rule.LINEAR and height.targets >= 2 * height.sources  # two passes gain by it
            if taps > _MOST_FUSED_TAPS or shares_rows:
                return math.inf
            run_cost = ceil_div(self.problem.inner, self.lanes) * (taps + 1) + _RUN_COST
            return min(math.prod(self.shape[:CHANNELS]) * run_cost, self.cost)  # it spares a buffer, so it never loses
        if self.walks[_LAST_AXIS] != Walk.ALONG or taps > LONGEST_SUM or height.targets * row * taps > _MOST_WEIGHTS:
            return math.inf
        loads_across = max(width.sources / width.targets, 1)  # for one tap of a vector of targets
        loads_down = height.sources / height.targets * self.lanes / row
        loads = min(loads_across + loads_down, self.lanes)
        vectors = ceil_div(height.targets * row, self.lanes)
        return vectors * (loads * taps * (_TERM_COST * self.problem.outer + _LISTING_COST) + self.problem.outer)

    def _cost(self, order: Sequence[int]) -> float:
        shape, cost = self.source_shape.copy(), 0.0
        for at in order:
            gather = self.gathers[at]
            shape[at + 1] = gather.targets
            size, run = math.prod(shape), math.prod(shape[at + 2 :])
            if self.walks[at] == Walk.BESIDE:
                cost += size / run * (ceil_div(run, self.lanes) * (gather.most_taps + 1) + _RUN_COST)
            elif self.walks[at] == Walk.ALONG:
                loads = min(max(gather.sources / gather.targets, 1), self.lanes)  # for one tap of a vector of targets
                row = gather.targets * run
                cost += size / row * (ceil_div(row, self.lanes) * (loads * gather.most_taps * _TERM_COST + 1))
                if row < self.lanes:
                    cost += size / row * _RUN_COST
            else:
                cost += size * (gather.most_taps / self.lanes + _RUN_COST)
        return cost

    def reach(self) -> list[int]:
        shape = self.box.copy()
        for at, gather in enumerate(self.gathers):
            targets = self.box[at + 1]
            shape[at + 1] = (self.pieces[at] - 1) * gather.tap_step + 1 if targets == 1 else gather.reach(targets)
        return shape

    def _fit_listing(self) -> None:
        """Where few lines share a table that repeats, a short one is listed sooner and serves as well.

        That makes resizing a few long signals 2 to 8 times as fast.
        """
        lines, period = math.prod(self.shape[:WIDTH]), self.gathers[_LAST_AXIS].period[0]
        most = max(lines * _WEIGHTS_A_LINE, _LEAST_WEIGHTS) // self.weights(_LAST_AXIS, 1)
        if period <= most <= self.shape[WIDTH] // 4 and not self.fused:  # the two ends have tables of their own
            self.box[WIDTH] = min(self.box[WIDTH], most - most % period)

    def _fit_cache(self, unroll: int) -> None:
        """Shrink the box, outermost dimension first."""
        itemsize = WIDE[self.problem.dtype].itemsize

        def excess() -> float:
            *between, last = self.result_sizes()
            buffered = 0 if self.fused else max(between, default=0)
            return itemsize * max(buffered / PASS_BYTES, last / _BOX_BYTES)

        if self.fused and self.walks[_LAST_AXIS] == Walk.ALONG:  # its lines are whole planes
            self.shrink(PLANES, unroll, excess, unit=unroll)
            return
        least_planes = ceil_div(unroll, self.box[DEPTH] * self.box[HEIGHT]) if self.problem.inner < self.lanes else 1
        self.shrink(PLANES, least_planes, excess)
        for at, gather in enumerate(self.gathers):
            least = ceil_div(_WHOLE_ROW, self.problem.inner) if at == _LAST_AXIS else unroll
            self.shrink(at + 1, max(least, _least_targets(gather)), excess, unit=gather.period[0])
        self.shrink(CHANNELS, _STREAMED_ELEMENTS, excess, unit=self.lanes)


class _Transposed(_Passes):
    """Passes that see a box of planes as its channels. Only the first axis that they gather along is cut.

    They are 1.4 times as fast for the gradient of enlarging 7x7 planes.
    """

    def __init__(self, kernels: Kernels, problem: GatherProblem) -> None:
        planes = min(even_part(problem.outer, kernels.unroll * kernels.lanes, kernels.lanes), problem.outer)
        super().__init__(kernels, problem._replace(outer=1, inner=planes))
        self.cut = min(self.order) + 1
        self.box = self.shape.copy()
        self.wanted_tasks = 0  # the boxes of planes give those
        gather = self.gathers[self.cut - 1]
        self.shrink(self.cut, _least_targets(gather), lambda: self._bytes() / _BOX_BYTES, unit=gather.period[0])
        self._planes = Boxes(_target_shape(problem), _cycles(problem))
        self._planes.box = [planes, *self.box[1:CHANNELS], 1]
        moved = (math.prod(self.source_shape) + math.prod(self.shape)) / kernels.lanes
        self.cost = (self.cost + moved * _TRANSPOSING_COST) * problem.outer / planes
        if self._bytes() > OWN_CACHE or any(map(self.is_pieced, self.order)):
            self.cost = math.inf

    def staged_size(self) -> int:
        return math.prod(self.source_shape) // self.source_shape[self.cut] * self.reach()[self.cut]

    def task_boxes(self) -> Boxes:
        return self._planes

    def _bytes(self) -> int:
        return (self.staged_size() + sum(self.result_sizes())) * self.problem.dtype.itemsize


def cheapest_route(kernels: Kernels, problem: GatherProblem) -> _Passes:
    routes = [_Passes(kernels, problem)]
    if problem.inner == 1 and problem.outer >= kernels.lanes and problem.dtype == WIDE[problem.dtype]:
        routes.append(_Transposed(kernels, problem))
    return min(routes, key=lambda route: route.cost)


def _as_sum_pooling(problem: GatherProblem) -> PoolProblem | None:
    """The gradient of repeating each element a whole number of times is the sum of each block.

    Pooling takes that 1.6 to 4 times as fast, for planes of 20x20 to 32x32 that were doubled.
    """
    axes = [gather.axis for gather in problem.gathers]
    repeats = all(gather.rule == Rule.NEAREST_ADJOINT or gather.is_identity for gather in problem.gathers)
    if not repeats or any(axis.out % axis.size for axis in axes) or all(axis.out == axis.size for axis in axes):
        return None
    blocks = tuple(Axis(size=axis.out, out=axis.size) for axis in axes)
    return PoolProblem(
        dtype=problem.dtype,
        outer=problem.outer,
        axes=blocks,
        inner=problem.inner,
        average=True,
        adaptive=True,
        exclusive=True,
        indices=False,
    )


def _spreads_far(problem: GatherProblem) -> bool:
    """Whether this is the gradient of averaging long blocks of one axis, such as whole planes."""
    depth, height, width = problem.gathers
    axis = width.axis
    is_blocks = axis.size == axis.out * axis.kernel and (axis.out == 1 or axis.stride == axis.kernel)
    is_plain = width.rule == Rule.WINDOWS and axis.dilation == 1 and axis.before == 0
    return depth == height == Gather() and is_blocks and is_plain and axis.kernel >= _LONG_BLOCK


def _plan_spread(cpu: CpuDevice, problem: GatherProblem) -> Kernel:
    """A table would have the same weight for every target, and take longer to list than they take to write.

    A copy is 2.5 times as fast for planes of 112x112, and 50 times for a photo.
    """
    length, wide = problem.gathers[_LAST_AXIS].axis.kernel, WIDE[problem.dtype]

    def kernel(source: Array, target: Array, /) -> None:
        with np.errstate(all="ignore"):
            shares = np.divide(source, length, dtype=wide).astype(source.dtype, copy=False)
        blocks = target.reshape(-1, length, problem.inner)
        cpu.copy(np.broadcast_to(shares.reshape(-1, 1, problem.inner), blocks.shape), blocks)

    announce(cpu, problem, "broadcast copy", 1)  # the copy divides its own work, at each call
    return kernel


def _plan_passes(cpu: CpuDevice, problem: GatherProblem) -> Kernel:
    kernels = variant("gather", cpu.isa, problem.dtype)
    route = cheapest_route(kernels, problem)
    boxes, transposed = route.task_boxes(), route.staged_size() > 0
    passes = [
        {"axis": at, "piece": route.pieces[at], "walk": route.walks[at], "result_size": size}
        for at, size in zip(route.order, route.result_sizes(), strict=True)
    ]
    unused = [passes[0]] * (AXES - len(passes))  # the struct has room for every axis
    described = {
        "passes": passes + unused,
        "count": len(passes),
        "fused": route.fused,
        "transposed": transposed,
        "staged_size": route.staged_size(),
    }
    words = [route.walks[at].name.lower() for at in route.order]
    if route.fused:
        words[0] = "fused"
    if transposed:
        words.insert(0, "transposed")
    announce(cpu, problem, " ".join(words), boxes.count)
    in_totals = any(map(route.is_pieced, route.order))
    return kernels.WeightedGather(_gather_plan(problem, boxes, in_totals), described)


def plan(cpu: CpuDevice, problem: GatherProblem) -> Kernel:
    if _spreads_far(problem):
        return _plan_spread(cpu, problem)
    if blocks := _as_sum_pooling(problem):
        add_up = pooling.plan(cpu, blocks, summed=True)
        return lambda source, target: add_up(source, target, None)
    return _plan_passes(cpu, problem)


def _plan_by_pixel(kernels: Kernels, problem: GatherProblem, boxes: Boxes) -> Kernel:
    """It is 1.5 times as fast as a scatter for ResNet's pooling with channels last."""
    for dim in range(CHANNELS):
        boxes.shrink(dim, 1, lambda: math.prod(boxes.box) * problem.dtype.itemsize / _BOX_BYTES)
    return kernels.MaxPoolGradient(_gather_plan(problem, boxes, in_totals=False), True)


def _plan_scatter(kernels: Kernels, problem: GatherProblem, boxes: Boxes) -> Kernel:
    """A dimension is cut only if the box has length 1 in all before it, so that its pixels are consecutive."""
    dtype, gathers = problem.dtype, problem.gathers
    in_totals = dtype != WIDE[dtype] or math.prod(gather.most_taps for gather in gathers) > LONGEST_SUM
    itemsize = (FLOAT64 if in_totals else dtype).itemsize
    for dim, least in enumerate([1, *map(_least_targets, gathers), _STREAMED_ELEMENTS]):
        boxes.shrink(dim, least, lambda: math.prod(boxes.box) * itemsize / _BOX_BYTES)
        if in_totals:
            most = max(_MOST_TOTALS // math.prod(boxes.box[dim + 1 :]), 1)
            boxes.box[dim] = min(boxes.box[dim], most)
        if boxes.box[dim] > 1:
            break
    return kernels.MaxPoolGradient(_gather_plan(problem, boxes, in_totals), False)


def plan_max_gradient(cpu: CpuDevice, problem: MaxPoolGradientProblem) -> Kernel:
    pool = problem.pool
    kernels = variant("gather", cpu.isa, pool.dtype)
    windows = GatherProblem(dtype=pool.dtype, outer=pool.outer, gathers=tuple(window_gathers(pool)), inner=pool.inner)
    boxes = Boxes(_target_shape(windows), _cycles(windows))
    taps = math.prod(axis.kernel for axis in pool.axes)
    if not pool.adaptive and pool.inner >= _FOLLOWED_CHANNELS and taps <= kernels.most_followed_taps:
        method, by_indices = "by pixel", _plan_by_pixel(kernels, windows, boxes)
    else:
        method, by_indices = "scatter", _plan_scatter(kernels, windows, boxes)
    announce(cpu, problem, method, boxes.count)
    return finding_indices(cpu, pool, by_indices)
