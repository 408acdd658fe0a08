"""One GPU's arrays, and how long their memory must live.

CuPy's pool hands a freed block straight back to the stream that allocated it. That is safe for whatever one call
allocates and uses on the current stream. Layers' weights and other libraries' tensors need more: see `lasting`, `view`.
"""

from __future__ import annotations

import gc
import math
import weakref
from collections import deque
from contextlib import AbstractContextManager, suppress
from typing import Any

import cupy
import numpy as np
from cupy.cuda.runtime import CUDARuntimeError, getDevice

from ..._core.device import AdjointPrices, Planners
from ..._core.types import BYTE, WIDE, Array, DType, Shape
from ..machine import VECTOR_BYTES

LARGEST_INT = 2**31 - 1
_FIRST_WITH_TF32 = 80  # compute capability 8.0
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation


class CudaDevice:
    merges_phases = False
    widens_weights = False
    # Estimates, not timings: a scatter reuses no load, and a phase's two launches take about 10 us.
    adjoint_prices = AdjointPrices(
        phase=5e7,
        weight=20,
        staged=20,
        placed=20,
        broadcast=4,
        skips_padding=False,
        short_sum=0,
        start=5e7,
        read=0,
        product=16,
        addition=256,
        row=0,
        pixel=0,
        result=100,
    )

    def __init__(self, index: int, planners: Planners) -> None:
        self.index, self.name, self.planners = index, f"cuda:{index}", planners
        self._device = cupy.cuda.Device(index)
        self.processors: int = self._device.attributes["MultiProcessorCount"]
        self.has_tf32 = int(self._device.compute_capability) >= _FIRST_WITH_TF32
        self._borrowed: deque[tuple[Any, Any]] = deque()  # (event, memory that a stream may read until then)

    def selected(self) -> AbstractContextManager[Any]:
        return self._device

    def owns(self, value: object) -> bool:
        return isinstance(value, cupy.ndarray)

    def holds(self, value: Any) -> bool:
        return type(value) is cupy.ndarray and value.data.device_id == self.index

    def is_ready(self, value: Any, /) -> bool:
        if type(value) is not cupy.ndarray:
            return False
        data = value.data
        placed = data.device_id == self.index and not data.ptr % VECTOR_BYTES
        return placed and value.dtype in WIDE and value.flags.c_contiguous

    def view(self, tensor: Any) -> Array:
        with self._device:
            array = cupy.from_dlpack(tensor)
            # The producer knows nothing of our stream, and may reuse the memory as soon as the last view has gone.
            weakref.finalize(array, self._keep_until_read, array.data, cupy.cuda.get_current_stream()).atexit = False
        return array

    def _keep_until_read(self, memory: Any, stream: Any) -> None:
        with self._device:
            self._borrowed.append((stream.record(cupy.cuda.Event(disable_timing=True)), memory))
        self._release_borrowed()

    def _release_borrowed(self) -> None:
        """Takes no lock, since a finaliser can run while its own thread would hold it."""
        with suppress(IndexError):
            while (oldest := self._borrowed.popleft())[0].done:
                pass
            self._borrowed.appendleft(oldest)

    def upload(self, array: np.ndarray[Any, Any]) -> Array:
        with self._device:
            return cupy.asarray(array)

    def store(self, array: np.ndarray[Any, Any]) -> Array:
        stored = self.lasting(array.shape, array.dtype)
        if array.size:
            with self._device:
                stored.set(array)
            self.wait()
        return stored

    def lasting(self, shape: Shape, dtype: DType) -> Array:
        """An array for many streams to read. It lies outside the pool: freeing it waits for all of them."""
        with self._device:
            # The steps that CuPy's own pool takes when the device is full.
            for make_room in (None, _free_pools, _free_garbage):
                if make_room:
                    make_room()
                try:
                    memory = cupy.cuda.Memory(math.prod(shape) * dtype.itemsize)
                except CUDARuntimeError as error:
                    if error.status != _OUT_OF_MEMORY:
                        raise
                else:
                    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))
        raise MemoryError(f"{self.name} has no room for {dtype} weights of shape {shape}")

    def wait(self) -> None:
        """Let the current stream finish, so that other streams see what it wrote."""
        with self._device:
            cupy.cuda.get_current_stream().synchronize()

    def download(self, array: Array) -> np.ndarray[Any, Any]:
        with self._device:
            return self.dense(array, array.dtype.newbyteorder("=")).get()

    def empty(self, shape: Shape, dtype: DType, /) -> Array:
        if self._borrowed:
            self._release_borrowed()
        if getDevice() == self.index:
            return cupy.ndarray(shape, dtype)
        with self._device:
            return cupy.ndarray(shape, dtype)

    def is_dense(self, array: Array) -> bool:
        return array.flags.c_contiguous and not array.data.ptr % VECTOR_BYTES and array.dtype.isnative

    def copy(self, source: Array, target: Array, /) -> None:
        with self._device:
            target[...] = source

    def dense(self, array: Array, dtype: DType, /) -> Array:
        if array.dtype == dtype and array.flags.c_contiguous and not array.data.ptr % VECTOR_BYTES:
            return array
        with self._device:
            return (array if _has_plain_elements(array) else _copied_by_bytes(array)).astype(dtype, order="C")

    def matrix(self, array: Array, dtype: DType, /) -> Array:
        if array.dtype == dtype and _has_plain_elements(array):
            (rows, columns), (down, across), item = array.shape, array.strides, dtype.itemsize
            # cuBLAS wants lines that do not overlap, an int apart.
            if across == item and columns <= down // item <= LARGEST_INT:
                return array
            if down == item and rows <= across // item <= LARGEST_INT:
                return array
        return self.dense(array, dtype)

    def span(self, array: Array) -> tuple[int, int]:
        start = array.data.ptr
        if array.flags.c_contiguous:
            return start, start + array.nbytes
        reaches = [(length - 1) * stride for length, stride in zip(array.shape, array.strides, strict=True)]
        below, above = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)
        return start + below, start + above + array.itemsize


def _free_pools() -> None:
    """Hand the current device the unused blocks of CuPy's default pool, and of the pool whose `malloc` is in use."""
    for pool in (cupy.get_default_memory_pool(), getattr(cupy.cuda.get_allocator(), "__self__", None)):
        if free_all_blocks := getattr(pool, "free_all_blocks", None):
            free_all_blocks()


def _free_garbage() -> None:
    gc.collect()
    _free_pools()


def _has_plain_elements(array: Array) -> bool:
    """Whether CuPy's own kernels can read the array: they fault on misaligned elements, and ignore byte order."""
    return array.dtype.isnative and not math.gcd(array.data.ptr, *array.strides) % array.itemsize


def _copied_by_bytes(array: Array) -> Array:
    source = cupy.ndarray((*array.shape, array.itemsize), BYTE, array.data, (*array.strides, 1))
    copy = (source if array.dtype.isnative else source[..., ::-1]).astype(BYTE, order="C")
    return cupy.ndarray(array.shape, array.dtype.newbyteorder("="), copy.data)
