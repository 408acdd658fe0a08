"""The routes that a box of a weighted gather can take through its passes, and an estimate of what each costs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from enum import IntEnum

from ..._core.gather import Gather, GatherProblem, Rule
from ..._core.geometry import ceil_div
from ..._core.types import IMAGE_INTEGERS, compute_type
from ..boxes import AXES, CHANNELS, DEPTH, HEIGHT, PASS_BYTES, PLANES, WIDTH, Boxes, PassBoxes
from ..compiled import Kernels
from ..integers import even_part
from ..machine import OWN_CACHE
from .division import (
    BOX_BYTES,
    LONGEST_SUM,
    STREAMED_ELEMENTS,
    estimated_cycles,
    least_targets,
    source_shape,
    target_shape,
)

_LAST_AXIS = AXES - 1  # the width
_MOST_ELEMENTS = 1 << 18  # of any one buffer in scratch
_MOST_WEIGHTS = 1 << 13  # in a table; each may need a term of three vectors
# Taps in one sum of a filter. Its weights all differ, so its roundings do not pile up as those of equal terms do.
# Pieces would make a thumbnail of a large photo four times as slow.
_LONGEST_FILTER = 512
_WHOLE_ROW = 1 << 15  # elements. Threads that share shorter rows write at half the speed
_WEIGHTS_A_LINE, _LEAST_WEIGHTS = 64, 768  # in a table that repeats: what each line repays, and what a task does
_LEAST_LINES = 3  # that repay listing the terms of the walk ALONG
_MOST_FUSED_TAPS = 4  # over two axes: as quick to sum as a pass's result is to store and load again
# In loads of a vector: a term of the walk ALONG; listing it; starting a run, or storing part of a vector.
_TERM_COST, _LISTING_COST, _RUN_COST = 3, 100, 10
_TRANSPOSING_COST, _ACROSS_COST = 3, 6  # for each vector: of small planes, and of rows that outgrow the nearest cache


class Walk(IntEnum):
    """What the lanes of a vector hold."""

    BESIDE = 0  # the neighbouring elements that follow the axis, which share their weights
    ALONG = 1  # neighbouring targets, where few elements follow the axis
    WITHIN = 2  # neighbouring taps of one target: 1.5 times as fast for the gradient of enlarging 8 times
    SINGLY = 3  # one target, where too few lines share a table to repay its terms: 1.6 times as fast for one signal
    ACROSS = 4  # one element from each of several rows, transposed in scratch: 1.2 to 1.6 times as fast to antialias


class _Passes(PassBoxes):
    def __init__(self, kernels: Kernels, problem: GatherProblem, width_walk: Walk | None = None) -> None:
        super().__init__(target_shape(problem), estimated_cycles(problem))
        self.problem, self.source_shape = problem, source_shape(problem)
        self.lanes, self.gathers = kernels.lanes, problem.gathers
        self.walks = [Walk.BESIDE, Walk.BESIDE, self._width_walk() if width_walk is None else width_walk]
        axes = [at for at, gather in enumerate(self.gathers) if gather != Gather() or at == _LAST_AXIS]
        self.order = min(itertools.permutations(axes), key=self._cost)
        self.pieces = list(map(self._piece, self.gathers, self.walks))
        self.cost = self._cost(self.order)
        takes_height_and_width = axes == [_LAST_AXIS - 1, _LAST_AXIS]
        self.fused = takes_height_and_width and self._fused_cost() <= self.cost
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
        sizes = list(self.result_sizes())
        if self.walks[_LAST_AXIS] == Walk.ACROSS:
            sizes.append(max(self.reach()[WIDTH], self.box[WIDTH]) * self.problem.inner * self.lanes)
        return max(sizes) > _MOST_ELEMENTS

    def taps_outspan_box(self, at: int) -> bool:
        return self.box[at + 1] == 1

    def _piece(self, gather: Gather, walk: Walk) -> int:
        """The taps that are summed in one go."""
        if walk == Walk.WITHIN:
            return min(gather.most_taps, LONGEST_SUM * self.lanes)
        return min(gather.most_taps, _LONGEST_FILTER if gather.rule == Rule.FILTERED else LONGEST_SUM)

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
        taps = height.most_taps * width.most_taps
        row = width.targets * self.problem.inner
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
            elif self.walks[at] == Walk.ACROSS:
                if at == order[0] and self.problem.dtype in IMAGE_INTEGERS:  # only floats are transposed
                    return math.inf
                moved = 1 + gather.sources / gather.targets
                cost += size / self.lanes * (moved * _ACROSS_COST + gather.most_taps + 1 + _RUN_COST / run)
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
        lines = math.prod(self.shape[:WIDTH])
        period = self.gathers[_LAST_AXIS].period[0]
        most = max(lines * _WEIGHTS_A_LINE, _LEAST_WEIGHTS) // self.weights(_LAST_AXIS, 1)
        if period <= most <= self.shape[WIDTH] // 4 and not self.fused:  # the two ends have tables of their own
            self.box[WIDTH] = min(self.box[WIDTH], most - most % period)

    def _fit_cache(self, unroll: int) -> None:
        """Shrink the box, outermost dimension first."""
        itemsize = compute_type(self.problem.dtype).itemsize

        def excess() -> float:
            *between, last = self.result_sizes()
            buffered = 0 if self.fused else max(between, default=0)
            return itemsize * max(buffered / PASS_BYTES, last / BOX_BYTES)

        if self.fused and self.walks[_LAST_AXIS] == Walk.ALONG:  # its lines are whole planes
            self.shrink(PLANES, unroll, excess, unit=unroll)
            return
        least_planes = ceil_div(unroll, self.box[DEPTH] * self.box[HEIGHT]) if self.problem.inner < self.lanes else 1
        self.shrink(PLANES, least_planes, excess)
        for at, gather in enumerate(self.gathers):
            if at + 1 == HEIGHT and self.walks[_LAST_AXIS] == Walk.ACROSS:  # its lanes are the rows of a box
                self.shrink(HEIGHT, self.lanes, excess, unit=self.lanes)
                continue
            least = ceil_div(_WHOLE_ROW, self.problem.inner) if at == _LAST_AXIS else unroll
            self.shrink(at + 1, max(least, least_targets(gather)), excess, unit=gather.period[0])
        self.shrink(CHANNELS, STREAMED_ELEMENTS, excess, unit=self.lanes)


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
        self.shrink(self.cut, least_targets(gather), lambda: self._bytes() / BOX_BYTES, unit=gather.period[0])
        self._planes = Boxes(target_shape(problem), estimated_cycles(problem))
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
    if problem.inner == 1 and problem.outer >= kernels.lanes and problem.dtype == compute_type(problem.dtype):
        routes.append(_Transposed(kernels, problem))
    _, height, width = problem.gathers
    if width.filter and problem.inner < kernels.lanes <= min(height.sources, height.targets):
        routes.append(_Passes(kernels, problem, Walk.ACROSS))
    return min(routes, key=lambda route: route.cost)
