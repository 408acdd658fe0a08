"""Plans channel affine and the norms."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from ..._core.device import Kernel
from ..._core.geometry import ceil_div
from ..._core.problems import NormProblem
from ..._core.types import FLOAT16, FLOAT32, FLOAT64, WIDE, Array, DType
from ..runtime.device import Device
from ..runtime.launch import Divisor, Launch, widest_vector
from ..runtime.teams import BATCH, LARGEST_TEAM, Teams, lanes_in_a_line, power_of_two, vectors_over
from . import source as norm_source

_MOMENTS_WORDS = 4
_STATS_ROWS = 5
_WARP, _THREADS = 32, 128
# The most threads in a team, and batches of vectors in each, where several channels or masks crowd the registers.
_ROOM = {  # by (type, channels last, ragged)
    (FLOAT16, True, False): (LARGEST_TEAM // 2, 4),
    (FLOAT16, False, True): (LARGEST_TEAM, 1),
    (FLOAT32, True, False): (LARGEST_TEAM, 2),
}
_SECTORS_IN_A_LINE = 4


def _widths(mean: Array | None, var: Array | None, scale: Array | None, bias: Array | None) -> int:
    return (
        (0 if mean is None else mean.itemsize << 12)
        | (0 if var is None else var.itemsize << 8)
        | (0 if scale is None else scale.itemsize << 4)
        | (0 if bias is None else bias.itemsize)
    )


class _Walk:
    """How teams cover `x`: along rows of all channels, or else along each channel's runs."""

    def __init__(self, device: Device, problem: NormProblem, rows: int = 0, most_lanes: int = 0) -> None:
        """Unless `rows` is 0, so many of them are joined into one, which lets vectors fit a few channels, as in RGB."""
        dtype, samples, outer, channels, inner, relu = problem
        size, row_size = samples * outer * channels * inner, channels * inner * max(rows, 1)
        vector = widest_vector(dtype)
        if rows:
            vector, slots = math.gcd(vector, row_size), 1
            lanes = most_lanes or lanes_in_a_line(dtype, vector)
            self._work = device, samples, outer // rows, row_size // vector, lanes
        else:
            slots = vectors_over(inner, vector, aligned=inner % vector == 0)
            self._work = device, samples * channels, outer * slots, 1, 1
        self._dtype, self.reach = dtype, max(size, _STATS_ROWS * samples * channels)
        self.ragged = not rows and inner % vector > 0
        self._constants = {
            "VECTOR": vector,
            "ALONG_CHANNELS": rows > 0,
            "RAGGED": self.ragged,
            "HELD": 1,
            "RESIDUAL": 0,
        }
        self.sizes = {
            "size": size,
            "sample_size": outer * channels * inner,
            "row_size": row_size,
            "planes": samples * channels,
            "channels": Divisor(channels),
            "inner": Divisor(inner),
            "slots": Divisor(slots),
            "relu": relu,
        }

    def teams(self, least: int = 1) -> Teams:
        return Teams.whole(*self._work, least=least)

    def launch(self, name: str, source: str, teams: Teams, **constants: int) -> Launch:
        return teams.launch(name, source, self._dtype, self.reach, self._constants | constants, self.sizes)

    def launches(self, name: str, source: str, teams: Teams, **constants: int) -> list[Launch]:
        """Without a residual, and with one."""
        return [self.launch(name, source, teams, RESIDUAL=residual, **constants) for residual in (False, True)]


def _rows_to_join(problem: NormProblem, multiple: int) -> int:
    """As many as go towards a row of a multiple of so many elements."""
    return math.gcd(multiple // math.gcd(multiple, problem.channels * problem.inner), problem.outer)


def plan_affine(device: Device, problem: NormProblem) -> Kernel:
    """For a problem of several samples, the parameters are (samples, channels)."""
    vector, inner = widest_vector(problem.dtype), problem.inner
    parameter_stride = problem.channels if problem.samples > 1 else 0
    rows = _rows_to_join(problem, _WARP * vector)
    short_and_ragged = inner % vector and inner < _WARP * vector and problem.outer >= rows * BATCH
    if inner == 1 or (short_and_ragged and rows * problem.channels * inner % vector == 0):
        walk, held = _Walk(device, problem, rows, _WARP), 2  # to repay the maps of several channels
    else:
        # As samples, runs are taken in the order of memory.
        in_order = problem if parameter_stride else problem._replace(samples=problem.outer, outer=1)
        walk, held = _Walk(device, in_order), 1
    walk.sizes["parameter_stride"] = parameter_stride
    launches = walk.launches("affine", norm_source.AFFINE, walk.teams().split(held * BATCH, _THREADS), HELD=held)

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
        launches[residual is not None](x, residual, y, mean, var, scale, bias, _widths(mean, var, scale, bias), epsilon)

    return affine


def _plan_in_three_launches(device: Device, problem: NormProblem) -> Callable[..., None]:
    """Partial moments, their merge, and the map."""
    rows = _rows_to_join(problem, widest_vector(problem.dtype)) if problem.inner == 1 else 0
    walk = _Walk(device, problem, rows)
    teams = walk.teams().split_to_fill()
    planes, parts, wide = problem.samples * problem.channels, teams.splits * max(rows, 1), WIDE[problem.dtype]
    measure = walk.launch("partial_moments", norm_source.PARTIAL_MOMENTS, teams)
    merge = Teams.whole(device, planes, parts).launch(
        "merge_moments", norm_source.MERGE_MOMENTS, problem.dtype, walk.reach, {}, walk.sizes
    )
    affine = plan_affine(device, problem)

    def launch(x: Array, residual: Array | None, y: Array, *rest: Any) -> None:
        partial = device.empty((planes * parts, _MOMENTS_WORDS), FLOAT64)
        measure(x, partial)
        shifts, scales, biases = (device.empty((planes,), wide) for _ in range(3))
        merge(x, partial, shifts, scales, biases, *rest)
        affine(x, shifts, None, scales, biases, 0.0, residual, y)

    return launch


def _plan_in_one_launch(device: Device, problem: NormProblem) -> list[Launch] | None:
    """If a team's registers can hold whole channels."""
    last = problem.inner == 1
    walk = _Walk(device, problem, rows=int(last))
    teams = walk.teams(least=1 if last else BATCH)
    threads, most_held = _ROOM.get((problem.dtype, last, walk.ragged), (LARGEST_TEAM, 4))
    lanes, most_vectors = teams.lanes, threads * most_held * BATCH
    while lanes * teams.steps > most_vectors and lanes > ceil_div(teams.most_lanes, _SECTORS_IN_A_LINE):
        lanes //= 2
    if lanes * teams.steps > most_vectors:
        return None
    enough = power_of_two(ceil_div(teams.steps, min(most_held, 2) * BATCH))
    members = min(max(teams.members, enough), threads // lanes)
    held = power_of_two(ceil_div(teams.steps, members * BATCH))
    teams = teams._replace(lanes=lanes, members=members)
    return walk.launches("standardize", norm_source.STANDARDIZE, teams, HELD=held, LARGEST_TEAM=threads)


def plan_standardize(device: Device, problem: NormProblem) -> Kernel:
    launches: Sequence[Callable[..., None]]
    launches = _plan_in_one_launch(device, problem) or [_plan_in_three_launches(device, problem)] * 2

    def standardize(
        x: Array,
        scale: Array | None,
        bias: Array | None,
        epsilon: float,
        residual: Array | None,
        y: Array,
        stats: Array | None,
        running: tuple[Array, Array, float] | None,
        /,
    ) -> None:
        mean, var, momentum = running or (None, None, 0.0)
        widths = _widths(mean, var, scale, bias)
        launches[residual is not None](x, residual, y, stats, momentum, mean, var, scale, bias, widths, epsilon)

    return standardize


@lru_cache(maxsize=64)
def _plan_fold(device: Device, channels: int, dtype: DType) -> Launch:
    return Launch(
        device,
        "fold_norm",
        norm_source.FOLD_NORM,
        dtype,
        blocks=ceil_div(channels, _THREADS),
        threads=_THREADS,
        reach=channels,
        constants={"THREADS": _THREADS},
        sizes={"channels": channels},
    )


def fold(
    device: Device, mean: Array, var: Array, scale: Array | None, bias: Array | None, epsilon: float, dtype: DType
) -> tuple[Array, Array]:
    wide = WIDE[dtype]
    folded = device.empty(mean.shape, wide), device.empty(mean.shape, wide)
    _plan_fold(device, mean.size, wide)(*folded, mean, var, scale, bias, _widths(mean, var, scale, bias), epsilon)
    return folded
