"""The gradients of softmax and layer norm."""

import math

import numpy as np

from .. import lines as forward
from ..common import wide
from .common import record

__all__ = ["layer_norm", "log_softmax", "softmax"]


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
