"""Checks and times one case at a time."""

from __future__ import annotations

import math
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

from .cases import Case
from .contenders import CONTENDERS, OURS, PEERS, ROUNDED
from .floor import Limits
from .graph import Array
from .results import Row
from .workers import Bench, Worker, WorkerError

PEER_ALLOWANCE = 100  # a less accurate peer still counts, such as one that resizes by float32 positions
HOPELESS = 3  # a peer that takes this many times as long as the fastest gets no further round


def _is_hopeless(name: str, row: Row) -> bool:
    fastest = row.fastest_peer
    return name not in OURS and fastest is not None and row.seconds[name] > HOPELESS * row.seconds[fastest]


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
        row, reference = Row(case.group, case.name), self._workers["reference"]
        with tempfile.TemporaryDirectory() as folder:
            fused, plain = Path(folder, "fused"), Path(folder, "plain")
            reference.ask(Bench.save, case, True, fused)
            reference.ask(Bench.save, case, False, plain)
            work = reference.ask(Bench.work)
            if self.verify:
                reference.ask(Bench.expect)
            for distribution in {CONTENDERS[name].distribution for name in self.contenders}:
                self._workers[distribution].ask(Bench.load, fused if distribution == "ndnn" else plain)
            ready = [name for name in self.contenders if self._admit(name, row)]
            for _ in range(self.rounds):
                for name in ready:
                    self._time(name, row)
                ready = [name for name in ready if name not in row.failures and not _is_hopeless(name, row)]
            if self.limits:
                row.floor, row.limit = self.limits.floor(case, work)
            if self.memory and row.ours:
                with closing(Worker()) as fresh:
                    fresh.ask(Bench.load, fused)
                    row.peak_bytes = fresh.ask(Bench.peak_bytes, row.ours)
        return row

    def _worker(self, name: str) -> Worker:
        return self._workers[CONTENDERS[name].distribution]

    def _admit(self, name: str, row: Row) -> bool:
        """Whether the contender runs the case, and gets it right."""
        try:
            if not self._worker(name).ask(Bench.build, name):
                return False
            got = self._worker(name).ask(Bench.first_call, name, self.verify)
            self._check(name, row, got)
        except WorkerError as error:
            row.failures[name] = str(error)
        return name not in row.failures

    def _check(self, name: str, row: Row, got: list[Array]) -> None:
        """A peer that rounds is held to no bound, as its error is listed."""
        reference, is_ours = self._workers["reference"], CONTENDERS[name].distribution == "ndnn"
        if self.verify and (is_ours or name in PEERS):
            excess = reference.ask(Bench.excess, got, row.is_fast and name in OURS)
            if not excess <= (1 if is_ours else PEER_ALLOWANCE):
                row.failures[name] = f"wrong result, {excess:.3g} times the bound"
                return
        if row.is_fast or name in ROUNDED:
            row.errors[name] = reference.ask(Bench.error, got) if self.verify else math.nan

    def _time(self, name: str, row: Row) -> None:
        best = row.seconds.pop(name, math.inf)
        try:
            row.seconds[name] = min(best, self._worker(name).ask(Bench.median_seconds, name, self.round_seconds))
        except WorkerError as error:
            row.failures[name] = str(error)

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
