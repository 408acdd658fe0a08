"""The CPU benchmarks' cases at sizes that fill a GPU, in the groups that have GPU targets."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..cases import FIXED, Case
from ..fresh import fresh_cases


class Goal(NamedTuple):
    """The least that a group's figures may be, in geometric mean and one by one. For `tiny`, the most."""

    figure: str
    geomean: float = 0
    each: float = 0


SPEEDUP, COPY_SHARE, HOST_TIME = "PyTorch's time over ndnn's", "share of a copy's bandwidth", "host microseconds"
GOALS = {
    "memory-bound": Goal(SPEEDUP, geomean=2, each=1),
    "256 MB": Goal(COPY_SHARE, each=0.8),
    "fc": Goal(SPEEDUP, each=0.95),
    "conv float32": Goal(SPEEDUP, geomean=1.3),
    "conv float16": Goal(SPEEDUP, geomean=1),
    "one image": Goal(SPEEDUP, each=2),
    "tiny": Goal(HOST_TIME, each=15),
    "other": Goal(SPEEDUP),
}
WALL_CLOCK = ("one image", "tiny")

_LARGE_BYTES = 256 * 2**20
_ON_CHIP_BYTES = 256 * 2**10  # of one multiprocessor
_SECTOR_BYTES = 32


def x_bytes(case: Case) -> int:
    return math.prod(case.shape) * np.dtype(case.dtype).itemsize


def _batched(case: Case, factor: int) -> Case:
    return replace(case, shape=(case.shape[0] * factor, *case.shape[1:]))


def _on_gpu(case: Case) -> Iterator[tuple[str, Case]]:
    if case.group == "tiny":
        yield "tiny", case
    elif case.op == "resnet18":
        yield ("one image", case) if case.shape[0] == 1 else ("other", _batched(case, 4))
    elif case.op == "fc":
        yield "fc", _batched(case, 16)
        if case.dtype == "float32" and case.shape[0] >= 64:
            yield "fc", replace(_batched(case, 16), dtype="float16")
    elif case.group in ("pool", "norm", "stream"):
        yield "memory-bound", _batched(case, 8)
        yield "256 MB", _batched(case, -(-_LARGE_BYTES // x_bytes(case)))
    elif case.dtype == "float64":
        yield "other", _batched(case, 8)
    else:
        for dtype in dict.fromkeys([case.dtype, "float16"]):
            yield f"conv {dtype}", replace(_batched(case, 8), dtype=dtype)


def gpu_cases(seed: int | None) -> list[tuple[str, Case]]:
    return [pair for case in (FIXED if seed is None else fresh_cases(seed)) for pair in _on_gpu(case)]


def reads_of_x(case: Case) -> int:
    """A norm reads x again if what it must see before it can write does not fit on one multiprocessor."""
    if case.op not in ("instance_norm", "batch_norm_training"):
        return 1
    elements = math.prod(case.shape[2:]) * (1 if case.op == "instance_norm" else case.shape[0])
    element_bytes = _SECTOR_BYTES if case.channels_last else np.dtype(case.dtype).itemsize
    return 1 if elements * element_bytes <= _ON_CHIP_BYTES else 2
