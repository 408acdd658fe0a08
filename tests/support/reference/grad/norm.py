"""The gradients of channel affine and the norms."""

import numpy as np

from .. import norm as forward
from ..common import per_channel, standard, wide
from .activation import before_activation
from .common import record

__all__ = ["affine_channel", "batch_norm", "batch_norm_training", "group_norm", "instance_norm", "prelu"]


def _gradients(normalise, dy, x, scale, bias, *, activation=None, residual=None, data_format=None, wrt=None):
    """`normalise` takes (N, C, ...) data to its normalised form, and to the function that takes a gradient back."""
    data, restore = standard(wide(x), data_format)
    unit, back = normalise(data)
    values = restore(forward.affine_channel(unit, scale, bias)) + wide(residual, x.dtype, default=0)
    dz = before_activation(dy, activation, values)
    gradient = standard(dz, data_format)[0]

    def summed(terms, parameter):
        sums = terms.sum(tuple(range(2, terms.ndim)))
        return sums if np.ndim(parameter) == 2 else sums.sum(0)

    return record(
        wrt,
        {"x": x, "scale": scale, "bias": bias, "residual": residual},
        x=restore(back(gradient * per_channel(scale, 1, data.ndim))),
        scale=summed(gradient * unit, scale),
        bias=summed(gradient, bias),
        residual=dz,
    )


def _standardized(data, kept_axes, epsilon):
    unit, stats = forward.standardize(data, kept_axes, epsilon)
    axes = tuple(range(kept_axes, data.ndim))
    invstd = np.expand_dims(np.where(np.isinf(stats.invstd), 0, stats.invstd), axes)
    return unit, lambda g: invstd * (g - g.mean(axes, keepdims=True) - unit * (g * unit).mean(axes, keepdims=True))


def affine_channel(dy, x, scale, bias=None, **options):
    return _gradients(lambda data: (data, lambda g: g), dy, x, scale, bias, **options)


def batch_norm(dy, x, mean, var, scale=None, bias=None, *, epsilon=1e-5, **options):
    def normalise(data):
        deviation = np.sqrt(per_channel(var, 1, data.ndim) + epsilon)
        return (data - per_channel(mean, 0, data.ndim)) / deviation, lambda g: g / deviation

    return _gradients(normalise, dy, x, scale, bias, **options)


def batch_norm_training(dy, x, mean, var, scale=None, bias=None, *, momentum=0.9, epsilon=1e-5, **options):
    def normalise(data):
        unit, back = _standardized(data.swapaxes(0, 1), 1, epsilon)
        return unit.swapaxes(0, 1), lambda g: back(g.swapaxes(0, 1)).swapaxes(0, 1)

    return _gradients(normalise, dy, x, scale, bias, **options)


def instance_norm(dy, x, scale=None, bias=None, *, epsilon=1e-5, return_stats=False, **options):
    return _gradients(lambda data: _standardized(data, 2, epsilon), dy, x, scale, bias, **options)


def group_norm(dy, x, groups, scale=None, bias=None, *, epsilon=1e-5, return_stats=False, **options):
    def normalise(data):
        unit, back = _standardized(forward.by_group(data, groups), 2, epsilon)
        return unit.reshape(data.shape), lambda g: back(g.reshape(unit.shape)).reshape(data.shape)

    return _gradients(normalise, dy, x, scale, bias, **options)


def prelu(dy, x, slope, *, data_format=None, wrt=None):
    (data, restore), (dy, _) = standard(wide(x), data_format), standard(wide(dy), data_format)
    dx = np.where(data > 0, dy, dy * per_channel(slope, None, data.ndim))
    dslope = np.where(data > 0, 0, dy * data).sum((0, *range(2, data.ndim)))
    return record(wrt, {"x": x, "slope": slope}, x=restore(dx), slope=dslope)
