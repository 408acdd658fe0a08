"""A clock that runs as it would on many cores, by way of cores.c."""

from __future__ import annotations

import ctypes
import operator
import sys
import time
from typing import NamedTuple

from . import native

_THREADS = "ndnn._cpu.compiled.threads"
_CAPSULE_NAME = f"{_THREADS}.task_runner".encode()  # the capsule keeps its address


class Reading(NamedTuple):
    """Of the simulated clock, or the difference of two."""

    seconds: float
    in_jobs: float  # seconds
    jobs: float
    tasks: float

    def since(self, earlier: Reading) -> Reading:
        return Reading(*map(operator.sub, self, earlier))


class Simulator:
    """Make it before any kernel is imported, since each module looks up the task runner once."""

    def __init__(self) -> None:
        if "ndnn._cpu.compiled.arrays" in sys.modules:
            raise RuntimeError("ndnn's kernels are already imported, and would use real threads")
        from ndnn._cpu.compiled import threads

        self._library = native.load("cores.c")
        self._totals = (ctypes.c_double * 4).in_dll(self._library, "totals")
        signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        new_capsule = signature(("PyCapsule_New", ctypes.pythonapi))
        vars(threads)["task_runner"] = new_capsule(self._library.run_tasks, _CAPSULE_NAME, None)

    def set_cores(self, cores: int) -> None:
        import ndnn

        ndnn.set_num_threads(cores)  # planners ask for it
        ctypes.c_int.in_dll(self._library, "cores").value = cores

    def read(self) -> Reading:
        real_seconds, simulated_seconds, jobs, tasks = self._totals
        return Reading(time.perf_counter() - real_seconds + simulated_seconds, simulated_seconds, jobs, tasks)
