"""Plans a conversion between float16 and float32, which takes NumPy over ten times as long."""

from __future__ import annotations

from functools import partial

from .._core.conversion import ConversionProblem
from .._core.device import Kernel
from .._core.geometry import ceil_div
from .._core.verbose import announce
from .compiled import Cpu, variant
from .machine import THREADED_CYCLES

_TASK_SIZE = 1 << 15  # elements: a few microseconds of work
_ELEMENT_CYCLES = 0.35


def plan(cpu: Cpu, problem: ConversionProblem) -> Kernel:
    tasks = ceil_div(problem.size, _TASK_SIZE)
    announce(cpu, problem, "elementwise", tasks)
    planned = {
        "size": problem.size,
        "task_size": _TASK_SIZE,
        "source_storage": problem.dtype.num,
        "target_storage": problem.target_dtype.num,
        "threaded": problem.size * _ELEMENT_CYCLES > THREADED_CYCLES,
    }
    return partial(variant("conversion", cpu.isa, problem.dtype).convert, planned)
