"""The gradients of the seven pooling functions."""

from __future__ import annotations

from typing import Any

from ..._core.arrays import check_input
from ..._core.gradients import Wrt
from ..._core.options import Ints, Padding, flag
from ..._core.types import Array
from .forward import adaptive_plan, fixed_plan
from .gradient_plan import pool_gradient
from .paddle import paddle_plan, with_index_plan
from .plan import AVERAGE, INCLUSIVE_AVERAGE, MAX


def max_pool_gradient(
    dy: Array,
    x: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    data_format: str | None = None,
    result: Any = None,
    wrt: Wrt = None,
) -> Array:
    """Compute the gradient of `ndnn.max_pool`. A window's share goes to its first maximum.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, kernel_size, stride, padding, dilation, ceil_mode, return_indices, data_format
        As in `ndnn.max_pool`, but `x` must be float16, float32 or float64.
    result : array or (y, indices), optional
        What `ndnn.max_pool` returned. Unless it holds the indices, they are found again from `x`.
    wrt : "x", optional
        Accepted so that all gradients can be called alike.

    Returns
    -------
    array
        With the shape and type of `x`.

    Examples
    --------
    >>> ndnn.grad.max_pool(np.ones(2), np.array([1.0, 9.0, 2.0]), 2, 1, data_format="L")
    array([0., 2., 0.])
    """
    device, x, dtype = check_input(x)
    flag("return_indices", return_indices)
    plan = fixed_plan(device, x.shape, dtype, kernel_size, stride, padding, dilation, ceil_mode, data_format, MAX)
    return pool_gradient(device, plan, dy, x, dtype, result, wrt)


def avg_pool_gradient(
    dy: Array,
    x: Array,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Padding = 0,
    *,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    exclusive: bool = True,
    data_format: str | None = None,
    result: Any = None,
    wrt: Wrt = None,
) -> Array:
    """Compute the gradient of `ndnn.avg_pool`.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, kernel_size, stride, padding, dilation, ceil_mode, exclusive, data_format
        As in `ndnn.avg_pool`, but `x` must be float16, float32 or float64.
    result : array, optional
        What `ndnn.avg_pool` returned. It is checked, but not needed.
    wrt : "x", optional
        Accepted so that all gradients can be called alike.

    Returns
    -------
    array
        With the shape and type of `x`.

    Examples
    --------
    >>> ndnn.grad.avg_pool(np.ones(2), np.zeros(3), 2, ceil_mode=True, data_format="L")
    array([0.5, 0.5, 1. ])
    """
    device, x, dtype = check_input(x)
    how = AVERAGE if flag("exclusive", exclusive) else INCLUSIVE_AVERAGE
    plan = fixed_plan(device, x.shape, dtype, kernel_size, stride, padding, dilation, ceil_mode, data_format, how)
    return pool_gradient(device, plan, dy, x, dtype, result, wrt)


def adaptive_max_pool_gradient(
    dy: Array,
    x: Array,
    output_size: Ints,
    *,
    return_indices: bool = False,
    data_format: str | None = None,
    result: Any = None,
    wrt: Wrt = None,
) -> Array:
    """Compute the gradient of `ndnn.adaptive_max_pool`. A window's share goes to its first maximum.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, output_size, return_indices, data_format
        As in `ndnn.adaptive_max_pool`, but `x` must be float16, float32 or float64.
    result : array or (y, indices), optional
        What `ndnn.adaptive_max_pool` returned. Unless it holds the indices, they are found again from `x`.
    wrt : "x", optional
        Accepted so that all gradients can be called alike.

    Returns
    -------
    array
        With the shape and type of `x`.

    Examples
    --------
    >>> ndnn.grad.adaptive_max_pool(np.ones(2), np.arange(5.0), 2, data_format="L")
    array([0., 0., 1., 0., 1.])
    """
    device, x, dtype = check_input(x)
    flag("return_indices", return_indices)
    plan = adaptive_plan(device, x.shape, dtype, output_size, data_format, MAX)
    return pool_gradient(device, plan, dy, x, dtype, result, wrt)


def adaptive_avg_pool_gradient(
    dy: Array, x: Array, output_size: Ints, *, data_format: str | None = None, result: Any = None, wrt: Wrt = None
) -> Array:
    """Compute the gradient of `ndnn.adaptive_avg_pool`.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, output_size, data_format
        As in `ndnn.adaptive_avg_pool`, but `x` must be float16, float32 or float64.
    result : array, optional
        What `ndnn.adaptive_avg_pool` returned. It is checked, but not needed.
    wrt : "x", optional
        Accepted so that all gradients can be called alike.

    Returns
    -------
    array
        With the shape and type of `x`.

    Examples
    --------
    >>> ndnn.grad.adaptive_avg_pool(np.ones(1), np.zeros(4), 1, data_format="L")
    array([0.25, 0.25, 0.25, 0.25])
    """
    device, x, dtype = check_input(x)
    plan = adaptive_plan(device, x.shape, dtype, output_size, data_format, AVERAGE)
    return pool_gradient(device, plan, dy, x, dtype, result, wrt)


def pool2d_gradient(
    dy: Array,
    x: Array,
    kernel_size: Ints,
    strides: Ints = 1,
    paddings: Padding = 0,
    *,
    ceil_mode: bool = False,
    exclusive: bool = True,
    data_format: str = "NCHW",
    pooling_type: str = "max",
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: str = "EXPLICIT",
    result: Any = None,
    wrt: Wrt = None,
) -> Array:
    """Compute the gradient of `ndnn.pool2d`.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, kernel_size, strides, paddings, ceil_mode, exclusive, data_format
        As in `ndnn.pool2d`, but `x` must be float16, float32 or float64.
    pooling_type, global_pooling, adaptive, padding_algorithm
        As in `ndnn.pool2d`.
    result : array, optional
        What `ndnn.pool2d` returned. It is checked, but not needed.
    wrt : "x", optional
        Accepted so that all gradients can be called alike.

    Returns
    -------
    array
        With the shape and type of `x`.

    Examples
    --------
    >>> ndnn.grad.pool2d(np.ones((1, 1, 1, 1)), np.array([[[[1.0, 9.0]]]]), 2)
    array([[[[0., 1.]]]])
    """
    device, x, dtype = check_input(x)
    window = kernel_size, strides, paddings, ceil_mode, exclusive
    kind = pooling_type, global_pooling, adaptive, padding_algorithm
    plan = paddle_plan(device, x.shape, dtype, 2, *window, data_format, *kind)
    return pool_gradient(device, plan, dy, x, dtype, result, wrt)


def pool3d_gradient(
    dy: Array,
    x: Array,
    kernel_size: Ints,
    strides: Ints = 1,
    paddings: Padding = 0,
    *,
    ceil_mode: bool = False,
    exclusive: bool = True,
    data_format: str = "NCDHW",
    pooling_type: str = "max",
    global_pooling: bool = False,
    adaptive: bool = False,
    padding_algorithm: str = "EXPLICIT",
    result: Any = None,
    wrt: Wrt = None,
) -> Array:
    """Compute the gradient of `ndnn.pool3d`.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, kernel_size, strides, paddings, ceil_mode, exclusive, data_format
        As in `ndnn.pool3d`, but `x` must be float16, float32 or float64.
    pooling_type, global_pooling, adaptive, padding_algorithm
        As in `ndnn.pool3d`.
    result : array, optional
        What `ndnn.pool3d` returned. It is checked, but not needed.
    wrt : "x", optional
        Accepted so that all gradients can be called alike.

    Returns
    -------
    array
        With the shape and type of `x`.

    Examples
    --------
    >>> ndnn.grad.pool3d(np.ones((1, 1, 1, 1, 1)), np.zeros((1, 1, 1, 1, 2)), 2, pooling_type="avg")
    array([[[[[0.5, 0.5]]]]])
    """
    device, x, dtype = check_input(x)
    window = kernel_size, strides, paddings, ceil_mode, exclusive
    kind = pooling_type, global_pooling, adaptive, padding_algorithm
    plan = paddle_plan(device, x.shape, dtype, 3, *window, data_format, *kind)
    return pool_gradient(device, plan, dy, x, dtype, result, wrt)


def max_pool2d_with_index_gradient(
    dy: Array,
    x: Array,
    kernel_size: Ints,
    strides: Ints = 1,
    paddings: Padding = 0,
    *,
    dilations: Ints = 1,
    global_pooling: bool = False,
    adaptive: bool = False,
    ceil_mode: bool = False,
    result: Any = None,
    wrt: Wrt = None,
) -> Array:
    """Compute the gradient of `ndnn.max_pool2d_with_index`. A window's share goes to its first maximum.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, kernel_size, strides, paddings, dilations, global_pooling, adaptive, ceil_mode
        As in `ndnn.max_pool2d_with_index`, but `x` must be float16, float32 or float64.
    result : (y, mask), optional
        What `ndnn.max_pool2d_with_index` returned. Without it, the mask is found again from `x`.
    wrt : "x", optional
        Accepted so that all gradients can be called alike.

    Returns
    -------
    array
        With the shape and type of `x`.

    Examples
    --------
    >>> ndnn.grad.max_pool2d_with_index(np.ones((1, 1, 1, 1)), np.array([[[[4.0, 4.0]]]]), (1, 2))
    array([[[[1., 0.]]]])
    """
    device, x, dtype = check_input(x)
    window = kernel_size, strides, paddings, dilations
    plan = with_index_plan(device, x.shape, dtype, *window, global_pooling, adaptive, ceil_mode)
    return pool_gradient(device, plan, dy, x, dtype, result, wrt)
