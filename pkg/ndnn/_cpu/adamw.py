"""Plans a step of AdamW."""

from __future__ import annotations

from .._core.device import Kernel
from .._core.geometry import ceil_div
from .._core.problems import AdamWProblem
from .._core.verbose import announce
from .compiled import Cpu, variant
from .machine import THREADED_CYCLES

_TASK_SIZE = 8192  # elements: a few microseconds of work
_ELEMENT_CYCLES = 1.0


def plan(cpu: Cpu, problem: AdamWProblem) -> Kernel:
    announce(cpu, problem, "elementwise", ceil_div(problem.size, _TASK_SIZE))
    planned = {
        "size": problem.size,
        "task_size": _TASK_SIZE,
        "threaded": problem.size * _ELEMENT_CYCLES > THREADED_CYCLES,
    }
    return variant("adamw", cpu.isa, problem.dtype).AdamW(planned).run
