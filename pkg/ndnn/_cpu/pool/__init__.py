"""Plans pooling: the cheapest route of passes, and the boxes that take it."""

from __future__ import annotations

import math

from ..._core.device import Kernel
from ..._core.geometry import ceil_div
from ..._core.problems import PoolProblem
from ..._core.types import IMAGE_INTEGERS, compute_type, pooled_type
from ..compiled import Cpu
from ..compiled.pool import AXES, Kernels, PoolPlan, Reduction, SweepPlan, Walk, load
from ..machine import CACHE_LINE, ENOUGH_TASKS, OWN_CACHE
from ..scratch import even_part, round_up
from .route import routes
from .sweep import Sweep, arrange

PASS_BYTES = OWN_CACHE // 8  # so that a pass's result is still in cache for the next
SCRATCH_ELEMENTS = 1 << 19  # at most 8 MB, with indices
LEAST_TASK_CYCLES = 10_000  # a few times what it costs to hand work to a waiting thread
LONGEST_SUM = 128  # terms added in turn, for a relative error under 3e-6 in float32

_MOST_INPUT_BYTES = OWN_CACHE  # of a box
_MOST_TASKS = ENOUGH_TASKS
_LEAST_PART_TAPS = 8  # so that merging the parts is a small share of the work
_OVERLAPS_IN_A_BOX = 4  # neighbouring boxes then repeat at most a quarter of each other's work
_MOST_OVERLAPPING = 1 << 16  # windows of a box along one axis; each may need an entry in a list of series
_STREAMED_CHANNELS = 256  # fewer, cut from a longer row, come slowly from memory
_BUFFER_UNIT = CACHE_LINE // 4  # elements: whole lines of float32
_CHANNELS = AXES + 1  # the last dimension; the first is the planes


class Division:
    """A box is (planes, depth, height, width, channels) of the result. Long windows are reduced in `pieces`."""

    def __init__(self, kernels: Kernels, problem: PoolProblem) -> None:
        self.how = Reduction.MEAN if problem.average else Reduction.ARGMAX if problem.indices else Reduction.MAX
        pooling = arrange(kernels, problem)
        self.sweeps = pooling.sweeps
        self.widens = problem.dtype in IMAGE_INTEGERS  # a first pass then copies all that a box reads
        self.route = min(routes(kernels, pooling, self.how), key=lambda route: route.cycles)
        self.shape = [pooling.planes, *(sweep.axis.out for sweep in self.sweeps), pooling.channels]
        self.box = self.shape.copy()
        self.pieces = [self._longest_piece(kernels, at) for at in range(AXES)]
        tasks = min(int(self.route.cycles // LEAST_TASK_CYCLES), _MOST_TASKS)
        self.threaded = tasks > 1
        self._fit_cache(kernels, tasks, compute_type(problem.dtype).itemsize)
        self._fit_scratch()

        # Where a few long windows would leave threads idle, several tasks each take a part of every window.
        taps = [sweep.most_taps for sweep in self.sweeps]
        self.parted_axis = max(range(AXES), key=lambda at: min(taps[at], _LEAST_PART_TAPS * _MOST_TASKS))
        room = SCRATCH_ELEMENTS // 2 // (self.boxes * math.prod(self.box))
        self.parts = max(min(tasks // self.boxes, room, taps[self.parted_axis] // _LEAST_PART_TAPS), 1)

    @property
    def boxes(self) -> int:
        return math.prod(map(ceil_div, self.shape, self.box))

    @property
    def pass_size(self) -> int:
        """The most elements that a pass writes."""
        shape = self._inputs()
        most = math.prod(shape) if self.widens else 0
        for at, sweep in enumerate(self.sweeps):
            if at == self.route.transposed_axis:
                most = max(most, math.prod(shape))
            shape[at + 1] = self.box[at + 1]
            if sweep.pooled and at != self.route.fused_axis:
                most = max(most, math.prod(shape))
        return most

    @property
    def held_boxes(self) -> int:
        """How many results for a box a task may hold at once: two for each halving of its windows."""
        counts = (ceil_div(sweep.most_taps, piece) for sweep, piece in zip(self.sweeps, self.pieces, strict=True))
        return 1 + 2 * sum((count - 1).bit_length() for count in counts)

    def _longest_piece(self, kernels: Kernels, at: int) -> int:
        """Only plain sums lose accuracy with their length. A scan's are compensated."""
        taps, walk = self.sweeps[at].most_taps, self.route.walks[at]
        if self.how != Reduction.MEAN or walk == Walk.SCAN:
            return taps
        sums = kernels.unroll * kernels.lanes if walk == Walk.WITHIN else 1
        return min(taps, LONGEST_SUM * sums)

    def _inputs(self) -> list[int]:
        """The shape of what one round of passes reads."""
        return [self.box[0], *map(Sweep.reach, self.sweeps, self.box[1:_CHANNELS], self.pieces), self.box[_CHANNELS]]

    def _least_box(self, kernels: Kernels) -> list[int]:
        """Below this, vectors would be part empty, or neighbouring boxes would repeat much of each other's work."""
        route, unrolled = self.route, kernels.unroll * kernels.lanes
        first = next(at for at, sweep in enumerate(self.sweeps) if sweep.pooled)
        first_pass = [first, first + 1] if first == route.fused_axis else [first]
        copies_x = self.widens or first == route.transposed_axis
        reading_x = [] if copies_x else first_pass  # these axes repeat no earlier work
        channels = unrolled if Walk.SCAN in route.walks else _STREAMED_CHANNELS
        least = [1, 1, 1, ceil_div(unrolled, self.shape[_CHANNELS]), channels]
        for at, sweep in enumerate(self.sweeps):
            if at not in reading_x or route.walks[at] == Walk.SCAN:
                overlap = (sweep.reach(1, sweep.most_taps) - sweep.axis.stride) / max(sweep.axis.stride, 1)  # windows
                least[at + 1] = max(least[at + 1], min(math.ceil(_OVERLAPS_IN_A_BOX * overlap), _MOST_OVERLAPPING))
        if route.transposed_axis is not None:
            rows = 2 * kernels.lanes
            for dim in reversed(range(route.transposed_axis + 1)):
                least[dim] = max(least[dim], rows)
                rows = ceil_div(rows, self.shape[dim])
        return least

    def _fit_cache(self, kernels: Kernels, tasks: int, itemsize: int) -> None:
        """Shrink the box, outermost dimension first."""
        for dim, least in enumerate(self._least_box(kernels)):
            while self.box[dim] > least:
                sizes = self.pass_size / PASS_BYTES, math.prod(self._inputs()) / _MOST_INPUT_BYTES
                excess = max(itemsize * max(sizes), tasks / self.boxes)
                if excess <= 1:
                    break
                self.box[dim] = max(int(self.box[dim] / excess), least)
            unit = kernels.lanes if self._lies_in_lanes(dim) else 1
            self.box[dim] = min(even_part(self.shape[dim], self.box[dim], unit), self.shape[dim])

    def _lies_in_lanes(self, dim: int) -> bool:
        """Whether this dimension alone fills vectors: the channels, or the rows that are transposed."""
        rows = 0 if self.route.transposed_axis is None else self.route.transposed_axis + 1
        return dim == _CHANNELS or (dim < rows and math.prod(self.shape[dim + 1 : rows]) == 1)

    def _windows_outspan_box(self, at: int) -> bool:
        """Widening takes in the gaps between taps, so then those count too."""
        spacing = self.sweeps[at].axis.dilation if self.widens else 1
        return self.box[at + 1] <= (self.pieces[at] - 1) * spacing

    def _fit_scratch(self) -> None:
        """Halve whatever makes the box or its input longest, until the buffers fit."""
        while 2 * self.pass_size + self.held_boxes * math.prod(self.box) > SCRATCH_ELEMENTS:
            extents = list(map(max, self._inputs(), self.box))
            dim = extents.index(max(extents))
            if 0 < dim < _CHANNELS and self._windows_outspan_box(dim - 1):
                self.pieces[dim - 1] = ceil_div(self.pieces[dim - 1], 2)
            else:
                self.box[dim] = ceil_div(self.box[dim], 2)


def plan(cpu: Cpu, problem: PoolProblem, summed: bool = False) -> Kernel:
    """If `summed`, an average gives each window's sum."""
    kernels = load(cpu, compute_type(problem.dtype))
    division = Division(kernels, problem)
    route, sizes = division.route, [sweep.axis.size for sweep in division.sweeps]
    sweeps = [
        SweepPlan(
            axis=sweep.axis._asdict(),
            remainder=sweep.remainder,
            exclusive=problem.exclusive,
            summed=summed,
            pooled=sweep.pooled,
            most_taps=sweep.most_taps,
            piece=piece,
            pitch=math.prod(sizes[at + 1 :]),
            weight=0.5 ** (piece - 1).bit_length(),
        )
        for at, (sweep, piece) in enumerate(zip(division.sweeps, division.pieces, strict=True))
    ]
    planned = PoolPlan(
        x_shape=[division.shape[0], *sizes, division.shape[_CHANNELS]],
        y_shape=division.shape,
        box=division.box,
        boxes=list(map(ceil_div, division.shape, division.box)),
        sweeps=sweeps,
        walks=list(route.walks),
        how=division.how,
        x_storage=problem.dtype.num,
        y_storage=pooled_type(problem.dtype, problem.average).num,
        last_axis=max(at for at, sweep in enumerate(division.sweeps) if sweep.pooled),
        transposed_axis=AXES if route.transposed_axis is None else route.transposed_axis,
        fused_axis=AXES if route.fused_axis is None else route.fused_axis,
        pass_size=round_up(division.pass_size + AXES, _BUFFER_UNIT),  # it also holds the origins of each axis's windows
        box_size=round_up(math.prod(division.box), _BUFFER_UNIT),
        held_boxes=division.held_boxes,
        parts=division.parts,
        parted_axis=division.parted_axis,
        threaded=division.threaded,
    )
    return kernels.Pool(planned)
