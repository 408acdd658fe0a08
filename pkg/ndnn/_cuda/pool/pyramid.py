"""Plans pooling over long windows that overlap, one axis at a time.

Along an axis, a pyramid holds the totals of aligned runs of 8, 64, 512... elements, and a window is a few runs of each
length. Nothing is subtracted, so a NaN or an outlier reaches only the windows that hold it.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from ..._core.device import Kernel
from ..._core.problems import Axis, PoolProblem
from ..._core.types import FLOAT64, Array, compute_type
from ..axes import farthest, most_taps, window_sizes
from ..runtime.device import CudaDevice
from ..runtime.launch import Divisor, Launch, Sizes, flat_launch
from . import source

_FAN = 8  # entries under each one of the next level: fewer mean more launches, and more mean longer ragged ends
# Teams would read each window whole. They keep the job unless that is more than so many reads:
_READS_WORTH_A_PYRAMID = 64  # for each element of x and y
_READS_WORTH_LAUNCHES = 2**18  # for each multiprocessor


def pays(device: CudaDevice, problem: PoolProblem) -> bool:
    if problem.adaptive or problem.indices:
        return False
    axes, planes = problem.axes, problem.outer * problem.inner
    reads = planes * math.prod(axis.out * most_taps(axis) for axis in axes)
    elements = planes * (math.prod(axis.size for axis in axes) + math.prod(axis.out for axis in axes))
    return reads > max(elements * _READS_WORTH_A_PYRAMID, device.processors * _READS_WORTH_LAUNCHES)


def _plan_axis(
    device: CudaDevice, problem: PoolProblem, outer: int, axis: Axis, inner: int, *, from_x: bool, to_y: bool
) -> Callable[[Array, Array], Array]:
    """Takes (source, y). It gives y if `to_y`, or else the next axis's source."""
    lines, outputs = outer * inner, outer * axis.out * inner
    total_type = FLOAT64 if problem.average else compute_type(problem.dtype)

    def launch(name: str, code: str, count: int, sizes: Sizes, **constants: int) -> Launch:
        return flat_launch(
            device,
            name,
            code,
            problem.dtype,
            count=count,
            reach=max(lines * axis.size, outputs, farthest((axis,))),
            constants={
                "FAN": _FAN,
                "AVERAGE": problem.average,
                "INDICES": False,
                **source.element_constants(problem.dtype),
                **constants,
            },
            sizes={"inner": Divisor(inner), **sizes},
        )

    levels: list[Launch] = []
    source_start, start, length = 0, 0, axis.size
    while axis.dilation == 1 and most_taps(axis) >= 2 * _FAN ** (len(levels) + 1):
        below = {"source_start": source_start, "source_length": length}
        length //= _FAN
        entries = lines * length
        sizes = {**below, "start": start, "length": Divisor(length), "entries": entries}
        levels.append(launch("pyramid_level", source.PYRAMID_LEVEL, entries, sizes, FROM_X=from_x and not levels))
        source_start, start = start, start + entries
    windows: Sizes = {"axis": window_sizes(axis, problem.exclusive), "lines": lines, "levels": len(levels)}
    reduce = launch("pool_axis", source.POOL_AXIS, outputs, {**windows, "outputs": outputs}, FROM_X=from_x, TO_Y=to_y)

    def pool_axis(source: Array, y: Array) -> Array:
        pyramid = device.empty((start,), total_type) if levels else None
        for number, level in enumerate(levels):
            level(pyramid if number else source, pyramid)
        target = y if to_y else device.empty((outputs,), total_type)
        reduce(source, pyramid, target)
        return target

    return pool_axis


def plan(device: CudaDevice, problem: PoolProblem) -> Kernel:
    axes, lengths, steps = problem.axes, [axis.size for axis in problem.axes], []
    # Axes that shrink go first, so that nothing on the way is larger than both x and y.
    order = sorted((i for i, axis in enumerate(axes) if axis != Axis()), key=lambda i: axes[i].out / axes[i].size)
    for i in order:
        outer, inner = problem.outer * math.prod(lengths[:i]), math.prod(lengths[i + 1 :]) * problem.inner
        steps.append(_plan_axis(device, problem, outer, axes[i], inner, from_x=i == order[0], to_y=i == order[-1]))
        lengths[i] = axes[i].out

    def pool(x: Array, y: Array, _indices: Array | None, /) -> None:
        for step in steps:
            x = step(x, y)

    return pool
