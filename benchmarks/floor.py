"""The least time that the hardware allows a case: its arithmetic at the FMA peak, or its bytes at full bandwidth.

Convolutions count the operations of the direct algorithm, so Winograd can come in under this floor.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_long, c_size_t, c_void_p
from functools import partial
from typing import NamedTuple

import numpy as np

from . import native
from .cases import Case, Mode
from .graph import Array
from .workload import Workload

_INDEX_BYTES = 4
FMA_STEPS = 10**7
STREAMED_BYTES = 2 * 10**8  # by each thread in one trial
FMA_TRIALS, STREAM_TRIALS = 25, 3  # a core can take a while to reach its full clock


class Work(NamedTuple):
    operations: int
    read: int  # bytes of input and parameters
    written: int  # bytes of result


def count_work(w: Workload) -> Work:
    """Of a plain workload."""
    operations, last = sum(node.operations for node in w.nodes), w.nodes[-1]
    weights = sum(node.arrays["weight"].nbytes for node in w.nodes if "weight" in node.arrays)
    weights += sum(array.nbytes for node in w.nodes if node.op.endswith("attention") for array in node.arrays.values())
    if w.case.mode is Mode.GRADIENT and last.op == "attention":  # five products, to the forward pass's two
        return Work(operations * 5 // 2, 2 * w.dy.nbytes + w.x.nbytes + weights, w.x.nbytes + weights)
    if w.case.mode is Mode.TRAINING:  # the first layer needs no gradient for its input
        return Work(3 * operations - w.nodes[0].operations, w.x.nbytes + weights, weights)
    if w.case.mode is Mode.GRADIENT:  # pooling and resizing do not read x
        needs_x = last.op not in ("max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool", "resize")
        indices = _INDEX_BYTES * w.dy.size * ("max" in last.op)
        return Work(2 * operations, w.dy.nbytes + w.x.nbytes * needs_x + indices + weights, w.x.nbytes + weights)
    mixes = "avg" in last.op or last.options.get("mode") in ("linear", "cubic")
    itemsize = np.dtype(w.case.float_type if mixes else w.case.dtype).itemsize
    itemsize += _INDEX_BYTES * ("return_indices" in last.options)
    return Work(operations, w.x.nbytes + weights, math.prod(last.shape) * itemsize)


def _touched_lines(size: int) -> Array:
    block = np.ones(size + 64, np.uint8)
    return block[-block.ctypes.data % 64 :]


class Limits:
    """This machine's limits on that many threads, measured by probe.c."""

    def __init__(self, threads: int, avx2: bool) -> None:
        self._threads, self._pool = threads, ThreadPoolExecutor(threads)
        target = ["-mavx2", "-mfma"] if avx2 else ["-march=native"]
        self._probe = native.load("probe.c", ["-ffp-contract=fast", *target])
        self._probe.multiply_add.argtypes = [c_long]
        self._probe.stream.argtypes = [c_void_p, c_size_t, c_void_p, c_size_t, c_int, c_long]
        operations = threads * FMA_STEPS * c_int.in_dll(self._probe, "operations_per_step").value
        calls = [partial(self._probe.multiply_add, FMA_STEPS)] * threads
        self.float32_flops = operations / self._seconds(calls, FMA_TRIALS)

    def _seconds(self, calls: Sequence[Callable[[], None]], trials: int = STREAM_TRIALS) -> float:
        """The best time of the calls, each on its own thread."""
        best = math.inf
        for _ in range(trials):
            start = time.perf_counter()
            list(self._pool.map(lambda call: call(), calls))
            best = min(best, time.perf_counter() - start)
        return best

    def stream_seconds(self, read: int, written: int) -> float:
        """The time to read and write that many bytes, from whichever level of cache holds them."""
        read, written = read // self._threads, written // self._threads
        repeats = 1 + STREAMED_BYTES // (read + written + 1024)
        buffers = [(_touched_lines(read), _touched_lines(written)) for _ in range(self._threads)]
        shares = [(source.ctypes.data, read, result.ctypes.data, written) for source, result in buffers]
        return min(
            self._seconds([partial(self._probe.stream, *share, by_memcpy, repeats) for share in shares]) / repeats
            for by_memcpy in (False, True)
        )

    def floor(self, case: Case, work: Work) -> tuple[float, str]:
        """Seconds, and which limit sets them."""
        flops = self.float32_flops / (2 if case.dtype == "float64" else 1)
        return max((work.operations / flops, "FMA"), (self.stream_seconds(work.read, work.written), "memory"))
