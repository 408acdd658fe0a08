"""What a case should give, in float64 and plain NumPy. Values are channels last inside."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np

from .cases import Case
from .data import EPSILON, Array, Data
from .graph import nodes

TOLERANCE = {"float16": 1e-3, "float32": 1e-5, "float64": 1e-12}  # of the largest magnitude in the result
DEPTH_ALLOWANCE = {"block": 2, "block_training": 2, "resnet18": 10}


def _taps(x: Array, k: int, stride: int, pad: int, dilation: int = 1, fill: float = 0) -> Iterator[Array]:
    """For each position in the kernel, the elements that it reads."""
    x = np.pad(x, [(0, 0), *[(pad, pad)] * (x.ndim - 2), (0, 0)], constant_values=fill)
    axes = [[slice(j * dilation, size - (k - 1 - j) * dilation, stride) for j in range(k)] for size in x.shape[1:-1]]
    return (x[(slice(None), *index)] for index in itertools.product(*axes))


def _conv(x: Array, weight: Array, bias: Array | None, stride: int, pad: int, dilation: int, groups: int) -> Array:
    depth = weight.shape[1]
    matrices = weight.reshape(groups, len(weight) // groups, depth, -1).transpose(3, 0, 2, 1).copy()
    y: Any = 0
    for tap, matrix in zip(_taps(x, weight.shape[2], stride, pad, dilation), matrices, strict=True):
        rows = tap.reshape(-1, groups, depth)
        y += rows * matrix[:, 0] if depth == 1 else (rows.swapaxes(0, 1) @ matrix).swapaxes(0, 1)
    return y.reshape(*tap.shape[:-1], -1) + (0 if bias is None else bias)


def _max_pool(x: Array, k: int, stride: int, pad: int) -> Array:
    return reduce(np.maximum, _taps(x, k, stride, pad, fill=-np.inf))


def _avg_pool(x: Array, k: int, stride: int, pad: int) -> Array:
    total, count = (reduce(np.add, _taps(array, k, stride, pad)) for array in (x, np.ones_like(x[:1, ..., :1])))
    return total / count


def _adaptive(x: Array, size: int, reduction: Callable[..., Any]) -> Array:
    for axis, length in enumerate(x.shape[1:-1], 1):
        windows = (range(i * length // size, -(-(i + 1) * length // size)) for i in range(size))
        x = np.stack([reduction(x.take(window, axis), axis) for window in windows], axis)
    return x


def _norm(x: Array, scale: Array, bias: Array, mean: Array, var: Array) -> Array:
    return (x - mean) / np.sqrt(var + EPSILON) * scale + bias


def _standardize(x: Array, first_axis: int, scale: Array, bias: Array, **_: Array) -> Array:
    axes = tuple(range(first_axis, x.ndim - 1))
    return _norm(x, scale, bias, x.mean(axes, keepdims=True), x.var(axes, keepdims=True))


_OPERATORS: dict[str, Callable[..., Any]] = {
    "conv": _conv,
    "fc": lambda x, weight, bias: x @ weight + bias,
    "relu": lambda x: np.maximum(x, 0),
    "add": np.add,
    "flatten": lambda x: x.reshape(len(x), -1),
    "max_pool": _max_pool,
    "max_pool_index": _max_pool,
    "avg_pool": _avg_pool,
    "adaptive_avg_pool": lambda x, size, **_: _adaptive(x, size, np.mean),
    "adaptive_max_pool": lambda x, size, **_: _adaptive(x, size, np.max),
    "instance_norm": lambda x, **arrays: _standardize(x, 1, **arrays),
    "batch_norm_training": lambda x, **arrays: _standardize(x, 0, **arrays),
    "batch_norm": _norm,
    "affine_channel": lambda x, scale, bias, **_: x * scale + bias,
}


def expected(case: Case, data: Data) -> Array:
    values = [(data.x if case.channels_last else np.moveaxis(data.x, 1, -1)).astype(np.float64, order="C")]
    for op, inputs, attrs in nodes(case, data):
        wide = {key: a.astype(np.float64) if isinstance(a, np.ndarray) else a for key, a in attrs.items()}
        values.append(_OPERATORS[op](*(values[i] for i in inputs), **wide))
    return values[-1] if case.channels_last else np.moveaxis(values[-1], -1, 1)


def excess(case: Case, got: Array, want: Array) -> float:
    """The error as a multiple of ndnn's documented bound."""
    if got.shape != want.shape:
        return np.inf
    bound = TOLERANCE[case.dtype] * DEPTH_ALLOWANCE.get(case.op, 1)
    return float(np.abs(got - want).max() / np.abs(want).max() / bound)
