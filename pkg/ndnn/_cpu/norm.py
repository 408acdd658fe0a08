"""Plans channel affine and the norms: what the lanes of vectors hold, and how the work divides.

x is (samples, outer, channels, inner). A row is one place on `outer`, and a plane is one channel of a row. A band is a
range of one sample's channels, in whole groups. A box is a band, or a part of one: `part_rows` of its rows, or
`part_channels` of a group's channels, cut to `part_length`.
"""

from __future__ import annotations

import math
from typing import Any, TypeAlias

from .._core.device import Kernel
from .._core.epilogue import PLAIN
from .._core.geometry import ceil_div
from .._core.problems import (
    AbsMaxProblem,
    AffineProblem,
    ChannelSumProblem,
    FoldNormProblem,
    NormGradientProblem,
    NormShape,
    StandardizeProblem,
)
from .._core.verbose import announce
from .compiled import Cpu, Kernels, activation_of, variant
from .integers import even_part, round_up
from .machine import CACHE_LINE, NEAREST_CACHE, OWN_CACHE, PLANNED_CORES, SHARED_CACHE, THREADED_CYCLES

TASK_BYTES = OWN_CACHE // 8  # a few microseconds of work
STRETCH_BYTES = 8 << 10  # the least contiguous memory that streams at nearly full speed
WHOLE_BAND_BYTES = 2 * OWN_CACHE  # the most for one thread to take through both passes; some misses beat a round
ROUND_BYTES = SHARED_CACHE // 8  # what all threads take through both passes together
LEAST_ROWS = 64  # for a part to be worth a sum for each column

_MOST_COLUMNS = 4096  # in a band; threads slow each other down if they share shorter rows
_MOST_PLANES = 256  # in a row of a band, which keeps its table small
_MOST_PARTS = 4 * PLANNED_CORES  # each leaves sums, which one thread adds up
_MOST_SUMS = _MOST_PARTS * _MOST_COLUMNS  # of all parts together. Only a huge group of channels comes near it.
_ENTRY_BYTES = 32  # about what a table holds for a column
_MOST_JOINED_COLUMNS = NEAREST_CACHE // _ENTRY_BYTES
_ROWS_WORTH_COLUMNS = 8  # of short planes, to repay a table with an entry for each element of a row
_LONG_ROW = 256  # columns, which repay starting the loops over a row
_USES_WORTH_JOINING = 4  # of the longer table that joined rows need
_BYTE_CYCLES = 0.09  # for each byte of x
_TABLE_UNIT = CACHE_LINE // 4  # entries: whole lines of float32, and at least a vector
NormPlan: TypeAlias = dict[str, Any]  # the struct of that name


def _even_size(total: int, most: int, unit: int = 1) -> int:
    return min(even_part(total, most, unit), total)


def _joined_rows(kernels: Kernels, width: int, rows: int) -> int:
    """How many consecutive rows to treat as one, so that they fill whole vectors, and are long.

    That is 6 times as fast for a photo with channels last.
    """
    for unit in kernels.unroll * kernels.lanes, kernels.lanes:
        joined = unit // math.gcd(width, unit)
        if joined * width <= _MOST_JOINED_COLUMNS and _USES_WORTH_JOINING * joined <= rows:
            wanted = ceil_div(_LONG_ROW, joined * width)
            allowed = rows // (LEAST_ROWS * joined)
            return joined * max(min(wanted, allowed), 1)
    return 1


def _table_room(entries: int) -> int:
    """With a vector to spare."""
    return round_up(entries, _TABLE_UNIT) + _TABLE_UNIT


def _merged(shape: NormShape) -> NormShape:
    """Samples of one row follow each other as more channels would, so a band may take several."""
    return shape._replace(samples=1, channels=shape.samples * shape.channels) if shape.outer == 1 else shape


def _band_size(shape: NormShape, itemsize: int, least_bytes: int, by_column: bool, unit: int) -> int:
    """Enough channels for a task, and for each row of the band to have `least_bytes`, if its table has room."""
    plane_bytes = shape.inner * itemsize
    wanted = max(TASK_BYTES // (shape.outer * plane_bytes), least_bytes // plane_bytes)
    most = max(_MOST_COLUMNS // shape.inner, 1) if by_column else _MOST_PLANES
    return _even_size(shape.channels, min(wanted, most), unit)


def divide(kernels: Kernels, problem: AffineProblem | StandardizeProblem, inputs: int = 1) -> NormPlan:
    """A band of each of the `inputs` is to stay in cache between two passes."""
    shape = _merged(problem.shape)
    lanes = kernels.lanes
    itemsize = problem.dtype.itemsize
    outer, channels, inner = shape.outer, shape.channels, shape.inner
    has_two_passes = isinstance(problem, StandardizeProblem)
    group = problem.group if isinstance(problem, StandardizeProblem) else 1
    plane_bytes = inner * itemsize
    by_column = inner == 1 or (inner < kernels.unroll * lanes and outer >= _ROWS_WORTH_COLUMNS)

    # The bands.
    least_bytes = STRETCH_BYTES // inputs if has_two_passes else TASK_BYTES
    band_size = _band_size(shape, itemsize, least_bytes, by_column, lanes if inner == group == 1 else group)
    sample_bands = ceil_div(channels, band_size)
    bands = shape.samples * sample_bands
    band_bytes = outer * band_size * plane_bytes
    joined_rows = 1
    if by_column and band_size == channels:
        joined_rows = _joined_rows(kernels, channels * inner, outer)

    # How many parts a band should have. With two passes, each part leaves sums to be added up.
    parts = ceil_div(band_bytes, TASK_BYTES)
    most_parts = max(_MOST_SUMS // band_size, 1)
    if has_two_passes:
        parts = min(parts, _MOST_PARTS, most_parts)
        if bands >= PLANNED_CORES and band_bytes <= WHOLE_BAND_BYTES:
            parts = 1
        if by_column:
            parts = min(parts, ceil_div(outer, LEAST_ROWS * joined_rows))
        parts = 1 << (parts.bit_length() - 1)  # a power of two, as so few must divide evenly among threads

    # A band is cut into slices of rows, or of a group's channels. If those are too few, its planes are cut too.
    if group > 1 and not by_column:  # there is one row
        if band_size != group:
            parts = 1
        part_rows, part_channels = outer, ceil_div(band_size, parts)
        slices = ceil_div(band_size, part_channels)
        cuts = ceil_div(parts, band_size)
    else:
        part_rows = _even_size(outer, ceil_div(outer, parts), joined_rows)
        part_channels = 0
        slices = ceil_div(outer, part_rows)
        cuts = ceil_div(parts, outer)
    part_length = inner if by_column else _even_size(inner, ceil_div(inner, cuts), lanes)
    parts_of_a_row = ceil_div(inner, part_length)

    round_bands = ROUND_BYTES // band_bytes
    if group > 1:
        round_bands = min(round_bands, most_parts // parts)
    return {
        "outer": outer,
        "channels": channels,
        "inner": inner,
        "group": group,
        "band_size": band_size,
        "sample_bands": sample_bands,
        "bands": bands,
        "part_rows": part_rows,
        "part_length": part_length,
        "parts_of_a_row": parts_of_a_row,
        "parts": parts_of_a_row * slices,
        "part_channels": part_channels,
        "round_bands": _even_size(bands, round_bands),
        "by_column": by_column,
        "joined_rows": joined_rows,
        "channel_room": _table_room(band_size),
        "column_room": _table_room(band_size * inner * joined_rows if by_column else 0),
        "storage": problem.dtype.num,
        "activation": activation_of(problem.epilogue),
        "rectifies": isinstance(problem, AffineProblem) and problem.rectifies,
        "threaded": shape.samples * outer * channels * plane_bytes * _BYTE_CYCLES > THREADED_CYCLES,
    }


def _announce(cpu: Cpu, problem: Any, planned: NormPlan) -> None:
    announce(cpu, problem, "columns" if planned["by_column"] else "planes", planned["bands"] * planned["parts"])


def plan_affine(cpu: Cpu, problem: AffineProblem) -> Kernel:
    kernels = variant("norm", cpu.isa, problem.dtype)
    planned = divide(kernels, problem)
    _announce(cpu, problem, planned)
    return kernels.Affine(planned)


def plan_standardize(cpu: Cpu, problem: StandardizeProblem) -> Kernel:
    kernels = variant("norm", cpu.isa, problem.dtype)
    planned = divide(kernels, problem)
    _announce(cpu, problem, planned)
    return kernels.Standardize(planned)


def plan_gradient(cpu: Cpu, problem: NormGradientProblem) -> Kernel:
    """Its two passes divide as the norm's own do, with dy beside x."""
    kernels = variant("norm", cpu.isa, problem.dtype)
    forward = StandardizeProblem(dtype=problem.dtype, shape=problem.shape, epilogue=PLAIN, group=problem.group)
    planned = divide(kernels, forward, inputs=2) | {"rectifies": problem.rectifies}
    _announce(cpu, problem, planned)
    return kernels.Gradient(planned)


def plan_channel_sum(cpu: Cpu, problem: ChannelSumProblem) -> Kernel:
    """It is a norm's first pass alone."""
    kernels = variant("norm", cpu.isa, problem.dtype)
    planned = divide(kernels, StandardizeProblem(dtype=problem.dtype, shape=problem.shape, epilogue=PLAIN))
    _announce(cpu, problem, planned)
    return kernels.ChannelSum(planned)


def plan_fold(cpu: Cpu, problem: FoldNormProblem) -> Kernel:
    announce(cpu, problem, "elementwise", 1)
    return variant("norm", cpu.isa, problem.dtype).fold


def plan_abs_max(cpu: Cpu, problem: AbsMaxProblem) -> Kernel:
    kernels, dtype = variant("norm", cpu.isa, problem.dtype), problem.dtype
    share = max(ceil_div(problem.size, kernels.most_searches), TASK_BYTES // dtype.itemsize)
    share = round_up(share, kernels.lanes)
    threaded = problem.size * dtype.itemsize * _BYTE_CYCLES > THREADED_CYCLES
    announce(cpu, problem, "search", ceil_div(problem.size, share))
    return lambda x, largest: largest.fill(kernels.abs_max(x, dtype.num, share, threaded))
