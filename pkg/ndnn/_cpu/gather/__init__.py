"""Plans weighted gathers: as a pass for each axis, or where that is much quicker, as a copy or as pooling."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ..._core.device import Kernel
from ..._core.gather import Gather, GatherProblem, Rule
from ..._core.problems import Axis, PoolProblem
from ..._core.types import WIDE, Array, compute_type
from ..._core.verbose import announce
from .. import pool as pooling
from ..boxes import AXES
from ..compiled import variant
from .division import gather_plan
from .route import cheapest_route

if TYPE_CHECKING:
    from ..device import CpuDevice

_LONG_BLOCK = 4096  # targets of one source


def _as_sum_pooling(problem: GatherProblem) -> PoolProblem | None:
    """The gradient of repeating each element a whole number of times is the sum of each block.

    Pooling takes that 1.6 to 4 times as fast, for planes of 20x20 to 32x32 that were doubled.
    """
    axes = [gather.axis for gather in problem.gathers]
    repeats = all(gather.rule == Rule.NEAREST_ADJOINT or gather.is_identity for gather in problem.gathers)
    if not repeats or any(axis.out % axis.size for axis in axes) or all(axis.out == axis.size for axis in axes):
        return None
    blocks = tuple(Axis(size=axis.out, out=axis.size) for axis in axes)
    return PoolProblem(
        dtype=problem.dtype,
        outer=problem.outer,
        axes=blocks,
        inner=problem.inner,
        average=True,
        adaptive=True,
        exclusive=True,
        indices=False,
    )


def _spreads_far(problem: GatherProblem) -> bool:
    """Whether this is the gradient of averaging long blocks of one axis, such as whole planes."""
    depth, height, width = problem.gathers
    axis = width.axis
    is_blocks = axis.size == axis.out * axis.kernel and (axis.out == 1 or axis.stride == axis.kernel)
    is_plain = width.rule == Rule.WINDOWS and axis.dilation == 1 and axis.before == 0
    return depth == height == Gather() and is_blocks and is_plain and axis.kernel >= _LONG_BLOCK


def _plan_spread(cpu: CpuDevice, problem: GatherProblem) -> Kernel:
    """A table would have the same weight for every target, and take longer to list than they take to write.

    A copy is 2.5 times as fast for planes of 112x112, and 50 times for a photo.
    """
    length, wide = problem.gathers[-1].axis.kernel, WIDE[problem.dtype]

    def kernel(source: Array, target: Array, /) -> None:
        with np.errstate(all="ignore"):
            shares = np.divide(source, length, dtype=wide).astype(source.dtype, copy=False)
        blocks = target.reshape(-1, length, problem.inner)
        cpu.copy(np.broadcast_to(shares.reshape(-1, 1, problem.inner), blocks.shape), blocks)

    announce(cpu, problem, "broadcast copy", 1)  # the copy divides its own work, at each call
    return kernel


def _plan_passes(cpu: CpuDevice, problem: GatherProblem) -> Kernel:
    kernels = variant("gather", cpu.isa, compute_type(problem.dtype))
    route = cheapest_route(kernels, problem)
    boxes, transposed = route.task_boxes(), route.staged_size() > 0
    reach = route.reach()
    passes = [
        {"axis": at, "piece": route.pieces[at], "walk": route.walks[at], "result_size": size, "reach": reach[at + 1]}
        for at, size in zip(route.order, route.result_sizes(), strict=True)
    ]
    unused = [passes[0]] * (AXES - len(passes))  # the struct has room for every axis
    described = {
        "passes": passes + unused,
        "count": len(passes),
        "fused": route.fused,
        "transposed": transposed,
        "staged_size": route.staged_size(),
    }
    words = [route.walks[at].name.lower() for at in route.order]
    if route.fused:
        words[0] = "fused"
    if transposed:
        words.insert(0, "transposed")
    announce(cpu, problem, " ".join(words), boxes.count)
    in_totals = any(map(route.is_pieced, route.order))
    return kernels.WeightedGather(gather_plan(problem, boxes, in_totals), described)


def plan(cpu: CpuDevice, problem: GatherProblem) -> Kernel:
    if _spreads_far(problem):
        return _plan_spread(cpu, problem)
    if blocks := _as_sum_pooling(problem):
        add_up = pooling.plan(cpu, blocks, summed=True)
        return lambda source, target: add_up(source, target, None)
    return _plan_passes(cpu, problem)
