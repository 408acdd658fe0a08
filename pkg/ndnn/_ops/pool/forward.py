"""Max and average pooling, over fixed and adaptive windows."""

from __future__ import annotations

from ..._core.arrays import check_input
from ..._core.calls import replayed
from ..._core.device import Device
from ..._core.options import Ints, Padding, flag, freeze, text
from ..._core.types import Array, DType, Shape
from .plan import (
    AVERAGE,
    INCLUSIVE_AVERAGE,
    MAX,
    MAX_WITH_INDICES,
    PoolPlan,
    Reduction,
    plan_adaptive,
    plan_fixed,
    run_plan,
)


def fixed_plan(
    device: Device,
    shape: Shape,
    dtype: DType,
    kernel_size: Ints,
    stride: Ints | None,
    padding: Padding,
    dilation: Ints,
    ceil_mode: bool,
    data_format: str | None,
    how: Reduction,
) -> PoolPlan:
    """The plan for the options of `max_pool` or `avg_pool`, as the user gave them."""
    size = freeze("kernel_size", kernel_size)
    return plan_fixed(
        device,
        shape,
        dtype,
        text("data_format", data_format),
        size,
        size if stride is None else freeze("stride", stride),
        freeze("padding", padding),
        freeze("dilation", dilation),
        flag("ceil_mode", ceil_mode),
        how,
    )


def adaptive_plan(
    device: Device, shape: Shape, dtype: DType, output_size: Ints, data_format: str | None, how: Reduction
) -> PoolPlan:
    """The plan for the options of adaptive pooling, as the user gave them."""
    size = freeze("output_size", output_size)
    return plan_adaptive(device, shape, dtype, text("data_format", data_format), size, how)


@replayed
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
        float16, float32 or float64; or bool, uint8, int8, uint16 or int16, whose averages are float32.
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
    how = MAX_WITH_INDICES if flag("return_indices", return_indices) else MAX
    device, x, dtype = check_input(x, integers=True)
    plan = fixed_plan(device, x.shape, dtype, kernel_size, stride, padding, dilation, ceil_mode, data_format, how)
    return run_plan(device, plan, x, dtype, out)


@replayed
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
        With the axes and type of `x`, or float32 for integers.

    Examples
    --------
    >>> ndnn.avg_pool(np.array([2.0, 4.0, 6.0]), 2, padding=1, data_format="L")
    array([2., 5.])
    """
    how = AVERAGE if flag("exclusive", exclusive) else INCLUSIVE_AVERAGE
    device, x, dtype = check_input(x, integers=True)
    plan = fixed_plan(device, x.shape, dtype, kernel_size, stride, padding, dilation, ceil_mode, data_format, how)
    return run_plan(device, plan, x, dtype, out)


@replayed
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
    how = MAX_WITH_INDICES if flag("return_indices", return_indices) else MAX
    device, x, dtype = check_input(x, integers=True)
    plan = adaptive_plan(device, x.shape, dtype, output_size, data_format, how)
    return run_plan(device, plan, x, dtype, out)


@replayed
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
        With the axes and type of `x`, or float32 for integers.

    Examples
    --------
    >>> ndnn.adaptive_avg_pool(np.arange(4.0).reshape(1, 1, 2, 2), 1)
    array([[[[1.5]]]])
    """
    device, x, dtype = check_input(x, integers=True)
    plan = adaptive_plan(device, x.shape, dtype, output_size, data_format, AVERAGE)
    return run_plan(device, plan, x, dtype, out)
