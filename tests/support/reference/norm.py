"""Channel affine and the norms."""

import math
from types import SimpleNamespace

import numpy as np

from .activation import ACTIVATIONS, epilogue
from .common import per_channel, standard, wide


def affine_channel(x, scale, bias=None, *, activation=None, residual=None, data_format=None):
    data, restore = standard(wide(x), data_format)
    y = restore(data * per_channel(scale, 1, data.ndim) + per_channel(bias, 0, data.ndim))
    return epilogue(y, x, activation, residual)


def prelu(x, slope, *, data_format=None):
    data, restore = standard(wide(x), data_format)
    return restore(ACTIVATIONS["leaky_relu"](data, per_channel(slope, None, data.ndim)))


def batch_norm(x, mean, var, scale=None, bias=None, *, epsilon=1e-5, activation=None, residual=None, data_format=None):
    data, restore = standard(wide(x), data_format)
    y = (data - per_channel(mean, 0, data.ndim)) / np.sqrt(per_channel(var, 1, data.ndim) + epsilon)
    return epilogue(restore(affine_channel(y, scale, bias)), x, activation, residual)


def standardize(data, kept_axes, epsilon):
    rows = np.ascontiguousarray(data).reshape(*data.shape[:kept_axes], math.prod(data.shape[kept_axes:]))
    if not rows.size:
        zeros = np.zeros(rows.shape[:-1])
        return data, SimpleNamespace(mean=zeros, var=zeros, invstd=zeros)
    mean = rows.mean(-1)
    centred = rows - mean[..., None]
    centred -= centred.mean(-1, keepdims=True)  # what rounding took off the mean
    var = (centred**2).mean(-1)
    invstd = 1 / np.sqrt(var + epsilon)
    y = np.where(var[..., None] == 0, 0, centred * invstd[..., None])
    return y.reshape(data.shape), SimpleNamespace(mean=mean, var=var, invstd=invstd)


def instance_norm(
    x, scale=None, bias=None, *, epsilon=1e-5, activation=None, residual=None, return_stats=False, data_format=None
):
    data, restore = standard(wide(x), data_format)
    y, stats = standardize(data, 2, epsilon)
    y = epilogue(restore(affine_channel(y, scale, bias)), x, activation, residual)
    return (y, stats) if return_stats else y


def by_group(data, groups):
    return data.reshape(len(data), int(groups), math.prod(data.shape[1:]) // int(groups))


def group_norm(
    x,
    groups,
    scale=None,
    bias=None,
    *,
    epsilon=1e-5,
    activation=None,
    residual=None,
    return_stats=False,
    data_format=None,
):
    data, restore = standard(wide(x), data_format)
    y, stats = standardize(by_group(data, groups), 2, epsilon)
    y = epilogue(restore(affine_channel(y.reshape(data.shape), scale, bias)), x, activation, residual)
    return (y, stats) if return_stats else y


def batch_norm_training(
    x, mean, var, scale=None, bias=None, *, momentum=0.9, epsilon=1e-5, activation=None, residual=None, data_format=None
):
    data, restore = standard(wide(x), data_format)
    y, stats = standardize(data.swapaxes(0, 1), 1, epsilon)
    momentum = float(momentum) if x.size else 1
    stats.running_mean = momentum * wide(mean) + (1 - momentum) * stats.mean
    stats.running_var = momentum * wide(var) + (1 - momentum) * stats.var
    return epilogue(restore(affine_channel(y.swapaxes(0, 1), scale, bias)), x, activation, residual), stats
