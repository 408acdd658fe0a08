"""A process for each library, stopped while another is timed, so that no thread pool spins on another's cores."""

from __future__ import annotations

import multiprocessing
import os
import signal
import statistics
import time
import tracemalloc
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from . import verify
from .cases import Case
from .contenders import CONTENDERS, Call
from .data import Array, Data
from .floor import Work, count_work


class WorkerError(Exception):
    """What a worker raised, or that it died."""


class Bench:
    """What a worker holds: one case at a time, and the calls that it has built for it."""

    def load(self, case: Case) -> None:
        self._calls: dict[str, Call] = {}
        self._case, self._data = case, Data(case)

    def work(self) -> Work:
        return count_work(self._case, self._data)

    def expected(self) -> Array:
        return verify.expected(self._case, self._data)

    def build(self, name: str) -> bool:
        """Whether the contender can run the case."""
        try:
            self._calls[name] = CONTENDERS[name].build(self._case, self._data)
        except NotImplementedError:
            return False
        self._calls[name]()
        return True

    def result(self, name: str) -> Array:
        return np.asarray(self._calls[name]())

    def median_seconds(self, name: str, duration: float) -> float:
        call = self._calls[name]
        call()
        times: list[float] = []
        deadline = time.perf_counter() + duration
        while (start := time.perf_counter()) < deadline or not times:
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def peak_bytes(self, name: str) -> int:
        """The most that ndnn allocates to prepare and make a first call. It keeps scratch, so ask a new worker."""
        import ndnn  # noqa: F401

        tracemalloc.start()
        self.build(name)
        return tracemalloc.get_traced_memory()[1]


def _serve(pipe: Connection) -> None:
    warnings.simplefilter("ignore")
    bench = Bench()
    while True:
        method, arguments = pipe.recv()
        try:
            pipe.send(method(bench, *arguments))
        except Exception as error:
            pipe.send(WorkerError(f"{type(error).__name__}: {error}".splitlines()[0][:200]))


class Worker:
    """Starts when it is first asked, and again after a crash."""

    def __init__(self) -> None:
        self._process: Any = None

    def ask(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Call a method of the worker's Bench."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, other_end = context.Pipe()
            self._process = context.Process(target=_serve, args=(other_end,), daemon=True)
            self._process.start()
            other_end.close()
        try:
            os.kill(self._process.pid, signal.SIGCONT)
            self._pipe.send((method, arguments))
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self.close()
            raise WorkerError("its process died") from None
        os.kill(self._process.pid, signal.SIGSTOP)
        if isinstance(answer, WorkerError):
            raise answer
        return answer

    def close(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None
