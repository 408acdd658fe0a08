"""NumPy by itself, for the operators that take a line or two."""

from __future__ import annotations

import numpy as np

from ..cases import Case
from ..data import Array, Data
from . import Call


def build(case: Case, d: Data) -> Call:
    def fc() -> Array:
        y = d.x @ d.weight
        y += d.bias
        return np.maximum(y, 0, out=y)

    def affine() -> Array:
        y = d.x * scale
        y += bias
        return y

    if case.op == "fc":
        return fc
    if case.op != "affine_channel":
        raise NotImplementedError
    shape = (-1,) + (1,) * (0 if case.channels_last else d.x.ndim - 2)
    scale, bias = d.scale.reshape(shape), d.bias.reshape(shape)
    return affine
