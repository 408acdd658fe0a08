"""Plans a conversion between float16 and float32, which takes NumPy over ten times as long."""

from __future__ import annotations

from functools import partial

from .._core.conversion import ConversionProblem
from .._core.device import Kernel
from .._core.geometry import ceil_div
from .._core.verbose import announce
from .compiled import Cpu, variant

_TASK_SIZE = 1 << 15  # elements: a few microseconds of work


def plan(cpu: Cpu, problem: ConversionProblem) -> Kernel:
    tasks = ceil_div(problem.size, _TASK_SIZE)
    announce(cpu, problem, "elementwise", tasks)
    planned = {
        "size": problem.size,
        "task_size": _TASK_SIZE,
        "source_storage": problem.dtype.num,
        "target_storage": problem.target_dtype.num,
        "threaded": tasks > 1,
    }
    return partial(variant("conversion", cpu.isa, problem.dtype).convert, planned)
