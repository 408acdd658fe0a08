"""`RawKernel`: compiles CUDA source for the host, and checks what a real launch does not."""

import ctypes
import functools
import hashlib
import math
import os
import shlex
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np

from . import machine
from .arrays import ndarray
from .machine import EmulatorError

_HERE = Path(__file__).parent
_CACHE = Path(os.environ.get("NDNN_EMULATOR_CACHE", _HERE.parents[2] / "build" / "emulator"))
_FLAGS = "-std=c++17 -O1 -shared -fPIC -pipe -w -fvisibility=hidden -fno-strict-aliasing -fno-exceptions"
# Linking the standard libraries would be half of a small kernel's time. A kernel finds them when it is loaded, among
# the scheduler's.
_KERNEL_FLAGS = "-fsanitize=alignment -fsanitize-undefined-trap-on-error -nostdlib"
_KERNEL_FLAGS += " -march=native -ffp-contract=fast -fexpensive-optimizations"  # fuse multiply-adds, as NVRTC does
_LARGEST_GRID, _LARGEST_BLOCK, _MOST_THREADS = (2**31 - 1, 65535, 65535), (1024, 1024, 64), 1024
_one_launch_at_a_time = threading.Lock()


def _library(source, flags="", mode=ctypes.RTLD_LOCAL):
    """Compiled once for each source and command, and kept on disk."""
    compiler = shlex.split(f"{os.environ.get('CXX', 'c++')} {_FLAGS} {flags} {os.environ.get('CXXFLAGS', '')}")
    path = _CACHE / f"{hashlib.sha256(f'{compiler}{source}'.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        _CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=_CACHE) as folder:
            built = Path(folder) / path.name
            command = [*compiler, "-x", "c++", "-", "-o", built]
            done = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
            if done.returncode:
                raise EmulatorError(done.stderr)
            built.replace(path)
    return ctypes.CDLL(str(path), mode)


def _text(name):
    return (_HERE / name).read_text()


@functools.cache
def _scheduler():
    flags = "-U_FORTIFY_SOURCE -Wl,--no-as-needed"
    library = _library(_text("scheduler.h") + _text("scheduler.cpp"), flags, ctypes.RTLD_GLOBAL)
    library.run_grid.restype = ctypes.c_char_p
    return library


def _passed(value):
    """The C type and the bytes that CuPy makes of an argument."""
    if isinstance(value, ndarray):
        machine.check_current(value.data.device_id)
        kind = value.dtype.kind.replace("b", "u")  # kernels read bool as bytes, since any but 0 may stand for true
        return f"{kind}{value.itemsize}*", np.array(value.data.ptr, np.uint64)
    if isinstance(value, np.ndarray) and value.size != 1:
        raise TypeError("only NumPy arrays of size one can be passed by value")
    if not isinstance(value, int | float | np.generic | np.ndarray):
        raise EmulatorError(f"a {type(value).__name__} is not an argument in every version of CuPy")
    value = np.asanyarray(value)
    return f"{value.dtype.kind}{value.itemsize}", value


class RawKernel:
    def __init__(self, code, name, options=()):
        self.code, self.name, self.options, self.kernel = code, name, options, self

    @functools.cached_property
    def _compiled(self):
        _scheduler()
        ptx = getattr(sys.modules.get("ndnn._cuda.runtime.ptx"), "PTX", None)
        code = self.code.replace(ptx, _text("ptx_twins.h")) if ptx else self.code
        library = _library(f"{_text('scheduler.h')}{_text('cuda.h')}{code}\nEXPORT({self.name})", _KERNEL_FLAGS)
        words = (ctypes.c_int * 256)()
        count = library.describe_parameters(words)
        triples = np.reshape(words[: 3 * count], (count, 3))
        return library, [f"{chr(kind)}{size}{'*' * pointer}" for kind, size, pointer in triples]

    def _check_types(self, passed):
        parameters = self._compiled[1]
        if len(passed) != len(parameters):
            raise EmulatorError(f"{self.name} takes {len(parameters)} arguments, not {len(passed)}")
        for number, (expected, (given, value)) in enumerate(zip(parameters, passed, strict=True)):
            null = expected.endswith("*") and given == "i8" and value == 0
            if not (given == expected or null or (expected == "V0*" and given.endswith("*"))):
                raise EmulatorError(f"argument {number} of {self.name} is {given}; the kernel takes {expected}")

    def __call__(self, grid, block, args):
        for name, sizes, limits in (("grid", grid, _LARGEST_GRID), ("block", block, _LARGEST_BLOCK)):
            if not all(1 <= size <= limit for size, limit in zip(sizes, limits, strict=False)):
                raise EmulatorError(f"{self.name} is launched with {name} {sizes}; the limits are 1 and {limits}")
        if math.prod(block) > _MOST_THREADS:
            raise EmulatorError(f"{self.name} is launched with block {block}; the limit is {_MOST_THREADS} threads")
        if math.prod(grid) != grid[0] or math.prod(block) != block[0]:
            raise NotImplementedError("the emulator runs grids and blocks of one axis")
        passed = list(map(_passed, args))
        if not machine.settings.run:
            return
        with _one_launch_at_a_time:
            self._check_types(passed)
            library = self._compiled[0]
            addresses = (ctypes.c_void_p * len(passed))(*(value.__array_interface__["data"][0] for _, value in passed))
            entries, flush = (library.start_block, library.run_thread), "typedef double Wide" not in self.code
            fault = _scheduler().run_grid(*entries, addresses, grid[0], block[0], machine.settings.reverse, flush)
        if fault:
            raise EmulatorError(f"{self.name}: {fault.decode()}")
