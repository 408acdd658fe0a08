"""What ndnn runs on."""

from __future__ import annotations

from typing import cast

from .. import __version__, get_num_threads
from .._core.arrays import CPU
from .._cpu.compiled import threads
from .._cpu.device import CpuDevice
from .errors import UserError, reason


def count_gpus() -> int:
    """At least 1, or else a UserError that says why there is none."""
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount()  # raises rather than give 0
    except (ImportError, RuntimeError) as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        raise UserError("CuPy is not installed" if missing else f"CuPy finds no GPU: {reason(error)}") from None


def _gpus() -> str:
    try:
        count = count_gpus()
    except UserError as error:
        return f"none ({error})"
    import cupy

    return ", ".join(cupy.cuda.runtime.getDeviceProperties(index)["name"].decode() for index in range(count))


def info() -> str:
    return (
        f"ndnn {__version__}\n"
        f"instruction set: {cast(CpuDevice, CPU).isa}\n"
        f"threads: {get_num_threads()}{'' if threads.has_openmp else ' (built without OpenMP)'}\n"
        f"GPU: {_gpus()}"
    )
