"""Plans pooling: the cheapest route of passes, and the boxes that take it."""

from __future__ import annotations

import math

from ..._core.device import Kernel
from ..._core.geometry import ceil_div
from ..._core.problems import PoolProblem
from ..._core.types import IMAGE_INTEGERS, compute_type, pooled_type
from ..._core.verbose import announce
from ..boxes import AXES, CHANNELS, PASS_BYTES, PLANES, PassBoxes
from ..compiled import Cpu, Kernels, variant
from ..machine import ENOUGH_TASKS, OWN_CACHE
from .route import Walk, routes
from .sweep import Reduction, Sweep, arrange

SCRATCH_ELEMENTS = 1 << 19  # at most 8 MB, with indices
LONGEST_SUM = 128  # terms added in turn, for a relative error under 3e-6 in float32

_CACHED_SHARE = 0.6  # of a route's cycles that remain if x is in cache, as it is when work is too short for threads
_MOST_INPUT_BYTES = OWN_CACHE  # of a box
_LEAST_PART_TAPS = 8  # so that merging the parts is a small share of the work
_OVERLAPS_IN_A_BOX = 4  # neighbouring boxes then repeat at most a quarter of each other's work
_MOST_OVERLAPPING = 1 << 16  # windows of a box along one axis; each may need an entry in a list of series
_STREAMED_CHANNELS = 256  # fewer, cut from a longer row, come slowly from memory


def _reduction(problem: PoolProblem) -> Reduction:
    if problem.average:
        return Reduction.MEAN
    return Reduction.ARGMAX if problem.indices else Reduction.MAX


class Division(PassBoxes):
    def __init__(self, kernels: Kernels, problem: PoolProblem) -> None:
        pooling = arrange(kernels, problem)
        self.how = _reduction(problem)
        self.sweeps = pooling.sweeps
        self.widens = problem.dtype in IMAGE_INTEGERS  # a first pass then copies all that a box reads
        self.route = min(routes(kernels, pooling, self.how), key=lambda route: route.cycles)
        shape = [pooling.planes, *(sweep.axis.out for sweep in self.sweeps), pooling.channels]
        super().__init__(shape, _CACHED_SHARE * self.route.cycles)
        self.pieces = [self._longest_piece(kernels, at) for at in range(AXES)]

        itemsize = compute_type(problem.dtype).itemsize
        for dim, least in enumerate(self._least_box(kernels)):
            unit = kernels.lanes if self._lies_in_lanes(dim) else 1
            self.shrink(dim, least, lambda: self._excess(itemsize), unit)
        self.fit_scratch()

        # Where a few long windows would leave threads idle, several tasks each take a part of every window.
        # On two cores, a global average of 112x112x96 is then 1.9 times as fast.
        taps = [sweep.most_taps for sweep in self.sweeps]
        self.parted_axis = max(range(AXES), key=lambda at: min(taps[at], _LEAST_PART_TAPS * ENOUGH_TASKS))
        room = SCRATCH_ELEMENTS // 2 // (self.count * math.prod(self.box))  # for so many parts' results
        most_parts = min(room, taps[self.parted_axis] // _LEAST_PART_TAPS)
        self.parts = max(min(self.wanted_tasks // self.count, most_parts), 1)

    @property
    def method(self) -> str:
        """The passes, in words."""
        words = []
        for at, sweep in enumerate(self.sweeps):
            if at == self.route.transposed_axis:
                words.append("transposed")
            if sweep.pooled:
                words.append("fused" if at == self.route.fused_axis else self.route.walks[at].name.lower())
        return " ".join(words)

    @property
    def pass_size(self) -> int:
        """The most elements that a pass writes."""
        shape = self.reach()
        most = math.prod(shape) if self.widens else 0
        for at, sweep in enumerate(self.sweeps):
            if at == self.route.transposed_axis:
                most = max(most, math.prod(shape))
            shape[at + 1] = self.box[at + 1]
            if sweep.pooled and at != self.route.fused_axis:
                most = max(most, math.prod(shape))
        return most

    @property
    def halvings(self) -> int:
        """The most that it takes to cut the windows into pieces."""
        counts = (ceil_div(sweep.most_taps, piece) for sweep, piece in zip(self.sweeps, self.pieces, strict=True))
        return sum((count - 1).bit_length() for count in counts)

    def reach(self) -> list[int]:
        inputs = map(Sweep.reach, self.sweeps, self.box[1:CHANNELS], self.pieces)
        return [self.box[PLANES], *inputs, self.box[CHANNELS]]

    def overflows_scratch(self) -> bool:
        """A task has two buffers for passes, one for its result, and two more for each halving."""
        return 2 * self.pass_size + (1 + 2 * self.halvings) * math.prod(self.box) > SCRATCH_ELEMENTS

    def taps_outspan_box(self, at: int) -> bool:
        """Widening takes in the gaps between taps, so then those count too."""
        spacing = self.sweeps[at].axis.dilation if self.widens else 1
        return self.box[at + 1] <= (self.pieces[at] - 1) * spacing

    def _excess(self, itemsize: int) -> float:
        return itemsize * max(self.pass_size / PASS_BYTES, math.prod(self.reach()) / _MOST_INPUT_BYTES)

    def _longest_piece(self, kernels: Kernels, at: int) -> int:
        """Only plain sums lose accuracy with their length. A scan's are compensated."""
        taps, walk = self.sweeps[at].most_taps, self.route.walks[at]
        if self.how != Reduction.MEAN or walk == Walk.SCAN:
            return taps
        sums = kernels.unroll * kernels.lanes if walk == Walk.WITHIN else 1
        return min(taps, LONGEST_SUM * sums)

    def _least_box(self, kernels: Kernels) -> list[int]:
        """Below this, vectors would be part empty, or neighbouring boxes would repeat much of each other's work."""
        route, unrolled = self.route, kernels.unroll * kernels.lanes
        first = next(at for at, sweep in enumerate(self.sweeps) if sweep.pooled)
        first_pass = [first, first + 1] if first == route.fused_axis else [first]
        copies_x = self.widens or first == route.transposed_axis
        reading_x = [] if copies_x else first_pass  # these axes repeat no earlier work
        channels = unrolled if Walk.SCAN in route.walks else _STREAMED_CHANNELS
        least = [1, 1, 1, ceil_div(unrolled, self.shape[CHANNELS]), channels]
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

    def _lies_in_lanes(self, dim: int) -> bool:
        """Whether this dimension alone fills vectors: the channels, or the rows that are transposed."""
        rows = 0 if self.route.transposed_axis is None else self.route.transposed_axis + 1
        return dim == CHANNELS or (dim < rows and math.prod(self.shape[dim + 1 : rows]) == 1)


def plan(cpu: Cpu, problem: PoolProblem, summed: bool = False) -> Kernel:
    """If `summed`, an average gives each window's sum."""
    kernels = variant("pool", cpu.isa, compute_type(problem.dtype))
    division = Division(kernels, problem)
    route, sizes = division.route, [sweep.axis.size for sweep in division.sweeps]
    sweeps = [
        {
            "axis": sweep.axis._asdict(),
            "remainder": sweep.remainder,
            "exclusive": problem.exclusive,
            "summed": summed,
            "pooled": sweep.pooled,
            "most_taps": sweep.most_taps,
            "piece": piece,
            "pitch": math.prod(sizes[at + 1 :]),
            "weight": 0.5 ** (piece - 1).bit_length(),
        }
        for at, (sweep, piece) in enumerate(zip(division.sweeps, division.pieces, strict=True))
    ]
    planned = {
        "x_shape": [division.shape[PLANES], *sizes, division.shape[CHANNELS]],
        "grid": division.grid(),
        "sweeps": sweeps,
        "walks": list(route.walks),
        "how": division.how,
        "x_storage": problem.dtype.num,
        "y_storage": pooled_type(problem.dtype, problem.average).num,
        "last_axis": max(at for at, sweep in enumerate(division.sweeps) if sweep.pooled),
        "transposed_axis": AXES if route.transposed_axis is None else route.transposed_axis,
        "fused_axis": AXES if route.fused_axis is None else route.fused_axis,
        "pass_size": division.pass_size,
        "halvings": division.halvings,
        "parts": division.parts,
        "parted_axis": division.parted_axis,
        "threaded": division.threaded,
    }
    announce(cpu, problem, division.method, division.count * division.parts)
    return kernels.Pool(planned)
