"""What ndnn runs on."""

from __future__ import annotations

from typing import cast

from .. import __version__, get_num_threads
from .._arrays import CPU
from .._cpu import CpuBackend, _runtime
from .errors import UserError, reason


def gpu_names() -> list[str]:
    """At least one name, or else a UserError that says why there is none."""
    try:
        from cupy.cuda import runtime

        return [runtime.getDeviceProperties(index)["name"].decode() for index in range(runtime.getDeviceCount())]
    except (ImportError, RuntimeError) as error:
        missing = isinstance(error, ModuleNotFoundError) and str(error.name).startswith("cupy")
        raise UserError("CuPy is not installed" if missing else f"CuPy finds no GPU: {reason(error)}") from None


def info() -> str:
    try:
        gpus = ", ".join(gpu_names())
    except UserError as error:
        gpus = f"none ({error})"
    return (
        f"ndnn {__version__}\n"
        f"instruction set: {cast(CpuBackend, CPU).isa}\n"
        f"threads: {get_num_threads()}{'' if _runtime.has_openmp else ' (built without OpenMP)'}\n"
        f"GPU: {gpus}"
    )
