"""The gradient of a product's bias."""

from __future__ import annotations

from .._core.arrays import filled
from .._core.device import Device, Kernel, make_kernel
from .._core.geometry import Layout
from .._core.options import memoised
from .._core.problems import ChannelSumProblem
from .._core.types import WIDE, Array, DType, Shape
from .norm.forward import norm_shape


@memoised
def _plan(device: Device, layout: Layout, dtype: DType) -> Kernel:
    return make_kernel(device, ChannelSumProblem(dtype=dtype, shape=norm_shape(layout, per_sample=False)))


def bias_gradient(device: Device, dy: Array, layout: Layout, shape: Shape) -> Array:
    """The sum of each channel of `dy`, as an array of that shape."""
    if not dy.size:
        return filled(device, shape, WIDE[dy.dtype], 0)
    sums = device.empty(shape, WIDE[dy.dtype])
    _plan(device, layout, dy.dtype)(dy, sums)
    return sums
