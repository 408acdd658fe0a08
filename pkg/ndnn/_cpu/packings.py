"""The orders in which an `FC` keeps its weight. They only move elements, so each gives the weight back exactly."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._core.types import Array, DType, Shape
from .compiled import arrays
from .integers import round_up
from .machine import CACHE_LINE

_MOST_PADDING = 0.08  # of the weight


def _aligned(size: int, dtype: DType) -> Array:
    """`arrays.empty` aligns too, but may hand out a freed block that is an eighth too large."""
    room = np.empty(size + CACHE_LINE // dtype.itemsize, dtype)
    start = -arrays.span(room)[0] % CACHE_LINE // dtype.itemsize
    return room[start : start + size]


class Columns(NamedTuple):
    """Each column is contiguous, for dot products."""

    def pack(self, weight: Array) -> Array:
        return np.asfortranarray(weight)

    def unpack(self, packed: Array, shape: Shape) -> Array:
        return np.ascontiguousarray(packed)


class Panels(NamedTuple):
    """Dense blocks of `panel` columns, and then a narrower one of the rest."""

    panel: int
    lanes: int

    def width(self, columns: int) -> int:
        """With zeros up to a whole vector, which aligns the last panel's rows, if those take little room.

        Otherwise a row's last vector runs on into the next row. The sums in those lanes are never used.
        """
        padded = round_up(columns, self.lanes)
        return padded if padded - columns <= _MOST_PADDING * columns else columns

    def _matching_views(self, weight: Array, packed: Array) -> list[tuple[Array, Array]]:
        """The whole panels and the last one, each as a view of both arrays."""
        depth, columns = weight.shape
        count, rest = divmod(columns, self.panel)
        whole, width = count * self.panel, self.width(columns)
        panels = packed[: depth * whole].reshape(count, depth, self.panel)
        last = packed[depth * whole : depth * width].reshape(depth, width - whole)
        return [
            (weight[:, :whole].reshape(depth, count, self.panel).swapaxes(0, 1), panels),
            (weight[:, whole:], last[:, :rest]),
        ]

    def pack(self, weight: Array) -> Array:
        depth, columns = weight.shape
        packed = _aligned(depth * self.width(columns) + self.lanes, weight.dtype)  # and a vector to run on into
        packed[depth * (columns - columns % self.panel) :] = 0
        for source, target in self._matching_views(weight, packed):
            arrays.copy(source, target)
        return packed

    def unpack(self, packed: Array, shape: Shape) -> Array:
        weight = np.empty(shape, packed.dtype)
        for target, source in self._matching_views(weight, packed):
            arrays.copy(source, target)
        return weight
