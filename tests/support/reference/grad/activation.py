"""The activations' derivatives."""

import math

import numpy as np

from ..activation import ACTIVATIONS
from ..common import wide

__all__ = ["CORNERS", "activate", "before_activation"]

CORNERS = {"relu": [0], "relu6": [0, 6], "leaky_relu": [0], "elu": [0], "hardsigmoid": [-3, 3], "hardswish": [-3, 3]}
_sigmoid = ACTIVATIONS["sigmoid"]


def _gated(v, logit, logit_slope):
    return _sigmoid(logit) * (1 + v * logit_slope * _sigmoid(-logit))


def _gelu(v):
    erfc = np.vectorize(math.erfc, otypes=[float])
    return erfc(-v / math.sqrt(2)) / 2 + v * np.exp(-(v**2) / 2) / math.sqrt(2 * math.pi)


def _gelu_tanh(v):
    gain = 2 * math.sqrt(2 / math.pi)
    return _gated(v, gain * (v + 0.044715 * v**3), gain * (1 + 3 * 0.044715 * v**2))


def _mish(v):
    softplus = ACTIVATIONS["softplus"](v)
    return np.tanh(softplus) + v * _sigmoid(v) * 4 * _sigmoid(2 * softplus) * _sigmoid(-2 * softplus)


_DERIVATIVES = {
    None: np.ones_like,
    "relu": lambda v: v > 0,
    "relu6": lambda v: (v > 0) & (v < 6),
    "leaky_relu": lambda v, slope=0.01: np.where(v > 0, 1, slope),
    "sigmoid": lambda v: _sigmoid(v) * _sigmoid(-v),
    "tanh": lambda v: np.cosh(v) ** -2,
    "silu": lambda v: _gated(v, v, 1),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "hardsigmoid": lambda v: (np.abs(v) < 3) / 6,
    "hardswish": lambda v: np.where(v <= -3, 0, np.where(v < 3, v / 3 + 0.5, 1)),
    "elu": lambda v, alpha=1.0: np.where(v > 0, 1, alpha * np.exp(np.minimum(v, 0))),
    "softplus": _sigmoid,
    "mish": _mish,
    "quick_gelu": lambda v: _gated(v, 1.702 * v, 1.702),
}


def before_activation(dy, activation, values):
    """The gradient of `values`, which went into the activation."""
    name, *slope = activation if isinstance(activation, tuple | list) else [activation]
    return np.asarray(wide(dy) * _DERIVATIVES[name](np.clip(values, -1e4, 1e4), *slope))


def activate(dy, x, activation, *, residual=None):
    return before_activation(dy, activation, wide(x) + wide(residual, x.dtype, default=0))
