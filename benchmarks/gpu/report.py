"""The timing step, `python -m benchmarks.gpu.report MATCH [SEED]`: a Markdown table of cases, then one of groups."""

from __future__ import annotations

import statistics
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial

import cupy
import torch

from ..tables import table_line
from .cases import COPY_SHARE, GOALS, HOST_TIME, SPEEDUP, TF32_SPEEDUP, WALL_CLOCK, gpu_cases
from .measure import Bench, Times
from .optimiser import SIZES, measure_adamw


def _row(*cells: object) -> None:
    print(table_line(f"{cell:.3g}" if isinstance(cell, float) else cell for cell in cells))


def _header(*names: str) -> None:
    print()
    _row(*names)
    _row(*["---"] * len(names))


def _figures(times: Times) -> dict[str, float]:
    return {SPEEDUP: times.torch / times.ndnn, COPY_SHARE: times.copy / times.ndnn, HOST_TIME: times.host * 1e6}


def _figure(times: Times, name: str) -> float:
    if name == TF32_SPEEDUP:
        assert times.torch_tf32
        return times.torch_tf32 / times.ndnn
    return _figures(times)[name]


def _summarise(groups: dict[str, list[Times]]) -> None:
    _header("Group", "Figure", "Cases", "Geometric mean", "Target", "Worst", "Limit", "Met")
    for group, rows in groups.items():
        goal = GOALS[group]
        figures = [_figure(times, goal.figure) for times in rows]
        mean, worst = statistics.geometric_mean(figures), (max if goal.figure == HOST_TIME else min)(figures)
        copy_share = statistics.geometric_mean(_figures(times)[COPY_SHARE] for times in rows)
        fast_enough = mean >= goal.geomean or copy_share >= goal.or_copy_share
        met = worst < goal.each if goal.figure == HOST_TIME else fast_enough and worst >= goal.each
        _row(group, goal.figure, len(rows), mean, goal.geomean or "", worst, goal.each or "", "yes" if met else "no")


def _measurements(bench: Bench, seed: int | None) -> Iterator[tuple[str, str, Callable[[], Times]]]:
    """Each with its group and its name."""
    for group, case in gpu_cases(seed):
        yield group, case.name, partial(bench.measure, case, wall_clock=group in WALL_CLOCK)
    for size in SIZES:
        yield "memory-bound", f"adamw_step {size}", partial(measure_adamw, bench, size)


def main(match: str, seed: str | None = None) -> None:
    bench, groups, failed = Bench(), defaultdict(list), []
    _header("Group", "Case", "ndnn µs", "PyTorch µs", "With TF32 µs", "Ratio", "Of a copy", "Host µs", "Error / bound")
    for group, name, measure in _measurements(bench, None if seed is None else int(seed)):
        if match not in f"{group} {name}":
            continue
        try:
            times = measure()
        except Exception:  # the other cases are still worth having
            traceback.print_exc()
            failed.append(name)
            continue
        groups[group].append(times)
        microseconds = [f"{seconds * 1e6:.1f}" if seconds else "" for seconds in times[:3]]
        _row(group, name, *microseconds, *_figures(times).values(), times.excess)
        if not times.excess <= 1:
            failed.append(name)
    _summarise(groups)
    versions = f"CuPy {cupy.__version__}, PyTorch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    print(f"\n{torch.cuda.get_device_name()}; {versions}; a copy moves {bench.copy_bandwidth / 1e9:.0f} GB/s")
    if failed:
        sys.exit(f"raised an error, or broke the accuracy bound: {'; '.join(failed)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
