"""The gradients of softmax, layer norm and RMS norm."""

import math

import numpy as np

from .. import lines as forward
from ..common import wide
from .common import record

__all__ = ["layer_norm", "log_softmax", "rms_norm", "softmax"]


def softmax(dy, x, axis=-1):
    y = forward.softmax(x, axis)
    return y * (wide(dy) - (wide(dy) * y).sum(axis, keepdims=True))


def log_softmax(dy, x, axis=-1):
    return wide(dy) - forward.softmax(x, axis) * wide(dy).sum(axis, keepdims=True)


def layer_norm(dy, x, scale=None, bias=None, *, axis=-1, epsilon=1e-5, return_stats=False, wrt=None):
    standard, stats = forward.layer_norm(x, axis=axis, epsilon=epsilon, return_stats=True)
    (standard, others, restore), (dy, _, _) = forward.lines_last(standard, axis), forward.lines_last(dy, axis)
    across, along = tuple(range(others)), tuple(range(others, x.ndim))
    scaled, length = dy * wide(scale, default=1), math.prod(dy.shape[others:])
    mean, slope = (terms.sum(along, keepdims=True) / length for terms in (scaled, scaled * standard))
    invstd = np.expand_dims(np.where(np.isinf(stats.invstd), 0, stats.invstd), along)
    return record(
        wrt,
        {"x": x, "scale": scale, "bias": bias, "residual": None},
        x=restore((scaled - mean - standard * slope) * invstd),
        scale=(dy * standard).sum(across),
        bias=dy.sum(across),
        residual=None,
    )


def rms_norm(dy, x, scale=None, *, axis=-1, epsilon=1e-6, wrt=None):
    (data, others, restore), (dy, _, _) = forward.lines_last(x, axis), forward.lines_last(dy, axis)
    gain = forward.inverse_rms(data, others, epsilon)
    unit, scaled = data * gain, dy * wide(scale, default=1)
    slope = (scaled * unit).sum(tuple(range(others, x.ndim)), keepdims=True) / math.prod(dy.shape[others:])
    dx, dscale = restore((scaled - unit * slope) * gain), (dy * unit).sum(tuple(range(others)))
    return record(wrt, {"x": x, "scale": scale}, x=dx, scale=dscale)
