"""Times one case. CuPy and PyTorch share the default stream, so PyTorch's events time both."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np
import torch

from ..cases import Case
from ..contenders.torch_eager import LAST_FORMATS, program
from ..data import Data
from ..floor import count_work
from ..verify import bound
from .cases import reads_of_x, x_bytes
from .programs import ndnn_program, with_parameters

Program = Callable[[Any], Any]

_ROUNDS = 5
_WALL_CALLS = 100
_ROTATED_BYTES = 2**28  # several times any L2 cache
_FEWEST_COPIES, _MOST_COPIES = 2, 8
_CYCLES_PER_SECOND = 2e9


class Times(NamedTuple):
    """In seconds."""

    ndnn: float
    torch: float
    torch_tf32: float | None
    copy: float  # of a device copy that moves the bytes which the case must
    host: float  # until ndnn's call returns
    excess: float  # ndnn's error, over its bound


def _allow_tf32(allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = allowed


def host_seconds(call: Program, x: Any, calls: int) -> float:
    def once() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call(x)
        return (time.perf_counter() - start) / calls

    return statistics.median(once() for _ in range(_ROUNDS))


def wall_seconds(call: Program, copies: Sequence[Any]) -> float:
    """From the call until the result is ready."""
    return host_seconds(lambda x: (call(x), torch.cuda.synchronize()), copies[0], _WALL_CALLS)


class Bench:
    def __init__(self) -> None:
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        self._ballast = torch.rand(_ROTATED_BYTES // 4, device="cuda")
        target = torch.empty_like(self._ballast)
        self.copy_bandwidth = 2 * _ROTATED_BYTES / self.device_seconds(target.copy_, [self._ballast] * 4)

    def device_seconds(self, call: Program, copies: Sequence[Any]) -> float:
        """Each call reads its own `x` from memory, and the calls are queued before the first starts."""
        call(copies[0])  # compiles and tunes
        queueing = host_seconds(call, copies[0], 1) * len(copies)

        def once() -> float:
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._ballast.sum()  # empties the cache
            torch.cuda._sleep(int((2 * queueing + 1e-4) * _CYCLES_PER_SECOND))
            start.record()
            for x in copies:
                call(x)
            stop.record()
            stop.synchronize()
            return start.elapsed_time(stop) / 1e3 / len(copies)

        return statistics.median(once() for _ in range(_ROUNDS))

    def measure(self, case: Case, wall_clock: bool) -> Times:
        data, seconds = Data(case), wall_seconds if wall_clock else self.device_seconds
        count = min(max(_ROTATED_BYTES // x_bytes(case), _FEWEST_COPIES), _MOST_COPIES)
        x = cupy.asarray(data.x)
        channels_first = torch.from_dlpack(x).movedim(-1, 1) if case.channels_last else torch.from_dlpack(x)

        def torch_seconds(tf32: bool) -> float:
            """In the better of its memory formats, whichever ndnn has."""
            _allow_tf32(tf32)
            return min(
                seconds(
                    program(case, data, form is not torch.contiguous_format, "cuda"),
                    [channels_first.clone(memory_format=form) for _ in range(count)],
                )
                for form in {torch.contiguous_format, LAST_FORMATS.get(x.ndim, torch.contiguous_format)}
            )

        call, work = ndnn_program(case, data, cupy.asarray), count_work(case, data)
        got = torch.from_dlpack(call(x))
        want = program(case, with_parameters(data, np.float64), False, "cuda")(channels_first.double())
        error = ((got.movedim(-1, 1) if case.channels_last else got) - want).abs().max() / want.abs().max()
        times = Times(
            ndnn=seconds(call, [x.copy() for _ in range(count)]),
            torch=torch_seconds(tf32=False),
            torch_tf32=torch_seconds(tf32=True) if work.operations and case.dtype == "float32" else None,
            copy=(work.read + work.written + (reads_of_x(case) - 1) * x.nbytes) / self.copy_bandwidth,
            host=host_seconds(call, x, _WALL_CALLS if wall_clock else 1),
            excess=error.item() / bound(case),
        )
        cupy.get_default_memory_pool().free_all_blocks()
        torch.cuda.empty_cache()
        return times
