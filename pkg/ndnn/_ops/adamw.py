"""A step of the AdamW optimiser."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from typing import Any, SupportsIndex

import numpy as np

from .._core.arrays import adopt_anywhere, deliver
from .._core.device import Device, Kernel, make_kernel
from .._core.in_place import check_writable, lie_apart, share_memory
from .._core.options import integer, memoised, non_negative, real
from .._core.problems import AdamWFactors, AdamWProblem
from .._core.types import FLOAT32, FLOAT64, Array, DType

_DTYPES = {np.float32: FLOAT32, np.float64: FLOAT64}
_LAST_STEP = 2**63 - 1


@memoised
def _plan(device: Device, size: int, dtype: DType) -> Kernel:
    return make_kernel(device, AdamWProblem(dtype=dtype, size=size))


def _take_betas(betas: Any) -> tuple[float, float]:
    try:
        first, second = betas
    except (TypeError, ValueError):
        raise TypeError(f"betas is {betas!r}; expected two numbers") from None
    return real("betas[0]", first), real("betas[1]", second)


def _bias_correction(beta: float, step: int) -> float:
    """`1 - beta**step`, which would lose precision for a beta near 1."""
    return -math.expm1(step * math.log(beta)) if beta else 1.0


@lru_cache(maxsize=8)  # all a model's parameters share a few; this is a quarter of a small call's time
def _factors(step: int, rate: float, betas: tuple[float, float], epsilon: float, weight_decay: float) -> AdamWFactors:
    if not 1 <= step <= _LAST_STEP:
        raise ValueError(f"step is {step}; expected a count that starts at 1, and is under 2**63")
    if not all(0 <= beta < 1 for beta in betas):
        raise ValueError(f"betas is {betas}; expected two numbers, each at least 0 and under 1")
    rate, (beta1, beta2) = non_negative("rate", rate), betas
    return AdamWFactors(
        shrink=1 - rate * non_negative("weight_decay", weight_decay),
        beta1=beta1,
        beta2=beta2,
        rate=rate / _bias_correction(beta1, step),
        root_gain=_bias_correction(beta2, step) ** -0.5,
        epsilon=non_negative("epsilon", epsilon),
    )


def _take_alike(device: Device, parameter: Array, name: str, value: Any) -> Array:
    """One of the other three arrays."""
    home, array = (device, value) if device.holds(value) else adopt_anywhere(name, value, widens=False)
    if home is not device:
        raise TypeError(f"{name} is on {home.name}; expected it on {device.name}, where parameter is")
    if name != "gradient":
        check_writable(device, name, value)
    if array.dtype.type is not parameter.dtype.type:
        raise TypeError(f"{name} has type {array.dtype}; expected {parameter.dtype.name}, that of parameter")
    if array.shape != parameter.shape:
        raise ValueError(f"{name} has shape {array.shape}; expected {parameter.shape}, that of parameter")
    return array


def _check_overlaps(device: Device, gradient: Array, **updated: Array) -> Array:
    """The dense gradient, or a copy of it if the step would overwrite it."""
    for first, second in combinations(updated, 2):
        if share_memory(device, updated[first], updated[second]):
            raise ValueError(f"{second} shares memory with {first}; expected an array of its own")
    if not any(share_memory(device, gradient, array) for array in updated.values()):
        return gradient
    copy = device.empty(gradient.shape, gradient.dtype)
    device.copy(gradient, copy)
    return copy


def _in_memory_order(parameter: Array, *others: Array) -> list[Array]:
    """A transposed parameter, whose moments `zeros_like` lays out in the same way, then needs no copy."""
    axes = sorted(range(parameter.ndim), key=lambda axis: -abs(parameter.strides[axis]))
    return [array.transpose(axes) for array in (parameter, *others)]


def adamw_step(
    parameter: Array,
    gradient: Array,
    mean: Array,
    var: Array,
    *,
    step: SupportsIndex,
    rate: float,
    betas: Sequence[float] = (0.9, 0.999),
    epsilon: float = 1e-8,
    weight_decay: float = 0.0,
) -> None:
    """Take one step of PyTorch's ``AdamW``, in place on `parameter`, `mean` and `var`.

    Parameters
    ----------
    parameter : array
        A writable NumPy or CuPy array of float32 or float64, with any strides.
    gradient : array
        With the shape, type and device of `parameter`.
    mean, var : array
        The running means of the gradient and of its square. Start each as ``zeros_like(parameter)``.
    step : int
        1 for the first step, 2 for the next, and so on.
    rate : float
        The learning rate.
    betas : (float, float)
        The shares of `mean` and of `var` that a step keeps.
    epsilon : float
        It is added to the root of `var`.
    weight_decay : float
        The parameter is first multiplied by ``1 - rate * weight_decay``. With 0, this is plain Adam.

    Examples
    --------
    >>> weight = np.ones(2)
    >>> mean, var = np.zeros_like(weight), np.zeros_like(weight)
    >>> ndnn.adamw_step(weight, np.array([5.0, -2.0]), mean, var, step=1, rate=0.1)
    >>> weight, mean
    (array([0.9, 1.1]), array([ 0.5, -0.2]))
    """
    device, array = adopt_anywhere("parameter", parameter, widens=False)
    check_writable(device, "parameter", parameter)
    parameter, dtype = array, _DTYPES.get(array.dtype.type)
    if dtype is None:
        raise TypeError(f"parameter has type {parameter.dtype}; expected float32 or float64, to keep small updates")
    gradient = _take_alike(device, parameter, "gradient", gradient)
    mean, var = _take_alike(device, parameter, "mean", mean), _take_alike(device, parameter, "var", var)
    step, rate = integer("step", step), real("rate", rate)
    factors = _factors(step, rate, _take_betas(betas), real("epsilon", epsilon), real("weight_decay", weight_decay))
    if not parameter.size:
        return
    if not parameter.flags.c_contiguous:
        parameter, gradient, mean, var = _in_memory_order(parameter, gradient, mean, var)
    gradient = device.dense(gradient, dtype)
    if not lie_apart(device, (parameter, gradient, mean, var)):
        gradient = _check_overlaps(device, gradient, parameter=parameter, mean=mean, var=var)
    new_parameter = device.dense(parameter, dtype)
    new_mean, new_var = device.dense(mean, dtype), device.dense(var, dtype)
    _plan(device, parameter.size, dtype)(new_parameter, gradient, new_mean, new_var, factors)
    deliver(device, new_parameter, parameter)
    deliver(device, new_mean, mean)
    deliver(device, new_var, var)
