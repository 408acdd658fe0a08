"""NumPy by itself, for the operators that take a line or two."""

from __future__ import annotations

import numpy as np

from ..graph import Array
from ..workload import Workload
from . import Call, require_plain_inference


def build(w: Workload) -> Call:
    require_plain_inference(w)
    if w.case.op not in ("fc", "affine_channel"):
        raise NotImplementedError
    x, (factor, bias) = w.x, w.nodes[0].arrays.values()

    def fc() -> Array:
        y = x @ factor
        y += bias
        return np.maximum(y, 0, out=y)

    def affine() -> Array:
        y = x * factor
        y += bias
        return y

    if w.case.op == "fc":
        return fc
    shape = (-1,) + (1,) * (0 if w.case.channels_last else x.ndim - 2)
    factor, bias = factor.reshape(shape), bias.reshape(shape)
    return affine
