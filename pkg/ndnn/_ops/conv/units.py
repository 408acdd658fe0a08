"""A `ConvBN`, checked, copied or folded."""

from __future__ import annotations

from ..._core.arrays import CPU, adopt, host_copy, take_channels
from ..._core.conv_bn import ConvBN, UnitArrays
from ..._core.device import Device, Kernel, make_kernel
from ..._core.layers import StoredWeights
from ..._core.options import memoised
from ..._core.problems import FoldNormProblem
from ..._core.types import FLOAT64, WIDE, Array, DType
from .filters import Filters, check_filters, freeze_window


def check_unit(device: Device, name: str, unit: ConvBN, fast: bool = False) -> tuple[UnitArrays, Filters]:
    label = f"{name}.weight"
    weight = adopt(device, label, unit.weight)
    window = freeze_window(unit.stride, unit.padding, unit.dilation, unit.groups)
    filters = check_filters(label, weight.shape, **window, fast=fast)
    channels = filters.shape[0]
    arrays = UnitArrays(
        weight=weight,
        mean=take_channels(device, f"{name}.mean", unit.mean, channels),
        var=take_channels(device, f"{name}.var", unit.var, channels),
        scale=None if unit.scale is None else take_channels(device, f"{name}.scale", unit.scale, channels),
        bias=None if unit.bias is None else take_channels(device, f"{name}.bias", unit.bias, channels),
    )
    return arrays, filters


def private_unit(name: str, unit: ConvBN) -> ConvBN:
    fields = freeze_window(unit.stride, unit.padding, unit.dilation, unit.groups)
    for field in UnitArrays._fields:
        value = getattr(unit, field)
        fields[field] = None if value is None else host_copy(f"{name}.{field}", value)
    return ConvBN(**fields)


@memoised
def _plan_fold(device: Device, channels: int, dtype: DType) -> Kernel:
    return make_kernel(device, FoldNormProblem(dtype=dtype, channels=channels))


def fold_norm(device: Device, unit: UnitArrays, epsilon: float, dtype: DType) -> tuple[Array, Array]:
    """The scale and bias, in the compute type of `dtype`, that stand for a unit's norm."""
    shape, wide = unit.mean.shape, WIDE[dtype]
    scale, bias = device.empty(shape, wide), device.empty(shape, wide)
    _plan_fold(device, shape[0], wide)(unit.mean, unit.var, unit.scale, unit.bias, epsilon, scale, bias)
    return scale, bias


def store_unit(unit: UnitArrays, epsilon: float) -> StoredWeights:
    """A unit of private host arrays, with its norm folded."""
    return StoredWeights(unit.weight, *fold_norm(CPU, unit, epsilon, FLOAT64))
