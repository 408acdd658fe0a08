"""A row of `make bench-cliffs`, and the means to measure one."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .graph import Array


class Comparison(NamedTuple):
    name: str
    cost: float  # in seconds or bytes
    neighbour: str
    neighbour_cost: float
    most: float  # times the neighbour
    unit: str = "ms"  # to print it in


def normal(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def mean_seconds(call: Callable[[], Any], duration: float = 0.25) -> float:
    """The best of three rounds' means. A median would hide stalls."""

    def one_round() -> float:
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < duration:
            call()
            calls += 1
        return elapsed / calls

    call()
    return min(one_round() for _ in range(3))


def resident_bytes(field: str) -> int:
    """Linux's count for this process: VmRSS is the present one, and VmHWM its peak."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields[field].split()[0]) * 1024


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        return fresh.submit(function, *arguments).result()
