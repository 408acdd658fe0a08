"""A stand-in for the few parts of CuPy that ndnn uses, so that its CUDA back end can be tested with no GPU.

The real source strings are compiled by the host's C++ compiler (CXX, CXXFLAGS), and the real launches are run, each
CUDA thread a fibre. It says nothing about speed, or about what NVRTC, cuBLAS and a GPU would really do.
"""

import functools
import sys
from contextlib import contextmanager
from types import ModuleType

import ndnn

from . import arrays, cublas, kernels, machine
from .machine import EmulatorError

__all__ = ["EmulatorError", "emulated"]


def _module(name, **members):
    module = ModuleType(name)
    vars(module).update(members, __path__=[])
    return module


def _take_modules():
    """Remove CuPy and the back end that imported it."""
    names = [name for name in sys.modules if f"{name}.".startswith(("cupy.", "ndnn._cuda."))]
    return {name: sys.modules.pop(name) for name in names}


def _put_modules(modules):
    sys.modules.update(modules)
    ndnn._core.arrays._gpus_in_use.clear()
    package = vars(ndnn)
    package.pop("_cuda", None)
    if "ndnn._cuda" in modules:
        package["_cuda"] = modules["ndnn._cuda"]


@functools.cache
def _stand_ins():
    """The back end joins these once it is imported, so that it is imported once."""
    runtime = _module(
        "cupy.cuda.runtime",
        CUDARuntimeError=machine.CUDARuntimeError,
        getDevice=lambda: machine.current.device,
        getDeviceCount=lambda: machine.DEVICES,
    )
    cuda = _module(
        "cupy.cuda",
        runtime=runtime,
        cublas=cublas,
        get_cublas_handle=cublas.get_handle,
        Device=machine.Device,
        Stream=machine.Stream,
        Event=machine.Event,
        get_current_stream=lambda: machine.current.stream,
        Memory=arrays.Memory,
        MemoryPointer=arrays.MemoryPointer,
        MemoryPool=arrays.MemoryPool,
        get_allocator=lambda: arrays.allocators[-1],
        using_allocator=arrays.using_allocator,
    )
    cupy = _module(
        "cupy",
        __version__="13.0.0",  # the stricter about arguments
        cuda=cuda,
        ndarray=arrays.ndarray,
        asarray=arrays.asarray,
        asnumpy=arrays.asnumpy,
        from_dlpack=arrays.from_dlpack,
        get_default_memory_pool=lambda: arrays.default_pool,
        RawKernel=kernels.RawKernel,
    )
    return {module.__name__: module for module in (cupy, cuda, runtime)}


@contextmanager
def emulated(reverse=False, *, run=True):
    """Make `import cupy` give the stand-in, which is also yielded.

    `reverse` runs blocks, warps and lanes from last to first. Unless `run`, launches are only checked, and arrays hold
    nothing.
    """
    modules, displaced, settings = _stand_ins(), _take_modules(), machine.settings
    _put_modules(modules)
    machine.settings = machine.Settings(reverse, run)
    try:
        yield modules["cupy"]
    finally:
        machine.settings = settings
        modules.update(_take_modules())
        _put_modules(displaced)
