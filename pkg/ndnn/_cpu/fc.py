"""Plans for fc: how to read the weights, and how to cut the product into tasks."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._backend import FLOAT16, WIDE, Array, FCKernel, FCProblem, Weights
from . import _runtime
from .scratch import ceil_div, even_part, lay_out, odd_lines, round_up

CHUNK = 256  # terms summed in one register: more would lose precision, and push a panel out of the nearest cache
_SLAB, _MOST_SLAB_CHUNKS = 4096, 256
_COPY_BYTES = 192 * 1024  # of x in a task, so that it stays in a core's own cache
_SHARED_CACHE = 16 * 1024 * 1024
_TASKS = 16
_THREADED_CYCLES = 12_000


def _prefers_dots(kernels: Any, problem: FCProblem) -> bool:
    """Whether vectors along the sum beat vectors across the columns, when either layout is to be had."""
    _, rows, depth, columns, *_ = problem
    if problem.dtype == FLOAT16 and rows <= 4 and depth >= 16 * kernels.lanes:
        return True  # such weights are read as they are, at half the bytes
    return columns * (ceil_div(depth, kernels.lanes) + 8) * 1.3 < depth * max(ceil_div(columns, kernels.lanes), 1.4)


def choose_reading(kernels: Any, problem: FCProblem, transposed: bool) -> Any:
    reading = kernels.Reading
    if problem.prepared:
        return reading.DOTS if _prefers_dots(kernels, problem) else reading.PACKED
    if transposed:
        # Packing a vector costs about as much as 8 FMAs, and so does each dot's sum across lanes.
        few_rows = problem.rows * (8 / ceil_div(problem.depth, kernels.lanes) + 0.15) < 8
        return reading.DOTS if few_rows or _prefers_dots(kernels, problem) else reading.PACK_COLUMNS
    in_place = problem.dtype != FLOAT16 and problem.rows <= kernels.tile_rows
    return reading.IN_PLACE if in_place else reading.PACK_ROWS


class _Blocks(NamedTuple):
    rows: int
    columns: int
    depth: int
    chunk: int
    copies_x: bool
    threaded: bool


def _blocks(kernels: Any, problem: FCProblem, reading: Any) -> _Blocks:
    dtype, rows, depth, columns, *_ = problem
    itemsize, lanes, readings = WIDE[dtype].itemsize, kernels.lanes, kernels.Reading
    cycles = (rows + 4) * depth * ceil_div(columns, lanes) // 2 + 2 * rows * columns // lanes
    threaded = cycles > _THREADED_CYCLES
    chunk, most_rows, most_columns, unit = CHUNK, 384, 64, kernels.panel
    weights_are_far = depth * columns * itemsize > _SHARED_CACHE
    if reading == readings.DOTS:
        chunk, most_rows, most_columns, unit = CHUNK * lanes // 2, 48, 192, 3 * lanes
    elif reading == readings.PACKED:
        most_rows = min(max(_COPY_BYTES // (depth * itemsize), 96 if weights_are_far else 48), 192)
        most_columns = 64 if rows > kernels.tile_rows else 256
    elif reading == readings.IN_PLACE:
        # Memory streams best in long pieces of a few rows.
        most_columns, unit = 4096 // min(rows, 4), kernels.widest * lanes
        chunk = max(6 if rows <= 2 else 8, min(CHUNK, 4096 // columns))
    elif rows > 96:
        most_rows, most_columns = 192 if depth * columns * itemsize < _COPY_BYTES else 384, 256
    elif reading == readings.PACK_ROWS and (rows <= 24 or weights_are_far):
        chunk, most_columns = 64, 512
    block_rows = min(even_part(rows, most_rows, 12), rows)
    across = ceil_div(columns, most_columns)
    down = ceil_div(rows, block_rows)
    if threaded and (reading in (readings.PACKED, readings.DOTS) or rows > 24):  # narrow blocks of rows stream badly
        across = max(across, ceil_div(_TASKS, down))
    block_columns = round_up(ceil_div(columns, across), unit)
    # A part must be deep enough to make adding up the parts cheap.
    blocks = down * ceil_div(columns, block_columns)
    parts = (
        min(_TASKS // blocks, depth // (128 if rows <= 2 else 256), 2 * cycles // _THREADED_CYCLES) if blocks < 8 else 1
    )
    parts = parts // 2 * 2 or 1
    chunk = even_part(ceil_div(depth, parts), chunk, lanes if reading == readings.DOTS else 1)
    block_depth = ceil_div(depth, parts)
    copies_x = dtype == FLOAT16 or (reading != readings.DOTS and rows > kernels.tile_rows and columns > 128)
    return _Blocks(block_rows, block_columns, block_depth, chunk, copies_x, threaded)


def _kernel(kernels: Any, problem: FCProblem, reading: Any) -> Any:
    dtype, rows, depth, columns, relu, _ = problem
    itemsize, readings = WIDE[dtype].itemsize, kernels.Reading
    block_rows, block_columns, block_depth, chunk, copies, threaded = _blocks(kernels, problem, reading)
    slab = min(block_depth, chunk * max(1, min(_MOST_SLAB_CHUNKS, _SLAB // chunk)))
    copy_stride = odd_lines(slab, itemsize) if copies else 0
    packs = reading not in (readings.PACKED, readings.DOTS)
    scratch = lay_out(
        row_at=8 * block_rows,
        copy=itemsize * block_rows * copy_stride,
        panels=itemsize * (chunk + 1) * block_columns * packs,
        sums=itemsize * block_rows * block_columns,
        totals=8 * block_rows * block_columns * (slab < block_depth),
        epilogue=2 * itemsize * block_columns,
    )
    sizes = {"rows": rows, "depth": depth, "columns": columns, "block_rows": block_rows, "block_columns": block_columns}
    steps = {"block_depth": block_depth, "chunk": chunk, "slab": slab, "copy_stride": copy_stride, "reading": reading}
    return kernels.FC(sizes | steps | scratch | {"half": dtype == FLOAT16, "relu": relu, "threaded": threaded})


def _pack(kernels: Any, weight: Array, reading: Any) -> Array:
    if reading == kernels.Reading.DOTS:
        return np.asfortranarray(weight)
    depth, columns = weight.shape
    packed = _runtime.empty((ceil_div(columns, kernels.panel), depth, kernels.panel), WIDE[weight.dtype])
    kernels.pack_fc(weight, packed, weight.dtype == FLOAT16)
    return packed


def plan(kernels: Any, problem: FCProblem) -> FCKernel:
    reading = choose_reading(kernels, problem, False)
    kernel = _kernel(kernels, problem, reading)
    key = int(reading)

    def prepared(x: Array, weights: Weights, y: Array, /) -> None:
        assert weights.packed
        kernel(x, weights.packed.get(key, _pack, kernels, weights.weight, reading), weights.bias, y)

    if problem.prepared:
        return prepared
    transposed = _kernel(kernels, problem, choose_reading(kernels, problem, True))
    narrow = _prefers_dots(kernels, problem) and problem.rows >= 8 * problem.columns
    itemsize = problem.dtype.itemsize

    def unprepared(x: Array, weights: Weights, y: Array, /) -> None:
        weight = weights.weight
        if narrow:  # transposing so few columns costs little
            weight = np.asfortranarray(weight)
        (transposed if narrow or weight.strides[1] != itemsize else kernel)(x, weight, weights.bias, y)

    return unprepared
