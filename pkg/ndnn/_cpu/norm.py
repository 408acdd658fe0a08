"""Plans for pyx/_norm.pyx: what the lanes of vectors hold, and how the work divides."""

from __future__ import annotations

import math

from .._core.device import Kernel
from .._core.geometry import ceil_div
from .._core.problems import AbsMaxProblem, AffineProblem, FoldNormProblem, StandardizeProblem
from .compiled import Cpu, variant
from .scratch import even_part

TASK_BYTES = 64 << 10
STRETCH_BYTES = 8 << 10  # the least contiguous memory that streams at nearly full speed
OWN_CACHE_BYTES = 1 << 20  # the largest group for one thread to take through both passes
ROUND_BYTES = 4 << 20  # what all threads take through both passes together
MOST_COLUMNS = 4096  # in a group; threads slow each other down if they share shorter rows
MOST_JOINED_COLUMNS = 1024  # so that their table stays in the first-level cache
MOST_PLANES = 256  # in a row of a group
LEAST_ROWS = 64  # for a part to be worth a sum for each column
ENOUGH_TASKS = 16
MOST_PARTS = 64  # each leaves sums, which one thread adds up


def _even_size(total: int, most: int, unit: int = 1) -> int:
    return min(even_part(total, most, unit), total)


def _repeat(width: int, rows: int, lanes: int) -> int:
    """How many consecutive rows to treat as one, so that they fill whole vectors."""
    repeats = (unit // math.gcd(width, unit) for unit in (4 * lanes, lanes))
    return next((repeat for repeat in repeats if repeat * width <= MOST_JOINED_COLUMNS and 4 * repeat <= rows), 1)


class Plan:
    """A group is a range of one sample's channels. A part is `part_rows` of its rows, each cut to `part_length`."""

    def __init__(self, problem: AffineProblem | StandardizeProblem, lanes: int, own_moments: bool) -> None:
        samples, outer, channels, inner = problem.shape
        if outer == 1:
            samples, channels = 1, samples * channels
        self.shape = samples, outer, channels, inner
        plane = inner * problem.dtype.itemsize
        self.threaded = samples * outer * channels * plane > 2 * TASK_BYTES
        by_column = inner == 1 or (inner < 4 * lanes and outer >= 8)

        stretch = STRETCH_BYTES if own_moments else TASK_BYTES
        wanted = max(TASK_BYTES // (outer * plane), stretch // plane)
        most = max(MOST_COLUMNS // inner, 1) if by_column else MOST_PLANES
        self.group_size = _even_size(channels, min(wanted, most), lanes if inner == 1 else 1)
        self.repeat = int(by_column)
        if by_column and self.group_size == channels:
            self.repeat = _repeat(channels * inner, outer, lanes)

        groups, group_bytes = samples * ceil_div(channels, self.group_size), outer * self.group_size * plane
        parts = ceil_div(group_bytes, TASK_BYTES)
        if own_moments:
            parts = 1 if groups >= ENOUGH_TASKS and group_bytes <= OWN_CACHE_BYTES else min(parts, MOST_PARTS)
            if by_column:
                parts = min(parts, ceil_div(outer, LEAST_ROWS * self.repeat))
            parts = 1 << parts.bit_length() - 1  # so few must divide evenly among threads
        self.part_rows = _even_size(outer, ceil_div(outer, parts), self.repeat or 1)
        self.part_length = inner if by_column else _even_size(inner, ceil_div(inner, ceil_div(parts, outer)), lanes)
        self.round_groups = _even_size(groups, ROUND_BYTES // group_bytes)


def plan_affine(cpu: Cpu, problem: AffineProblem) -> Kernel:
    module = variant("norm", cpu.isa, problem.dtype)
    return module.Affine(problem, Plan(problem, module.lanes, own_moments=False))


def plan_standardize(cpu: Cpu, problem: StandardizeProblem) -> Kernel:
    module = variant("norm", cpu.isa, problem.dtype)
    return module.Standardize(problem, Plan(problem, module.lanes, own_moments=True))


def plan_fold(cpu: Cpu, problem: FoldNormProblem) -> Kernel:
    return variant("norm", cpu.isa, problem.dtype).fold


def plan_abs_max(cpu: Cpu, problem: AbsMaxProblem) -> Kernel:
    module = variant("norm", cpu.isa, problem.dtype)
    return lambda x, largest: largest.fill(module.abs_max(x, TASK_BYTES // x.itemsize))
