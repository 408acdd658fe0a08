"""The ResNet basic block's forward pass in training."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..._core.arrays import filled, take_input
from ..._core.conv_bn import ConvBN, UnitArrays
from ..._core.conversion import dense_weight
from ..._core.device import Device, Kernel, make_kernel
from ..._core.epilogue import ActivationName
from ..._core.options import check_epsilon, check_momentum, flag, memoised
from ..._core.precision import is_fast
from ..._core.problems import AbsMaxProblem
from ..._core.records import Record
from ..._core.types import FLOAT64, WIDE, Array, DType
from ..._core.weights import Weights
from ..conv.filters import read_input
from ..conv.forward import ConvPlan
from ..norm.forward import BatchStats, batch_norm, batch_norm_training
from .forward import check_units, plan_block


class SavedConv(Record):
    """What one convolution read and wrote, the statistics of its norm, and with `find_max` its largest magnitudes."""

    input: Array
    output: Array
    stats: BatchStats
    input_max: Array | None
    weight_max: Array | None


class SavedBlock(Record):
    """What a backward pass or a calibration needs of a block."""

    conv1: SavedConv
    conv2: SavedConv
    shortcut: SavedConv | None


def _stored_stats(device: Device, unit: UnitArrays, epsilon: float, dtype: DType) -> BatchStats:
    with device.selected(), np.errstate(all="ignore"):
        invstd = (unit.var.astype(FLOAT64) + epsilon) ** -0.5
        arrays = unit.mean, unit.var, invstd, unit.mean, unit.var
        mean, var, invstd, running_mean, running_var = (array.astype(dtype) for array in arrays)
    return BatchStats(mean=mean, var=var, invstd=invstd, running_mean=running_mean, running_var=running_var)


@memoised
def _plan_abs_max(device: Device, size: int, dtype: DType) -> Kernel:
    return make_kernel(device, AbsMaxProblem(dtype=dtype, size=size))


def _abs_max(device: Device, array: Array) -> Array:
    if not array.size:
        return filled(device, (), WIDE[array.dtype], 0)
    largest = device.empty((), WIDE[array.dtype])
    _plan_abs_max(device, array.size, array.dtype)(array, largest)
    return largest


def resnet_basic_block_training(
    x: Array,
    conv1: ConvBN,
    conv2: ConvBN,
    shortcut: ConvBN | None = None,
    *,
    momentum: float = 0.9,
    epsilon: float = 1e-5,
    use_global_stats: bool = False,
    find_max: bool = False,
    data_format: str | None = None,
    precision: str = "full",
) -> tuple[Array, SavedBlock]:
    """Run a basic block on batch statistics, and keep what a backward pass or a calibration needs.

    Parameters
    ----------
    x, conv1, conv2, shortcut, epsilon, data_format, precision
        As in `resnet_basic_block`.
    momentum : float
        As in `batch_norm_training`.
    use_global_stats : bool
        Normalise by the stored statistics instead, and leave the running ones as they are.
    find_max : bool
        Also find the largest magnitude in each convolution's input and weight.

    Returns
    -------
    y : array
        With the axes and type of `x`.
    saved : record
        Its ``conv1``, ``conv2`` and ``shortcut`` (or None) each have the convolution's ``input`` and ``output``,
        the norm's ``stats`` as from `batch_norm_training`, and 0-d ``input_max`` and ``weight_max`` (or None).

    Examples
    --------
    >>> double = ndnn.ConvBN([[[2]]], scale=[1], bias=[0], mean=[0], var=[1])
    >>> y, saved = ndnn.resnet_basic_block_training(np.array([[[1.0, 3.0]]]), double, double)
    >>> saved.conv1.output, saved.conv1.stats.mean
    (array([[[2., 6.]]]), array([4.]))
    """
    device, x = take_input(x)
    momentum, epsilon, dtype = check_momentum(momentum), check_epsilon(epsilon), x.dtype
    use_global_stats, find_max = flag("use_global_stats", use_global_stats), flag("find_max", find_max)
    units, filters = check_units(device, conv1, conv2, shortcut, fast=is_fast(precision))
    plan = plan_block(device, read_input(x.shape, data_format, filters[0]), dtype, filters, False, fused=False)

    def run(
        step: ConvPlan, unit: UnitArrays, source: Array, activation: ActivationName, residual: Array | None = None
    ) -> tuple[Array, SavedConv]:
        weight = dense_weight(device, unit.weight, dtype)
        output = step.run(source, Weights(weight, None, None), None, device.empty(step.shape, dtype))
        norm = output, unit.mean, unit.var, unit.scale, unit.bias
        out = None if residual is x else residual  # the shortcut's result is needed no more
        options: dict[str, Any] = {
            "activation": activation,
            "residual": residual,
            "data_format": data_format,
            "out": out,
        }
        if use_global_stats:
            y, stats = batch_norm(*norm, epsilon=epsilon, **options), _stored_stats(device, unit, epsilon, WIDE[dtype])
        else:
            y, stats = batch_norm_training(*norm, momentum=momentum, epsilon=epsilon, **options)
        maxima = [_abs_max(device, array) if find_max else None for array in (source, weight)]
        return y, SavedConv(source, output, stats, *maxima)

    hidden, first = run(plan.conv1, units[0], x, "relu")
    skip, third = run(plan.shortcut, units[2], x, None) if plan.shortcut else (x, None)
    y, second = run(plan.conv2, units[1], hidden, "relu", skip)
    return y, SavedBlock(first, second, third)
