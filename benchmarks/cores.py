"""Simulate whole networks on many cores, and list the calls that scale worst.

Memory traffic between the cores costs nothing here, so each speed-up is an upper limit.
"""

from __future__ import annotations

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import numpy as np

from .cases import FIXED, Case
from .simulator import Reading, Simulator
from .tables import table_head, table_line

GROUPS = "resnet18", "networks", "training", "transformers", "fast-networks", "fast-training", "fast-transformers"
LEAST_RUNS = 3
ROUNDS = 2  # in which the numbers of cores take turns, so that a slow spell of the machine spoils none


class Scaling(NamedTuple):
    """Of all a network's calls that have one description."""

    call: str
    calls: int
    on_one: float  # seconds
    on_many: Reading

    def lost_seconds(self, cores: int) -> float:
        return self.on_many.seconds - self.on_one / cores


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cores", description=__doc__)
    add = parser.add_argument
    add("groups", nargs="*", default=GROUPS, metavar="GROUP", help=f"(default: {' '.join(GROUPS)})")
    add("--seed", type=int, help="draw fresh shapes, in place of the fixed ones")
    add("--match", default="", metavar="TEXT", help="only cases whose name holds this text")
    add("--cores", type=int, nargs="+", default=[4, 8, 16, 32, 64], metavar="N", help="(default: %(default)s)")
    add("--detail", type=int, default=16, metavar="N", help="list calls on so many cores (default: %(default)s)")
    add("--worst", type=int, default=3, metavar="N", help="calls to list for each case (default: %(default)s)")
    add("--seconds", type=float, default=0.15, help="for each number of cores in each round (default: %(default)s)")
    return parser


def time_call(simulator: Simulator, call: Callable[[], Any], cores: int, seconds: float) -> Reading:
    """The fastest run. Any pause of this one core would hold up all the simulated ones."""
    simulator.set_cores(cores)
    call()
    readings: list[Reading] = []
    stop = time.perf_counter() + seconds
    while len(readings) < LEAST_RUNS or time.perf_counter() < stop:
        start = simulator.read()
        call()
        readings.append(simulator.read().since(start))
    return min(readings)


def describe(name: str, arguments: tuple[Any, ...], result: Any) -> str:
    """By the shapes of the first argument and of the first result."""
    arrays = [each for each in arguments if isinstance(each, np.ndarray)][:1]
    results = result if isinstance(result, tuple) else (result,)
    arrays += [each for each in results if isinstance(each, np.ndarray)][:1]
    return f"{name} {' to '.join('x'.join(map(str, each.shape)) for each in arrays)}"


@contextmanager
def watching(simulator: Simulator, log: list[tuple[str, Reading]]) -> Iterator[None]:
    """Log every call of a public function or layer that is not within another."""
    import ndnn
    from ndnn import models

    depth = 0

    def watched(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            nonlocal depth
            depth += 1
            start = simulator.read()
            result = function(*arguments, **options)
            reading = simulator.read().since(start)
            depth -= 1
            if not depth:
                log.append((describe(name, arguments, result), reading))
            return result

        return call

    with ExitStack() as stack:
        for layer in (ndnn.FC, ndnn.Conv, ndnn.ConvTranspose, ndnn.ResNetBasicBlock):
            stack.enter_context(mock.patch.object(layer, "__call__", watched(layer.__name__, layer.__call__)))
        for name in ndnn.grad.__all__:
            for module, prefix in ((ndnn, ""), (models, ""), (ndnn.grad, "grad.")):
                if name.islower() and hasattr(module, name):
                    stack.enter_context(mock.patch.object(module, name, watched(prefix + name, getattr(module, name))))
        yield


def scalings(simulator: Simulator, build: Callable[[], Callable[[], Any]], cores: int) -> list[Scaling]:
    log: list[tuple[str, Reading]] = []

    def fastest_calls(call: Callable[[], Any], count: int) -> dict[str, list[Reading]]:
        simulator.set_cores(count)
        runs = []
        for _ in range(1 + LEAST_RUNS):
            log.clear()
            call()
            runs.append(log.copy())
        calls = defaultdict(list)
        for entries in zip(*runs[1:], strict=True):
            calls[entries[0][0]].append(min(reading for _, reading in entries))
        return calls

    with watching(simulator, log):
        call = build()
        on_one, on_many = fastest_calls(call, 1), fastest_calls(call, cores)
    return [
        Scaling(name, len(many), sum(one.seconds for one in on_one[name]), Reading(*map(sum, zip(*many, strict=True))))
        for name, many in on_many.items()
    ]


def call_line(case: Case, scaling: Scaling, whole: Reading, cores: int) -> str:
    many = scaling.on_many
    cells = [
        f"{case.group}: {case.name}",
        scaling.call,
        scaling.calls,
        f"{scaling.on_one / many.seconds:.1f}",
        f"{scaling.lost_seconds(cores) / whole.seconds:.0%}",
        f"{1 - many.in_jobs / many.seconds:.0%}",
        f"{many.jobs / scaling.calls:.0f}",
        f"{many.tasks / max(many.jobs, 1):.0f}",
    ]
    return table_line(cells)


def main() -> None:
    options = make_parser().parse_args()
    simulator = Simulator()
    # These import the kernels, so they come after the simulator.
    from .contenders import ours
    from .fresh import fresh_cases
    from .workload import make_workload

    counts = sorted({*options.cores, options.detail})
    cases = FIXED if options.seed is None else fresh_cases(options.seed)
    speed_ups: dict[str, list[list[float]]] = defaultdict(list)
    call_lines = []
    print("Simulated speed-up over one core\n")
    print(table_head(["Case", "One core, ms", *map(str, counts), f"Outside tasks, at {options.detail}"]))
    for case in (case for case in cases if case.group in options.groups and options.match in case.name):
        workload = make_workload(case, fused=True)
        build = partial(ours.build_layer if ours.uses_layers(workload) else ours.build_function, workload)
        call = build()
        rounds = [[time_call(simulator, call, n, options.seconds) for n in [1, *counts]] for _ in range(ROUNDS)]
        one, *many = map(min, zip(*rounds, strict=True))
        detailed = many[counts.index(options.detail)]
        row = [one.seconds / each.seconds for each in many]
        speed_ups["fast" if case.is_fast else "full"].append(row)
        cells = [f"{case.group}: {case.name}", f"{one.seconds * 1e3:.3g}", *(f"{each:.1f}" for each in row)]
        print(table_line([*cells, f"{1 - detailed.in_jobs / detailed.seconds:.0%}"]), flush=True)
        if options.worst:
            worst = sorted(scalings(simulator, build, options.detail), key=lambda s: -s.lost_seconds(options.detail))
            call_lines += [call_line(case, each, detailed, options.detail) for each in worst[: options.worst]]
    for precision, rows in speed_ups.items():
        means = [f"{statistics.geometric_mean(column):.1f} ({min(column):.1f})" for column in zip(*rows, strict=True)]
        print(table_line([f"Mean (worst) at {precision} precision", "", *means, ""]))
    if call_lines:
        print(f"\nThe calls that lose most on {options.detail} cores, against a perfect speed-up\n")
        titles = ["Case", "Call", "Calls", "Speed-up", "Share of the case's time that is lost", "Outside tasks"]
        print(table_head([*titles, "Jobs in a call", "Tasks in a job"]), *call_lines, sep="\n")


if __name__ == "__main__":
    main()
