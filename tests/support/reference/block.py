"""The ResNet basic block."""

from types import SimpleNamespace

import numpy as np

from .common import Refused, wide
from .conv import conv
from .norm import batch_norm, batch_norm_training


def resnet_basic_block_training(
    x,
    conv1,
    conv2,
    shortcut=None,
    *,
    momentum=0.9,
    epsilon=1e-5,
    use_global_stats=False,
    find_max=False,
    data_format=None,
):
    def run(unit, source, activation=None, residual=None):
        weight = wide(unit.weight, x.dtype)
        window = {name: getattr(unit, name) for name in ("stride", "padding", "dilation", "groups")}
        output = conv(source, weight, data_format=data_format, **window)
        if residual is not None and residual.shape != output.shape:
            raise Refused("branches differ")
        norm = output, unit.mean, unit.var, unit.scale, unit.bias
        options = {"epsilon": epsilon, "activation": activation, "residual": residual, "data_format": data_format}
        if use_global_stats:
            y, mean, var = batch_norm(*norm, **options), wide(unit.mean), wide(unit.var)
            stats = SimpleNamespace(
                mean=mean, var=var, invstd=(var + epsilon) ** -0.5, running_mean=mean, running_var=var
            )
        else:
            y, stats = batch_norm_training(*norm, momentum=momentum, **options)
        input_max, weight_max = (np.abs(array).max(initial=0) if find_max else None for array in (source, weight))
        return y, SimpleNamespace(input=source, output=output, stats=stats, input_max=input_max, weight_max=weight_max)

    hidden, first = run(conv1, wide(x), "relu")
    skip, third = run(shortcut, wide(x)) if shortcut else (wide(x), None)
    y, second = run(conv2, hidden, "relu", skip)
    return y, SimpleNamespace(conv1=first, conv2=second, shortcut=third)


def resnet_basic_block(*arguments, **options):
    return resnet_basic_block_training(*arguments, use_global_stats=True, **options)[0]
