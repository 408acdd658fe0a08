"""Plans channel affine and the norms."""

from __future__ import annotations

import math
from functools import lru_cache

from .._backend import FLOAT64, WIDE, AffineKernel, Array, DType, NormProblem, StandardizeKernel
from . import norm_source
from .device import Device
from .launch import Divisor, Launch, ceil_div, vector_for, widest_vector
from .teams import Teams, lanes_in_a_line, vectors_over

_MOMENTS_WORDS = 3
_STATS_ROWS = 5
_FOLD_THREADS = 128


def _widths(mean: Array | None, var: Array | None, scale: Array | None, bias: Array | None) -> int:
    return (
        (0 if mean is None else mean.itemsize << 12)
        | (0 if var is None else var.itemsize << 8)
        | (0 if scale is None else scale.itemsize << 4)
        | (0 if bias is None else bias.itemsize)
    )


class _Walk:
    """How teams cover `x`. With `join_rows`, rows of a few channels, as in RGB, are joined until vectors fit them."""

    def __init__(self, device: Device, problem: NormProblem, join_rows: bool) -> None:
        dtype, samples, outer, channels, inner, relu = problem
        size = samples * outer * channels * inner
        self._dtype, self.reach = dtype, max(size, _STATS_ROWS * samples * channels)
        vector, slots, self.joined = widest_vector(dtype), 1, 1
        if inner == 1:
            rows = vector // math.gcd(vector, channels)
            self.joined = rows if join_rows and outer % rows == 0 else 1
            row_size = channels * self.joined
            vector = vector_for(dtype, row_size)
            lanes = lanes_in_a_line(dtype, vector)
            self.teams = Teams.whole(device, samples, outer // self.joined, row_size // vector, lanes)
        else:
            row_size, slots = channels * inner, vectors_over(inner, vector, aligned=inner % vector == 0)
            self.teams = Teams.whole(device, samples * channels, outer * slots)
        self._constants = {"VECTOR": vector, "ALONG_CHANNELS": inner == 1, "RAGGED": inner > 1 and inner % vector > 0}
        self.sizes = {
            "size": size,
            "sample_size": outer * channels * inner,
            "row_size": row_size,
            "planes": samples * channels,
            "channels": Divisor(channels),
            "inner": inner,
            "slots": Divisor(slots),
            "relu": relu,
        }

    def launch(self, name: str, source: str, teams: Teams) -> Launch:
        return teams.launch(name, source, self._dtype, self.reach, self._constants, self.sizes)


def plan_affine(device: Device, problem: NormProblem) -> AffineKernel:
    walk = _Walk(device, problem, join_rows=True)
    launch = walk.launch("affine", norm_source.AFFINE, walk.teams.split_to_map())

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
        launch(x, residual, y, mean, var, scale, bias, _widths(mean, var, scale, bias), epsilon)

    return affine


def plan_standardize(device: Device, problem: NormProblem) -> StandardizeKernel:
    """One launch where a team can take whole channels. Otherwise three: partial moments, their merge, and the map."""
    walk = _Walk(device, problem, join_rows=False)
    teams = walk.teams.split_to_reduce()
    split = teams.splits > 1
    if split:
        walk = _Walk(device, problem, join_rows=True)
        teams = walk.teams.split_to_reduce()
    planes, parts, wide = problem.samples * problem.channels, teams.splits * walk.joined, WIDE[problem.dtype]
    gather = walk.launch("standardize", norm_source.STANDARDIZE, teams)
    merge = Teams.whole(device, planes, parts).launch(
        "merge_moments", norm_source.MERGE_MOMENTS, problem.dtype, walk.reach, {}, walk.sizes
    )
    affine = plan_affine(device, problem)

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
        shared = stats, momentum, mean, var, scale, bias, _widths(mean, var, scale, bias), epsilon
        if not split:
            gather(x, residual, y, None, *shared)
            return
        partial = device.empty((planes * parts, _MOMENTS_WORDS), FLOAT64)
        gather(x, None, None, partial, *shared)
        shifts, scales, biases = (device.empty((planes,), wide) for _ in range(3))
        merge(x, partial, shifts, scales, biases, *shared)
        affine(x, shifts, None, scales, biases, 0.0, residual, y)

    return standardize


@lru_cache(maxsize=64)
def _plan_fold(device: Device, channels: int, dtype: DType) -> Launch:
    return Launch(
        device,
        "fold_norm",
        norm_source.FOLD_NORM,
        dtype,
        blocks=ceil_div(channels, _FOLD_THREADS),
        threads=_FOLD_THREADS,
        reach=channels,
        constants={"THREADS": _FOLD_THREADS},
        sizes={"channels": channels},
    )


def fold(
    device: Device, mean: Array, var: Array, scale: Array | None, bias: Array | None, epsilon: float, dtype: DType
) -> tuple[Array, Array]:
    wide = WIDE[dtype]
    folded = device.empty(mean.shape, wide), device.empty(mean.shape, wide)
    _plan_fold(device, mean.size, wide)(*folded, mean, var, scale, bias, _widths(mean, var, scale, bias), epsilon)
    return folded
