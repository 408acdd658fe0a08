"""An activation by itself."""

from __future__ import annotations

import math

from .._core.arrays import deliver, result, take_input, take_residual
from .._core.device import Device, Kernel, make_kernel
from .._core.epilogue import ActivationName, Epilogue, check_activation
from .._core.options import memoised
from .._core.problems import ActivationProblem
from .._core.types import Array, DType, Shape


@memoised
def _plan(device: Device, shape: Shape, dtype: DType, epilogue: Epilogue) -> Kernel | None:
    size = math.prod(shape)
    return make_kernel(device, ActivationProblem(dtype=dtype, size=size, epilogue=epilogue)) if size else None


def activate(x: Array, activation: ActivationName, *, residual: Array | None = None, out: Array | None = None) -> Array:
    """Compute ``activation(x + residual)``. NaN stays NaN, and an infinity gives the function's limit.

    Parameters
    ----------
    x : array
        float16, float32 or float64, of any shape.
    activation : str, ("leaky_relu", slope) or None
        ``"relu"``, ``"relu6"``, ``"leaky_relu"`` (whose slope is 0.01 by default), ``"sigmoid"``, ``"tanh"``,
        ``"silu"``, ``"gelu"``, ``"gelu_tanh"``, ``"hardsigmoid"`` or ``"hardswish"``.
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
    device, x = take_input(x)
    shape, dtype = x.shape, x.dtype
    kernel = _plan(device, shape, dtype, check_activation(activation))
    residual = take_residual(device, residual, shape, dtype)
    y = result(device, out, shape, dtype, (), (x, residual))
    if kernel:
        kernel(x, residual, y)
    return deliver(device, y, out)
