"""Plans channel affine and the norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ..._core.device import Kernel
from ..._core.epilogue import PLAIN
from ..._core.geometry import ceil_div
from ..._core.problems import AffineProblem, FoldNormProblem, Running, StandardizeProblem, StatsArrays
from ..._core.types import FLOAT16, FLOAT32, FLOAT64, WIDE, Array
from ..activation import activation_constants, activation_sizes
from ..machine import CACHE_LINE, SECTOR_BYTES, WARP
from ..runtime.device import CudaDevice
from ..runtime.launch import BURST, Divisor, Launch, widest_vector
from ..runtime.teams import LARGEST_TEAM, Teams, lanes_in_a_line, power_of_two, vectors_over
from . import source

_MOMENTS_WORDS = 4  # float64 fields in the kernels' Moments
_THREADS = 128  # in a block of `affine`: few, since each holds its share of x in registers
_PER_SAMPLE = 1  # as in the kernels' Parameters
_MOST_HELD, _USUAL_HELD = 4, 2  # bursts in one thread's registers; with the second, a block leaves room for another
# The most threads in a team, and bursts in each, where several channels or masks crowd the registers.
_ROOM = {  # by (type, channels last, ragged)
    (FLOAT16, True, False): (LARGEST_TEAM // 2, 4),
    (FLOAT16, False, True): (LARGEST_TEAM, 1),
    (FLOAT32, True, False): (LARGEST_TEAM, 2),
}
_SECTORS_IN_A_LINE = CACHE_LINE // SECTOR_BYTES
_Problem: TypeAlias = AffineProblem | StandardizeProblem


def _formats(channels: int, mean: Array | None, var: Array | None, scale: Array | None, bias: Array | None) -> int:
    """A hexadecimal digit for each, as the kernels' Parameters reads them."""
    formats = 0
    for array in mean, var, scale, bias:
        formats <<= 4
        if array is not None:
            formats |= array.itemsize | (_PER_SAMPLE if array.size > channels else 0)
    return formats


class _Walk:
    """How teams cover `x`: along rows of all channels, or else along each channel's runs."""

    def __init__(self, device: CudaDevice, problem: _Problem, rows: int = 0, most_lanes: int = 0) -> None:
        """Unless `rows` is 0, so many of them are joined into one, which lets vectors fit a few channels, as in RGB."""
        dtype, shape = problem.dtype, problem.shape
        samples, outer, channels, inner = shape.samples, shape.outer, shape.channels, shape.inner
        size, row_size = samples * outer * channels * inner, channels * inner * max(rows, 1)
        vector = widest_vector(dtype)
        if rows:
            vector, slots = math.gcd(vector, row_size), 1
            lanes = most_lanes or lanes_in_a_line(dtype, vector)
            self._work = device, samples, outer // rows, row_size // vector, lanes
        else:
            slots = vectors_over(inner, vector, aligned=inner % vector == 0)
            self._work = device, samples * channels, outer * slots, 1, 1
        self._dtype, self._epilogue, self.reach = dtype, problem.epilogue, size
        self.ragged = not rows and inner % vector > 0
        self._constants = {
            "VECTOR": vector,
            "ALONG_CHANNELS": rows > 0,
            "RAGGED": self.ragged,
            "HELD": 1,
            "RESIDUAL": 0,
            **activation_constants(PLAIN),
        }
        self.sizes = {
            "size": size,
            "sample_size": outer * channels * inner,
            "row_size": row_size,
            "channels": Divisor(channels),
            "inner": Divisor(inner),
            "slots": Divisor(slots),
            **activation_sizes(problem.epilogue),
        }

    def teams(self, least: int = 1) -> Teams:
        return Teams.whole(*self._work, least=least)

    def launch(self, name: str, code: str, teams: Teams, **constants: int) -> Launch:
        return teams.launch(name, code, self._dtype, self.reach, self._constants | constants, self.sizes)

    def launches(self, name: str, code: str, teams: Teams, **constants: int) -> list[Launch]:
        """For a kernel that writes y: without a residual, and with one."""
        constants |= activation_constants(self._epilogue)
        return [self.launch(name, code, teams, RESIDUAL=residual, **constants) for residual in (False, True)]


def _rows_to_join(problem: _Problem, multiple: int) -> int:
    """As many as go towards a row of a multiple of so many elements."""
    return math.gcd(multiple // math.gcd(multiple, problem.shape.channels * problem.shape.inner), problem.shape.outer)


def plan_affine(device: CudaDevice, problem: AffineProblem) -> Kernel:
    """Its kernel also takes a `mean` of (samples, channels), which the norms need."""
    vector, inner = widest_vector(problem.dtype), problem.shape.inner
    shape, channels = problem.shape, problem.shape.channels
    rows = _rows_to_join(problem, WARP * vector)
    short_and_ragged = inner % vector and inner < WARP * vector and problem.shape.outer >= rows * BURST
    if inner == 1 or (short_and_ragged and rows * problem.shape.channels * inner % vector == 0):
        walk, held = _Walk(device, problem, rows, WARP), _USUAL_HELD  # to repay the maps of several channels
    else:
        # As samples, runs are taken in the order of memory.
        in_order = shape if shape.samples > 1 else shape._replace(samples=shape.outer, outer=1)
        walk, held = _Walk(device, problem._replace(shape=in_order)), 1
    launches = walk.launches("affine", source.AFFINE, walk.teams().split(held * BURST, _THREADS), HELD=held)

    def affine(
        x: Array,
        mean: Array | None,
        var: Array | None,
        scale: Array | None,
        bias: Array | None,
        epsilon: float,
        residual: Array | None,
        y: Array,
        /,
    ) -> None:
        formats = _formats(channels, mean, var, scale, bias)
        launches[residual is not None](x, residual, y, mean, var, scale, bias, formats, epsilon)

    return affine


def _plan_in_three_launches(device: CudaDevice, problem: StandardizeProblem) -> Callable[..., None]:
    """Partial moments, their merge, and the map."""
    rows = _rows_to_join(problem, widest_vector(problem.dtype)) if problem.shape.inner == 1 else 0
    walk = _Walk(device, problem, rows)
    teams = walk.teams().split_to_fill()
    planes, parts, wide = (
        problem.shape.samples * problem.shape.channels,
        teams.splits * max(rows, 1),
        WIDE[problem.dtype],
    )
    measure = walk.launch("partial_moments", source.PARTIAL_MOMENTS, teams)
    merge = Teams.whole(device, planes, parts).launch(
        "merge_moments", source.MERGE_MOMENTS, problem.dtype, walk.reach, {}, walk.sizes
    )
    affine = plan_affine(device, AffineProblem(dtype=problem.dtype, shape=problem.shape, epilogue=problem.epilogue))

    def launch(x: Array, residual: Array | None, y: Array, *rest: Any) -> None:
        partial = device.empty((planes * parts, _MOMENTS_WORDS), FLOAT64)
        measure(x, partial)
        shifts, scales, biases = (device.empty((planes,), wide) for _ in range(3))
        merge(x, partial, shifts, scales, biases, *rest)
        affine(x, shifts, None, scales, biases, 0.0, residual, y)

    return launch


def _plan_in_one_launch(device: CudaDevice, problem: StandardizeProblem) -> list[Launch] | None:
    """If a team's registers can hold whole channels."""
    last = problem.shape.inner == 1
    walk = _Walk(device, problem, rows=int(last))
    teams = walk.teams(least=1 if last else BURST)
    threads, most_held = _ROOM.get((problem.dtype, last, walk.ragged), (LARGEST_TEAM, _MOST_HELD))
    lanes, most_vectors = teams.lanes, threads * most_held * BURST
    while lanes * teams.steps > most_vectors and lanes > ceil_div(teams.most_lanes, _SECTORS_IN_A_LINE):
        lanes //= 2
    if lanes * teams.steps > most_vectors:
        return None
    enough = power_of_two(ceil_div(teams.steps, min(most_held, _USUAL_HELD) * BURST))
    members = min(max(teams.members, enough), threads // lanes)
    held = power_of_two(ceil_div(teams.steps, members * BURST))
    teams = teams._replace(lanes=lanes, members=members)
    return walk.launches("standardize", source.STANDARDIZE, teams, HELD=held, LARGEST_TEAM=threads)


def plan_standardize(device: CudaDevice, problem: StandardizeProblem) -> Kernel:
    launches: Sequence[Callable[..., None]]
    launches = _plan_in_one_launch(device, problem) or [_plan_in_three_launches(device, problem)] * 2

    def standardize(
        x: Array,
        scale: Array | None,
        bias: Array | None,
        epsilon: float,
        residual: Array | None,
        y: Array,
        stats: StatsArrays | None,
        running: Running | None,
        /,
    ) -> None:
        batch = (stats.mean, stats.var, stats.invstd) if stats else (None, None, None)
        updated = (running.new_mean, running.new_var, running.momentum) if running else (None, None, 0.0)
        mean, var = (running.old_mean, running.old_var) if running else (None, None)
        formats = _formats(problem.shape.channels, mean, var, scale, bias)
        launches[residual is not None](x, residual, y, *batch, *updated, mean, var, scale, bias, formats, epsilon)

    return standardize


def plan_fold(device: CudaDevice, problem: FoldNormProblem) -> Kernel:
    channels = problem.channels
    launch = Launch(
        device,
        "fold_norm",
        source.FOLD_NORM,
        problem.dtype,
        blocks=ceil_div(channels, _THREADS),
        threads=_THREADS,
        reach=channels,
        constants={"THREADS": _THREADS},
        sizes={"channels": channels},
    )

    def fold(
        mean: Array,
        var: Array,
        scale: Array | None,
        bias: Array | None,
        epsilon: float,
        folded_scale: Array,
        folded_bias: Array,
        /,
    ) -> None:
        launch(folded_scale, folded_bias, mean, var, scale, bias, _formats(channels, mean, var, scale, bias), epsilon)

    return fold
