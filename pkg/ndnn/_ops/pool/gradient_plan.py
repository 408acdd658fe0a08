"""The gradient of any pooling, from the plan of its forward call."""

from __future__ import annotations

import math
from typing import Any

from ..._core.device import Device, Kernel, make_kernel
from ..._core.gather import Gather, Rule, gather_problem, window_gathers
from ..._core.gradients import Wrt, take_exactly, take_paired_result, wanted_fields
from ..._core.options import memoised
from ..._core.problems import Axis, MaxPoolGradientProblem, PoolProblem
from ..._core.types import INT32, WIDE, Array, DType
from .plan import PoolPlan

_MOST_DIRECT_TAPS = 16  # windows over one input, along one axis; more are summed by pooling


def _is_long(gather: Gather) -> bool:
    """Whether very many windows overlap, and their starts take no more room than the arrays."""
    if gather.rule != Rule.WINDOWS or gather.most_taps <= _MOST_DIRECT_TAPS:
        return False
    return gather._replace(rule=Rule.WINDOW_STARTS).targets <= 2 * gather.targets + gather.sources


def _over_starts(gather: Gather) -> Axis:
    """For each input, the window over the starts of those that hold it."""
    axis = gather.axis
    if gather.rule != Rule.WINDOW_STARTS:
        return Axis(size=axis.size, out=axis.size)
    before, after = axis.span - 1 - axis.before, axis.before + axis.size - gather.targets
    return axis._replace(size=gather.targets, out=axis.size, stride=1, before=before, after=after)


def _plan_by_pooling(device: Device, pool: PoolProblem, gathers: list[Gather]) -> Kernel:
    """Put each window's share at its start, and take a moving average, whose time does not grow with the window.

    On the CPU, that is 3 times as fast as a gather for 31x31 windows, and 1,000 times for 501 samples of a signal.
    """
    wide = WIDE[pool.dtype]
    gathers = [gather._replace(rule=Rule.WINDOW_STARTS) if _is_long(gather) else gather for gather in gathers]
    spread = make_kernel(device, gather_problem(wide, pool.outer, gathers, pool.inner))
    axes = tuple(map(_over_starts, gathers))
    average = make_kernel(device, pool._replace(dtype=wide, axes=axes, adaptive=False, exclusive=False))
    size = pool.outer * math.prod(axis.size for axis in axes) * pool.inner

    def kernel(dy: Array, dx: Array, /) -> None:
        shares = device.empty((size,), wide)
        spread(device.dense(dy, wide), shares)
        sums = dx if dx.dtype == wide else device.empty(dx.shape, wide)
        average(shares, sums, None)
        if sums is not dx:
            del shares
            with device.selected():
                dx[...] = device.dense(sums, dx.dtype)

    return kernel


@memoised
def _plan_average(device: Device, pool: PoolProblem) -> Kernel:
    gathers = window_gathers(pool)
    if any(map(_is_long, gathers)):
        return _plan_by_pooling(device, pool, gathers)
    return make_kernel(device, gather_problem(pool.dtype, pool.outer, gathers, pool.inner))


@memoised
def _plan_maximum(device: Device, pool: PoolProblem) -> Kernel:
    pixels = math.prod(axis.size for axis in pool.axes)
    if pixels >= 2**31:
        raise ValueError(f"a channel of x has {pixels} elements; expected under 2**31 for the gradient of a maximum")
    return make_kernel(device, MaxPoolGradientProblem(pool=pool))


def pool_gradient(device: Device, plan: PoolPlan, dy: Any, x: Array, dtype: DType, result: Any, wrt: Wrt) -> Array:
    """`x` may have any strides. It is read only to find a maximum's indices, if `result` lacks them."""
    dy = take_exactly(device, "dy", dy, plan.shape, dtype)
    _, indices = take_paired_result(device, result, plan.shape, dtype)
    if isinstance(result, tuple):
        indices = take_exactly(device, "result[1]", indices, plan.shape, INT32)
    if not wanted_fields(wrt, x=x):
        return None
    pool = plan.problem
    if pool is None:
        return device.empty(x.shape, dtype)  # which has no elements
    if pool.average:
        if indices is not None:
            raise TypeError("result is a tuple; expected the array that the forward call returned")
        dx = device.empty(x.shape, dtype)
        _plan_average(device, pool)(dy, dx)
        return dx
    kernel, dx = _plan_maximum(device, pool), device.empty(x.shape, dtype)
    kernel(dy, device.dense(x, dtype) if indices is None else None, indices, dx)
    return dx
