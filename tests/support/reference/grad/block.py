"""The gradient of the ResNet basic block."""

from types import SimpleNamespace

from ..block import resnet_basic_block_training as forward
from ..common import wide
from .common import record
from .conv import conv
from .norm import batch_norm, batch_norm_training

__all__ = ["resnet_basic_block_training"]


def resnet_basic_block_training(dy, x, conv1, conv2, shortcut=None, *, wrt=None, **options):
    y, saved = forward(x, conv1, conv2, shortcut, **options)
    norm = batch_norm if options.get("use_global_stats") else batch_norm_training
    layout, epsilon = {"data_format": options.get("data_format")}, options.get("epsilon", 1e-5)

    def back(unit, kept, gradient):
        window = {name: getattr(unit, name) for name in ("stride", "padding", "dilation", "groups")}
        of_norm = norm(gradient, kept.output, unit.mean, unit.var, unit.scale, unit.bias, epsilon=epsilon, **layout)
        of_conv = conv(of_norm.x, kept.input, wide(unit.weight, x.dtype), **window, **layout)
        return of_conv.x, SimpleNamespace(weight=of_conv.weight, scale=of_norm.scale, bias=of_norm.bias)

    dz = wide(dy) * (y > 0)
    dhidden, second = back(conv2, saved.conv2, dz)
    dx, first = back(conv1, saved.conv1, dhidden * (saved.conv2.input > 0))
    dskip, third = back(shortcut, saved.shortcut, dz) if shortcut else (dz, None)
    arguments = {"x": x, "conv1": conv1, "conv2": conv2, "shortcut": shortcut}
    return record(wrt, arguments, x=dx + dskip, conv1=first, conv2=second, shortcut=third)
