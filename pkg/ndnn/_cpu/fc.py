"""Plans fc: how to read the weights, and how to cut the product into tasks."""

from __future__ import annotations

from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from .._core.budget import counted
from .._core.device import Kernel
from .._core.geometry import ceil_div
from .._core.problems import FCProblem
from .._core.types import BYTE, FLOAT16, WIDE, Array
from .._core.verbose import announce
from .._core.weights import Weights, bind
from .compiled import Cpu, Kernels, activation_of, arrays, variant
from .engines import float_engine, rounding_engine, rounding_pays
from .integers import even_part, round_up
from .machine import OWN_CACHE, PLANNED_CORES, SHARED_CACHE, THREADED_CYCLES
from .packings import Columns, Panels

FC: TypeAlias = Any  # the class of pyx/fc/fc.pyx

_SLAB, _MOST_SLAB_CHUNKS = 4096, 256  # terms and chunks that are summed in the compute type

# Weights are near if they stay in a core's cache beside x and y, and far if they come from memory on every call.
_NEAR_BYTES, _FAR_BYTES = OWN_CACHE * 3 // 8, SHARED_CACHE // 2

# Dot products against tiles, in FMAs.
_SUM_ACROSS_LANES = _PACKING_A_VECTOR = 8
_DOT_SLOWDOWN = 1.3  # a dot tile loads more for each FMA
_LONE_VECTOR = 1.4  # a tile of one vector waits for its own results
_DOT_EXTRA = 0.15  # what that slowdown comes to while weights stream from afar
_STREAMING_ROWS = 4  # a product of so few rows takes the time of reading its weights
_LONG_DOT_VECTORS = 16
_ROWS_WORTH_WIDENING = 96  # a float16 panel once, for 5% more time. For fewer rows, each tile widens what it loads.
_DOT_TILE_VECTORS = 3  # a box is a whole number of dot tiles, and of vectors
_ROWS_WORTH_TRANSPOSING = 8  # for each column of the weight. Dot products then halve the time.

# Rounding, in cycles for a vector: of x, of sums at the end of a segment, and of an unprepared weight, with its gains.
_ROUNDING_X, _SCALING_SUMS, _ROUNDING_WEIGHTS = 4, 3.2, 14
_ROUNDING_A_ROW, _ROUNDING_A_CALL, _PACKING_A_CALL = 18, 500, 80_000  # and beside the vectors

# A box's rows stay in the core's cache while panels pass by, so taller boxes read the weights less often.
_ROW_UNIT = 12  # whole tiles, of six rows or of four
_SHORT_BOX, _BOX, _TALL_BOX, _TALLEST_BOX = 48, 96, 192, 384
_NARROW_BOX, _PACKING_BOX, _DOTS_BOX, _WIDE_BOX, _STREAMED_BOX = 64, 128, 192, 256, 512
_WIDENED_BOX = 1024  # a chunk of it stays in the nearest cache
_ROUNDING_BOX = 128
_STREAMED_CHUNK = 64  # rows of far weights that are packed at a time
_IN_PLACE_ELEMENTS = 4096  # of the weights in a chunk, and of the sums in a box
_LEAST_PART_DEPTH = 256  # half as much for two rows or fewer, whose parts cost little to add up
_PACKING_ROWS, _READING_COLUMNS, _MOVING_COLUMNS = 16, 4, 24  # see `_overhead`


class Reading(IntEnum):
    """How a task gets at the weights."""

    PACKED = 0
    IN_PLACE = 1  # their rows are contiguous
    PACK_ROWS = 2  # a chunk at a time, from contiguous rows
    PACK_COLUMNS = 3
    DOTS = 4  # their columns are contiguous
    HALF_PANELS = 5  # packed in float16, and widened as they are loaded
    WIDEN_PANELS = 6  # packed in float16, and widened a chunk at a time


def _has_few_columns(kernels: Kernels, problem: FCProblem) -> bool:
    """Whether vectors along the sum beat vectors across the columns, when either layout is to be had.

    For a few columns they are twice as fast.
    """
    depth, columns, lanes = problem.depth, problem.columns, kernels.lanes
    dots = columns * (ceil_div(depth, lanes) + _SUM_ACROSS_LANES) * _DOT_SLOWDOWN
    return dots < depth * max(ceil_div(columns, lanes), _LONE_VECTOR)


def _prefers_dots(kernels: Kernels, problem: FCProblem) -> bool:
    """Dot products also read a float16 weight as it is, at half the bytes."""
    streams = problem.rows <= _STREAMING_ROWS and problem.depth >= _LONG_DOT_VECTORS * kernels.lanes
    return (streams and problem.weight_dtype == FLOAT16) or _has_few_columns(kernels, problem)


def _prepared_reading(cpu: Cpu, kernels: Kernels, problem: FCProblem) -> Reading:
    """The weight alone decides between columns and panels, so that one packed form serves any number of rows."""
    if _has_few_columns(kernels, problem):
        return Reading.DOTS
    if problem.weight_dtype != FLOAT16:
        return Reading.PACKED
    # The baseline may have no instruction that widens. Doing so in every tile then takes three times as long.
    least_rows = kernels.tile_rows + 1 if cpu.isa == "baseline" else _ROWS_WORTH_WIDENING
    return Reading.WIDEN_PANELS if problem.rows >= least_rows else Reading.HALF_PANELS


def _reading_of_rows(kernels: Kernels, problem: FCProblem) -> Reading:
    """For an unprepared weight whose rows are contiguous. For few rows, reading it in place gains 40 to 85%."""
    is_one_tile_high = problem.rows <= kernels.tile_rows
    return Reading.IN_PLACE if is_one_tile_high and problem.weight_dtype != FLOAT16 else Reading.PACK_ROWS


def _reading_of_columns(kernels: Kernels, problem: FCProblem) -> Reading:
    """For an unprepared weight whose columns are contiguous."""
    extra_for_each_row = _SUM_ACROSS_LANES / ceil_div(problem.depth, kernels.lanes) + _DOT_EXTRA
    if problem.rows * extra_for_each_row < _PACKING_A_VECTOR or _prefers_dots(kernels, problem):
        return Reading.DOTS
    return Reading.PACK_COLUMNS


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
        return _Limits(rows=_SHORT_BOX, columns=_DOTS_BOX, chunk=kernels.chunk * kernels.lanes // min(rows, 2))
    if reading == Reading.WIDEN_PANELS:  # each task widens the weights anew
        return _Limits(rows=_TALL_BOX, columns=_NARROW_BOX, chunk=2 * kernels.chunk)
    if reading in (Reading.PACKED, Reading.HALF_PANELS):
        is_short = are_near or (copies_x and rows > _BOX and not are_far)
        columns = _WIDE_BOX if are_near or rows <= kernels.tile_rows else _NARROW_BOX
        return _Limits(rows=_SHORT_BOX if is_short else _BOX, columns=columns, chunk=2 * kernels.chunk)
    if reading == Reading.PACK_ROWS and rows <= kernels.tile_rows and are_far:  # a float16 weight, to be widened
        return _Limits(rows=rows, columns=_WIDENED_BOX, chunk=kernels.widest)
    if reading == Reading.IN_PLACE:  # memory streams best in long pieces of a few rows
        streams = kernels.tile_rows if rows <= 2 else kernels.widest
        chunk = max(streams, min(kernels.chunk, _IN_PLACE_ELEMENTS // problem.columns))
        return _Limits(rows=rows, columns=_IN_PLACE_ELEMENTS // min(rows, _STREAMING_ROWS), chunk=chunk)
    if reading == Reading.PACK_COLUMNS and rows <= _TALL_BOX:  # a lone panel is still in the nearest cache when used
        return _Limits(rows=rows, columns=kernels.panel, chunk=kernels.chunk)
    if rows > _BOX:  # each task packs the weights anew
        return _Limits(rows=_TALL_BOX if are_near else _TALLEST_BOX, columns=_PACKING_BOX, chunk=2 * kernels.chunk)
    if reading == Reading.PACK_ROWS and are_far:
        return _Limits(rows=rows, columns=_STREAMED_BOX, chunk=_STREAMED_CHUNK)
    return _Limits(rows=rows, columns=_NARROW_BOX, chunk=kernels.chunk)


def _tile_columns(kernels: Kernels, problem: FCProblem, reading: Reading) -> int:
    if reading == Reading.DOTS:
        return _DOT_TILE_VECTORS * kernels.lanes
    return kernels.widest * kernels.lanes if problem.rows < _STREAMING_ROWS else kernels.panel


def _parts(problem: FCProblem, boxes: int, cycles: int) -> int:
    """Few boxes are cut along the depth too, into an even number of parts, as far as adding those up stays cheap.

    With one box, that is what lets a second thread help at all.
    """
    least_depth = _LEAST_PART_DEPTH // 2 if problem.rows <= 2 else _LEAST_PART_DEPTH
    parts = min(PLANNED_CORES // boxes, problem.depth // least_depth, 2 * cycles // THREADED_CYCLES)
    return parts // 2 * 2 if boxes < PLANNED_CORES // 2 and parts > 1 else 1


def _box(kernels: Kernels, problem: FCProblem, reading: Reading, segment: int = 1) -> _Box:
    """An engine that rounds has segments of several terms."""
    rows, depth, columns, lanes = problem.rows, problem.depth, problem.columns, kernels.lanes
    fmas = (rows + _STREAMING_ROWS) * depth * ceil_div(columns, lanes)
    cycles = fmas // 2 + 2 * rows * columns // lanes
    threaded, copies_x = cycles > THREADED_CYCLES, problem.x_transposed or problem.dtype == FLOAT16
    most = _limits(kernels, problem, reading, copies_x or segment > 1)
    if segment > 1:  # each task may have to round its own rows
        most = most._replace(columns=max(most.columns, _ROUNDING_BOX))

    box_rows = min(even_part(rows, most.rows, _ROW_UNIT), rows)
    down, across = ceil_div(rows, box_rows), ceil_div(columns, most.columns)
    if threaded and most.columns <= _WIDE_BOX:  # otherwise narrow boxes would stream badly
        across = max(across, ceil_div(PLANNED_CORES, down))
    box_columns = round_up(ceil_div(columns, across), _tile_columns(kernels, problem, reading))
    box_depth = round_up(ceil_div(depth, _parts(problem, down * ceil_div(columns, box_columns), cycles)), segment)
    chunk = even_part(box_depth, most.chunk, lanes if reading == Reading.DOTS else segment)
    return _Box(
        rows=box_rows,
        columns=box_columns,
        depth=min(box_depth, depth),
        chunk=chunk,
        copies_x=copies_x,
        threaded=threaded,
    )


def _overhead(reading: Reading, moves_x: bool) -> dict[str, int]:
    """Of a task: its weights cost as much as so many more rows, and its x as so many more columns."""
    packs = reading in (Reading.PACK_ROWS, Reading.PACK_COLUMNS, Reading.WIDEN_PANELS)
    columns = _MOVING_COLUMNS if moves_x else _READING_COLUMNS
    if reading == Reading.IN_PLACE:  # short pieces of rows stream badly
        columns = _WIDE_BOX
    return {"rows": _PACKING_ROWS if packs else _STREAMING_ROWS, "columns": columns}


def _kernel(cpu: Cpu, problem: FCProblem, reading: Reading, rounding: object = None) -> FC:
    """On the float engine, unless one for `rounding` is given."""
    kernels, engine = variant("fc", cpu.isa, problem.dtype), rounding or float_engine(cpu, problem.dtype)
    box = _box(kernels, problem, reading, kernels.segment_terms(engine, problem.depth))
    slab_chunks = max(1, min(_MOST_SLAB_CHUNKS, _SLAB // box.chunk))
    width = Panels(kernels.panel, kernels.lanes).width(problem.columns)
    planned = {
        "rows": problem.rows,
        "depth": problem.depth,
        "columns": problem.columns,
        "box_rows": box.rows,
        "box_columns": box.columns,
        "box_depth": box.depth,
        "chunk": box.chunk,
        "slab": min(box.depth, slab_chunks * box.chunk),
        "reading": reading,
        "packed_width": round_up(problem.columns, kernels.lanes) if rounding else width,
        "x_storage": problem.dtype.num,
        "weight_storage": problem.weight_dtype.num,
        "y_storage": (WIDE[problem.dtype] if problem.wide_result else problem.dtype).num,
        "x_transposed": problem.x_transposed,
        "copies_x": box.copies_x,
        "activation": activation_of(problem.epilogue),
        "threaded": box.threaded,
        "column_unit": _DOT_TILE_VECTORS * kernels.lanes if reading == Reading.DOTS else kernels.panel,
        "overhead": _overhead(reading, box.copies_x or rounding is not None),
    }
    kernel = kernels.FC(planned, engine)
    method = reading.name.lower().replace("_", " ")
    announce(cpu, problem, f"{method} in int16" if rounding else method, kernel.tasks)
    return kernel


class _Prepared:
    def __init__(self, cpu: Cpu, problem: FCProblem) -> None:
        kernels = variant("fc", cpu.isa, problem.dtype)
        reading = _prepared_reading(cpu, kernels, problem)
        self._packing = Columns() if reading == Reading.DOTS else Panels(kernels.panel, kernels.lanes)
        self._kernel, self._weight_dtype = _kernel(cpu, problem, reading), problem.weight_dtype

    def __call__(self, x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        self.bind(weights)(x, residual, y)

    def bind(self, weights: Weights) -> Kernel:
        assert weights.stored
        packed = weights.stored.packed(self._packing, self._weight_dtype)
        kernel, bias = self._kernel, weights.bias
        return lambda x, residual, y: kernel(x, packed, bias, residual, y)


class _Unprepared:
    """The weight's strides are no part of the problem, so each order of it is planned when it first comes."""

    def __init__(self, cpu: Cpu, problem: FCProblem) -> None:
        self._cpu, self._problem, self._kernels = cpu, problem, variant("fc", cpu.isa, problem.dtype)
        is_tall = problem.rows >= _ROWS_WORTH_TRANSPOSING * problem.columns
        self._transposes = is_tall and _prefers_dots(self._kernels, problem)

    @cached_property
    def _by_rows(self) -> FC:
        return _kernel(self._cpu, self._problem, _reading_of_rows(self._kernels, self._problem))

    @cached_property
    def _by_columns(self) -> FC:
        return _kernel(self._cpu, self._problem, _reading_of_columns(self._kernels, self._problem))

    def __call__(self, x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        weight = weights.weight
        if self._transposes:
            self._by_columns(x, np.asfortranarray(weight), weights.bias, residual, y)
        elif weight.strides[1] == weight.itemsize:
            self._by_rows(x, weight, weights.bias, residual, y)
        else:
            self._by_columns(x, weight, weights.bias, residual, y)


class _Rounded:
    """The whole weight is packed first, since its gains must be known before any of x is rounded."""

    def __init__(self, cpu: Cpu, problem: FCProblem, engine: object) -> None:
        self._cpu, self._problem = cpu, problem
        self._kernel = _kernel(cpu, problem, Reading.PACKED, engine)

    @cached_property
    def _at_full_precision(self) -> Kernel:
        return counted(plan(self._cpu, self._problem._replace(fast=False)))

    def _pack(self, weights: Weights) -> Array | None:
        """None if the weight is not finite."""
        weight = weights.stored.plain(self._problem.weight_dtype) if weights.stored else weights.weight
        packed = arrays.empty((self._kernel.packed_bytes,), BYTE)
        return packed if self._kernel.pack(weight, packed) else None

    def __call__(self, x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        self.bind(weights)(x, residual, y)

    def bind(self, weights: Weights) -> Kernel:
        kernel, bias = self._kernel, weights.bias
        packed = weights.packed.get("rounded", self._pack, weights) if weights.packed else self._pack(weights)
        if packed is None:
            return bind(self._at_full_precision, weights)
        return lambda x, residual, y: kernel(x, packed, bias, residual, y)


def _is_worth_rounding(kernels: Kernels, problem: FCProblem, engine: object) -> bool:
    """A product of few rows takes the time of reading its weights, which rounding halves too."""
    rows, depth, lanes = problem.rows, problem.depth, kernels.lanes
    vectors, segments = ceil_div(problem.columns, lanes), ceil_div(depth, kernels.segment_terms(engine, depth))
    full = max(rows, _STREAMING_ROWS) * depth * vectors / 2
    rounded = full / 2 + _ROUNDING_A_CALL
    rounded += rows * (_ROUNDING_X * ceil_div(depth, lanes) + segments * (_SCALING_SUMS * vectors + _ROUNDING_A_ROW))
    if not problem.prepared:
        rounded += _ROUNDING_WEIGHTS * depth * vectors + _PACKING_A_CALL
    if _prefers_dots(kernels, problem):  # those waste no lanes, and read a float16 weight as it is
        full = min(full * problem.columns / (vectors * lanes), rounded)
    return rounding_pays(rounded, full)


def plan(cpu: Cpu, problem: FCProblem) -> Kernel:
    engine = rounding_engine(cpu, problem.dtype) if problem.fast else None
    if engine and _is_worth_rounding(variant("fc", cpu.isa, problem.dtype), problem, engine):
        return _Rounded(cpu, problem, engine)
    return _Prepared(cpu, problem) if problem.prepared else _Unprepared(cpu, problem)
