"""Softmax, layer norm and RMS norm."""

import math
from types import SimpleNamespace

import numpy as np

from .common import wide
from .norm import standardize

__all__ = ["layer_norm", "log_softmax", "rms_norm", "softmax"]


def log_softmax(x, axis=-1):
    shifted = wide(x) - wide(x).max(axis, keepdims=True, initial=-np.inf)
    terms = np.ascontiguousarray(np.moveaxis(np.exp(shifted), axis, -1))  # so that NumPy sums them pairwise
    return shifted - np.expand_dims(np.log(terms.sum(-1)), axis)


def softmax(x, axis=-1):
    return np.exp(log_softmax(x, axis))


def lines_last(x, axis):
    """`x` with the axes of a line last, how many others there are, and the function that moves them back."""
    axes = sorted(int(each) % x.ndim for each in np.atleast_1d(axis))
    last = range(x.ndim - len(axes), x.ndim)
    return np.ascontiguousarray(np.moveaxis(wide(x), axes, last)), last.start, lambda y: np.moveaxis(y, last, axes)


def layer_norm(x, scale=None, bias=None, *, axis=-1, epsilon=1e-5, return_stats=False):
    data, others, restore = lines_last(x, axis)
    y, stats = standardize(data, others, epsilon)
    y = restore(y * wide(scale, default=1) + wide(bias, default=0))
    stats = SimpleNamespace(**{name: np.asarray(value) for name, value in vars(stats).items()})
    return (y, stats) if return_stats else y


def inverse_rms(data, others, epsilon):
    """For `lines_last`. It is 0 where it would be infinite."""
    along = tuple(range(others, data.ndim))
    root = np.sqrt((data**2).sum(along, keepdims=True) / max(math.prod(data.shape[others:]), 1) + epsilon)
    return 1 / np.where(root == 0, np.inf, root)


def rms_norm(x, scale=None, *, axis=-1, epsilon=1e-6):
    data, others, restore = lines_last(x, axis)
    return restore(data * inverse_rms(data, others, epsilon) * wide(scale, default=1))
