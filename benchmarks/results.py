"""What a run found, and its form in JSON."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .cases import FAST_TARGETS, FURTHER_TARGETS, TARGETS, Target
from .contenders import CONTENDERS, OURS, PEERS


@dataclass
class Row:
    group: str
    name: str
    seconds: dict[str, float] = field(default_factory=dict)  # by contender
    failures: dict[str, str] = field(default_factory=dict)  # by contender
    errors: dict[str, float] = field(default_factory=dict)  # of those that round, and of all beside fast precision
    floor: float | None = None
    limit: str = ""
    peak_bytes: int | None = None

    @property
    def ours(self) -> str | None:
        """The form of ndnn that is compared: the layer where there is one."""
        return next((name for name in OURS if name in self.seconds), None)

    @property
    def is_fast(self) -> bool:
        return self.group in FAST_TARGETS

    @property
    def failed(self) -> bool:
        return any(CONTENDERS[name].distribution == "ndnn" for name in self.failures)

    @property
    def fastest_peer(self) -> str | None:
        return min(self.seconds.keys() & PEERS.keys(), key=self.seconds.__getitem__, default=None)

    def rival(self, target: Target) -> str | None:
        """The contender that the target is set against, if it was timed."""
        if target.rival is None:
            return self.fastest_peer
        return target.rival if target.rival in self.seconds else None

    def ratio_for(self, target: Target) -> float | None:
        """The rival's time over ndnn's. A failure counts as 0."""
        if self.failed:
            return 0.0
        rival = self.rival(target)
        return self.seconds[rival] / self.seconds[self.ours] if self.ours and rival else None

    @property
    def ratio(self) -> float | None:
        return self.ratio_for(TARGETS[self.group])

    def take_best_times(self, others: Iterable[Row], names: Iterable[str]) -> None:
        """Lower those contenders' times to the best in other rows of the same case."""
        for other in others:
            if (other.group, other.name) == (self.group, self.name):
                for name in other.seconds.keys() & names:
                    self.seconds[name] = min(self.seconds.get(name, math.inf), other.seconds[name])


class Summary(NamedTuple):
    group: str
    ratios: list[float]
    target: Target

    @property
    def is_fast(self) -> bool:
        return self.group in FAST_TARGETS

    @property
    def geomean(self) -> float:
        return statistics.geometric_mean(self.ratios) if min(self.ratios) > 0 else 0.0

    @property
    def met(self) -> bool:
        return self.geomean >= self.target.geomean and min(self.ratios) >= self.target.worst


@dataclass
class Results:
    setup: dict[str, Any]
    rows: list[Row]

    def summaries(self) -> list[Summary]:
        summaries = []
        for group, target in [*TARGETS.items(), *FURTHER_TARGETS.items()]:
            ratios = [row.ratio_for(target) for row in self.rows if row.group == group]
            if known := [ratio for ratio in ratios if ratio is not None]:
                summaries.append(Summary(group, known, target))
        return summaries

    def meet_targets(self) -> bool:
        return all(row.ratio is not None for row in self.rows) and all(group.met for group in self.summaries())

    def save(self, path: Path) -> None:
        rows = [asdict(row) for row in self.rows]
        path.write_text(json.dumps({"setup": self.setup, "rows": rows}, indent=1) + "\n")

    @classmethod
    def load(cls, paths: Iterable[Path]) -> Results:
        """Runs as one. A case that is in several keeps each contender's best time, and every failure."""
        merged, rows = cls({}, []), dict[tuple[str, str], Row]()
        for path in paths:
            run = json.loads(path.read_text())
            merged.setup |= run["setup"]
            for row in (Row(**fields) for fields in run["rows"]):
                first = rows.setdefault((row.group, row.name), row)
                first.take_best_times([row], row.seconds)
                first.failures |= row.failures
                first.errors |= row.errors
        merged.rows += rows.values()
        return merged
