"""Time ndnn beside its peers on the CPU, after checking every result against float64."""

from __future__ import annotations

import argparse
import os
import platform
import re
import signal
import sys
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Any

from . import report
from .cases import FIXED, TARGETS, Case
from .contenders import CONTENDERS, OURS, PEERS, configure, drop_blas_settings
from .floor import Limits
from .fresh import fresh_cases
from .kinds import shrunk
from .measure import Runner
from .results import Results


def part(text: str) -> slice:
    index, count = map(int, text.split("/"))
    if not 1 <= index <= count:
        raise ValueError(text)
    return slice(index - 1, None, count)


def make_parser() -> argparse.ArgumentParser:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument_group("cases").add_argument
    add("words", nargs="*", metavar="WORD", help=f"operators, or groups: {', '.join(TARGETS)} (default: all)")
    add("--seed", type=int, nargs="+", help="draw fresh shapes from each seed, in place of the fixed ones")
    add("--match", default="", metavar="TEXT", help="only cases whose name holds this text")
    add("--part", type=part, default=slice(None), metavar="I/N", help="only every Nth case, from the Ith")
    add("--toy", action="store_true", help="check shrunk cases and time nothing; the default peer is NumPy")
    add = parser.add_argument_group("contenders").add_argument
    add("--only", nargs="+", choices=CONTENDERS, metavar="NAME", help=f"some of: {', '.join(CONTENDERS)}")
    add("--peers-from", type=Path, nargs="+", metavar="JSON", help="take the peers' times from earlier runs")
    add("--threads", type=int, default=cpus, help="for every contender (default: %(default)s)")
    add("--avx2", action="store_true", help="hold all to AVX2 but ONNX Runtime and ncnn, which have no switch")
    add = parser.add_argument_group("method").add_argument
    add("--rounds", type=int, default=3, help="(default: %(default)s)")
    add("--seconds", type=float, default=0.12, help="for each contender in each round (default: %(default)s)")
    add("--quick", action="store_true", help="do not check results or measure memory")
    add = parser.add_argument_group("results").add_argument
    add("--output", type=Path, metavar="STEM", help="write STEM.json, STEM.md and the chart STEM.png")
    add("--report", type=Path, nargs="+", metavar="JSON", help="time nothing, and report earlier runs as one")
    add("--check", action="store_true", help="exit with 1 if a group is below its targets")
    return parser


def select(options: argparse.Namespace) -> list[Case]:
    cases = [case for seed in options.seed for case in fresh_cases(seed)] if options.seed else FIXED
    if unknown := set(options.words) - {word for case in cases for word in (case.group, case.operator)}:
        sys.exit(f"no such group or operator: {', '.join(sorted(unknown))}")
    words = set(options.words) or set(TARGETS)
    cases = [case for case in cases if words & {case.group, case.operator} and options.match in case.name][options.part]
    if not cases:
        sys.exit("no case matches")
    return [shrunk(case) for case in cases] if options.toy else cases


def describe_setup(options: argparse.Namespace, contenders: list[str], limits: Limits) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    setup = {
        "CPU": model[1] if model else platform.machine(),
        "threads": options.threads,
        "held to AVX2": options.avx2,
        "float32 FMA peak in GFLOP/s": round(limits.float32_flops / 1e9),
    }
    try:
        peers = [PEERS[name].distribution for name in contenders if name in PEERS]
        return setup | {distribution: metadata.version(distribution) for distribution in peers}
    except metadata.PackageNotFoundError as error:
        sys.exit(f"{error.name} is not installed: run `make bench`, or leave it out with --only")


def default_contenders(options: argparse.Namespace) -> list[str]:
    if options.toy:
        return [*OURS, "numpy"]
    return [*OURS, "float32"] if options.peers_from else list(CONTENDERS)


def run(options: argparse.Namespace) -> Results:
    cases = select(options)
    recorded = Results.load(options.peers_from or [])
    contenders = options.only or default_contenders(options)
    if not options.toy:
        drop_blas_settings()
    configure(options.threads, options.avx2)
    limits = Limits(options.threads, options.avx2)
    results = Results(recorded.setup | describe_setup(options, contenders, limits), [])
    for key in ("CPU", "threads", "held to AVX2"):
        if recorded.setup.get(key, results.setup[key]) != results.setup[key]:
            sys.exit(f"the peers were timed with {key}: {recorded.setup[key]}, and this run has {results.setup[key]}")
    if options.toy:
        runner = Runner(contenders, rounds=0, round_seconds=0, limits=None)
    else:
        thorough = not options.quick
        runner = Runner(contenders, options.rounds, options.seconds, limits, verify=thorough, memory=thorough)
        print(report.CASE_HEADER)
    with closing(runner):
        for case in cases:
            row = runner.measure(case)
            row.take_best_times(recorded.rows, [*PEERS, "openvino-default"])
            results.rows.append(row)
            print(report.verdict(row) if options.toy else report.case_line(row), flush=True)
    return results


def main() -> None:
    options = make_parser().parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # stopped workers must not be left behind
    results = Results.load(options.report) if options.report else run(options)
    print(f"\n{report.summary(results)}")
    if options.output:
        report.write(results, options.output)
    if any(row.failed for row in results.rows):
        sys.exit("ndnn failed a case")
    if options.check and not results.meet_targets():
        sys.exit("below the targets, or a case has no peer")


if __name__ == "__main__":
    main()
