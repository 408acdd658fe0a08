"""Plans weighted gathers, as a pass for each axis, and the gradient of a maximum.

A box is (planes, depth, height, width, channels) of the result, so axis `at` is its dimension `at + 1`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .._core.device import Kernel
from .._core.gather import Gather, GatherProblem, Rule, finding_indices, window_gathers
from .._core.geometry import ceil_div
from .._core.problems import Axis, MaxPoolGradientProblem, PoolProblem
from .._core.types import FLOAT64, WIDE, Array
from . import pool as pooling
from .compiled.gather import Division, Kernels, Pass, Route, Walk, load
from .machine import ENOUGH_TASKS, OWN_CACHE
from .scratch import even_part, lay_out

if TYPE_CHECKING:
    from .device import CpuDevice

LONGEST_SUM = 64  # terms added in turn. Longer sums are made in pieces, whose totals are float64.
_AXES, _WIDTH, _CHANNELS = 3, 2, 4  # the number of axes, the last of them, and the last dimension
_PASS_BYTES = OWN_CACHE // 8  # so that a pass's result is still in cache for the next
_BOX_BYTES = OWN_CACHE // 2
_MOST_ELEMENTS = 1 << 18  # of any one buffer in scratch
_MOST_TOTALS = 1 << 20  # of a maximum's gradient, which has no other buffer
_MOST_WEIGHTS = 1 << 13  # in a table; each may need a term of three vectors
_LEAST_TASK_ELEMENTS = 1 << 14  # read and written: a few times what it costs to hand work to a waiting thread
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


class _Boxes:
    def __init__(self, problem: GatherProblem) -> None:
        self.problem = problem
        self.source_shape = [problem.outer, *(gather.sources for gather in problem.gathers), problem.inner]
        self.shape = [problem.outer, *(gather.targets for gather in problem.gathers), problem.inner]
        self.box = self.shape.copy()
        elements = math.prod(self.source_shape) + math.prod(self.shape)
        self.wanted_tasks = min(elements // _LEAST_TASK_ELEMENTS, ENOUGH_TASKS)

    @property
    def counts(self) -> list[int]:
        return list(map(ceil_div, self.shape, self.box))

    def shrink(self, dim: int, least: int, excess: Callable[[], float], unit: int = 1) -> None:
        """Cut one dimension, in whole units if there is room, until the excess is at most 1 and tasks are enough."""
        while self.box[dim] > least and (factor := max(excess(), self.wanted_tasks / math.prod(self.counts))) > 1:
            self.box[dim] = max(int(self.box[dim] / factor), least)
        if self.box[dim] < self.shape[dim]:
            self.box[dim] = even_part(self.shape[dim], self.box[dim], unit if unit <= self.box[dim] else 1)
            self.box[dim] = min(self.box[dim], self.shape[dim])

    def division(self, in_totals: bool, scratch_bytes: int) -> Division:
        return Division(
            source_shape=self.source_shape,
            target_shape=self.shape,
            box=self.box,
            boxes=self.counts,
            gathers=list(map(_described, self.problem.gathers)),
            storage=self.problem.dtype.num,
            in_totals=in_totals,
            scratch_bytes=scratch_bytes,
            threaded=self.wanted_tasks > 1,
        )


class _Passes(_Boxes):
    def __init__(self, kernels: Kernels, problem: GatherProblem) -> None:
        super().__init__(problem)
        self.lanes, self.gathers = kernels.lanes, problem.gathers
        self.walks = [Walk.BESIDE, Walk.BESIDE, self._width_walk()]
        axes = [at for at, gather in enumerate(self.gathers) if gather != Gather() or at == _WIDTH]
        self.order = min(itertools.permutations(axes), key=self._cost)
        self.pieces = [
            min(gather.most_taps, LONGEST_SUM * (self.lanes if walk == Walk.WITHIN else 1))
            for gather, walk in zip(self.gathers, self.walks, strict=True)
        ]
        self.cost = self._cost(self.order)
        self.fused = len(axes) == 2 and 0 not in axes and self._fused_cost() <= self.cost
        if self.fused:
            self.order, self.cost = tuple(axes), self._fused_cost()
        for at in range(_AXES):
            if self.is_pieced(at):  # or else each piece would reach over all the sources
                self.box[at + 1] = 1
            self.box[at + 1] = min(self.box[at + 1], _MOST_WEIGHTS // self.weights(at, 1))
        self._fit_listing()
        self._fit_cache(kernels.unroll)
        if not self.fused:  # or else there are no buffers
            self._fit_scratch()

    def is_pieced(self, at: int) -> bool:
        return self.pieces[at] < self.gathers[at].most_taps

    def weights(self, at: int, targets: int) -> int:
        """In the table of so many targets."""
        return targets * self.pieces[at] * (self.problem.inner if self.walks[at] == Walk.ALONG else 1)

    def result_sizes(self) -> Iterator[int]:
        """Of each pass, for one box."""
        shape = self._reach()
        for at in self.order:
            shape[at + 1] = self.box[at + 1]
            yield math.prod(shape)

    def staged_size(self) -> int:
        """The elements of a box's sources, if they are transposed in scratch."""
        return 0

    def _width_walk(self) -> Walk:
        width = self.gathers[_WIDTH]
        if self.problem.inner >= self.lanes:
            return Walk.BESIDE
        is_long = width.most_taps >= max(self.lanes, 4) and width.sources >= 2 * width.targets
        if self.problem.inner == 1 and width.tap_step == 1 and is_long:
            return Walk.WITHIN
        lines = math.prod(map(min, self.shape[:3], self.source_shape[:3]))
        repeats = width.period[0] * width.most_taps * self.problem.inner <= _MOST_WEIGHTS <= width.targets
        return Walk.ALONG if lines >= _LEAST_LINES or repeats else Walk.SINGLY

    def _fused_cost(self) -> float:
        """Of taking the height and the width in one pass."""
        _, height, width = self.gathers
        taps, row = height.most_taps * width.most_taps, width.targets * self.problem.inner
        if self.walks[_WIDTH] == Walk.BESIDE:
            shares_rows = height.rule == Rule.LINEAR and height.targets >= 2 * height.sources  # two passes gain by it
            if taps > _MOST_FUSED_TAPS or shares_rows:
                return math.inf
            run_cost = ceil_div(self.problem.inner, self.lanes) * (taps + 1) + _RUN_COST
            return min(math.prod(self.shape[:_CHANNELS]) * run_cost, self.cost)  # it spares a buffer, so it never loses
        if self.walks[_WIDTH] != Walk.ALONG or taps > LONGEST_SUM or height.targets * row * taps > _MOST_WEIGHTS:
            return math.inf
        loads = min(
            max(width.sources / width.targets, 1) + height.sources / height.targets * self.lanes / row, self.lanes
        )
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
                cost += size / row * _RUN_COST * (row < self.lanes)
            else:
                cost += size * (gather.most_taps / self.lanes + _RUN_COST)
        return cost

    def _reach(self) -> list[int]:
        """The shape of the sources that one round of passes reads."""
        shape = self.box.copy()
        for at, gather in enumerate(self.gathers):
            targets = self.box[at + 1]
            shape[at + 1] = (self.pieces[at] - 1) * gather.tap_step + 1 if targets == 1 else gather.reach(targets)
        return shape

    def _fit_listing(self) -> None:
        """Where few lines share a table that repeats, a short one is listed sooner and serves as well."""
        lines, period = math.prod(self.shape[: _WIDTH + 1]), self.gathers[_WIDTH].period[0]
        most = max(lines * _WEIGHTS_A_LINE, _LEAST_WEIGHTS) // self.weights(_WIDTH, 1)
        if period <= most <= self.shape[_WIDTH + 1] // 4 and not self.fused:  # the two ends have tables of their own
            self.box[_WIDTH + 1] = min(self.box[_WIDTH + 1], most - most % period)

    def _fit_cache(self, unroll: int) -> None:
        """Shrink the box, outermost dimension first."""
        itemsize = WIDE[self.problem.dtype].itemsize

        def excess() -> float:
            *between, last = self.result_sizes()
            return itemsize * max(0 if self.fused else max(between, default=0) / _PASS_BYTES, last / _BOX_BYTES)

        if self.fused and self.walks[_WIDTH] == Walk.ALONG:  # its lines are whole planes
            self.shrink(0, unroll, excess, unit=unroll)
            return
        self.shrink(0, ceil_div(unroll, self.box[1] * self.box[2]) if self.problem.inner < self.lanes else 1, excess)
        for at, gather in enumerate(self.gathers):
            least = ceil_div(_WHOLE_ROW, self.problem.inner) if at == _WIDTH else unroll
            self.shrink(at + 1, max(least, _least_targets(gather)), excess, unit=gather.period[0])
        self.shrink(_CHANNELS, _STREAMED_ELEMENTS, excess, unit=self.lanes)

    def _fit_scratch(self) -> None:
        """Halve whatever makes the box or its sources longest, until the buffers fit."""
        while max(self.result_sizes()) > _MOST_ELEMENTS:
            extents = list(map(max, self._reach(), self.box))
            if self.walks[_WIDTH] != Walk.BESIDE:  # it needs whole pixels
                extents[_CHANNELS] = 0
            dim = extents.index(max(extents))
            if self.box[dim] == 1:
                self.pieces[dim - 1] = ceil_div(self.pieces[dim - 1], 2)
            else:
                self.box[dim] = ceil_div(self.box[dim], 2)


class _Transposed(_Passes):
    """Passes that see a box of planes as its channels. Only the first axis that they gather along is cut."""

    def __init__(self, kernels: Kernels, problem: GatherProblem) -> None:
        planes = min(even_part(problem.outer, kernels.unroll * kernels.lanes, kernels.lanes), problem.outer)
        super().__init__(kernels, problem._replace(outer=1, inner=planes))
        self.cut, self.box, self.wanted_tasks = min(self.order) + 1, self.shape.copy(), 0
        gather = self.gathers[self.cut - 1]
        self.shrink(self.cut, _least_targets(gather), lambda: self._bytes() / _BOX_BYTES, unit=gather.period[0])
        self._planes = _Boxes(problem)
        self._planes.box = [planes, *self.box[1:_CHANNELS], 1]
        moved = (math.prod(self.source_shape) + math.prod(self.shape)) / kernels.lanes
        self.cost = (self.cost + moved * _TRANSPOSING_COST) * problem.outer / planes
        if self._bytes() > OWN_CACHE or any(map(self.is_pieced, self.order)):
            self.cost = math.inf

    def staged_size(self) -> int:
        return math.prod(self.source_shape) // self.source_shape[self.cut] * self._reach()[self.cut]

    def division(self, in_totals: bool, scratch_bytes: int) -> Division:
        return self._planes.division(in_totals, scratch_bytes)

    def _bytes(self) -> int:
        return (self.staged_size() + sum(self.result_sizes())) * self.problem.dtype.itemsize


def cheapest_route(kernels: Kernels, problem: GatherProblem) -> _Passes:
    routes = [_Passes(kernels, problem)]
    if problem.inner == 1 and problem.outer >= kernels.lanes and problem.dtype == WIDE[problem.dtype]:
        routes.append(_Transposed(kernels, problem))
    return min(routes, key=lambda route: route.cost)


def _as_sum_pooling(problem: GatherProblem) -> PoolProblem | None:
    """The gradient of repeating each element a whole number of times is the sum of each block."""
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
    """A table would have the same weight for every target, and take longer to list than they take to write."""
    length, wide = problem.gathers[_WIDTH].axis.kernel, WIDE[problem.dtype]

    def kernel(source: Array, target: Array, /) -> None:
        with np.errstate(all="ignore"):
            shares = np.divide(source, length, dtype=wide).astype(source.dtype, copy=False)
        blocks = target.reshape(-1, length, problem.inner)
        cpu.copy(np.broadcast_to(shares.reshape(-1, 1, problem.inner), blocks.shape), blocks)

    return kernel


def plan(cpu: CpuDevice, problem: GatherProblem) -> Kernel:
    if _spreads_far(problem):
        return _plan_spread(cpu, problem)
    if blocks := _as_sum_pooling(problem):
        add_up = pooling.plan(cpu, blocks, summed=True)
        return lambda source, target: add_up(source, target, None)
    kernels, itemsize = load(cpu, problem.dtype), WIDE[problem.dtype].itemsize
    route = cheapest_route(kernels, problem)
    in_totals, staged = any(map(route.is_pieced, route.order)), route.staged_size()
    keeps_last = in_totals or staged > 0  # the last pass's result, in scratch
    sizes = {"totals": in_totals * (math.prod(route.box) + kernels.lanes) * FLOAT64.itemsize}
    for at, result in zip(route.order, route.result_sizes(), strict=True):
        targets = route.box[at + 1]
        rows = route.weights(at - 1, route.box[at]) if route.fused and at == _WIDTH else 1
        # A vector has a term for each of its weights at most, and the last one repeats some lanes.
        repeated = kernels.lanes * math.prod(route.pieces[at - route.fused :])
        terms = rows * route.weights(at, targets) + repeated if route.walks[at] == Walk.ALONG else 0
        sizes |= {
            f"taps{at}": targets * kernels.taps_bytes,
            f"weights{at}": targets * route.pieces[at] * itemsize,
            f"terms{at}": terms * kernels.term_bytes,
            f"result{at}": result * itemsize if (keeps_last if at == route.order[-1] else not route.fused) else 0,
        }
    offsets = lay_out(**sizes, tables=kernels.tables_bytes, staged=staged * itemsize)
    passes = [
        Pass(
            axis=at,
            piece=route.pieces[at],
            walk=route.walks[at],
            taps=offsets[f"taps{at}"],
            weights=offsets[f"weights{at}"],
            terms=offsets[f"terms{at}"],
            result=offsets[f"result{at}"],
        )
        for at in route.order
    ]
    padded = (passes * _AXES)[:_AXES]  # the struct has room for three
    return kernels.WeightedGather(
        route.division(in_totals, offsets["end"]),
        Route(
            passes=padded,
            count=len(passes),
            fused=route.fused,
            transposed=staged > 0,
            tables=offsets["tables"],
            staged=offsets["staged"],
        ),
    )


def _plan_by_pixel(kernels: Kernels, boxes: _Boxes) -> Kernel:
    itemsize = boxes.problem.dtype.itemsize
    for dim in range(_CHANNELS):
        boxes.shrink(dim, 1, lambda: math.prod(boxes.box) * itemsize / _BOX_BYTES)
    return kernels.MaxPoolGradient(boxes.division(False, boxes.box[_WIDTH + 1] * kernels.taps_bytes), True)


def _plan_scatter(kernels: Kernels, boxes: _Boxes) -> Kernel:
    """A dimension is cut only if the box has length 1 in all before it, so that its pixels are consecutive."""
    dtype, gathers = boxes.problem.dtype, boxes.problem.gathers
    in_totals = dtype != WIDE[dtype] or math.prod(gather.most_taps for gather in gathers) > LONGEST_SUM
    itemsize = (FLOAT64 if in_totals else dtype).itemsize
    for dim, least in enumerate([1, *map(_least_targets, gathers), _STREAMED_ELEMENTS]):
        boxes.shrink(dim, least, lambda: math.prod(boxes.box) * itemsize / _BOX_BYTES)
        if in_totals:
            boxes.box[dim] = min(boxes.box[dim], max(_MOST_TOTALS // math.prod(boxes.box[dim + 1 :]), 1))
        if boxes.box[dim] > 1:
            break
    scratch_bytes = in_totals * (math.prod(boxes.box) + kernels.lanes) * itemsize
    return kernels.MaxPoolGradient(boxes.division(in_totals, scratch_bytes), False)


def plan_max_gradient(cpu: CpuDevice, problem: MaxPoolGradientProblem) -> Kernel:
    pool, kernels = problem.pool, load(cpu, problem.pool.dtype)
    gathers = tuple(window_gathers(pool))
    boxes = _Boxes(GatherProblem(dtype=pool.dtype, outer=pool.outer, gathers=gathers, inner=pool.inner))
    taps = math.prod(axis.kernel for axis in pool.axes)
    by_pixel = not pool.adaptive and pool.inner >= _FOLLOWED_CHANNELS and taps <= kernels.most_followed_taps
    return finding_indices(cpu, pool, (_plan_by_pixel if by_pixel else _plan_scatter)(kernels, boxes))
