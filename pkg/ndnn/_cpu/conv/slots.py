"""How a filter's taps become the slots of packed weights. That follows from no shape, so it is worked out once."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ..._core.types import Array, DType
from ..compiled.conv import Kernels

_MOST_FORMS = 64  # that are remembered


class AxisSlots(NamedTuple):
    """The fields of an axis's window and scheme that decide its slots."""

    kernel: int
    stride: int
    points: int
    tile: int
    pieces: int
    interleave: int

    def by_point(self) -> list[Sequence[int]]:
        """What is summed at each point: the taps of a direct axis, or else each piece's phases of the stride."""
        if self.points == 1:
            return [range(self.kernel)]
        slots = [piece * self.interleave + phase for piece in range(self.pieces) for phase in range(self.stride)]
        return [*[slots] * (self.points - 1), slots[-self.stride :][: (self.kernel - 1) % self.stride + 1]]

    def numbered(self, shared: bool) -> list[list[int]]:
        """Number those slots. If `shared`, a phase of one tap has one number, as its weight is alike at every point."""
        lone = range(self.kernel - self.stride, self.stride) if shared else ()
        numbers: dict[Any, int] = {}
        return [
            [numbers.setdefault(slot if slot in lone else (point, slot), len(numbers)) for slot in slots]
            for point, slots in enumerate(self.by_point())
        ]

    def mix_matrix(self, kernels: Kernels, shared: bool) -> Array:
        """(slots, taps): each slot is one phase of the filter, evaluated at a point."""
        if self.points == 1:
            return np.eye(self.kernel)
        finite = [0.0] + [sign * point for point in kernels.winograd_points[self.points] for sign in (1, -1)]
        steps, phases = np.divmod(np.arange(self.kernel), self.stride)
        pieces = np.minimum(steps // self.tile, self.pieces - 1)
        powers, tap_slots = steps - pieces * self.tile, pieces * self.interleave + phases
        values = [*(point**powers for point in finite), powers == powers[-1]]
        rows = {
            number: row * (tap_slots == slot)
            for row, slots, numbers in zip(values, self.by_point(), self.numbered(shared), strict=True)
            for slot, number in zip(slots, numbers, strict=True)
        }
        return np.array(list(rows.values()))


class Mixes(NamedTuple):
    """Winograd's matrices, and the place in a packed panel of each (depth, height, width) slot."""

    height: Array
    width: Array
    places: Array


@lru_cache(maxsize=_MOST_FORMS)
def places_by_point(axes: tuple[AxisSlots, ...], shared: bool) -> list[dict[tuple[int, ...], int]]:
    """Each point's slots with their places, which go by the order that points first use them."""
    places: dict[tuple[int, ...], int] = {}
    return [
        {slot: places.setdefault(slot, len(places)) for slot in itertools.product(*point)}
        for point in itertools.product(*(axis.numbered(shared) for axis in axes))
    ]


@lru_cache(maxsize=_MOST_FORMS)
def mixes_for(kernels: Kernels, axes: tuple[AxisSlots, ...], shared: bool, dtype: DType) -> Mixes:
    height, width = (axis.mix_matrix(kernels, shared).astype(dtype) for axis in axes[1:])
    places = {slot: place for point in places_by_point(axes, shared) for slot, place in point.items()}
    return Mixes(height=height, width=width, places=np.array([places[slot] for slot in sorted(places)], np.intp))
