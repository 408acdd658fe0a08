"""The CUDA device: CuPy arrays, and kernels that NVRTC compiles from source strings when they are first called."""

from __future__ import annotations

from .._core.device import Device
from .._core.weights import Memo
from .planners import PLANNERS
from .runtime.device import CudaDevice

_devices = Memo()


def device_at(index: int) -> Device:
    """The one object for the GPU of that number."""
    return _devices.get(index, CudaDevice, index, PLANNERS)
