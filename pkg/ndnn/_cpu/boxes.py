"""Cuts a result of (planes, depth, height, width, channels) into boxes, for pooling and for gathers."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable

from .._core.geometry import ceil_div
from .integers import even_part
from .machine import ENOUGH_TASKS, OWN_CACHE, THREADED_CYCLES

PLANES, DEPTH, HEIGHT, WIDTH, CHANNELS = range(5)
AXES = 3  # the dimensions between the planes and the channels: axis `at` is dimension `at + 1`
PASS_BYTES = OWN_CACHE // 8  # so that a pass's result is still in cache for the next


class Boxes:
    """At first, one box holds the whole result. `cycles` is an estimate of all the work."""

    def __init__(self, shape: list[int], cycles: float) -> None:
        self.shape = shape
        self.box = shape.copy()
        self.threaded = cycles > THREADED_CYCLES
        least_task_cycles = THREADED_CYCLES / 2  # so that the least work for two threads makes two tasks
        self.wanted_tasks = min(int(cycles / least_task_cycles), ENOUGH_TASKS)

    @property
    def counts(self) -> list[int]:
        """Of boxes along each dimension."""
        return list(map(ceil_div, self.shape, self.box))

    @property
    def count(self) -> int:
        return math.prod(self.counts)

    def grid(self) -> dict[str, list[int]]:
        """The struct `Grid`."""
        return {"shape": self.shape, "box": self.box, "counts": self.counts}

    def shrink(self, dim: int, least: int, excess: Callable[[], float], unit: int = 1) -> None:
        """Cut one dimension until the box fits its cache and the tasks are enough, but not below `least`.

        `excess` tells how many times too large the box is. The cut is even, and in whole units if there is room.
        """
        while self.box[dim] > least:
            factor = max(excess(), self.wanted_tasks / self.count)
            if factor <= 1:
                break
            self.box[dim] = max(int(self.box[dim] / factor), least)
        if unit > self.box[dim]:
            unit = 1
        self.box[dim] = min(even_part(self.shape[dim], self.box[dim], unit), self.shape[dim])


class PassBoxes(Boxes, ABC):
    """Boxes that take a pass for each axis, through buffers in scratch. A round of passes takes a piece of the taps."""

    pieces: list[int]  # the most taps in a piece, for each axis

    @abstractmethod
    def reach(self) -> list[int]:
        """The shape of what one round of passes reads."""

    @abstractmethod
    def overflows_scratch(self) -> bool: ...

    @abstractmethod
    def taps_outspan_box(self, at: int) -> bool:
        """Whether the reach along this axis is due more to its piece than to the box."""

    def fit_scratch(self, cuts_channels: bool = True) -> None:
        """Halve whatever makes the box or its reach longest, until the buffers fit."""
        while self.overflows_scratch():
            extents = list(map(max, self.reach(), self.box))
            if not cuts_channels:
                extents[CHANNELS] = 0
            dim = extents.index(max(extents))
            if PLANES < dim < CHANNELS and self.taps_outspan_box(dim - 1):
                self.pieces[dim - 1] = ceil_div(self.pieces[dim - 1], 2)
            else:
                self.box[dim] = ceil_div(self.box[dim], 2)
