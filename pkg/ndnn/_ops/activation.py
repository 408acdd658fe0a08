"""An activation by itself, and the gradient of any operator's activation."""

from __future__ import annotations

import math
from collections.abc import Callable

from .._core.arrays import result, take_input, take_input_and_out, take_residual
from .._core.calls import replayed, run_kernel
from .._core.conversion import converted
from .._core.device import Device, Kernel, make_kernel
from .._core.epilogue import PLAIN, Activation, ActivationName, Epilogue, check_activation
from .._core.gradients import Wrt, take_exactly, take_result, wanted_fields
from .._core.options import memoised
from .._core.problems import ActivationGradientProblem, ActivationProblem
from .._core.types import WIDE, Array, DType, Shape


@memoised
def _plan(device: Device, shape: Shape, dtype: DType, epilogue: Epilogue) -> Kernel | None:
    size = math.prod(shape)
    return make_kernel(device, ActivationProblem(dtype=dtype, size=size, epilogue=epilogue)) if size else None


@replayed
def activate(x: Array, activation: ActivationName, *, residual: Array | None = None, out: Array | None = None) -> Array:
    """Compute ``activation(x + residual)``. NaN stays NaN, and an infinity gives the function's limit.

    Parameters
    ----------
    x : array
        float16, float32 or float64, of any shape.
    activation : str, ("leaky_relu", slope), ("elu", alpha) or None
        ``"relu"``, ``"relu6"``, ``"leaky_relu"`` (whose slope is 0.01 by default), ``"sigmoid"``, ``"tanh"``,
        ``"silu"``, ``"gelu"``, ``"gelu_tanh"``, ``"quick_gelu"``, ``"hardsigmoid"``, ``"hardswish"``, ``"elu"``
        (whose alpha is 1 by default), ``"softplus"`` or ``"mish"``.
    residual : array of the shape of `x`, optional
    out : array, optional
        Where to write the result. It may be `x`.

    Returns
    -------
    array
        With the shape and type of `x`.

    Examples
    --------
    >>> ndnn.activate(np.array([-2.0, 3.0]), ("leaky_relu", 0.25))
    array([-0.5,  3. ])
    """
    device, x, out = take_input_and_out(x, out)
    shape, dtype = x.shape, x.dtype
    kernel = _plan(device, shape, dtype, check_activation(activation))
    residual = take_residual(device, residual, shape, dtype)
    y = result(device, out, shape, dtype, (), (x, residual))
    return run_kernel(device, kernel, (x, residual, y), y, out)


@memoised
def _plan_gradient(device: Device, size: int, dtype: DType, epilogue: Epilogue, from_result: bool) -> Kernel | None:
    problem = ActivationGradientProblem(dtype=dtype, size=size, epilogue=epilogue, from_result=from_result)
    return make_kernel(device, problem) if size else None


def _times_derivative(
    device: Device, dy: Array, epilogue: Epilogue, from_result: bool, values: Array, residual: Array | None, dx: Array
) -> Array:
    if kernel := _plan_gradient(device, dy.size, dy.dtype, epilogue, from_result):
        kernel(dy, values, residual, dx)
    return dx


def before_activation(
    device: Device, dy: Array, epilogue: Epilogue, y: Array | None, forward: Callable[[Epilogue], Array]
) -> Array:
    """The gradient of what went into an operator's activation: `dy` itself if there is none, or else a new array.

    `y` is the operator's result, if the user gave it. `forward` runs the operator into a new array of the compute
    type. The gradient too may have that type, and the rest of the backward pass must then work in it.
    """
    if epilogue == PLAIN:
        return dy
    from_result = epilogue.is_told_by_result(dy.dtype)
    if from_result and y is not None:
        return _times_derivative(device, dy, epilogue, True, y, None, device.empty(dy.shape, dy.dtype))
    values = forward(epilogue if from_result else PLAIN)  # so that `result=` changes no bit
    dz = _times_derivative(device, converted(device, dy, WIDE[dy.dtype]), epilogue, from_result, values, None, values)
    if epilogue.is_mask:  # each value is dy's own or 0, so float16 loses nothing, and keeps a GPU's tensor cores
        return converted(device, dz, dy.dtype)
    return dz


def residual_gradient(device: Device, dy: Array, dz: Array) -> Array:
    """What `before_activation` gave, as an array of its own with the type of `dy`."""
    if dz is not dy:
        return converted(device, dz, dy.dtype)
    copy = device.empty(dy.shape, dy.dtype)
    if kernel := _plan(device, dy.shape, dy.dtype, PLAIN):
        kernel(dy, None, copy)
    return copy


def activate_gradient(
    dy: Array,
    x: Array,
    activation: ActivationName,
    *,
    residual: Array | None = None,
    result: Array | None = None,
    wrt: Wrt = None,
) -> Array:
    """Compute the gradient of `ndnn.activate` for `x`, which is also that for `residual`.

    Parameters
    ----------
    dy : array
        The gradient of the result, with its shape and type.
    x, activation, residual
        As in `ndnn.activate`. At a corner, the derivative is PyTorch's: 0 for ReLU at 0.
    result : array, optional
        What `ndnn.activate` returned.
    wrt : str or tuple of str, optional
        ``"x"``, ``"residual"`` or both. One array serves for both.

    Returns
    -------
    array
        With the shape and type of `x`.

    Examples
    --------
    >>> ndnn.grad.activate(np.ones(3), np.array([-1.0, 0.0, 1.0]), "relu")
    array([0., 0., 1.])
    """
    device, x = take_input(x)
    shape, dtype, epilogue = x.shape, x.dtype, check_activation(activation)
    dy, y = take_exactly(device, "dy", dy, shape, dtype), take_result(device, result, shape, dtype)
    residual = take_residual(device, residual, shape, dtype)
    if not wanted_fields(wrt, x=x, residual=residual):
        return None
    dx = device.empty(shape, dtype)
    # A rounded result could lie on the other side of a corner than the input, which is at hand.
    is_smooth = epilogue.activation in (Activation.SIGMOID, Activation.TANH)
    if y is not None and is_smooth and epilogue.is_told_by_result(dtype):
        return _times_derivative(device, dy, epilogue, True, y, None, dx)
    return _times_derivative(device, dy, epilogue, False, x, residual, dx)
