"""Plans pooling: tiles of outputs for small windows, pyramids for long overlapping ones, and teams for the rest."""

from __future__ import annotations

import math

from ..._core.device import Kernel
from ..._core.geometry import ceil_div
from ..._core.problems import AbsMaxProblem, Axes, Axis, PoolProblem
from ..._core.types import FLOAT64, INT32, Array, DType
from ..axes import farthest, most_taps, upright, window_sizes
from ..runtime.device import CudaDevice
from ..runtime.launch import Divisor, Launch, Sizes, flat_launch, vector_for, widest_vector
from ..runtime.teams import Teams, lanes_in_a_line, vectors_over
from . import pyramid, source

_THREADS = 128  # few, since each needs many registers for its tile
_STEPS = 48  # of one member of a team, to repay working out its window
_LONE_WINDOW_MEMBERS = 4  # at least, where neighbouring teams read distant memory, so that each uses whole sectors
_TOTAL_WORDS = 2  # at most: a float64 and a position
# A tile's loops are unrolled, so its code and its registers grow with these. Both are along one axis.
_LONGEST_TILE_SPAN, _MOST_TILE_TAPS = 32, 16
_TALL_TILE, _SHORT_TILE = 4, 2  # rows; vectors under a stride share few loads, and would crowd the registers
_TILE_WIDTHS = {7: 4, 4: 2, 1: 1}  # by the least taps across: wide windows that slide by one share most of their loads
# Tiles are compiled for each window shape, which does not repay fewer outputs for each multiprocessor than this.
_OUTPUTS_WORTH_TILES = 256


def _upright(problem: PoolProblem) -> PoolProblem:
    is_global = all(axis.is_whole for axis in problem.axes)
    return problem._replace(axes=upright(problem.axes)) if problem.inner > 1 and not is_global else problem


def _outputs(problem: PoolProblem) -> int:
    """The pixels of y."""
    return problem.outer * math.prod(axis.out for axis in problem.axes)


def _sizes(problem: PoolProblem) -> Sizes:
    pixels = math.prod(axis.size for axis in problem.axes)
    return {
        **{name: window_sizes(axis, problem.exclusive) for name, axis in zip("dhw", problem.axes, strict=True)},
        "outer": problem.outer,
        "pixels": pixels,
        "inner": problem.inner,
        "size": problem.outer * pixels * problem.inner,
    }


def _reach(problem: PoolProblem) -> int:
    axes = problem.axes
    elements = max(problem.outer * math.prod(axis.size for axis in axes), _outputs(problem)) * problem.inner
    return max(elements, max((axis.size + 1) * axis.out for axis in axes) if problem.adaptive else farthest(axes))


def _reduction(problem: PoolProblem, absolute: bool = False) -> dict[str, int]:
    return {
        "AVERAGE": problem.average,
        "INDICES": problem.indices,
        "ABSOLUTE": absolute,
        "VOLUME": problem.axes[0] != Axis(),
        **source.element_constants(problem.dtype),
    }


def _suits_tiles(device: CudaDevice, problem: PoolProblem) -> bool:
    return (
        not problem.adaptive
        and _outputs(problem) > problem.outer
        and _outputs(problem) * problem.inner >= device.processors * _OUTPUTS_WORTH_TILES
        and all(max(axis.kernel, axis.stride) <= _MOST_TILE_TAPS for axis in problem.axes)
        and all(axis.span <= _LONGEST_TILE_SPAN for axis in problem.axes)
    )


def _pixels_in_a_vector(dtype: DType, width: Axis) -> tuple[int, int]:
    """The widest vector that rows of x divide into, and the fewest outputs that advance by whole ones."""
    pixels = math.gcd(widest_vector(dtype), width.size)
    while width.out % (outputs := pixels // math.gcd(pixels, width.stride)):
        pixels //= 2
    return pixels, outputs


def _plan_tiles(device: CudaDevice, problem: PoolProblem) -> Launch:
    depth, height, width = problem.axes
    channels = vector_for(problem.dtype, problem.inner)
    pixels, tile_w = _pixels_in_a_vector(problem.dtype, width) if problem.inner == 1 else (1, 1)
    if pixels == 1 and width.stride == 1:
        tile_w = max(outputs for taps, outputs in _TILE_WIDTHS.items() if width.kernel >= taps)
    if problem.indices and tile_w > 1:  # each value has a position beside it in the registers
        channels = min(channels, widest_vector(INT32))
    tile_h = min(_TALL_TILE if height.stride == 1 or channels * pixels == 1 else _SHORT_TILE, height.out)
    grid = {
        "vectors": Divisor(problem.inner // channels),
        "tiles_w": Divisor(ceil_div(width.out, tile_w)),
        "tiles_h": Divisor(ceil_div(height.out, tile_h)),
    }
    constants = {"CHANNELS": channels, "PIXELS": pixels, "LEAD": -width.before % pixels}
    for name, axis, tile in (("H", height, tile_h), ("W", width, tile_w)):
        shape = {"TILE": tile, "KERNEL": axis.kernel, "STRIDE": axis.stride, "DILATION": axis.dilation}
        constants |= {f"{key}_{name}": value for key, value in shape.items()}
    return flat_launch(
        device,
        "pool_tiles",
        source.POOL_TILES,
        problem.dtype,
        count=problem.outer * depth.out * math.prod(grid.values()),
        threads=_THREADS,
        reach=_reach(problem),
        constants=_reduction(problem) | constants,
        sizes={**_sizes(problem), **grid},
    )


def _most_taps(axes: Axes, adaptive: bool) -> list[int]:
    """For each axis, the most elements of x in a window."""
    if adaptive:
        return [ceil_div(axis.size + axis.out - math.gcd(axis.size, axis.out), axis.out) for axis in axes]
    return [most_taps(axis) for axis in axes]


def _plan_teams(device: CudaDevice, problem: PoolProblem, absolute: bool = False) -> Kernel:
    dtype, inner, width = problem.dtype, problem.inner, problem.axes[2]
    taps_d, taps_h, taps_w = _most_taps(problem.axes, problem.adaptive)
    channels, pixels = vector_for(dtype, inner), widest_vector(dtype)
    if inner > 1 or width.dilation > 1 or taps_w < 2 * pixels:
        pixels = 1
    whole_rows = width.out == 1 and width.before == 0 and width.size % pixels == 0
    slots = vectors_over(taps_w, pixels, aligned=whole_rows)
    lanes = lanes_in_a_line(dtype, channels) if inner > 1 else 1
    steps = taps_d * taps_h * slots
    teams = Teams.whole(
        device,
        _outputs(problem),
        steps,
        inner // channels,
        lanes,
        steps_each=_STEPS,
        least=_LONE_WINDOW_MEMBERS if width.out * inner == 1 else 1,
    ).split_if_long()
    elements, reduction = _outputs(problem) * inner, _reduction(problem, absolute)
    reach = max(_reach(problem), elements * teams.splits)
    reduce = teams.launch(
        "pool_teams",
        source.POOL_TEAMS,
        dtype,
        reach,
        reduction | {"CHANNELS": channels, "PIXELS": pixels},
        {**_sizes(problem), "adaptive": problem.adaptive, "slots": Divisor(slots), "most_rows": Divisor(taps_h)},
    )
    if teams.splits == 1:
        return lambda x, y, indices: reduce(x, y, indices, None)
    merge = Teams.whole(device, elements, teams.splits).launch(
        "merge_pooled", source.MERGE_POOLED, dtype, reach, reduction, {"inner": Divisor(inner)}
    )

    def pool(x: Array, y: Array, indices: Array | None, /) -> None:
        partial = device.empty((elements * teams.splits, _TOTAL_WORDS), FLOAT64)
        reduce(x, None, None, partial)
        merge(partial, y, indices)

    return pool


def plan(device: CudaDevice, problem: PoolProblem) -> Kernel:
    problem = _upright(problem)
    if _suits_tiles(device, problem):
        return _plan_tiles(device, problem)
    if pyramid.pays(device, problem):
        return pyramid.plan(device, problem)
    return _plan_teams(device, problem)


def plan_abs_max(device: CudaDevice, problem: AbsMaxProblem) -> Kernel:
    """Max pooling of magnitudes, in one window."""
    axes = Axis(), Axis(), Axis(size=problem.size, kernel=problem.size)
    whole = PoolProblem(
        dtype=problem.dtype, outer=1, axes=axes, inner=1, average=False, adaptive=False, exclusive=True, indices=False
    )
    pool = _plan_teams(device, whole, absolute=True)
    return lambda x, largest: pool(x, largest, None)
