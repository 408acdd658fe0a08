"""Checks and times one case at a time."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field

from .cases import Case
from .contenders import CONTENDERS, OURS
from .data import Array
from .floor import Limits
from .results import Row
from .verify import excess
from .workers import Bench, Worker, WorkerError

PEER_ALLOWANCE = 10  # a less accurate peer still counts


@dataclass
class Runner:
    """Rounds are interleaved, and a time is the lowest of the rounds' medians."""

    contenders: Sequence[str]
    rounds: int
    round_seconds: float
    limits: Limits | None
    verify: bool = True
    memory: bool = True
    _workers: defaultdict[str, Worker] = field(default_factory=lambda: defaultdict(Worker))

    def measure(self, case: Case) -> Row:
        row = Row(case.group, case.name)
        reference = self._workers["reference"]
        reference.ask(Bench.load, case)
        expected = reference.ask(Bench.expected) if self.verify else None
        for distribution in {CONTENDERS[name].distribution for name in self.contenders}:
            self._workers[distribution].ask(Bench.load, case)
        ready = [name for name in self.contenders if self._admit(name, case, expected, row)]
        for name in ready * self.rounds:
            if name not in row.failures:
                self._time(name, row)
        if self.limits:
            row.floor, row.limit = self.limits.floor(case, reference.ask(Bench.work))
        if self.memory and row.ours:
            with closing(Worker()) as fresh:
                fresh.ask(Bench.load, case)
                row.peak_bytes = fresh.ask(Bench.peak_bytes, row.ours)
        return row

    def _worker(self, name: str) -> Worker:
        return self._workers[CONTENDERS[name].distribution]

    def _admit(self, name: str, case: Case, expected: Array | None, row: Row) -> bool:
        """Whether the contender runs the case, and gets it right."""
        try:
            if not self._worker(name).ask(Bench.build, name):
                return False
            error = 0 if expected is None else excess(case, self._worker(name).ask(Bench.result, name), expected)
            if not error <= (1 if name in OURS else PEER_ALLOWANCE):
                row.failures[name] = f"wrong result, {error:.3g} times the bound"
        except WorkerError as error:
            row.failures[name] = str(error)
        return name not in row.failures

    def _time(self, name: str, row: Row) -> None:
        best = row.seconds.pop(name, math.inf)
        try:
            row.seconds[name] = min(best, self._worker(name).ask(Bench.median_seconds, name, self.round_seconds))
        except WorkerError as error:
            row.failures[name] = str(error)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
