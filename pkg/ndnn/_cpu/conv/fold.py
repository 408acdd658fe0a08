"""Plans the adjoint of padding."""

from __future__ import annotations

from functools import partial

from ..._core.device import Kernel
from ..._core.geometry import ceil_div
from ..._core.problems import FoldPaddingProblem
from ..._core.verbose import announce
from ..compiled import Cpu, variant
from ..integers import even_part

_TASK_SIZE = 1 << 15  # elements: some tens of microseconds of work


def plan(cpu: Cpu, problem: FoldPaddingProblem) -> Kernel:
    depth, height, width = problem.axes
    rows, inner = problem.outer * depth.size * height.size, problem.inner
    # Each task looks through the whole of a row's padding, so it takes at least as many pixels.
    task_width = even_part(width.size, max(_TASK_SIZE // inner, width.before + width.after))
    task_rows = max(_TASK_SIZE // (width.size * inner), 1) if task_width == width.size else 1
    tasks = ceil_div(rows, task_rows) * ceil_div(width.size, task_width)
    announce(cpu, problem, "compensated sums", tasks)
    planned = {
        "axes": [axis._asdict() for axis in problem.axes],
        "mode": problem.mode,
        "storage": problem.dtype.num,
        "inner": inner,
        "rows": rows,
        "task_rows": task_rows,
        "task_width": task_width,
        "tasks": tasks,
    }
    return partial(variant("conv", cpu.isa, problem.dtype).fold_padding, planned)
