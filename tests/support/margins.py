"""Arrays that lie inside larger ones, so that a write past either end is seen."""

import ctypes
import math
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from processes import SANITIZED

MARK = 0xFE  # in each byte of a margin. As a float of any width that is NaN or huge, so a stray read shows too.
PAGE = 4096  # margins are whole pages, which leaves an array as aligned as its allocator made it
WIDEST = 2**20
EMULATOR_ALIGNMENT = 16
BYTE = np.dtype(np.uint8)


class Margin(NamedTuple):
    memory: Any
    where: str


class Margins:
    """Allocates through a back end's own `empty`. Within `checked`, each array has a margin before and after it."""

    def __init__(self, empty, span, download, is_emulated):
        self._empty, self._span, self._download, self._is_emulated = empty, span, download, is_emulated
        self._margins = ContextVar("margins", default=None)  # each thread checks its own calls

    def empty(self, shape, dtype):
        margins, size = self._margins.get(), math.prod(shape) * dtype.itemsize
        if margins is None or not size:
            return self._empty(shape, dtype)
        # A wrong stride overshoots in proportion to the array.
        before = after = min(math.ceil(size / PAGE) * PAGE, WIDEST)
        if self._is_emulated:  # its blocks end at an unreadable page, which stops reads as well
            after = -size % EMULATOR_ALIGNMENT
        whole = self._empty((before + size + after,), BYTE)
        for side, memory in ("before", whole[:before]), ("after", whole[before + size :]):
            if memory.size:
                memory.fill(MARK)
                self._tell_sanitizer("__asan_poison_memory_region", memory)
                margins.append(Margin(memory, f"{side} an array of {dtype}{list(shape)}"))
        return whole[before : before + size].view(dtype).reshape(shape)

    def moved(self, array):
        """A copy of a dense array, with margins."""
        if self._margins.get() is None:
            return array
        copy = self.empty(array.shape, array.dtype)
        copy[...] = array
        return copy

    @contextmanager
    def checked(self):
        margins = []
        token = self._margins.set(margins)
        try:
            yield
        finally:
            self._margins.reset(token)
            for margin in margins:
                self._tell_sanitizer("__asan_unpoison_memory_region", margin.memory)
        for margin in margins:
            assert (self._download(margin.memory) == MARK).all(), f"memory was written {margin.where}"

    def _tell_sanitizer(self, function, memory):
        """AddressSanitizer would take a margin for part of the array, and let reads of it pass."""
        if SANITIZED:
            start, stop = self._span(memory)
            ctypes.CDLL(None)[function](ctypes.c_void_p(start), ctypes.c_size_t(stop - start))
