"""Plans channel affine and the norms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ..._core.device import Kernel
from ..._core.geometry import ceil_div
from ..._core.problems import AffineProblem, FoldNormProblem, Running, StandardizeProblem, StatsArrays
from ..._core.types import FLOAT16, FLOAT32, FLOAT64, WIDE, Array
from ..machine import CACHE_LINE, SECTOR_BYTES
from ..runtime.device import CudaDevice
from ..runtime.launch import BURST, Divisor, Launch, flat_launch
from ..runtime.teams import LARGEST_TEAM, Teams, power_of_two
from . import source
from .parameters import parameter_formats
from .walk import MAP_THREADS, USUAL_HELD, Walk, walk_to_map, walk_to_sum

_MOMENTS_WORDS = 4  # float64 fields in the kernels' Moments
_MOST_HELD = 4  # bursts in one thread's registers
# The most threads in a team, and bursts in each, where several channels or masks crowd the registers.
_ROOM = {  # by (type, channels last, ragged)
    (FLOAT16, True, False): (LARGEST_TEAM // 2, 4),
    (FLOAT16, False, True): (LARGEST_TEAM, 1),
    (FLOAT32, True, False): (LARGEST_TEAM, 2),
}
_SECTORS_IN_A_LINE = CACHE_LINE // SECTOR_BYTES


def plan_affine(device: CudaDevice, problem: AffineProblem) -> Kernel:
    """Its kernel also takes a `mean` of (samples, channels), which the norms need."""
    channels = problem.shape.channels
    walk, held = walk_to_map(device, problem)
    launches = walk.launches("affine", source.AFFINE, walk.teams().split(held * BURST, MAP_THREADS), HELD=held)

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
        formats = parameter_formats(channels, mean, var, scale, bias)
        launches[residual is not None](x, residual, y, mean, var, scale, bias, formats, epsilon)

    return affine


def _plan_in_three_launches(device: CudaDevice, problem: StandardizeProblem) -> Callable[..., None]:
    """Partial moments, their merge, and the map."""
    group, wide = problem.group, WIDE[problem.dtype]
    walk, planes = walk_to_sum(device, problem, group), problem.shape.samples * problem.shape.channels
    teams = walk.teams().split_to_fill()
    adjacent = group if walk.rows else 1  # along rows, each channel of a group leaves a part of its own
    parts = teams.splits * max(walk.rows, 1) * adjacent
    measure = walk.launch("partial_moments", source.PARTIAL_MOMENTS, teams)
    sizes = walk.sizes | {"group": group, "adjacent": Divisor(adjacent)}
    merge = (
        Teams.whole(device, planes // group, max(parts, group))
        ._replace(steps=parts)
        .launch("merge_moments", source.MERGE_MOMENTS, problem.dtype, walk.reach, {}, sizes)
    )
    affine = plan_affine(device, AffineProblem(dtype=problem.dtype, shape=problem.shape, epilogue=problem.epilogue))

    def launch(x: Array, residual: Array | None, y: Array | None, *rest: Any) -> None:
        partial = device.empty((planes // group * parts, _MOMENTS_WORDS), FLOAT64)
        measure(x, partial)
        shifts, scales, biases = (device.empty((planes,), wide) for _ in range(3))
        merge(x, partial, shifts, scales, biases, *rest)
        if y is not None:
            affine(x, shifts, None, scales, biases, 0.0, residual, y)

    return launch


def _plan_in_one_launch(device: CudaDevice, problem: StandardizeProblem) -> list[Launch] | None:
    """If a team's registers can hold whole channels."""
    if problem.group > 1:
        return None
    last = problem.shape.inner == 1
    walk = Walk(device, problem, rows=int(last))
    teams = walk.teams(least=1 if last else BURST)
    threads, most_held = _ROOM.get((problem.dtype, last, walk.ragged), (LARGEST_TEAM, _MOST_HELD))
    lanes, most_vectors = teams.lanes, threads * most_held * BURST
    while lanes * teams.steps > most_vectors and lanes > ceil_div(teams.most_lanes, _SECTORS_IN_A_LINE):
        lanes //= 2
    if lanes * teams.steps > most_vectors:
        return None
    enough = power_of_two(ceil_div(teams.steps, min(most_held, USUAL_HELD) * BURST))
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
        y: Array | None,
        stats: StatsArrays | None,
        running: Running | None,
        /,
    ) -> None:
        batch = (stats.mean, stats.var, stats.invstd) if stats else (None, None, None)
        updated = (running.new_mean, running.new_var, running.momentum) if running else (None, None, 0.0)
        mean, var = (running.old_mean, running.old_var) if running else (None, None)
        formats = parameter_formats(problem.shape.channels, mean, var, scale, bias)
        launches[residual is not None](x, residual, y, *batch, *updated, mean, var, scale, bias, formats, epsilon)

    return standardize


def plan_fold(device: CudaDevice, problem: FoldNormProblem) -> Kernel:
    channels = problem.channels
    launch = flat_launch(
        device,
        "fold_norm",
        source.FOLD_NORM,
        problem.dtype,
        count=channels,
        threads=MAP_THREADS,
        reach=channels,
        constants={},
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
        formats = parameter_formats(channels, mean, var, scale, bias)
        launch(folded_scale, folded_bias, mean, var, scale, bias, formats, epsilon)

    return fold
