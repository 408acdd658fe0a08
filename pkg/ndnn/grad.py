"""Gradients. `ndnn.grad.f(dy, ...)` takes `dy`, the gradient of the result, and then the arguments of `ndnn.f`."""

from ._ops.activation import activate_gradient as activate
from ._ops.conv_gradient import conv_gradient as conv
from ._ops.conv_gradient import conv_transpose_gradient as conv_transpose
from ._ops.fc import fc_gradient as fc

__all__ = [
    "activate",
    "conv",
    "conv_transpose",
    "fc",
]
