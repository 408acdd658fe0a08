"""The end of a front end, and the replay of calls that differ from an earlier one only in their arrays' values."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any, TypeVar, cast

from . import replay
from .arrays import deliver, result, take_residual
from .device import Device, Kernel
from .types import Array, Shape
from .weights import Weights, bind

Function = TypeVar("Function", bound=Callable[..., Any])


def replayed(function: Function) -> Function:
    """Let a repeated call go straight to its kernel. pyx/runtime/replay.pyx says which calls those are.

    The function must do nothing but check, plan and get its `result`, and then return what `run_kernel` does.
    """
    return cast(Function, update_wrapper(replay.Replayed(function, False), function))


def replayed_method(method: Function) -> Function:
    """As `replayed`, for a `Layer`."""
    return cast(Function, update_wrapper(replay.Replayed(method, True), method))


def run_kernel(
    device: Device,
    kernel: Callable[..., Any] | None,
    arguments: tuple[Any, ...],
    y: Array,
    out: Any,
    paired: bool = False,
) -> Any:
    """Have `kernel(*arguments)` write `y`, and deliver that. If `paired`, also give what the kernel returns.

    The arguments are arrays, floats and None. A replay keeps the kernel, so that must hold none of the call's arrays.
    """
    extra = None
    if kernel:
        extra = kernel(*arguments)
        replay.note(device.empty, kernel, arguments, y, paired)
    y = deliver(device, y, out)
    return (y, extra) if paired else y


def _unprepared(kernel: Kernel, x: Array, weight: Array, bias: Array | None, residual: Array | None, y: Array) -> None:
    kernel(x, Weights(weight, None, bias), residual, y)


def run_product(
    device: Device,
    kernel: Callable[..., Any] | None,
    shape: Shape,
    x: Array,
    weights: Weights,
    residual: Any,
    out: Any,
    in_place: bool = True,
) -> Array:
    """The end of `fc` or a convolution, whose result has `shape`. If `in_place`, that may replace the residual."""
    residual = take_residual(device, residual, shape, x.dtype)
    inputs = x, weights.weight, weights.bias
    y = result(device, out, shape, x.dtype, inputs if in_place else (*inputs, residual), (residual,))
    if weights.packed:
        return run_kernel(device, kernel and bind(kernel, weights), (x, residual, y), y, out)
    return run_kernel(device, kernel and partial(_unprepared, kernel), (*inputs, residual, y), y, out)
