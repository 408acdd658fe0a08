"""Times one case. CuPy and PyTorch share the default stream, so PyTorch's events time both."""

from __future__ import annotations

import statistics
import time
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import cupy
import numpy as np
import torch

from ..cases import Case
from ..contenders import Call, ours, torch_eager
from ..floor import count_work
from ..verify import excess, parts
from ..workload import Workload, make_workload
from .cases import passes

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


def host_seconds(call: Call, calls: int) -> float:
    def once() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return (time.perf_counter() - start) / calls

    return statistics.median(once() for _ in range(_ROUNDS))


def wall_seconds(calls: Sequence[Call]) -> float:
    """From the call until the result is ready."""
    return host_seconds(lambda: (calls[0](), torch.cuda.synchronize()), _WALL_CALLS)


def _torch_calls(w: Workload, channels_last: bool, count: int) -> list[Call]:
    """Each has its own data, which is already in that memory format."""

    def tensor(array: Any) -> Any:
        made = torch.from_numpy(array).cuda()
        return torch_eager.in_format(made.movedim(-1, 1) if w.case.channels_last else made, channels_last)

    bind, data = torch_eager.program(w, channels_last, "cuda"), (tensor(w.x), None if w.dy is None else tensor(w.dy))
    return [bind(*(part if part is None else part.clone() for part in data)) for _ in range(count)]


def _excess(w: Workload, result: Any) -> float:
    """Against PyTorch in float64."""
    [exact] = _torch_calls(w.converted(lambda array: array.astype(np.float64)), False, 1)
    got = [torch.from_dlpack(part) for part in parts(result)]
    if w.case.channels_last:
        got[0] = got[0].movedim(-1, 1)
    return excess(w, got, parts(exact()), fast=w.case.is_fast)


class Bench:
    def __init__(self) -> None:
        torch.backends.cudnn.benchmark = True
        self._ballast = torch.rand(_ROTATED_BYTES // 4, device="cuda")
        copy = partial(torch.empty_like(self._ballast).copy_, self._ballast)
        self.copy_bandwidth = 2 * _ROTATED_BYTES / self.device_seconds([copy] * 4)

    def device_seconds(self, calls: Sequence[Call]) -> float:
        """Each call reads its own data from memory, and the calls are queued before the first starts."""
        calls[0]()  # compiles and tunes
        queueing = host_seconds(calls[0], 1) * len(calls)

        def once() -> float:
            start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._ballast.sum()  # empties the cache
            torch.cuda._sleep(int((2 * queueing + 1e-4) * _CYCLES_PER_SECOND))
            start.record()
            for call in calls:
                call()
            stop.record()
            stop.synchronize()
            return start.elapsed_time(stop) / 1e3 / len(calls)

        return statistics.median(once() for _ in range(_ROUNDS))

    def measure(self, case: Case, wall_clock: bool) -> Times:
        plain, seconds = make_workload(case, fused=False), wall_seconds if wall_clock else self.device_seconds
        count = min(max(_ROTATED_BYTES // plain.x.nbytes, _FEWEST_COPIES), _MOST_COPIES)

        def torch_seconds(tf32: bool) -> float:
            """In the better of its memory formats, whichever ndnn has."""
            _allow_tf32(tf32)
            formats = {False, plain.x.ndim in torch_eager.LAST_FORMATS and case.op != "attention"}
            return min(seconds(_torch_calls(plain, channels_last, count)) for channels_last in formats)

        own, work = ours.in_its_precision(make_workload(case, fused=True)).converted(cupy.asarray), count_work(plain)
        bind = ours.program(own, prepared=ours.uses_layers(own))
        calls = [bind(copy.x, copy.dy) for copy in (own.with_data(cupy.copy) for _ in range(count))]
        times = Times(
            excess=_excess(plain, calls[0]()),  # first, since training changes the parameters
            ndnn=seconds(calls),
            torch=torch_seconds(tf32=False),
            torch_tf32=torch_seconds(tf32=True) if work.operations and case.dtype == "float32" else None,
            copy=(passes(case) * work.read + work.written) / self.copy_bandwidth,
            host=host_seconds(calls[0], _WALL_CALLS if wall_clock else 1),
        )
        cupy.get_default_memory_pool().free_all_blocks()
        torch.cuda.empty_cache()
        return times
