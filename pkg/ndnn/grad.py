"""Gradients. `ndnn.grad.f(dy, ...)` takes `dy`, the gradient of the result, and then the arguments of `ndnn.f`."""

from ._ops.activation import activate_gradient as activate
from ._ops.conv_gradient import conv_gradient as conv
from ._ops.conv_gradient import conv_transpose_gradient as conv_transpose
from ._ops.fc import fc_gradient as fc
from ._ops.layer_norm import layer_norm_gradient as layer_norm
from ._ops.softmax import log_softmax_gradient as log_softmax
from ._ops.softmax import softmax_gradient as softmax

__all__ = [
    "activate",
    "conv",
    "conv_transpose",
    "fc",
    "layer_norm",
    "log_softmax",
    "softmax",
]
