"""Puts a kernel's source together, and launches it.

A kernel is compiled for its `constants`, which are macros. Its `sizes` arrive at run time as the first argument,
`const Sizes p`, so one compiled kernel serves every image size. The struct and its bytes are made from one dict.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeAlias

import cupy
import numpy as np
from cupy.cuda.runtime import getDevice

from ..._core.geometry import ceil_div
from ..._core.types import FLOAT16, FLOAT32, FLOAT64, DType, compute_type
from ..machine import VECTOR_BYTES
from .common import COMMON
from .device import CudaDevice
from .ptx import PTX

Sizes: TypeAlias = Mapping[str, "int | Sizes"]

# Below this, indices have 32 bits. The margin is for threads and tiles that hang over an edge.
NARROW_REACH = 2**31 - 2**24
ELEMENTWISE_THREADS = 256  # in a block whose threads need few registers and no barrier, so that its size hardly matters
BURST = 4  # loads that a thread starts before it uses the first, so that their waits overlap
_NONE_IS_NULL = int(cupy.__version__.split(".")[0]) >= 14  # CuPy 13 passes it as a missing argument
_C_TYPES = {
    FLOAT16: "Half",
    FLOAT32: "float",
    FLOAT64: "double",
    np.dtype("bool"): "unsigned char",
    np.dtype("uint8"): "unsigned char",
    np.dtype("int8"): "signed char",
    np.dtype("uint16"): "unsigned short",
    np.dtype("int16"): "short",
}


class Divisor(int):
    """A size that the kernel divides by, with a multiplication and a shift."""


class _ByValue(np.ndarray[Any, Any]):
    """CuPy passes an array of one element by value. It reads this attribute, which NumPy would build each time."""

    __array_interface__: Any = None


def widest_vector(dtype: DType) -> int:
    """Bytes go as many at a time as float16 does, since each takes a register once it is widened."""
    return VECTOR_BYTES // max(dtype.itemsize, FLOAT16.itemsize)


def vector_for(dtype: DType, length: int) -> int:
    """How many elements to move at a time, along rows of `length`."""
    return math.gcd(widest_vector(dtype), length)


def enum_source(members: type[IntEnum]) -> str:
    """The same names and values, for a kernel."""
    return f"enum {{ {', '.join(f'{member.name} = {member.value}' for member in members)} }};\n"


def _declaration(sizes: Sizes) -> str:
    def c_type(size: int | Sizes) -> str:
        if isinstance(size, int):
            return "Divisor" if isinstance(size, Divisor) else "Index"
        return f"struct {_declaration(size)}"

    return "{ " + "".join(f"{c_type(size)} {name}; " for name, size in sizes.items()) + "}"


def _words(sizes: Sizes, bits: int) -> Iterator[int]:
    for size in sizes.values():
        if isinstance(size, Divisor):
            # Granlund and Montgomery's rounded-up reciprocal, less its leading bit.
            shift = (size - 1).bit_length()
            yield from (size, (1 << bits + shift) // size + 1, shift)
        elif isinstance(size, int):
            yield size
        else:
            yield from _words(size, bits)


@cache
def _kernel(name: str, prelude: str, sizes: str, source: str) -> Any:
    return cupy.RawKernel(f"{prelude}{PTX}{COMMON}\nstruct Sizes {sizes};\n{source}", name, ("--std=c++17",))


class Step(NamedTuple):
    """A kernel that a plan may launch."""

    name: str
    blocks: int


_noted_steps: ContextVar[list[Step] | None] = ContextVar("noted_steps", default=None)


@contextmanager
def noting_steps() -> Iterator[list[Step]]:
    """Gathers the steps that this thread plans meanwhile."""
    steps: list[Step] = []
    token = _noted_steps.set(steps)
    try:
        yield steps
    finally:
        _noted_steps.reset(token)


def note_step(name: str, blocks: int = 0) -> None:
    """The blocks of another library's kernel are not known."""
    if (steps := _noted_steps.get()) is not None:
        steps.append(Step(name, blocks))


class Launch:
    """One kernel on one grid. `reach` bounds every index and coordinate that it uses."""

    def __init__(
        self,
        device: CudaDevice,
        name: str,
        source: str,
        dtype: DType,
        *,
        blocks: int,
        threads: int,
        reach: int,
        constants: Mapping[str, int],
        sizes: Sizes,
    ) -> None:
        note_step(name, blocks)
        bits = 32 if reach < NARROW_REACH else 64
        prelude = (
            "struct Half;\n"
            f"typedef {_C_TYPES[dtype]} T;  // as stored\n"
            f"typedef {_C_TYPES[compute_type(dtype)]} Wide;  // as computed\n"
            f"typedef unsigned {'int' if bits == 32 else 'long long'} Index;\n"
        ) + "".join(f"#define {macro} {int(value)}\n" for macro, value in constants.items())
        self._device, self._grid, self._block = device, (blocks,), (threads,)
        self._kernel = _kernel(name, prelude, _declaration(sizes), source)
        words = np.array([word % 2**bits for word in _words(sizes, bits)], f"uint{bits}")
        self._sizes = words.view(f"V{words.nbytes}", _ByValue)
        self._sizes.__array_interface__ = words.__array_interface__

    @cached_property
    def _function(self) -> Any:
        """Compiled for the current device."""
        return self._kernel.kernel

    def __call__(self, *arguments: Any) -> None:
        """Takes arrays, None for a null pointer, ints for `long long` and floats for `double`."""
        passed = self._sizes, *arguments
        if not _NONE_IS_NULL:
            passed = tuple([0 if argument is None else argument for argument in passed])
        if getDevice() == self._device.index:
            self._function(self._grid, self._block, passed)
        else:
            with self._device.selected():
                self._function(self._grid, self._block, passed)


def flat_launch(
    device: CudaDevice,
    name: str,
    source: str,
    dtype: DType,
    *,
    count: int,
    threads: int = ELEMENTWISE_THREADS,
    reach: int,
    constants: Mapping[str, int],
    sizes: Sizes,
) -> Launch:
    """At least `count` threads, in blocks of `threads`, which the kernel knows as THREADS."""
    blocks, constants = ceil_div(count, threads), {"THREADS": threads, **constants}
    return Launch(
        device, name, source, dtype, blocks=blocks, threads=threads, reach=reach, constants=constants, sizes=sizes
    )
