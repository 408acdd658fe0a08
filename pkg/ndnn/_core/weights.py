"""A product's parameters, and the store of their packed forms."""

from __future__ import annotations

import os
from _thread import RLock  # importing threading would take 2 ms
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from .types import Array, DType, Shape

T = TypeVar("T")


class Memo:
    """Values that are built once each, whichever thread asks first. Only those who ask for the same one wait."""

    _process = object()  # another in a forked child, where the threads that held locks do not exist

    def __init__(self) -> None:
        self._values: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, RLock] = {}

    def get(self, key: Hashable, build: Callable[..., T], *arguments: Any) -> T:
        if (value := self._values.get(key)) is not None:
            return value
        lock_key = Memo._process, key
        with self._locks.setdefault(lock_key, RLock()):
            if key not in self._values:
                self._values[key] = build(*arguments)
            self._locks.pop(lock_key, None)
        return self._values[key]


os.register_at_fork(after_in_child=lambda: setattr(Memo, "_process", object()))


class Packing(Hashable, Protocol):
    """An order of a matrix's elements that loses none of them."""

    def pack(self, weight: Array) -> Array: ...

    def unpack(self, packed: Array, shape: Shape) -> Array: ...


class StoredMatrix:
    """A host matrix that nobody else holds. Once it is packed in its own type, that form takes its place."""

    def __init__(self, matrix: Array) -> None:
        self.shape, self.dtype = matrix.shape, matrix.dtype
        self._recover: Callable[[], Array] = lambda: matrix  # replaced in one step, so other threads need no lock
        self._forms = Memo()

    def plain(self, dtype: DType) -> Array:
        """Dense, and not to be written."""
        with np.errstate(all="ignore"):
            return np.ascontiguousarray(self._recover(), dtype)

    def packed(self, packing: Packing, dtype: DType) -> Array:
        return self._forms.get((packing, dtype), self._pack, packing, dtype)

    def _pack(self, packing: Packing, dtype: DType) -> Array:
        packed = packing.pack(self.plain(dtype))
        if dtype == self.dtype:
            self._recover = partial(packing.unpack, packed, self.shape)
        return packed


class Weights:
    """The parameters of `product(x, weight) * scale + bias`. The last two are per output channel, in the wide type.

    For `fc`, `weight` is a `Device.matrix` and there is no scale. For `conv`, it is (out, in / groups, *kernel).
    """

    __slots__ = ("bias", "packed", "scale", "stored", "weight")

    def __init__(
        self,
        weight: Array,
        scale: Array | None,
        bias: Array | None,
        packed: Memo | None = None,
        stored: StoredMatrix | None = None,
    ) -> None:
        self.weight, self.scale, self.bias = weight, scale, bias
        self.packed = packed  # in a prepared problem, where a planner keeps its own forms of the weights
        self.stored = stored  # in a prepared `fc` on the CPU, where `weight` is None


def bind(kernel: Any, weights: Weights) -> Callable[..., None]:
    """The kernel as a function of `(x, residual, y)`. Its own `bind`, if any, looks up a layer's weights once."""
    if weights.packed and hasattr(kernel, "bind"):
        return kernel.bind(weights)
    return lambda x, residual, y: kernel(x, weights, residual, y)
