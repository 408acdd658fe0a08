"""Gradients. `ndnn.grad.f(dy, ...)` takes `dy`, the gradient of the result, and then the arguments of `ndnn.f`."""

from ._ops.activation import activate_gradient as activate
from ._ops.attention.gradient import attention_gradient as attention
from ._ops.block.gradient import resnet_basic_block_training_gradient as resnet_basic_block_training
from ._ops.conv.gradient import conv_gradient as conv
from ._ops.conv.gradient import conv_transpose_gradient as conv_transpose
from ._ops.fc import fc_gradient as fc
from ._ops.norm.gradient import affine_channel_gradient as affine_channel
from ._ops.norm.gradient import batch_norm_gradient as batch_norm
from ._ops.norm.gradient import batch_norm_training_gradient as batch_norm_training
from ._ops.norm.gradient import group_norm_gradient as group_norm
from ._ops.norm.gradient import instance_norm_gradient as instance_norm
from ._ops.norm.layer import layer_norm_gradient as layer_norm
from ._ops.norm.layer import rms_norm_gradient as rms_norm
from ._ops.norm.prelu import prelu_gradient as prelu
from ._ops.pool.gradient import adaptive_avg_pool_gradient as adaptive_avg_pool
from ._ops.pool.gradient import adaptive_max_pool_gradient as adaptive_max_pool
from ._ops.pool.gradient import avg_pool_gradient as avg_pool
from ._ops.pool.gradient import max_pool2d_with_index_gradient as max_pool2d_with_index
from ._ops.pool.gradient import max_pool_gradient as max_pool
from ._ops.pool.gradient import pool2d_gradient as pool2d
from ._ops.pool.gradient import pool3d_gradient as pool3d
from ._ops.resize import resize_gradient as resize
from ._ops.softmax import log_softmax_gradient as log_softmax
from ._ops.softmax import softmax_gradient as softmax

__all__ = [
    "activate",
    "adaptive_avg_pool",
    "adaptive_max_pool",
    "affine_channel",
    "attention",
    "avg_pool",
    "batch_norm",
    "batch_norm_training",
    "conv",
    "conv_transpose",
    "fc",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "log_softmax",
    "max_pool",
    "max_pool2d_with_index",
    "pool2d",
    "pool3d",
    "prelu",
    "resize",
    "resnet_basic_block_training",
    "rms_norm",
    "softmax",
]
