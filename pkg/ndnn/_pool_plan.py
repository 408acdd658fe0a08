"""Checks a pooling's windows once for each shape, and runs the kernel that the back end makes for them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ._arrays import deliver, result
from ._backend import INT32, Array, Axis, Backend, DType, PoolKernel, PoolProblem, Shape
from ._geometry import Layout, format_advice, read_layout, three_axes, window_axis, window_rank
from ._options import Frozen, memoised, padding_per_axis, per_axis


class Reduction(NamedTuple):
    average: bool
    exclusive: bool = True
    indices: bool = False


MAX, MAX_WITH_INDICES = Reduction(False), Reduction(False, indices=True)
AVERAGE, INCLUSIVE_AVERAGE = Reduction(True), Reduction(True, exclusive=False)


class PoolPlan(NamedTuple):
    shape: Shape
    kernel: PoolKernel | None
    indices: bool


def _every_window_has_data(axis: Axis) -> bool:
    size, out, kernel, stride, dilation, before, _ = axis
    if size == 0 or (kernel - 1) * dilation < before or (out - 1) * stride - before >= size:
        return False
    if dilation <= size:
        return True
    # Taps can step over the data. Where they land repeats, or misses, within size + 1 windows.
    starts = np.arange(min(out, size + 1), dtype=np.int64) * stride - before
    return bool((starts % dilation < size).all())


def _plan(backend: Backend, x: Layout, dtype: DType, axes: Sequence[Axis], adaptive: bool, how: Reduction) -> PoolPlan:
    shape = x.resized(x.channels, axes).shape
    if how.indices and x.pixels >= 2**31:
        raise ValueError(f"a channel of x has {x.pixels} elements; expected under 2**31 with return_indices")
    outer, inner = (x.batch, x.channels) if x.channels_last else (x.batch * x.channels, 1)
    problem = PoolProblem(dtype, outer, three_axes(axes), inner, how.average, adaptive, how.exclusive, how.indices)
    return PoolPlan(shape, backend.pool(problem) if outer * inner else None, how.indices)


@memoised
def plan_fixed(
    backend: Backend,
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
            spans = (dilation * (kernel - 1) + 1 for kernel, dilation in zip(kernels, dilations, strict=True))
            return len(other.spatial) == rank and all(map(operator.le, spans, other.spatial))

        raise ValueError(f"{error}{format_advice(x, fits)}") from None
    if not all(map(_every_window_has_data, axes)):
        raise ValueError(
            f"padding {padding!r} with kernel_size {kernel_size} and dilation {dilation} leaves a window "
            f"with no element of x, of shape {shape}; expected one in every window"
        )
    return _plan(backend, x, dtype, axes, False, how)


@memoised
def plan_adaptive(
    backend: Backend, shape: Shape, dtype: DType, data_format: str | None, output_size: Frozen, how: Reduction
) -> PoolPlan:
    x = read_layout(shape, data_format, least_rank=4)
    axes = list(map(Axis, x.spatial, per_axis("output_size", output_size, window_rank(x))))
    if not x.pixels:
        raise ValueError(f"x has shape {shape}; expected at least one element on each spatial axis")
    return _plan(backend, x, dtype, axes, True, how)


def run_plan(backend: Backend, plan: PoolPlan, x: Array, out: Any) -> Array:
    shape, kernel, with_indices = plan
    y = result(backend, out, shape, x.dtype, (x,))
    indices = backend.empty(shape, INT32) if with_indices else None
    if kernel:
        kernel(x, y, indices)
    y = deliver(backend, y, out)
    return (y, indices) if with_indices else y
