"""Plans a conversion between float16 and float32, which is one of CuPy's own kernels."""

from __future__ import annotations

from .._core.conversion import ConversionProblem
from .._core.device import Kernel
from .._core.types import Array
from .runtime.device import CudaDevice
from .runtime.launch import note_step


def plan(device: CudaDevice, problem: ConversionProblem) -> Kernel:
    note_step("cupy")

    def convert(source: Array, target: Array, /) -> None:
        with device.selected():
            target[...] = source

    return convert
