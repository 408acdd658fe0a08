"""Max and average pooling, over fixed and adaptive windows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ._arrays import check_input, deliver, result
from ._backend import INT32, Array, Axis, Backend, DType, PoolKernel, PoolProblem, Shape
from ._geometry import Layout, read_layout, three_axes, window_axis, window_rank
from ._options import Frozen, Ints, Padding, flag, freeze, memoised, padding_per_axis, per_axis, text


class _Reduction(NamedTuple):
    average: bool
    exclusive: bool = True
    indices: bool = False


_MAX, _MAX_WITH_INDICES = _Reduction(False), _Reduction(False, indices=True)
_AVERAGE, _INCLUSIVE_AVERAGE = _Reduction(True), _Reduction(True, exclusive=False)


class _Plan(NamedTuple):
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


def _plan(backend: Backend, x: Layout, dtype: DType, axes: Sequence[Axis], adaptive: bool, how: _Reduction) -> _Plan:
    shape = x.resized(x.channels, axes).shape
    if how.indices and x.pixels >= 2**31:
        raise ValueError(f"a channel of x has {x.pixels} elements; expected under 2**31 with return_indices")
    outer, inner = (x.batch, x.channels) if x.channels_last else (x.batch * x.channels, 1)
    problem = PoolProblem(dtype, outer, three_axes(axes), inner, how.average, adaptive, how.exclusive, how.indices)
    return _Plan(shape, backend.pool(problem) if outer * inner else None, how.indices)


@memoised
def _plan_fixed(
    backend: Backend,
    shape: Shape,
    dtype: DType,
    data_format: str | None,
    kernel_size: Frozen,
    stride: Frozen,
    padding: Frozen,
    dilation: Frozen,
    ceil_mode: bool,
    how: _Reduction,
) -> _Plan:
    x = read_layout(shape, data_format, least_rank=4)
    rank = window_rank(x)
    kernels, strides = per_axis("kernel_size", kernel_size, rank), per_axis("stride", stride, rank)
    dilations, paddings = per_axis("dilation", dilation, rank), padding_per_axis(padding, rank)
    windows = zip(x.spatial, kernels, strides, dilations, paddings, strict=True)
    axes = [window_axis("kernel_size", *window, ceil_mode) for window in windows]
    if not all(map(_every_window_has_data, axes)):
        raise ValueError(
            f"padding {padding!r} with kernel_size {kernel_size} and dilation {dilation} leaves a window "
            f"with no element of x, of shape {shape}; expected one in every window"
        )
    return _plan(backend, x, dtype, axes, False, how)


@memoised
def _plan_adaptive(
    backend: Backend, shape: Shape, dtype: DType, data_format: str | None, output_size: Frozen, how: _Reduction
) -> _Plan:
    x = read_layout(shape, data_format, least_rank=4)
    axes = list(map(Axis, x.spatial, per_axis("output_size", output_size, window_rank(x))))
    if not x.pixels:
        raise ValueError(f"x has shape {shape}; expected at least one element on each spatial axis")
    return _plan(backend, x, dtype, axes, True, how)


def _run(backend: Backend, plan: _Plan, x: Array, out: Any) -> Array:
    shape, kernel, with_indices = plan
    y = result(backend, out, shape, x.dtype, (x,))
    indices = backend.empty(shape, INT32) if with_indices else None
    if kernel:
        kernel(x, y, indices)
    y = deliver(backend, y, out)
    return (y, indices) if with_indices else y


def _pool_fixed(
    x: Any,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Padding,
    dilation: Ints,
    ceil_mode: bool,
    data_format: str | None,
    how: _Reduction,
    out: Any,
) -> Array:
    backend, x, dtype = check_input(x)
    size = freeze("kernel_size", kernel_size)
    plan = _plan_fixed(
        backend,
        x.shape,
        dtype,
        text("data_format", data_format),
        size,
        size if stride is None else freeze("stride", stride),
        freeze("padding", padding),
        freeze("dilation", dilation),
        flag("ceil_mode", ceil_mode),
        how,
    )
    return _run(backend, plan, backend.dense(x, dtype), out)


def _pool_adaptive(x: Any, output_size: Ints, data_format: str | None, how: _Reduction, out: Any) -> Array:
    backend, x, dtype = check_input(x)
    size = freeze("output_size", output_size)
    plan = _plan_adaptive(backend, x.shape, dtype, text("data_format", data_format), size, how)
    return _run(backend, plan, backend.dense(x, dtype), out)


def max_pool(
    x: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    data_format: str | None = None,
    out: Array | None = None,
) -> Array:
    """Take the maximum of each window, on 1 to 3 spatial axes. NaN comes through.

    Parameters
    ----------
    x : array
        float16, float32 or float64.
    kernel_size, stride, dilation : int or one for each axis
        By default, `stride` is `kernel_size`.
    padding : int, one for each axis, a (before, after) pair for each axis, "valid" or "same"
    ceil_mode : bool
        Round the number of windows up, but drop a last one that would start past the data.
    return_indices : bool
    data_format : str, optional
        The axes of `x`, such as ``"NHWC"`` or ``"HW"``. It must be given unless `x` has 4 or 5.
    out : array, optional
        Where to write the result.

    Returns
    -------
    y : array
        With the axes and type of `x`.
    indices : int32 array
        Only with `return_indices`: the row-major position, within its channel, of each window's first maximum.

    Examples
    --------
    >>> ndnn.max_pool(np.arange(8.0).reshape(2, 4), 2, return_indices=True, data_format="HW")
    (array([[5., 7.]]), array([[5, 7]], dtype=int32))
    """
    how = _MAX_WITH_INDICES if flag("return_indices", return_indices) else _MAX
    return _pool_fixed(x, kernel_size, stride, padding, dilation, ceil_mode, data_format, how, out)


def avg_pool(
    x: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    exclusive: bool = True,
    data_format: str | None = None,
    out: Array | None = None,
) -> Array:
    """Take the average of each window, on 1 to 3 spatial axes.

    Parameters
    ----------
    x, kernel_size, stride, padding, dilation, ceil_mode, data_format, out
        As in `max_pool`.
    exclusive : bool
        If true, divide by the number of elements of `x` in the window. If false, count padding too, as PyTorch does
        by default.

    Returns
    -------
    array
        With the axes and type of `x`.

    Examples
    --------
    >>> ndnn.avg_pool(np.array([2.0, 4.0, 6.0]), 2, padding=1, data_format="L")
    array([2., 5.])
    """
    how = _AVERAGE if flag("exclusive", exclusive) else _INCLUSIVE_AVERAGE
    return _pool_fixed(x, kernel_size, stride, padding, dilation, ceil_mode, data_format, how, out)


def adaptive_max_pool(
    x: Array,
    output_size: Ints,
    *,
    return_indices: bool = False,
    data_format: str | None = None,
    out: Array | None = None,
) -> Array:
    """Take the maximum of windows that divide each axis into `output_size` parts.

    Parameters
    ----------
    x, return_indices, data_format, out
        As in `max_pool`.
    output_size : int or one for each axis
        Window ``i`` of ``O`` over ``L`` elements is ``[floor(i * L / O), ceil((i + 1) * L / O))``.

    Returns
    -------
    y, indices
        As from `max_pool`.

    Examples
    --------
    >>> ndnn.adaptive_max_pool(np.arange(5.0), 2, data_format="L")
    array([2., 4.])
    """
    how = _MAX_WITH_INDICES if flag("return_indices", return_indices) else _MAX
    return _pool_adaptive(x, output_size, data_format, how, out)


def adaptive_avg_pool(
    x: Array, output_size: Ints, *, data_format: str | None = None, out: Array | None = None
) -> Array:
    """Take the average of windows that divide each axis into `output_size` parts.

    Parameters
    ----------
    x, output_size, data_format, out
        As in `adaptive_max_pool`. Global pooling is ``output_size=1``.

    Returns
    -------
    array
        With the axes and type of `x`.

    Examples
    --------
    >>> ndnn.adaptive_avg_pool(np.arange(4.0).reshape(1, 1, 2, 2), 1)
    array([[[[1.5]]]])
    """
    return _pool_adaptive(x, output_size, data_format, _AVERAGE, out)
