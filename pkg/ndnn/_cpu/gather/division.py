"""What the planners of gathers and of a maximum's gradient share: their limits, and the struct of their boxes."""

from __future__ import annotations

import math
from typing import Any

from ..._core.gather import Gather, GatherProblem
from ..._core.geometry import ceil_div
from ..boxes import Boxes
from ..machine import OWN_CACHE

LONGEST_SUM = 64  # terms added in turn. Longer sums are made in pieces, whose totals are float64.
BOX_BYTES = OWN_CACHE // 2
STREAMED_ELEMENTS = 512  # fewer, cut from a longer row, come slowly from memory
_OVERLAPS_IN_A_BOX = 8  # neighbouring boxes then repeat at most an eighth of each other's work
_ELEMENT_CYCLES = 0.36  # for each that is read or written


def _described(gather: Gather) -> dict[str, Any]:
    """The struct `Gather`."""
    derived = ("sources", "targets", "most_taps", "tap_step", "stride_inverse", "margin", "width", "radius")
    period, shift = gather.period
    fields = gather._asdict() | {name: getattr(gather, name) for name in derived}
    return fields | {"axis": gather.axis._asdict(), "period": period, "shift": shift}


def least_targets(gather: Gather) -> int:
    """With fewer in a box, its neighbours would read many of the same sources."""
    period, shift = gather.period
    return max(ceil_div(_OVERLAPS_IN_A_BOX * (gather.extent - 1) * period, shift), 1)


def source_shape(problem: GatherProblem) -> list[int]:
    return [problem.outer, *(gather.sources for gather in problem.gathers), problem.inner]


def target_shape(problem: GatherProblem) -> list[int]:
    return [problem.outer, *(gather.targets for gather in problem.gathers), problem.inner]


def estimated_cycles(problem: GatherProblem) -> float:
    elements = math.prod(source_shape(problem)) + math.prod(target_shape(problem))
    return elements * _ELEMENT_CYCLES


def gather_plan(problem: GatherProblem, boxes: Boxes, in_totals: bool) -> dict[str, Any]:
    """The struct `GatherPlan`."""
    return {
        "source_shape": source_shape(problem),
        "grid": boxes.grid(),
        "gathers": list(map(_described, problem.gathers)),
        "storage": problem.dtype.num,
        "target_storage": problem.target_dtype.num,
        "in_totals": in_totals,
        "threaded": boxes.threaded,
    }
