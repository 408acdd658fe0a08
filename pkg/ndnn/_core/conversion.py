"""Conversion between float16 and float32, for weights of the other type and for gradients."""

from __future__ import annotations

from typing import NamedTuple

from .device import Device, Kernel, make_kernel
from .options import memoised
from .types import FLOAT16, FLOAT32, Array, DType


class ConversionProblem(NamedTuple):
    """One type is float16, and the other float32."""

    dtype: DType
    target_dtype: DType
    size: int

    def kernel(self, source: Array, target: Array, /) -> None:
        """The arrays have one shape. A value is rounded to the nearest, and may become infinite."""


@memoised
def _plan(device: Device, dtype: DType, target_dtype: DType, size: int) -> Kernel:
    return make_kernel(device, ConversionProblem(dtype=dtype, target_dtype=target_dtype, size=size))


def converted(device: Device, array: Array | None, dtype: DType) -> Array:
    """`array` itself if it is None or of that type. Otherwise a dense copy, or for a transposed matrix another such."""
    if array is None or array.dtype == dtype:
        return array
    if not device.is_ready(array):
        if device.is_ready(array.T):
            return converted(device, array.T, dtype).T
        array = device.dense(array, array.dtype)
    target = device.empty(array.shape, dtype)
    if array.size:
        _plan(device, array.dtype, dtype, array.size)(array, target)
    return target


def _quickly_converted(device: Device, weight: Array, dtype: DType) -> Array:
    """NumPy's casts to and from float16 take 40 times as long as the kernel, and far longer than most products."""
    if (weight.dtype, dtype) in ((FLOAT16, FLOAT32), (FLOAT32, FLOAT16)):
        return converted(device, weight, dtype)
    return weight


def dense_weight(device: Device, weight: Array, dtype: DType) -> Array:
    """As `Device.dense`, for a weight of any type."""
    return device.dense(weight if weight.dtype is dtype else _quickly_converted(device, weight, dtype), dtype)


def weight_matrix(device: Device, weight: Array, dtype: DType) -> Array:
    """As `Device.matrix`."""
    return device.matrix(weight if weight.dtype is dtype else _quickly_converted(device, weight, dtype), dtype)
