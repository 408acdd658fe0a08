"""The back ends that the operator suite runs on, behind one interface that takes and gives NumPy arrays."""

import dataclasses
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

import ndnn
from margins import Margins
from ndnn._core import arrays as _arrays
from ndnn._cpu.compiled import arrays as cpu_arrays
from ndnn._cpu.compiled import cpu as cpu_info
from ndnn._cpu.device import CpuDevice

ISAS = ("baseline", "avx2", "avx512")
NAMES = (*ISAS, "emulator", "emulator-reversed", "cuda")


def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except (ImportError, RuntimeError):
        return False


def default_names():
    return [*cpu_info.supported_isas, *["cuda"] * has_gpu()]


def map_arrays(function, value):
    """`value` with `function` applied to each array in it, through tuples, dicts and records."""
    if isinstance(value, tuple):
        return tuple(map_arrays(function, item) for item in value)
    if isinstance(value, dict):
        return {key: map_arrays(function, item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return type(value)(**map_arrays(function, vars(value)))
    return function(value) if hasattr(value, "strides") and not isinstance(value, np.generic) else value


class Device:
    """`device.conv(x, weight)` is `ndnn.conv` on this back end, from and to NumPy arrays, and so for each function."""

    def __init__(self, name, arrays, margins):
        self.name, self.put, self.get, self.margins = name, arrays.asarray, arrays.asnumpy, margins
        self.is_cpu = name in ISAS
        self.is_emulated = name.startswith("emulator")  # slow, and each new kernel is a C++ compile
        self.array_type = type(self.put(np.zeros(1)))

    def __getattr__(self, name):
        function = getattr(ndnn, name)
        return lambda *arguments, **options: self.call(function, *arguments, **options)

    def call(self, function, *arguments, put=None, **options):
        """Also check what holds for every call. `put` uploads one array, by default to a contiguous one."""
        inputs = []

        def upload(array):
            array = (put or self.put)(array)
            inputs.append((self.get(array).tobytes(), array))
            return array

        def download(array):
            assert type(array) is self.array_type
            assert array.flags.c_contiguous
            assert array.dtype.isnative
            return self.get(array)

        with self.margins.checked():
            result = function(*map_arrays(upload, arguments), **map_arrays(upload, options))
        for before, array in inputs:
            assert self.get(array).tobytes() == before, "an input was changed"
        return map_arrays(download, result)


@contextmanager
def activated(name):
    """Send calls to the named back end, and poison the arrays that are allocated for its kernels.

    Those arrays also have margins, within `Device.call` or `Device.margins.checked`.
    """
    with ExitStack() as stack:
        if name in ISAS:
            stack.enter_context(mock.patch.object(_arrays, "CPU", CpuDevice(name)))
            arrays = SimpleNamespace(asarray=np.asarray, asnumpy=np.asarray)
        elif name == "cuda":
            import cupy as arrays
        else:
            from emulator import emulated

            arrays = stack.enter_context(emulated(reverse=name.endswith("reversed")))
        backend, _ = _arrays.take_input(arrays.asarray(np.zeros(1)))
        margins = Margins(backend.empty, backend.span, arrays.asnumpy, name.startswith("emulator"))
        dense = backend.dense

        def dense_with_margins(array, dtype):
            """A copy may go on to serve as the result."""
            copy = dense(array, dtype)
            return array if copy is array else margins.moved(copy)

        def poisoned(shape, dtype):
            array = margins.empty(shape, dtype)
            array.fill(np.nan if dtype.kind == "f" else -1 if dtype.kind == "i" else 113)
            return array

        stack.enter_context(mock.patch.object(backend, "empty", poisoned))
        stack.enter_context(mock.patch.object(backend, "dense", dense_with_margins))
        if name in ISAS:  # for packed weights and partial sums
            stack.enter_context(mock.patch.object(cpu_arrays, "empty", poisoned))
        _arrays.replay.forget()  # a replay keeps its device's kernel and allocator
        stack.callback(_arrays.replay.forget)
        yield Device(name, arrays, margins)
