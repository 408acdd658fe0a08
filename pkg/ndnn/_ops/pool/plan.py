"""Checks a pooling's windows once for each shape, and runs the kernel that the device makes for them."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..._core.arrays import deliver, result
from ..._core.calls import run_kernel
from ..._core.device import Device, Kernel, make_kernel
from ..._core.geometry import (
    Layout,
    axes_to_size,
    format_advice,
    outer_and_inner,
    read_layout,
    three_axes,
    window_axis,
    window_rank,
)
from ..._core.options import Frozen, memoised, padding_per_axis, per_axis
from ..._core.problems import Axis, PoolProblem
from ..._core.types import INT32, Array, DType, Shape, pooled_type


class Reduction(NamedTuple):
    average: bool
    exclusive: bool = True
    indices: bool = False


MAX, MAX_WITH_INDICES = Reduction(False), Reduction(False, indices=True)
AVERAGE, INCLUSIVE_AVERAGE = Reduction(True), Reduction(True, exclusive=False)


class Windows(NamedTuple):
    x: Layout
    axes: tuple[Axis, ...]  # one for each spatial axis
    adaptive: bool
    how: Reduction


class PoolPlan(NamedTuple):
    shape: Shape
    dtype: DType  # of the result
    kernel: Kernel | None
    indices: bool
    problem: PoolProblem | None = None  # None where there is nothing to pool
    windows: Windows | None = None


class PermutedPlan(NamedTuple):
    """For an `x` that is dense with its axes in another order, which the kernel keeps.

    On the CPU, that is 2.4 times as fast as a copy first, for 3x3 windows at a stride of 2.
    """

    shape: Shape
    kernel: Kernel
    undo: Shape  # the permutation that gives the result the axes of x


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
    if all(axis.is_whole for axis in axes):
        pixels, long_axes = math.prod(axis.size for axis in axes), [axis for axis in axes if axis.size > 1]
        axes = long_axes if len(long_axes) == 1 else [Axis(size=pixels, kernel=pixels)]
    return axes, False


def _problem(dtype: DType, outer: int, axes: Sequence[Axis], inner: int, windows: Windows) -> PoolProblem:
    axes, adaptive = _simplified(axes, windows.adaptive)
    return PoolProblem(
        dtype=dtype,
        outer=outer,
        axes=three_axes(axes),
        inner=inner,
        average=windows.how.average,
        adaptive=adaptive,
        exclusive=windows.how.exclusive,
        indices=windows.how.indices,
    )


def _plan(device: Device, x: Layout, dtype: DType, axes: Sequence[Axis], adaptive: bool, how: Reduction) -> PoolPlan:
    shape, y_type = x.resized(x.channels, axes).shape, pooled_type(dtype, how.average)
    if how.indices and x.pixels >= 2**31:
        raise ValueError(f"a channel of x has {x.pixels} elements; expected under 2**31 with return_indices")
    outer, inner = outer_and_inner(x.batch, x.channels, x.channels_last)
    if not outer * inner:
        return PoolPlan(shape, y_type, None, how.indices)
    windows = Windows(x, tuple(axes), adaptive, how)
    problem = _problem(dtype, outer, axes, inner, windows)
    return PoolPlan(shape, y_type, make_kernel(device, problem), how.indices, problem, windows)


@memoised
def _memory_order(strides: Shape) -> Shape:
    return tuple(sorted(range(len(strides)), key=lambda at: -strides[at]))


@memoised
def _plan_permuted(device: Device, dtype: DType, windows: Windows, order: Shape) -> PermutedPlan | None:
    """None where no kernel reads that order, or where permuting x is less work than permuting the result."""
    x, how = windows.x, windows.how
    first = x.has_batch + (x.has_channels and not x.channels_last)
    spatial = dict(enumerate(windows.axes, first))
    axes = {at: spatial.get(at, Axis(size=x.shape[at], out=x.shape[at])) for at in order}
    moved = [at for at in order if axes[at] != Axis()]
    places = [place for place, at in enumerate(moved) if at in spatial]
    if not places:
        return None
    outer, pooled, inner = moved[: places[0]], moved[places[0] : places[-1] + 1], moved[places[-1] + 1 :]
    if len(pooled) > 3 or (how.indices and pooled != sorted(spatial.keys() & pooled)):  # ties go to the first
        return None
    shape = tuple(axis.out for axis in axes.values())
    output_bytes = pooled_type(dtype, how.average).itemsize + how.indices * INT32.itemsize
    if math.prod(shape) * output_bytes >= math.prod(x.shape) * dtype.itemsize:
        return None
    planes, channels = (math.prod(x.shape[at] for at in part) for part in (outer, inner))
    problem = _problem(dtype, planes, [axes[at] for at in pooled], channels, windows)
    return PermutedPlan(shape, make_kernel(device, problem), tuple(map(order.index, range(len(order)))))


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
    axes = axes_to_size(x, output_size)
    return _plan(device, x, dtype, axes, True, how)


def _run_permuted(device: Device, plan: PoolPlan, permuted: PermutedPlan, x: Array, out: Any) -> Array:
    y = result(device, out, plan.shape, plan.dtype)  # x has been read by the time that this is written
    values = device.empty(permuted.shape, plan.dtype)
    indices = device.empty(permuted.shape, INT32) if plan.indices else None
    permuted.kernel(x, values, indices)
    device.copy(values.transpose(permuted.undo), y)
    y = deliver(device, y, out)
    return y if indices is None else (y, device.dense(indices.transpose(permuted.undo), INT32))


def run_plan(device: Device, plan: PoolPlan, x: Array, dtype: DType, out: Any) -> Array:
    """`x` has any strides, and `dtype` is its type in the native byte order."""
    if not x.flags.c_contiguous and plan.windows:
        order = _memory_order(x.strides)
        in_order = x.transpose(order)
        if device.is_dense(in_order) and (permuted := _plan_permuted(device, dtype, plan.windows, order)):
            return _run_permuted(device, plan, permuted, in_order, out)
    x = device.dense(x, dtype)
    y = result(device, out, plan.shape, plan.dtype, (x,))
    if not plan.indices:
        return run_kernel(device, plan.kernel, (x, y, None), y, out)

    def with_indices(x: Array, y: Array) -> Array:
        indices = device.empty(plan.shape, INT32)
        if plan.kernel:
            plan.kernel(x, y, indices)
        return indices

    return run_kernel(device, with_indices, (x, y), y, out, paired=True)
