from . import autograd as autograd
from . import grad, models
from ._core.conv_bn import ConvBN
from ._cpu.threads import get_num_threads, set_num_threads
from ._ops.activation import activate
from ._ops.adamw import adamw_step
from ._ops.attention.forward import attention
from ._ops.block.forward import ResNetBasicBlock, resnet_basic_block
from ._ops.block.training import resnet_basic_block_training
from ._ops.conv.forward import Conv, conv
from ._ops.conv.transposed import ConvTranspose, conv_transpose
from ._ops.fc import FC, fc, pad_weights
from ._ops.norm.forward import affine_channel, batch_norm, batch_norm_training, group_norm, instance_norm
from ._ops.norm.layer import layer_norm, rms_norm
from ._ops.norm.prelu import prelu
from ._ops.pool.forward import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool
from ._ops.pool.paddle import max_pool2d_with_index, pool2d, pool3d
from ._ops.resize import resize
from ._ops.softmax import log_softmax, softmax

__version__: str

__all__ = [
    "FC",
    "Conv",
    "ConvBN",
    "ConvTranspose",
    "ResNetBasicBlock",
    "activate",
    "adamw_step",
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
    "get_num_threads",
    "grad",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "log_softmax",
    "max_pool",
    "max_pool2d_with_index",
    "models",
    "pad_weights",
    "pool2d",
    "pool3d",
    "prelu",
    "resize",
    "resnet_basic_block",
    "resnet_basic_block_training",
    "rms_norm",
    "set_num_threads",
    "softmax",
]
