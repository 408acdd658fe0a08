"""The activations, alone and as the last step of another operator."""

import math

import numpy as np

from .common import Refused, wide


def _times(v, factor):
    """`v * factor`, which is 0 where the factor is, even for an infinite `v`."""
    return np.where(factor == 0, 0, v) * factor


def _sigmoid(v):
    return np.exp(np.minimum(v, 0)) / (1 + np.exp(-np.abs(v)))


def _softplus(v):
    return np.maximum(v, 0) + np.log1p(np.exp(-np.abs(v)))


def _hardsigmoid(v):
    return np.clip(v + 3, 0, 6) / 6


ACTIVATIONS = {
    None: lambda v: v,
    "relu": lambda v: np.maximum(v, 0),
    "relu6": lambda v: np.clip(v, 0, 6),
    "leaky_relu": lambda v, slope=0.01: _times(v, np.where(v > 0, 1, np.where(np.isnan(v), 1, slope))),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
    "silu": lambda v: _times(v, _sigmoid(v)),
    "gelu": lambda v: _times(v, np.vectorize(math.erfc, otypes=[float])(-v / math.sqrt(2)) / 2),
    "gelu_tanh": lambda v: _times(v, _sigmoid(2 * math.sqrt(2 / math.pi) * (v + 0.044715 * v**3))),
    "hardsigmoid": _hardsigmoid,
    "hardswish": lambda v: _times(v, _hardsigmoid(v)),
    "elu": lambda v, alpha=1.0: np.where(v > 0, v, alpha * np.expm1(np.minimum(v, 0))),
    "softplus": _softplus,
    "mish": lambda v: _times(v, np.tanh(_softplus(v))),
    "quick_gelu": lambda v: _times(v, _sigmoid(1.702 * v)),
}


def epilogue(y, like, activation, residual=None):
    """`activation(y + residual)`, with the residual rounded to the type of `like`."""
    name, *slope = activation if isinstance(activation, tuple | list) else [activation]
    if name not in ACTIVATIONS:
        raise Refused(f"no activation is named {name!r}")
    return ACTIVATIONS[name](y + wide(residual, like.dtype, default=0), *slope)


def activate(x, activation, *, residual=None):
    return epilogue(wide(x), x, activation, residual)
