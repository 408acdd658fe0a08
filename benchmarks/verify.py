"""What a case should give, by the tests' float64 reference, and how far a result is from that."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from .cases import Case
from .data import EPSILON, Array, Data
from .graph import nodes

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

import reference
from accuracy import BOUNDS

_DEPTH_ALLOWANCE = {"block": 2, "block_training": 2, "resnet18": 10}


def _pool(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x, k, stride, pad: function(x, k, stride, pad)


# Each node of a graph, on channels-first values.
_OPERATORS: dict[str, Callable[..., Any]] = {
    "conv": lambda x, pad, **rest: reference.conv(x, padding=pad, **rest),
    "fc": reference.fc,
    "relu": lambda x: reference.activate(x, "relu"),
    "add": np.add,
    "flatten": lambda x: x.reshape(len(x), -1),
    "max_pool": _pool(reference.max_pool),
    "max_pool_index": _pool(reference.max_pool),
    "avg_pool": _pool(reference.avg_pool),
    "adaptive_avg_pool": lambda x, size, **_: reference.adaptive_avg_pool(x, size),
    "adaptive_max_pool": lambda x, size, **_: reference.adaptive_max_pool(x, size),
    "instance_norm": lambda x, scale, bias, **_: reference.instance_norm(x, scale, bias, epsilon=EPSILON),
    "batch_norm_training": lambda x, **arrays: reference.batch_norm_training(x, **arrays, epsilon=EPSILON)[0],
    "batch_norm": lambda x, **arrays: reference.batch_norm(x, **arrays, epsilon=EPSILON),
    "affine_channel": lambda x, scale, bias, **_: reference.affine_channel(x, scale, bias),
}


def expected(case: Case, data: Data) -> Array:
    values = [(np.moveaxis(data.x, -1, 1) if case.channels_last else data.x).astype(np.float64, order="C")]
    for op, inputs, attrs in nodes(case, data):
        values.append(_OPERATORS[op](*(values[i] for i in inputs), **attrs))
    return np.moveaxis(values[-1], 1, -1) if case.channels_last else values[-1]


def bound(case: Case) -> float:
    """ndnn's documented bound, as a fraction of the largest magnitude in the result."""
    return BOUNDS[np.dtype(case.dtype).type] * _DEPTH_ALLOWANCE.get(case.op, 1)


def excess(case: Case, got: Array, want: Array) -> float:
    """The error as a multiple of that bound."""
    if got.shape != want.shape:
        return np.inf
    return float(np.abs(got - want).max() / np.abs(want).max() / bound(case))
