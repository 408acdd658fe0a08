"""Device memory and arrays. Fresh memory holds NaN, and ends at an unreadable page."""

import ctypes
import math
import mmap
import operator
import os
import weakref
from contextlib import contextmanager

import numpy as np

from . import machine

_CAPACITY = 2**36
_ALIGNMENT = 16
_OUT_OF_MEMORY = 2
_pools = weakref.WeakSet()
_libc = ctypes.CDLL(None)


def _allocate(size):
    if "-fsanitize=address" in os.environ.get("CXXFLAGS", "") or not machine.settings.run:
        return np.empty(size, np.uint8)  # AddressSanitizer guards malloc's blocks, to the byte
    guard = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, guard + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    _libc.mprotect(ctypes.c_void_p(pages.ctypes.data + guard), ctypes.c_size_t(mmap.PAGESIZE), 0)
    start = (guard - size) // _ALIGNMENT * _ALIGNMENT
    return pages[start : start + size]


class _Block:
    def __init__(self, size):
        if size > _CAPACITY:
            raise MemoryError(f"out of memory allocating {size} bytes")
        self.bytes, self.device_id = _allocate(size), machine.current.device
        self.ptr = self.bytes.ctypes.data if size else 0
        if machine.settings.run:
            self.bytes.fill(0xFF)


class Memory(_Block):
    """Straight from the device, which has none while a pool holds it all."""

    def __init__(self, size):
        if size > _CAPACITY or any(machine.current.device in pool.hoards for pool in _pools):
            raise machine.CUDARuntimeError(_OUT_OF_MEMORY)
        super().__init__(size)


class MemoryPool:
    """Blocks are always fresh. A pool keeps memory from others only after `hoard`."""

    def __init__(self):
        self.hoards = {}
        _pools.add(self)

    def malloc(self, size):
        return MemoryPointer(_Block(size), 0)

    def hoard(self, user):
        """Not in CuPy. Take all of the current device's free memory, which is in use for as long as `user` lives."""
        self.hoards[machine.current.device] = weakref.ref(user)

    def free_all_blocks(self):
        user = self.hoards.get(machine.current.device)
        if user and user() is None:
            del self.hoards[machine.current.device]


default_pool = MemoryPool()
allocators = [default_pool.malloc]  # the last is in use


@contextmanager
def using_allocator(allocator):
    allocators.append(allocator)
    try:
        yield
    finally:
        allocators.pop()


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id


def _operand(value):
    """What one of CuPy's own kernels would read."""
    if isinstance(value, np.ndarray):
        raise TypeError("a NumPy array cannot be mixed with device arrays")
    if not isinstance(value, ndarray):
        return value
    machine.check_current(value.data.device_id)
    if not (value.host.flags.aligned and value.dtype.isnative):
        raise machine.EmulatorError("CuPy's kernels need aligned elements in native byte order")
    return value.host


def _arithmetic(function):
    def method(*operands):
        with np.errstate(all="ignore"):
            return asarray(function(*map(_operand, operands)))

    return method


class ndarray:
    __array_ufunc__ = None

    def __init__(self, shape, dtype, memptr=None, strides=None):
        self.data = memptr or allocators[-1](math.prod(shape) * np.dtype(dtype).itemsize)
        self.host = np.ndarray(shape, dtype, self.data.mem.bytes, self.data.ptr - self.data.mem.ptr, strides)
        self.base = None

    def __getattr__(self, name):
        if name in ("shape", "strides", "dtype", "ndim", "size", "itemsize", "nbytes", "flags"):
            return getattr(self.host, name)
        raise AttributeError(f"the emulator's array has no {name}")

    def _view(self, host):
        offset = host.ctypes.data - self.data.mem.ptr if host.size else 0
        view = ndarray(
            host.shape, host.dtype, MemoryPointer(self.data.mem, offset), host.strides if host.size else None
        )
        view.base = self if self.base is None else self.base
        return view

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        return self._view(self.host[key if ... in key else (*key, ...)])

    def __setitem__(self, key, value):
        key = tuple(map(_operand, key)) if isinstance(key, tuple) else _operand(key)
        with np.errstate(all="ignore"):
            _operand(self)[key] = _operand(value)

    def __iadd__(self, other):
        self[...] = self + other
        return self

    def __len__(self):
        return len(self.host)

    def __array__(self, *arguments, **options):
        raise TypeError("implicit conversion to a NumPy array is not allowed")

    def __dlpack_device__(self):
        return 2, self.data.device_id

    def __dlpack__(self, *, stream):
        return self

    __add__, __sub__, __mul__ = map(_arithmetic, (operator.add, operator.sub, operator.mul))
    __radd__, __rmul__ = __add__, __mul__
    __neg__, __pow__ = map(_arithmetic, (operator.neg, operator.pow))

    def __float__(self):
        return float(self.get())

    def sum(self):
        return asarray(_operand(self).sum())

    def argmax(self, axis):
        return asarray(_operand(self).argmax(axis))

    def tolist(self):
        return self.get().tolist()

    @property
    def device(self):
        return machine.Device(self.data.device_id)

    @property
    def T(self):
        return self.transpose()

    def transpose(self, *axes):
        return self._view(self.host.transpose(*axes))

    def reshape(self, *shape):
        return self._view(self.host.reshape(*shape)) if self.flags.c_contiguous else asarray(self.host.reshape(*shape))

    def view(self, dtype):
        return self._view(self.host.view(dtype))

    def astype(self, dtype, order="K"):
        with np.errstate(all="ignore"):
            return asarray(_operand(self).astype(dtype))

    def fill(self, value):
        _operand(self).fill(value)

    def set(self, array):
        _operand(self)[...] = array

    def get(self):
        machine.current.stream.synchronize()
        return self.host.copy()


def asarray(array):
    array = np.asarray(array)
    copy = ndarray(array.shape, array.dtype.newbyteorder("="))
    copy.set(array)
    return copy


def asnumpy(array):
    return array.get() if isinstance(array, ndarray) else np.asarray(array)


def from_dlpack(tensor):
    """An emulated tensor's `__dlpack__` gives an array. The result's `data` alone keeps the tensor alive."""
    array = tensor.__dlpack__(stream=machine.current.stream)
    data = MemoryPointer(array.data.mem, array.data.ptr - array.data.mem.ptr)
    data.tensor = tensor
    return ndarray(array.shape, array.dtype, data, array.strides)
