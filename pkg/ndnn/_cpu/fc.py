"""Plans fc: how to read the weights, and how to cut the product into tasks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._core.device import Kernel
from .._core.epilogue import Activation
from .._core.geometry import ceil_div
from .._core.problems import FCProblem
from .._core.types import FLOAT16, WIDE, Array
from .._core.weights import Weights
from .compiled import Cpu, activation_of, arrays
from .compiled.fc import FC, FCPlan, Kernels, Reading, load
from .machine import OWN_CACHE, PLANNED_CORES, SHARED_CACHE
from .scratch import INDEX_BYTES, even_part, lay_out, odd_lines, round_up

# Terms summed in one register. On flat data, whose roundings all lean one way, 256 can lose 4e-6 in float32.
CHUNK, _LONG_CHUNK = 256, 512
_SLAB, _MOST_SLAB_CHUNKS = 4096, 256  # terms and chunks that are summed in the compute type
_THREADED_CYCLES = 12_000  # a few times what it costs to hand work to a waiting thread

# Weights are near if they stay in a core's cache beside x and y, and far if they come from memory on every call.
_NEAR_BYTES, _FAR_BYTES = OWN_CACHE * 3 // 8, SHARED_CACHE // 2
_CLASHING_STRIDE = 2048  # rows a multiple of this apart compete for the same cache sets
_COLUMNS_WORTH_A_COPY = 128  # of such rows

# Dot products against tiles, in FMAs.
_SUM_ACROSS_LANES = _PACKING_A_VECTOR = 8
_DOT_SLOWDOWN = 1.3  # a dot tile loads more for each FMA
_LONE_VECTOR = 1.4  # a tile of one vector waits for its own results
_DOT_EXTRA = 0.15  # what that slowdown comes to while weights stream from afar
_STREAMING_ROWS = 4  # a product of so few rows takes the time of reading its weights
_LONG_DOT_VECTORS = 16
_ROWS_WORTH_TRANSPOSING = 8  # for each column of the weight

# A box's rows stay in the core's cache while panels pass by, so taller boxes read the weights less often.
_ROW_UNIT = 12  # whole tiles, of six rows or of four
_SHORT_BOX, _BOX, _TALL_BOX, _TALLEST_BOX = 48, 96, 192, 384
_NARROW_BOX, _PACKING_BOX, _DOTS_BOX, _WIDE_BOX, _STREAMED_BOX = 64, 128, 192, 256, 512
_STREAMED_CHUNK = 64  # rows of far weights that are packed at a time
_IN_PLACE_ELEMENTS = 4096  # of the weights in a chunk, and of the sums in a box
_LEAST_PART_DEPTH = 256  # half as much for two rows or fewer, whose parts cost little to add up


def _prefers_dots(kernels: Kernels, problem: FCProblem) -> bool:
    """Whether vectors along the sum beat vectors across the columns, when either layout is to be had."""
    depth, columns, lanes = problem.depth, problem.columns, kernels.lanes
    if problem.dtype == FLOAT16 and problem.rows <= _STREAMING_ROWS and depth >= _LONG_DOT_VECTORS * lanes:
        return True  # such weights are read as they are, at half the bytes
    dots = columns * (ceil_div(depth, lanes) + _SUM_ACROSS_LANES) * _DOT_SLOWDOWN
    return dots < depth * max(ceil_div(columns, lanes), _LONE_VECTOR)


def choose_reading(kernels: Kernels, problem: FCProblem, transposed: bool) -> Reading:
    if problem.prepared:
        return Reading.DOTS if _prefers_dots(kernels, problem) else Reading.PACKED
    if transposed:
        extra = problem.rows * (_SUM_ACROSS_LANES / ceil_div(problem.depth, kernels.lanes) + _DOT_EXTRA)
        return Reading.DOTS if extra < _PACKING_A_VECTOR or _prefers_dots(kernels, problem) else Reading.PACK_COLUMNS
    in_place = problem.dtype == WIDE[problem.dtype] and problem.rows <= kernels.tile_rows
    return Reading.IN_PLACE if in_place else Reading.PACK_ROWS


class _Limits(NamedTuple):
    rows: int
    columns: int
    chunk: int


class _Box(NamedTuple):
    rows: int
    columns: int
    depth: int
    chunk: int
    copies_x: bool
    threaded: bool


def _limits(kernels: Kernels, problem: FCProblem, reading: Reading, copies_x: bool) -> _Limits:
    """The most rows and columns of a box, and the most terms in a chunk."""
    rows, weight_bytes = problem.rows, problem.depth * problem.columns * WIDE[problem.dtype].itemsize
    are_near, are_far = weight_bytes <= _NEAR_BYTES, weight_bytes > _FAR_BYTES
    if reading == Reading.DOTS:
        return _Limits(rows=_SHORT_BOX, columns=_DOTS_BOX, chunk=CHUNK * kernels.lanes // min(rows, 2))
    if reading == Reading.PACKED:
        is_short = are_near or (copies_x and rows > _BOX and not are_far)
        columns = _WIDE_BOX if are_near or rows <= kernels.tile_rows else _NARROW_BOX
        return _Limits(rows=_SHORT_BOX if is_short else _BOX, columns=columns, chunk=_LONG_CHUNK)
    if reading == Reading.IN_PLACE:  # memory streams best in long pieces of a few rows
        streams = kernels.tile_rows if rows <= 2 else kernels.widest
        chunk = max(streams, min(CHUNK, _IN_PLACE_ELEMENTS // problem.columns))
        return _Limits(rows=rows, columns=_IN_PLACE_ELEMENTS // min(rows, _STREAMING_ROWS), chunk=chunk)
    if reading == Reading.PACK_COLUMNS and rows <= _TALL_BOX:  # a lone panel is still in the nearest cache when used
        return _Limits(rows=rows, columns=kernels.panel, chunk=CHUNK)
    if rows > _BOX:  # each task packs the weights anew
        return _Limits(rows=_TALL_BOX if are_near else _TALLEST_BOX, columns=_PACKING_BOX, chunk=_LONG_CHUNK)
    if reading == Reading.PACK_ROWS and are_far:
        return _Limits(rows=rows, columns=_STREAMED_BOX, chunk=_STREAMED_CHUNK)
    return _Limits(rows=rows, columns=_NARROW_BOX, chunk=CHUNK)


def _box(kernels: Kernels, problem: FCProblem, reading: Reading) -> _Box:
    dtype, rows, depth, columns, lanes = problem.dtype, problem.rows, problem.depth, problem.columns, kernels.lanes
    cycles = (rows + _STREAMING_ROWS) * depth * ceil_div(columns, lanes) // 2 + 2 * rows * columns // lanes
    threaded, dots = cycles > _THREADED_CYCLES, reading == Reading.DOTS
    rows_clash = depth * dtype.itemsize % _CLASHING_STRIDE == 0 and rows > kernels.tile_rows
    copies_x = (
        problem.x_transposed or dtype != WIDE[dtype] or (rows_clash and columns > _COLUMNS_WORTH_A_COPY and not dots)
    )
    most = _limits(kernels, problem, reading, copies_x)

    box_rows = min(even_part(rows, most.rows, _ROW_UNIT), rows)
    down, across = ceil_div(rows, box_rows), ceil_div(columns, most.columns)
    if threaded and most.columns <= _WIDE_BOX:  # otherwise narrow boxes would stream badly
        across = max(across, ceil_div(PLANNED_CORES, down))
    tile_columns = 3 * lanes if dots else kernels.widest * lanes if rows < _STREAMING_ROWS else kernels.panel
    box_columns = round_up(ceil_div(columns, across), tile_columns)

    # Few boxes are cut along the depth too, into an even number of parts, as far as adding those up stays cheap.
    boxes, least_depth = down * ceil_div(columns, box_columns), _LEAST_PART_DEPTH // (2 if rows <= 2 else 1)
    parts = min(PLANNED_CORES // boxes, depth // least_depth, 2 * cycles // _THREADED_CYCLES)
    box_depth = ceil_div(depth, parts // 2 * 2 if boxes < PLANNED_CORES // 2 and parts > 1 else 1)
    chunk = even_part(box_depth, most.chunk, lanes if dots else 1)
    return _Box(rows=box_rows, columns=box_columns, depth=box_depth, chunk=chunk, copies_x=copies_x, threaded=threaded)


def _kernel(kernels: Kernels, problem: FCProblem, reading: Reading) -> FC:
    itemsize, box = WIDE[problem.dtype].itemsize, _box(kernels, problem, reading)
    slab = min(box.depth, box.chunk * max(1, min(_MOST_SLAB_CHUNKS, _SLAB // box.chunk)))
    copy_stride = odd_lines(slab, itemsize) if box.copies_x else 0
    spare_rows = box.rows if problem.epilogue.activation > Activation.RELU else 0
    scratch = lay_out(
        row_at=INDEX_BYTES * box.rows,
        y_at=INDEX_BYTES * box.rows,
        copy=itemsize * box.rows * copy_stride,
        panels=itemsize * (box.chunk + 1) * box.columns * (reading not in (Reading.PACKED, Reading.DOTS)),
        sums=itemsize * box.rows * box.columns,
        totals=np.dtype(float).itemsize * box.rows * box.columns * (slab < box.depth),
        epilogue=itemsize * (2 + spare_rows) * box.columns,
    )
    planned = FCPlan(
        rows=problem.rows,
        depth=problem.depth,
        columns=problem.columns,
        box_rows=box.rows,
        box_columns=box.columns,
        box_depth=box.depth,
        chunk=box.chunk,
        slab=slab,
        copy_stride=copy_stride,
        reading=reading,
        storage=problem.dtype.num,
        y_storage=(WIDE[problem.dtype] if problem.wide_result else problem.dtype).num,
        x_transposed=problem.x_transposed,
        activation=activation_of(problem.epilogue),
        threaded=box.threaded,
        scratch=scratch,
    )
    return kernels.FC(planned)


def _pack(kernels: Kernels, weight: Array, reading: Reading) -> Array:
    if reading == Reading.DOTS:
        return np.asfortranarray(weight)
    depth, columns = weight.shape
    packed = arrays.empty((ceil_div(columns, kernels.panel), depth, kernels.panel), WIDE[weight.dtype])
    kernels.pack(weight, packed, weight.dtype.num)
    return packed


class _Prepared:
    def __init__(self, kernels: Kernels, kernel: FC, reading: Reading) -> None:
        self._kernels, self._kernel, self._reading = kernels, kernel, reading

    def __call__(self, x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        self.bind(weights)(x, residual, y)

    def bind(self, weights: Weights) -> Kernel:
        assert weights.packed
        packed = weights.packed.get(self._reading, _pack, self._kernels, weights.weight, self._reading)
        kernel, bias = self._kernel, weights.bias
        return lambda x, residual, y: kernel(x, packed, bias, residual, y)


def plan(cpu: Cpu, problem: FCProblem) -> Kernel:
    kernels = load(cpu, problem.dtype)
    reading = choose_reading(kernels, problem, False)
    kernel = _kernel(kernels, problem, reading)
    if problem.prepared:
        return _Prepared(kernels, kernel, reading)
    transposed = _kernel(kernels, problem, choose_reading(kernels, problem, True))
    narrow = _prefers_dots(kernels, problem) and problem.rows >= _ROWS_WORTH_TRANSPOSING * problem.columns
    itemsize = problem.dtype.itemsize

    def unprepared(x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        weight = np.asfortranarray(weights.weight) if narrow else weights.weight
        (transposed if narrow or weight.strides[1] != itemsize else kernel)(x, weight, weights.bias, residual, y)

    return unprepared
