"""What a run found, and its form in JSON."""

from __future__ import annotations

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .cases import TARGETS, Target
from .contenders import OURS, PEERS


@dataclass
class Row:
    group: str
    name: str
    seconds: dict[str, float] = field(default_factory=dict)  # by contender
    failures: dict[str, str] = field(default_factory=dict)  # by contender
    errors: dict[str, float] = field(default_factory=dict)  # of those that round, over the largest result
    floor: float | None = None
    limit: str = ""
    peak_bytes: int | None = None

    @property
    def ours(self) -> str | None:
        """The form of ndnn that is compared: the layer where there is one."""
        return next((name for name in OURS if name in self.seconds), None)

    @property
    def failed(self) -> bool:
        return any(name in OURS for name in self.failures)

    @property
    def fastest_peer(self) -> str | None:
        return min(self.seconds.keys() & PEERS.keys(), key=self.seconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ndnn's. A failure counts as 0."""
        if self.failed:
            return 0.0
        return self.seconds[self.fastest_peer] / self.seconds[self.ours] if self.ours and self.fastest_peer else None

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
        def ratios(group: str) -> list[float]:
            return [row.ratio for row in self.rows if row.group == group and row.ratio is not None]

        return [Summary(group, ratios(group), target) for group, target in TARGETS.items() if ratios(group)]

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
