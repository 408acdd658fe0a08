"""The routes that a box can take through its passes, and an estimate of what each costs.

A pass sees rows of windows. Their `width` is the count of contiguous elements that share a window's bounds. Where two
axes share a pass, the sweep `above` gives each window several lines of taps.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from enum import IntEnum
from itertools import product
from typing import NamedTuple

from ..._core.geometry import ceil_div
from ..compiled import Kernels
from ..machine import NEAREST_CACHE
from .sweep import Pooling, Reduction, Sweep

# Cycles for one vector, measured on Zen 3.
TAP_CYCLES = 0.75
STORE_CYCLES = 1.5
LOOP_CYCLES = 1  # to enter a loop over taps, where it is not unrolled
PACKED_LINE_CYCLES = 2  # for each further line of narrow windows that share a vector
DEAL_CYCLES = 0.5  # to part the even elements from the odd
ODD_TAP_CYCLES = 2.5 * TAP_CYCLES  # a tap with no partner needs two loads to itself
SCAN_CYCLES = 6.5
ACROSS_LANES_CYCLES, SHARED_ACROSS_LANES_CYCLES = 10, 4  # to reduce a vector, alone or in a transposed square
SHORT_WINDOW_TAP_CYCLES = 0.4  # for each tap of one window in a transposed square
TRANSPOSE_CYCLES = 4
MEMORY_CYCLES = 2.5

# Where those do not hold.
CHAIN_SLOWDOWN, SCAN_CHAIN_SLOWDOWN = 3, 2  # in a narrow row, each tap waits for the one before it
BORDER_SLOWDOWN = 1.5  # long windows at an edge each have a length of their own
RAGGED_SLOWDOWN = 5  # rows that windows do not read to the end are transposed one by one
SHORT_FUSED_SLOWDOWN = 1.7  # rows of under two vectors leave a pass of two axes little to do between its set-ups
UNROLLED_INDICES_SPEEDUP = 2  # with indices, only small squares are unrolled, and a second pass must break ties

_UNROLLED_TAPS, _UNROLLED_SINGLE_TAPS = 3, 4  # as in `fold_common`; the second is for a width of 1
_LEAST_TRANSPOSED_TAPS = 4  # as in `count_squared`
_OVERLAPPED_TAPS = 16  # the processor runs shorter chains side by side
_ROW_END_VECTORS = 0.5  # what it costs to start and end a row
_LEAST_PERMUTED_LANES = 8  # narrower vectors have no instruction to pack windows with
_CACHED_ELEMENTS = NEAREST_CACHE // 4  # of float32


class Walk(IntEnum):
    """What the lanes of a vector hold."""

    BESIDE = 0  # neighbouring elements, each of its own window
    SCAN = 1  # the same, for windows that share most of their taps
    WITHIN = 2  # neighbouring taps of one window


class Route(NamedTuple):
    """The passes that a box takes.

    Transposing is 4 times as fast for 13x13 windows on 20x20 planes. Fusing is 1.45 times as fast for ResNet's pooling
    with channels last.
    """

    cycles: float  # estimated for the whole problem
    transposed_axis: int | None  # from this axis on, the dimensions before it lie in the lanes
    fused_axis: int | None  # reduced in the next axis's pass
    walks: tuple[Walk, ...]  # for each axis


def _is_narrow(kernels: Kernels, width: int) -> bool:
    return width < kernels.unroll * kernels.lanes


def _vector_cycles(kernels: Kernels, sweep: Sweep, width: int, above: Sweep) -> float:
    """To reduce and store one vector of windows."""
    taps = sweep.most_taps
    slowdown = CHAIN_SLOWDOWN if taps > _OVERLAPPED_TAPS and _is_narrow(kernels, width) else 1
    is_unrolled = taps <= (_UNROLLED_SINGLE_TAPS if width == 1 else _UNROLLED_TAPS)
    line = TAP_CYCLES * slowdown * taps + (0 if is_unrolled else LOOP_CYCLES)
    return above.most_taps * line + STORE_CYCLES


def _flat_part(sweep: Sweep, width: int, above: Sweep, lanes: int) -> tuple[int, float]:
    """The windows of a row that follow each other in memory, and the vectors that they fill."""
    axis = sweep.axis
    follow = axis.stride == 1 or (axis.stride == 2 and width == axis.dilation == 1)
    windows = sweep.interior if follow else 0
    rows_join = axis.size == axis.out * axis.stride and 2 * windows > axis.out and above.axis.stride <= 1
    if rows_join:
        return windows, windows * width / lanes
    if windows * width >= lanes:
        return windows, ceil_div(windows * width, lanes) + _ROW_END_VECTORS
    return 0, 0


def _beside_cycles(kernels: Kernels, sweep: Sweep, width: int, above: Sweep) -> float:
    axis, lanes, lines = sweep.axis, kernels.lanes, above.most_taps
    vector = _vector_cycles(kernels, sweep, width, above)
    flat_windows, flat_vectors = _flat_part(sweep, width, above, lanes)
    in_a_vector = (lanes - width) // max(axis.stride * width, 1) + 1
    if not flat_windows and lanes >= _LEAST_PERMUTED_LANES and in_a_vector > 1:
        packed = max(sweep.interior - lanes // width, 0)
        return packed / in_a_vector * (vector + PACKED_LINE_CYCLES * (lines - 1)) + (axis.out - packed) * vector
    odd_tap = ODD_TAP_CYCLES if sweep.most_taps % 2 else 0
    dealing = lines * (DEAL_CYCLES + odd_tap) if axis.stride == 2 else 0
    border = BORDER_SLOWDOWN * vector if flat_windows and sweep.most_taps > _UNROLLED_TAPS else vector
    return flat_vectors * (vector + dealing) + (axis.out - flat_windows) * ceil_div(width, lanes) * border


def _in_squares(sweep: Sweep, lanes: int, windows: int) -> tuple[int, int]:
    """The lanes that a row's windows take in transposed squares, and the count of those that go alone.

    Only `windows` of them may go in a square.
    """
    axis = sweep.axis
    if axis.out == 1 or (windows > 0 and axis.size == axis.out * axis.stride and sweep.interior == axis.out):
        return axis.out, 0  # the rows join
    if windows < lanes:
        return 0, axis.out
    return ceil_div(windows, lanes) * lanes, axis.out - windows


def _best_walk(kernels: Kernels, sweep: Sweep, width: int, above: Sweep, how: Reduction) -> tuple[float, Walk]:
    """The cycles for one row, and the walk that takes the fewest."""
    axis, taps, lanes = sweep.axis, sweep.most_taps, kernels.lanes
    walks = [(_beside_cycles(kernels, sweep, width, above), Walk.BESIDE)]
    if axis.dilation == 1 and not above.pooled:
        if width == 1 and taps >= lanes:
            shared, alone = _in_squares(sweep, lanes, sweep.interior if how != Reduction.ARGMAX else 0)
            reading = ceil_div(taps, lanes)
            across = shared * SHARED_ACROSS_LANES_CYCLES + alone * ACROSS_LANES_CYCLES
            walks.append(((shared + alone) * reading + across, Walk.WITHIN))
        elif width == 1 and taps >= _LEAST_TRANSPOSED_TAPS and 2 * axis.stride >= lanes and how != Reduction.ARGMAX:
            shared, alone = _in_squares(sweep, lanes, sweep.interior - 1)
            cycles = shared * SHORT_WINDOW_TAP_CYCLES * taps + alone * _vector_cycles(kernels, sweep, width, above)
            walks.append((cycles, Walk.BESIDE))
        cluster = min(taps // max(axis.stride, 1), axis.out)  # windows that share a scan
        if cluster > 1 and how != Reduction.ARGMAX:
            slowdown = SCAN_CHAIN_SLOWDOWN if _is_narrow(kernels, width) else 1
            vector = slowdown * (taps / cluster + axis.stride + SCAN_CYCLES)
            walks.append((axis.out * ceil_div(width, lanes) * vector, Walk.SCAN))
    return min(walks)


def _transposing_cycles(rows: int, sweeps: tuple[Sweep, ...], channels: int, lanes: int) -> float:
    """To move `rows` into the lanes before these sweeps, and back after them."""
    inputs = channels * math.prod(sweep.axis.size for sweep in sweeps)
    outputs = channels * math.prod(sweep.axis.out for sweep in sweeps)
    squares = ceil_div(rows, lanes) * sum(ceil_div(columns, lanes) for columns in (inputs, outputs) if columns > 1)
    takes_planes = any(sweep.axis.size > 1 for sweep in sweeps[1:])
    spilling = 1 + inputs * lanes / _CACHED_ELEMENTS if takes_planes else 1
    is_ragged = any(sweep.reach(sweep.axis.out, sweep.most_taps) < sweep.axis.size for sweep in sweeps[1:])
    return TRANSPOSE_CYCLES * lanes * squares * spilling * (RAGGED_SLOWDOWN if is_ragged else 1)


def _is_small_square(above: Sweep, sweep: Sweep, width: int, lanes: int) -> bool:
    """Whether `fold_common` takes these windows with indices, in whole vectors."""
    fills_vectors = width >= lanes or (width == 1 and sweep.axis.stride <= 2 and sweep.interior >= lanes)
    return fills_vectors and above.most_taps == sweep.most_taps <= _UNROLLED_TAPS


def _route(kernels: Kernels, pooling: Pooling, transposed: int | None, fused: int | None, how: Reduction) -> Route:
    rows, sweeps, channels, lanes = pooling.planes, pooling.sweeps, pooling.channels, kernels.lanes
    pixels_read = math.prod(min(sweep.axis.size, sweep.axis.out * sweep.most_taps) for sweep in sweeps)
    reading = MEMORY_CYCLES * rows * channels * pixels_read / lanes
    unrolls_indices = how == Reduction.ARGMAX and not pooling.is_float16
    passes, walks = [], []
    for at, sweep in enumerate(sweeps):
        if at == transposed:
            passes.append(_transposing_cycles(rows, sweeps[at:], channels, lanes))
            rows, channels = 1, channels * rows
        width = channels * math.prod(later.axis.size for later in sweeps[at + 1 :])
        is_fused = at - 1 == fused
        cycles, walk = _best_walk(kernels, sweep, width, sweeps[at - 1] if is_fused else Sweep(), how)
        if sweep.pooled and at != fused:
            if is_fused and unrolls_indices and _is_small_square(sweeps[at - 1], sweep, width, lanes):
                cycles /= UNROLLED_INDICES_SPEEDUP
            elif is_fused and transposed is None and sweep.axis.out * width < 2 * lanes:
                cycles *= SHORT_FUSED_SLOWDOWN
            passes.append(rows * cycles)
        walks.append(walk)
        rows *= sweep.axis.out
    cycles = math.hypot(passes[0], reading) + sum(passes[1:])  # the first pass works while it waits for memory
    return Route(cycles=cycles, transposed_axis=transposed, fused_axis=fused, walks=tuple(walks))


def routes(kernels: Kernels, pooling: Pooling, how: Reduction) -> Iterator[Route]:
    pooled = [at for at, sweep in enumerate(pooling.sweeps) if sweep.pooled]
    transposable = pooled if pooling.channels < 2 * kernels.lanes else []  # more channels fill vectors as they are
    for transposed, fused in product([None, *transposable], [None, *(at for at in pooled if at + 1 in pooled)]):
        if fused is None or transposed != fused + 1:
            yield _route(kernels, pooling, transposed, fused, how)
