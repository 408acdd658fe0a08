"""Plans attention and its gradients: the sizes of tiles, blocks, boxes and parts. pyx/attention/ explains those."""

from __future__ import annotations

import math
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from .._core.attention import AttentionGradientProblem, AttentionProblem
from .._core.device import Kernel
from .._core.geometry import ceil_div
from .._core.types import WIDE
from .._core.verbose import announce
from .compiled import Cpu, Kernels, variant
from .engines import float_engine
from .integers import even_part, round_up
from .machine import CACHE_LINE, ENOUGH_TASKS, OWN_CACHE, PLANNED_CORES, THREADED_CYCLES

_TILE_ROWS = 24  # few, so that a tile's scores stay in the nearest cache and little of a causal tile is hidden
_GRADIENT_TILE_ROWS = 48  # these are the terms of the keys' gradients, whose sums go to memory after each tile
_BOX_ROWS = 768  # enough that packing the keys again for each box costs little
_FEW_ROWS = 12  # so few do not repay packing
_BLOCK_KEYS = 512  # enough that what a row does once for each block costs little
_LEAST_PART_KEYS = 256
_SHORT_PART_KEYS = 64  # in a gradient, if there would be fewer tasks than cores
_LEAST_PART_ROWS = 128
_WANTED_TASKS = 2 * ENOUGH_TASKS  # with fewer, keys are cut into parts. Under `causal`, half of them may be empty.
_MEMORY_ROWS = 8  # reading a key and its value takes as long as multiplying them with so many rows
_GRADIENT_COST = 2.5  # five products to the forward pass's two


class _Tiling(NamedTuple):
    tile_rows: int
    block_keys: int
    parts: int
    part_keys: int
    part_rows: int = 0
    box_rows: int = 1
    box_heads: int = 1
    reads_in_place: bool = False


def _cycles(kernels: Kernels, problem: AttentionProblem) -> int:
    """Of the forward pass."""
    shape = problem.shape
    vectors = ceil_div(shape.depth, kernels.lanes) + ceil_div(shape.width, kernels.lanes)
    sizes = [(length, length) for length in problem.lengths] if problem.lengths else [problem.longest]
    pairs = sum((queries * shape.group + _MEMORY_ROWS) * round_up(keys, kernels.lanes) for queries, keys in sizes)
    return problem.sequences // len(sizes) * shape.key_heads * pairs * vectors // 2


def _cached_tokens(problem: AttentionProblem) -> int:
    """How many queries with their sums, or keys with their values, take half of a core's cache."""
    lengths, itemsize = (problem.shape.depth, problem.shape.width), WIDE[problem.dtype].itemsize
    token_bytes = sum(round_up(length * itemsize, CACHE_LINE) for length in lengths)
    return max(OWN_CACHE // 2 // token_bytes, 1)


def _block_keys(kernels: Kernels, keys: int, most: int) -> int:
    """Whole panels, unless heads are so long that a panel of keys would not fit the cache."""
    return even_part(keys, most, kernels.panel if most >= kernels.panel else kernels.lanes)


def _forward_tiling(kernels: Kernels, problem: AttentionProblem, threaded: bool) -> _Tiling:
    shape, (queries, keys), cached = problem.shape, problem.longest, _cached_tokens(problem)
    rows = queries * shape.group
    tile_rows = min(_TILE_ROWS, rows, cached)
    in_place = rows <= _FEW_ROWS and shape.depth <= kernels.chunk * kernels.lanes
    tiles = problem.sequences * shape.key_heads * ceil_div(rows, tile_rows)
    most_parts = max(keys // _LEAST_PART_KEYS, 1) if threaded else 1
    parts = min(ceil_div(_WANTED_TASKS, tiles), most_parts)
    part_keys = round_up(ceil_div(keys, parts), kernels.lanes)
    # If the heads of a token lie together, a task that takes them all reads memory in order.
    takes_all_heads = in_place and abs(problem.views.key.head) < abs(problem.views.key.token)
    return _Tiling(
        tile_rows=tile_rows,
        block_keys=_block_keys(kernels, part_keys, min(_BLOCK_KEYS, cached)),
        parts=ceil_div(keys, part_keys),
        part_keys=part_keys,
        box_rows=even_part(rows, min(_BOX_ROWS, cached), tile_rows),
        box_heads=even_part(shape.key_heads, cached // rows) if takes_all_heads else 1,
        reads_in_place=in_place,
    )


def _gradient_tiling(kernels: Kernels, problem: AttentionProblem, threaded: bool) -> _Tiling:
    shape, (queries, keys), cached = problem.shape, problem.longest, _cached_tokens(problem)
    rows = queries * shape.group
    heads = shape.key_heads * (math.prod(shape.leading) * shape.keys // keys)  # short sequences count in proportion
    long_parts = min(ceil_div(_WANTED_TASKS, heads), keys // _LEAST_PART_KEYS)
    short_parts = min(PLANNED_CORES // heads, keys // _SHORT_PART_KEYS)
    most_parts = max(rows // _LEAST_PART_ROWS, 1) if threaded else 1  # the rows are cut as often as the keys
    parts = min(max(long_parts, short_parts, 1), most_parts)
    part_rows, part_keys = ceil_div(rows, parts), round_up(ceil_div(keys, parts), kernels.lanes)
    return _Tiling(
        tile_rows=even_part(part_rows, min(_GRADIENT_TILE_ROWS, cached), kernels.tile_rows),
        block_keys=_block_keys(kernels, part_keys, min(_BLOCK_KEYS, cached // 2 + 1)),
        parts=parts,
        part_keys=part_keys,
        part_rows=part_rows,
    )


def _compiled(cpu: Cpu, kernels: Kernels, problem: AttentionProblem, tiling: _Tiling, threaded: bool) -> Any:
    shape, views, wide = problem.shape, problem.views, WIDE[problem.dtype]
    mask_type = problem.mask_type or wide
    queries, keys = problem.longest
    planned = {
        "sequences": problem.sequences,
        "queries": queries,
        "keys": keys,
        "key_heads": shape.key_heads,
        "group": shape.group,
        "depth": shape.depth,
        "width": shape.width,
        "causal": problem.causal,
        "storage": problem.dtype.num,
        "y_storage": (wide if problem.wide_result else problem.dtype).num,
        "mask_storage": mask_type.num,
        "mask_itemsize": mask_type.itemsize,
        "mask_key_stride": views.mask.last,
        "threaded": threaded,
        **{name: {"token": view.token, "head": view.head} for name, view in views._asdict().items()},
        **tiling._asdict(),
    }
    leading = list(zip(shape.leading, *(view.leading for view in views), strict=True))
    axes = np.array(leading[::-1], np.intp) if leading else None
    starts = np.array([0, *accumulate(problem.lengths)], np.intp) if problem.lengths else None
    return kernels.Attention(planned, float_engine(cpu, problem.dtype), axes, starts, wide)


def plan(cpu: Cpu, problem: AttentionProblem) -> Kernel:
    kernels = variant("attention", cpu.isa, problem.dtype)
    threaded = _cycles(kernels, problem) > THREADED_CYCLES
    tiling = _forward_tiling(kernels, problem, threaded)
    compiled = _compiled(cpu, kernels, problem, tiling, threaded)
    announce(cpu, problem, "in place" if tiling.reads_in_place else "packed", compiled.boxes * tiling.parts)
    return compiled.forward


def plan_gradient(cpu: Cpu, problem: AttentionGradientProblem) -> Kernel:
    forward = problem.forward
    kernels = variant("attention", cpu.isa, forward.dtype)
    threaded = _cycles(kernels, forward) * _GRADIENT_COST > THREADED_CYCLES
    tiling = _gradient_tiling(kernels, forward, threaded)
    announce(cpu, problem, "packed", forward.sequences * forward.shape.key_heads * tiling.parts**2)
    return _compiled(cpu, kernels, forward, tiling, threaded).backward
