"""Plans for fc: how to read the weights, and how to cut the product into tasks."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .._backend import FLOAT16, WIDE, Array, FCKernel, FCProblem, Weights
from .._geometry import ceil_div
from . import _runtime
from .scratch import even_part, lay_out, odd_lines, round_up

# Terms summed in one register. On flat data, whose roundings all lean one way, 256 can lose 4e-6 in float32.
CHUNK, _LONG_CHUNK = 256, 512
_SLAB, _MOST_SLAB_CHUNKS = 4096, 256
_OWN_CACHE = 192 * 1024
_CLASHING_STRIDE = 2048  # rows a multiple of this apart compete for the same cache sets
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


def _largest_block(kernels: Any, problem: FCProblem, reading: Any, copies_x: bool) -> tuple[int, int, int]:
    """The most rows and columns of a task, and the most terms in a chunk."""
    dtype, rows, depth, columns, *_ = problem
    weight_bytes, readings = depth * columns * WIDE[dtype].itemsize, kernels.Reading
    are_near, are_far = weight_bytes <= _OWN_CACHE, weight_bytes > _SHARED_CACHE
    if reading == readings.DOTS:
        return 48, 192, CHUNK * kernels.lanes // min(rows, 2)
    if reading == readings.PACKED:
        most_rows = 48 if are_near or (copies_x and rows > 96 and not are_far) else 96
        return most_rows, 256 if are_near or rows <= kernels.tile_rows else 64, _LONG_CHUNK
    if reading == readings.IN_PLACE:  # memory streams best in long pieces of a few rows
        return rows, 4096 // min(rows, 4), max(6 if rows <= 2 else 8, min(CHUNK, 4096 // columns))
    if reading == readings.PACK_COLUMNS and rows <= 192:  # a lone panel is still in the nearest cache when used
        return rows, kernels.panel, CHUNK
    if rows > 96:  # each task packs the weights anew
        return 192 if are_near else 384, 256, CHUNK
    if reading == readings.PACK_ROWS and are_far:
        return rows, 512, 64
    return rows, 64, CHUNK


def _blocks(kernels: Any, problem: FCProblem, reading: Any) -> _Blocks:
    dtype, rows, depth, columns, *_ = problem
    lanes, readings = kernels.lanes, kernels.Reading
    cycles = (rows + 4) * depth * ceil_div(columns, lanes) // 2 + 2 * rows * columns // lanes
    threaded, dots = cycles > _THREADED_CYCLES, reading == readings.DOTS
    rows_clash = depth * dtype.itemsize % _CLASHING_STRIDE == 0 and rows > kernels.tile_rows
    copies_x = dtype == FLOAT16 or (rows_clash and columns > 128 and not dots)
    most_rows, most_columns, most_terms = _largest_block(kernels, problem, reading, copies_x)

    block_rows = min(even_part(rows, most_rows, 12), rows)
    down, across = ceil_div(rows, block_rows), ceil_div(columns, most_columns)
    if threaded and most_columns <= 256:  # otherwise narrow blocks would stream badly
        across = max(across, ceil_div(_TASKS, down))
    unit = 3 * lanes if dots else kernels.widest * lanes if rows <= 3 else kernels.panel
    block_columns = round_up(ceil_div(columns, across), unit)

    # Few blocks are cut along the depth too, as far as adding up the parts stays cheap.
    blocks = down * ceil_div(columns, block_columns)
    parts = min(_TASKS // blocks, depth // (128 if rows <= 2 else 256), 2 * cycles // _THREADED_CYCLES)
    block_depth = ceil_div(depth, parts // 2 * 2 if blocks < 8 and parts > 1 else 1)
    chunk = even_part(block_depth, most_terms, lanes if dots else 1)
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
