"""A process for each library, stopped while another is timed, so that no thread pool spins on another's cores."""

from __future__ import annotations

import multiprocessing
import os
import pickle
import signal
import statistics
import time
import tracemalloc
import warnings
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

from . import verify
from .cases import Case
from .contenders import CONTENDERS, Call
from .floor import Work, count_work
from .graph import Array
from .workload import Workload, make_workload

LONG_CALL_SECONDS = 2  # a longer call is timed once in a round, with none to warm up


class WorkerError(Exception):
    """What a worker raised, or that it died."""


class Bench:
    """What a worker holds: one case at a time, and the calls that it has built for it."""

    def load(self, path: Path) -> None:
        self._calls: dict[str, Call] = {}
        # The copies lie in memory as a user's arrays would, and not inside the pickle's buffers.
        self._workload: Workload = pickle.loads(path.read_bytes()).converted(np.copy)

    def save(self, case: Case, fused: bool, path: Path) -> None:
        """Make the workload once, for all the workers."""
        self._workload = make_workload(case, fused)
        path.write_bytes(pickle.dumps(self._workload, pickle.HIGHEST_PROTOCOL))

    def work(self) -> Work:
        return count_work(self._workload)

    def expect(self) -> None:
        self._expected = verify.expected(self._workload)

    def excess(self, got: list[Array], fast: bool) -> float:
        return verify.excess(self._workload, got, self._expected, fast)

    def error(self, got: list[Array]) -> float:
        return verify.error(self._workload, got, self._expected)

    def build(self, name: str) -> bool:
        """Whether the contender can run the case."""
        try:
            self._calls[name] = CONTENDERS[name].build(self._workload)
        except NotImplementedError:
            return False
        return True

    def first_call(self, name: str, wanted: bool) -> list[Array]:
        """The result, if it is wanted. Later ones differ in training."""
        result = self._calls[name]()
        return [np.asarray(part) for part in verify.parts(result)] if wanted else []

    def median_seconds(self, name: str, duration: float) -> float:
        call, start = self._calls[name], time.perf_counter()
        call()
        if (warming := time.perf_counter() - start) > LONG_CALL_SECONDS:
            return warming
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
        self._calls[name]()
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
            context = multiprocessing.get_context("forkserver")
            context.set_forkserver_preload([__name__])  # a new worker then starts at once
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
