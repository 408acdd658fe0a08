"""Plans the gradient of a maximum."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ..._core.device import Kernel
from ..._core.gather import GatherProblem, finding_indices, window_gathers
from ..._core.problems import MaxPoolGradientProblem
from ..._core.types import FLOAT64, WIDE
from ..._core.verbose import announce
from ..boxes import CHANNELS, Boxes
from ..compiled import Kernels, variant
from .division import (
    BOX_BYTES,
    LONGEST_SUM,
    STREAMED_ELEMENTS,
    estimated_cycles,
    gather_plan,
    least_targets,
    target_shape,
)

if TYPE_CHECKING:
    from ..device import CpuDevice

_MOST_TOTALS = 1 << 20  # in a box; a task has no other buffer
_FOLLOWED_CHANNELS = 16  # that repay finding each pixel's windows; at least a vector


def _plan_by_pixel(kernels: Kernels, problem: GatherProblem, boxes: Boxes) -> Kernel:
    """It is 1.5 times as fast as a scatter for ResNet's pooling with channels last."""
    for dim in range(CHANNELS):
        boxes.shrink(dim, 1, lambda: math.prod(boxes.box) * problem.dtype.itemsize / BOX_BYTES)
    return kernels.MaxPoolGradient(gather_plan(problem, boxes, in_totals=False), by_pixel=True)


def _plan_scatter(kernels: Kernels, problem: GatherProblem, boxes: Boxes) -> Kernel:
    """A dimension is cut only if the box has length 1 in all before it, so that its pixels are consecutive."""
    dtype, gathers = problem.dtype, problem.gathers
    in_totals = dtype != WIDE[dtype] or math.prod(gather.most_taps for gather in gathers) > LONGEST_SUM
    itemsize = (FLOAT64 if in_totals else dtype).itemsize
    for dim, least in enumerate([1, *map(least_targets, gathers), STREAMED_ELEMENTS]):
        boxes.shrink(dim, least, lambda: math.prod(boxes.box) * itemsize / BOX_BYTES)
        if in_totals:
            most = max(_MOST_TOTALS // math.prod(boxes.box[dim + 1 :]), 1)
            boxes.box[dim] = min(boxes.box[dim], most)
        if boxes.box[dim] > 1:
            break
    return kernels.MaxPoolGradient(gather_plan(problem, boxes, in_totals), by_pixel=False)


def plan(cpu: CpuDevice, problem: MaxPoolGradientProblem) -> Kernel:
    pool = problem.pool
    kernels = variant("gather", cpu.isa, pool.dtype)
    windows = GatherProblem(dtype=pool.dtype, outer=pool.outer, gathers=tuple(window_gathers(pool)), inner=pool.inner)
    boxes = Boxes(target_shape(windows), estimated_cycles(windows))
    taps = math.prod(axis.kernel for axis in pool.axes)
    if not pool.adaptive and pool.inner >= _FOLLOWED_CHANNELS and taps <= kernels.most_followed_taps:
        method, by_indices = "by pixel", _plan_by_pixel(kernels, windows, boxes)
    else:
        method, by_indices = "scatter", _plan_scatter(kernels, windows, boxes)
    announce(cpu, problem, method, boxes.count)
    return finding_indices(cpu, pool, by_indices)
