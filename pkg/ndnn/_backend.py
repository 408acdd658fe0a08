"""The contract between the front end and a back end.

A back end turns a problem (shapes and options, never arrays) into a kernel, which the front end memoises and calls
from any thread. Making a kernel takes time and memory that do not grow with the result, which may yet be refused.

Kernels trust their arguments. Unless stated, arrays are on the back end's device, dense (C-contiguous, aligned, in
native byte order) and of the problem's type; only their size matters, not their shape. The result `y` is never empty,
and overlaps no input.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

Array: TypeAlias = Any  # a NumPy or a CuPy array
DType: TypeAlias = "np.dtype[Any]"
Shape: TypeAlias = tuple[int, ...]
T = TypeVar("T")

FLOAT16, FLOAT32, FLOAT64, INT32 = map(np.dtype, ("float16", "float32", "float64", "int32"))
# The type of sums, statistics and a product's bias, for each type of data.
WIDE: dict[DType, DType] = {FLOAT16: FLOAT32, FLOAT32: FLOAT32, FLOAT64: FLOAT64}


class Axis(NamedTuple):
    """Windows along one spatial axis: tap `j` of output `i` reads `i * stride + j * dilation - before`."""

    size: int = 1
    out: int = 1
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0


Axes: TypeAlias = tuple[Axis, ...]  # always three; lower ranks are led by Axis()


class FCProblem(NamedTuple):
    dtype: DType
    rows: int
    depth: int  # at least 1
    columns: int
    relu: bool
    prepared: bool  # whether the weights serve many calls, so that work on them is free


class ConvProblem(NamedTuple):
    dtype: DType
    batch: int
    in_channels: int  # at least 1, though a padded axis may have size 0
    out_channels: int
    groups: int
    axes: Axes
    x_channels_last: bool
    y_channels_last: bool  # the residual's layout too
    relu: bool
    prepared: bool


class NormProblem(NamedTuple):
    """`x` seen as (samples, outer, channels, inner). Moments are taken over `outer` and `inner`."""

    dtype: DType
    samples: int
    outer: int
    channels: int
    inner: int
    relu: bool


class PoolProblem(NamedTuple):
    """`x` seen as (outer, depth, height, width, inner). Every window holds an element of `x`."""

    dtype: DType
    outer: int
    axes: Axes
    inner: int
    average: bool  # or else the maximum
    adaptive: bool  # if so, only each axis's `size` and `out` count
    exclusive: bool
    indices: bool


class Memo:
    """Values that are built once each, whichever thread asks first. Only those who ask for the same one wait."""

    _process = object()  # another in a forked child, where the threads that held locks do not exist

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.RLock] = {}

    def get(self, key: Hashable, build: Callable[..., T], *arguments: Any) -> T:
        if key not in self._values:
            lock_key = Memo._process, key
            with self._locks.setdefault(lock_key, threading.RLock()):
                if key not in self._values:
                    self._values[key] = build(*arguments)
                self._locks.pop(lock_key, None)
        return self._values[key]


os.register_at_fork(after_in_child=lambda: setattr(Memo, "_process", object()))


class Weights:
    """The parameters of `product(x, weight) * scale + bias`. The last two are per output channel, in the wide type.

    For `fc`, `weight` is a `Backend.matrix` and there is no scale. For `conv`, it is (out, in / groups, *kernel).
    """

    __slots__ = ("bias", "packed", "scale", "weight")

    def __init__(self, weight: Array, scale: Array | None, bias: Array | None, packed: Memo | None = None) -> None:
        self.weight, self.scale, self.bias = weight, scale, bias
        self.packed = packed  # in a prepared problem, where the back end keeps its own forms of the weights


class FCKernel(Protocol):
    def __call__(self, x: Array, weights: Weights, y: Array, /) -> None: ...


class ConvKernel(Protocol):
    def __call__(self, x: Array, weights: Weights, residual: Array | None, y: Array, /) -> None:
        """`y` may be the very memory of `residual`."""


class AffineKernel(Protocol):
    def __call__(
        self,
        x: Array,
        mean: Array | None,
        var: Array | None,
        scale: Array | None,
        bias: Array | None,
        epsilon: float,
        residual: Array | None,
        y: Array,
        /,
    ) -> None:
        """`(x - mean) / sqrt(var + epsilon) * scale + bias + residual`. `mean` and `var` are None together.

        Each per-channel array has any of the three float types. `y` may be the very memory of `x` or `residual`.
        """


class StandardizeKernel(Protocol):
    def __call__(
        self,
        x: Array,
        scale: Array | None,
        bias: Array | None,
        epsilon: float,
        residual: Array | None,
        y: Array,
        stats: Array | None,
        running: tuple[Array, Array, float] | None,
        /,
    ) -> None:
        """As AffineKernel, by the moments of `x` itself. A constant channel gives its bias, even with epsilon 0.

        `stats` is (3, samples, channels) in the wide type, for the mean, variance and invstd. With `running`, which
        is (mean, var, momentum), there is one sample, and two more rows for the new running mean and variance.
        """


class PoolKernel(Protocol):
    def __call__(self, x: Array, y: Array, indices: Array | None, /) -> None: ...


class Backend(Hashable, Protocol):
    """One device. There is one object for each, so it serves as a key."""

    name: str  # "cpu", "cuda:0"
    cached_bytes: int  # a model takes a batch in parts whose activations are about this large

    def selected(self) -> AbstractContextManager[Any]:
        """Make the device current, for arithmetic on its arrays. The other methods and the kernels need no help."""

    def owns(self, value: object) -> bool:
        """Whether `value` is of this back end's own array type."""

    def holds(self, value: object) -> bool:
        """Whether `value` is of exactly that type, and on this device. A quick test."""

    def is_ready(self, value: object, /) -> bool:
        """Whether this device holds `value`, and it is dense and of a float type, as kernels need. A quick test."""

    def view(self, tensor: Any) -> Array:
        """A DLPack tensor of this device, without a copy."""

    def upload(self, array: np.ndarray[Any, Any]) -> Array:
        """A dense host array on this device, for one call."""

    def store(self, array: np.ndarray[Any, Any]) -> Array:
        """A dense host array on this device, for a layer to keep: ready on any stream."""

    def download(self, array: Array) -> np.ndarray[Any, Any]: ...

    def empty(self, shape: Shape, dtype: DType, /) -> Array: ...

    def dense(self, array: Array, dtype: DType, /) -> Array:
        """`array` itself if it is dense and of that type, or else a copy that is."""

    def matrix(self, array: Array, dtype: DType, /) -> Array:
        """As `dense`, for two axes, but any positive strides will do if one of them is a single element."""

    def is_dense(self, array: Array) -> bool: ...

    def span(self, array: Array) -> tuple[int, int]:
        """The address of the lowest byte of a non-empty array, and the one past its highest."""

    def abs_max(self, array: Array) -> Array:
        """The largest magnitude in a non-empty array, or NaN if it holds one: 0-d, in the wide type."""

    def fold_norm(
        self, mean: Array, var: Array, scale: Array | None, bias: Array | None, epsilon: float, dtype: DType
    ) -> tuple[Array, Array]:
        """The scale and bias, in the wide type of `dtype`, that stand for a norm. Its arrays have any float type."""

    def fc(self, problem: FCProblem) -> FCKernel: ...

    def conv(self, problem: ConvProblem) -> ConvKernel: ...

    def affine(self, problem: NormProblem) -> AffineKernel: ...

    def standardize(self, problem: NormProblem) -> StandardizeKernel: ...

    def pool(self, problem: PoolProblem) -> PoolKernel: ...
