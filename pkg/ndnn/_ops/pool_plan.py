"""Checks a pooling's windows once for each shape, and runs the kernel that the device makes for them."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .._core.arrays import deliver, result
from .._core.device import Device, Kernel, make_kernel
from .._core.geometry import Layout, format_advice, read_layout, three_axes, window_axis, window_rank
from .._core.options import Frozen, memoised, padding_per_axis, per_axis
from .._core.problems import Axis, PoolProblem
from .._core.types import INT32, Array, DType, Shape


class Reduction(NamedTuple):
    average: bool
    exclusive: bool = True
    indices: bool = False


MAX, MAX_WITH_INDICES = Reduction(False), Reduction(False, indices=True)
AVERAGE, INCLUSIVE_AVERAGE = Reduction(True), Reduction(True, exclusive=False)


class PoolPlan(NamedTuple):
    shape: Shape
    kernel: Kernel | None
    indices: bool
    problem: PoolProblem | None = None  # None where there is nothing to pool


def _every_window_has_data(axis: Axis) -> bool:
    size, out, stride, dilation, before = axis.size, axis.out, axis.stride, axis.dilation, axis.before
    if size == 0 or axis.span <= before or (out - 1) * stride - before >= size:
        return False
    if dilation <= size:
        return True
    # Taps can step over the data. Where they land repeats, or misses, within size + 1 windows.
    starts = np.arange(min(out, size + 1), dtype=np.int64) * stride - before
    return bool((starts % dilation < size).all())


def _simplified(axes: Sequence[Axis], adaptive: bool) -> tuple[Sequence[Axis], bool]:
    """The same windows, as fixed ones where they are regular, and on one axis where they take everything."""
    if adaptive and any(axis.size % axis.out for axis in axes):
        return axes, True
    if adaptive:
        axes = [axis._replace(kernel=axis.size // axis.out, stride=axis.size // axis.out) for axis in axes]
    if all(axis._replace(stride=1) == Axis(size=axis.size, kernel=axis.size) for axis in axes):
        pixels, long_axes = math.prod(axis.size for axis in axes), [axis for axis in axes if axis.size > 1]
        axes = long_axes if len(long_axes) == 1 else [Axis(size=pixels, kernel=pixels)]
    return axes, False


def _plan(device: Device, x: Layout, dtype: DType, axes: Sequence[Axis], adaptive: bool, how: Reduction) -> PoolPlan:
    shape = x.resized(x.channels, axes).shape
    if how.indices and x.pixels >= 2**31:
        raise ValueError(f"a channel of x has {x.pixels} elements; expected under 2**31 with return_indices")
    axes, adaptive = _simplified(axes, adaptive)
    outer, inner = (x.batch, x.channels) if x.channels_last else (x.batch * x.channels, 1)
    problem = PoolProblem(
        dtype=dtype,
        outer=outer,
        axes=three_axes(axes),
        inner=inner,
        average=how.average,
        adaptive=adaptive,
        exclusive=how.exclusive,
        indices=how.indices,
    )
    if not outer * inner:
        return PoolPlan(shape, None, how.indices)
    return PoolPlan(shape, make_kernel(device, problem), how.indices, problem)


@memoised
def plan_fixed(
    device: Device,
    shape: Shape,
    dtype: DType,
    data_format: str | None,
    kernel_size: Frozen,
    stride: Frozen,
    padding: Frozen,
    dilation: Frozen,
    ceil_mode: bool,
    how: Reduction,
) -> PoolPlan:
    x = read_layout(shape, data_format, least_rank=4)
    rank = window_rank(x)
    kernels, strides = per_axis("kernel_size", kernel_size, rank), per_axis("stride", stride, rank)
    dilations, paddings = per_axis("dilation", dilation, rank), padding_per_axis(padding, rank)
    windows = zip(x.spatial, kernels, strides, dilations, paddings, strict=True)
    try:
        axes = [window_axis("kernel_size", *window, ceil_mode) for window in windows]
    except ValueError as error:
        if data_format is not None:
            raise

        def fits(other: Layout) -> bool:
            spans = (
                Axis(kernel=kernel, dilation=dilation).span for kernel, dilation in zip(kernels, dilations, strict=True)
            )
            return len(other.spatial) == rank and all(map(operator.le, spans, other.spatial))

        raise ValueError(f"{error}{format_advice(x, fits)}") from None
    if not all(map(_every_window_has_data, axes)):
        raise ValueError(
            f"padding {padding!r} with kernel_size {kernel_size} and dilation {dilation} leaves a window "
            f"with no element of x, of shape {shape}; expected one in every window"
        )
    return _plan(device, x, dtype, axes, False, how)


@memoised
def plan_adaptive(
    device: Device, shape: Shape, dtype: DType, data_format: str | None, output_size: Frozen, how: Reduction
) -> PoolPlan:
    x = read_layout(shape, data_format, least_rank=4)
    axes = list(map(Axis, x.spatial, per_axis("output_size", output_size, window_rank(x))))
    if not x.pixels:
        raise ValueError(f"x has shape {shape}; expected at least one element on each spatial axis")
    return _plan(device, x, dtype, axes, True, how)


def run_plan(device: Device, plan: PoolPlan, x: Array, out: Any) -> Array:
    shape, kernel, with_indices = plan.shape, plan.kernel, plan.indices
    y = result(device, out, shape, x.dtype, (x,))
    indices = device.empty(shape, INT32) if with_indices else None
    if kernel:
        kernel(x, y, indices)
    y = deliver(device, y, out)
    return (y, indices) if with_indices else y
