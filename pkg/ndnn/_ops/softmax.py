"""Softmax, its logarithm, and their gradients."""

from __future__ import annotations

from typing import Any, SupportsIndex

from .._core.arrays import result, take_input, take_input_and_out
from .._core.calls import replayed, run_kernel
from .._core.device import Device, Kernel, make_kernel
from .._core.gradients import Wrt, take_exactly, take_result, wanted_fields
from .._core.lines import read_lines
from .._core.options import integer, memoised
from .._core.problems import SoftmaxGradientProblem, SoftmaxProblem
from .._core.types import FLOAT16, Array, DType, Shape


@memoised
def _plan(device: Device, shape: Shape, dtype: DType, axis: int, log: bool) -> Kernel | None:
    problem = SoftmaxProblem(dtype=dtype, shape=read_lines(shape, axis).shape, log=log)
    return None if 0 in shape else make_kernel(device, problem)


def _forward(x: Any, axis: Any, out: Any, log: bool) -> Array:
    device, x, out = take_input_and_out(x, out)
    shape, dtype = x.shape, x.dtype
    kernel = _plan(device, shape, dtype, integer("axis", axis), log)
    y = result(device, out, shape, dtype, (), (x,))
    return run_kernel(device, kernel, (x, y), y, out)


@replayed
def softmax(x: Array, axis: SupportsIndex = -1, *, out: Array | None = None) -> Array:
    """Compute ``exp(x) / sum(exp(x))`` along an axis. It never overflows.

    Parameters
    ----------
    x : array
        float16, float32 or float64. An element of -inf gives exactly 0, and a line of nothing else gives NaN.
    axis : int
    out : array, optional
        Where to write the result. It may be `x`.

    Returns
    -------
    array
        With the shape and type of `x`.

    Examples
    --------
    >>> ndnn.softmax(np.array([1000.0, 1000.0, -np.inf]))
    array([0.5, 0.5, 0. ])
    """
    return _forward(x, axis, out, False)


@replayed
def log_softmax(x: Array, axis: SupportsIndex = -1, *, out: Array | None = None) -> Array:
    """Compute ``x - log(sum(exp(x)))`` along an axis. It stays finite where `softmax` rounds to 0.

    Parameters
    ----------
    x, axis, out
        As in `softmax`. An element of -inf gives -inf.

    Returns
    -------
    array
        With the shape and type of `x`.

    Examples
    --------
    >>> ndnn.log_softmax(np.array([1000.0, 0.0]))
    array([    0., -1000.])
    """
    return _forward(x, axis, out, True)


@memoised
def _plan_gradient(
    device: Device, shape: Shape, dtype: DType, axis: int, log: bool, from_result: bool
) -> Kernel | None:
    problem = SoftmaxGradientProblem(dtype=dtype, shape=read_lines(shape, axis).shape, log=log, from_result=from_result)
    return None if 0 in shape else make_kernel(device, problem)


def _backward(dy: Any, x: Any, axis: Any, y: Any, wrt: Wrt, log: bool) -> Array:
    device, x = take_input(x)
    shape, dtype = x.shape, x.dtype
    from_result = y is not None and dtype != FLOAT16  # a float16 result is too coarse to keep the bound
    kernel = _plan_gradient(device, shape, dtype, integer("axis", axis), log, from_result)
    dy, y = take_exactly(device, "dy", dy, shape, dtype), take_result(device, y, shape, dtype)
    if not wanted_fields(wrt, x=x):
        return None
    dx = device.empty(shape, dtype)
    if kernel:
        kernel(dy, y if from_result else x, dx)
    return dx


def softmax_gradient(
    dy: Array, x: Array, axis: SupportsIndex = -1, *, result: Array | None = None, wrt: Wrt = None
) -> Array:
    """Compute the gradient of `ndnn.softmax` for `x`.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, axis
        As in `ndnn.softmax`.
    result : array, optional
        What `ndnn.softmax` returned.
    wrt : "x", optional
        Accepted so that all gradients can be called alike.

    Returns
    -------
    array
        With the shape and type of `x`.

    Examples
    --------
    >>> ndnn.grad.softmax(np.array([1.0, 0.0]), np.zeros(2))
    array([ 0.25, -0.25])
    """
    return _backward(dy, x, axis, result, wrt, False)


def log_softmax_gradient(
    dy: Array, x: Array, axis: SupportsIndex = -1, *, result: Array | None = None, wrt: Wrt = None
) -> Array:
    """Compute the gradient of `ndnn.log_softmax` for `x`.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type. For cross entropy, it is minus the one-hot labels.
    x, axis
        As in `ndnn.log_softmax`.
    result : array, optional
        What `ndnn.log_softmax` returned.
    wrt : "x", optional
        Accepted so that all gradients can be called alike.

    Returns
    -------
    array
        With the shape and type of `x`.

    Examples
    --------
    >>> ndnn.grad.log_softmax(np.array([-1.0, 0.0]), np.zeros(2))
    array([-0.5,  0.5])
    """
    return _backward(dy, x, axis, result, wrt, True)
