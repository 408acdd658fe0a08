"""Fit the prices by which the CPU chooses a convolution's scheme to this machine, and judge the fit."""

from __future__ import annotations

import argparse
import random
import statistics
import timeit
from collections.abc import Iterator, Sequence
from itertools import count, islice
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

import ndnn
from ndnn._core.epilogue import RELU
from ndnn._core.geometry import three_axes, window_axis
from ndnn._core.problems import ConvProblem
from ndnn._core.types import BYTE, FLOAT32
from ndnn._cpu.compiled import variant
from ndnn._cpu.conv import prices as conv_prices
from ndnn._cpu.conv.choice import Conv, new_search
from ndnn._cpu.conv.forward import with_long_rows
from ndnn._cpu.device import CpuDevice

from .cases import Mode
from .floor import Limits
from .fresh import fresh_cases
from .graph import Array

Prices = dict[str, float]

_METHODS_TRIED, _OTHER_BOXES = 5, 3
_MOST_GROWTH = 40  # steps from the smallest box
_HOPELESS = 1.6  # times the cheapest scheme's estimate
_ROUNDS, _CALLS = 3, 3
_HELD_OUT = 4  # one shape in so many judges the fit, and has no part in it
_RANKING_WEIGHT = 2  # errors between one shape's schemes change the choice, and errors common to them do not
_USUAL_ERROR, _USUAL_RANKING_ERROR = 0.12, 0.06  # a timing that is further off counts for less
_REWEIGHTINGS = 4


class Trial(NamedTuple):
    """One shape under several schemes."""

    counts: Array  # (schemes, fitted prices)
    rest: Array  # each scheme's cycles at the prices that are not fitted
    measured: Array  # each scheme's cycles, of all threads together

    def estimates(self, prices: Array) -> Array:
        return self.counts @ prices + self.rest


def problems(chance: random.Random) -> Iterator[ConvProblem]:
    """From negative seeds, so that the benchmarks' own stay untuned."""
    for seed in count(-1, -1):
        for case in fresh_cases(seed):
            if case.op in ("conv", "block") and case.dtype == "float32" and case.mode is Mode.FORWARD:
                batch, channels, *plane = case.shape
                kernel, stride = case.args.get("k", 3), case.args.get("stride", 1)
                windows = [window_axis("", size, kernel, stride, case.args.get("dilation", 1), None) for size in plane]
                y_last = chance.random() < 0.5 if case.op == "block" else case.channels_last
                problem = ConvProblem(
                    dtype=FLOAT32,
                    batch=batch,
                    in_channels=channels,
                    out_channels=case.args["out"],
                    groups=case.args.get("groups", 1),
                    axes=three_axes(windows),
                    x_channels_last=case.channels_last,
                    y_channels_last=y_last,
                    epilogue=RELU,
                    prepared=True,
                )
                yield with_long_rows(problem)


class Rival(NamedTuple):
    """A scheme, and how to find it again under other prices."""

    candidate: int
    growth: int
    scheme: Conv


def rival_schemes(backend: CpuDevice, problem: ConvProblem, chance: random.Random) -> list[Rival]:
    """The likeliest methods, each with its best box and a few others."""
    search, cycles, by_form = new_search(backend, problem), attrgetter("scheme.cycles"), []
    most_scratch = variant("conv", backend.isa, FLOAT32).most_scratch
    for candidate in range(len(search.forms())):
        grown = [Rival(candidate, growth, search.grown(candidate, growth)) for growth in range(_MOST_GROWTH)]
        fitting = {cycles(rival): rival for rival in grown if rival.scheme.scratch_bytes <= most_scratch}
        if fitting:
            by_form.append(sorted(fitting.values(), key=cycles))
    by_form.sort(key=lambda boxes: cycles(boxes[0]))
    rivals, limit = [], _HOPELESS * cycles(by_form[0][0])
    for best, *others in by_form[:_METHODS_TRIED]:
        others = [each for each in others if cycles(each) < limit]
        rivals += [best, *chance.sample(others, min(len(others), _OTHER_BOXES))] if cycles(best) < limit else []
    return rivals


def time_schemes(backend: CpuDevice, problem: ConvProblem, schemes: Sequence[Conv]) -> Array:
    """Seconds, as the best of interleaved rounds."""

    def normal(*lengths: int) -> Array:
        return np.random.default_rng(0).standard_normal(dtype=FLOAT32, out=backend.empty(lengths, FLOAT32))

    axes = problem.axes
    x = normal(problem.batch, problem.in_channels, *(axis.size for axis in axes))
    y = normal(problem.batch, problem.out_channels, *(axis.out for axis in axes))
    weight = normal(problem.out_channels, problem.in_channels // problem.groups, *(axis.kernel for axis in axes))
    bias = normal(problem.out_channels)

    def timer(scheme: Conv) -> timeit.Timer:
        scheme.threaded, packed = True, backend.empty((scheme.packed_bytes,), BYTE)
        is_taken = scheme.pack(weight, None, packed)
        assert is_taken
        return timeit.Timer(lambda: scheme(x, weight, packed, None, bias, None, y))

    timers = [timer(scheme) for scheme in schemes]
    return np.min([[min(each.repeat(_CALLS, 1)) for each in timers] for _ in range(_ROUNDS)], axis=0)


def count_work(
    backend: CpuDevice, problem: ConvProblem, rivals: Sequence[Rival], current: Prices
) -> tuple[Array, Array]:
    """An estimate is linear in the fitted prices, so setting each to 1 in turn gives its count."""

    def cycles(prices: Prices) -> Array:
        search = new_search(backend, problem, prices)
        return np.array([search.grown(rival.candidate, rival.growth).cycles for rival in rivals])

    free = current | dict.fromkeys(conv_prices.FITTED, 0.0)
    rest = cycles(free)
    return np.transpose([cycles(free | {name: 1.0}) - rest for name in conv_prices.FITTED]), rest


def fit(trials: Sequence[Trial]) -> Array:
    """Non-negative least squares on relative errors, and on how they differ within each shape."""
    # The last column is what the others should add up to.
    by_shape = [np.column_stack([counts, measured - rest]) / measured[:, None] for counts, rest, measured in trials]
    plain, ranking = np.vstack(by_shape), np.vstack([rows - rows.mean(axis=0) for rows in by_shape])
    trust = np.ones((len(plain), 1))
    for _ in range(_REWEIGHTINGS):
        system = np.vstack([trust * plain, _RANKING_WEIGHT * trust * ranking])
        norms = np.maximum(np.abs(system[:, :-1]).max(axis=0), np.finfo(float).tiny)
        prices = nnls(system[:, :-1] / norms, system[:, -1])[0] / norms
        signed = np.append(prices, -1)[:, None]
        trust = (1 + (plain @ signed / _USUAL_ERROR) ** 2 + (ranking @ signed / _USUAL_RANKING_ERROR) ** 2) ** -0.5
    return prices


def regrets(trials: Sequence[Trial], prices: Array) -> list[float]:
    """For each shape, the time of the scheme that these prices choose, over that of the fastest one tried."""
    return [trial.measured[trial.estimates(prices).argmin()] / trial.measured.min() for trial in trials]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.prices", description=__doc__)
    parser.add_argument("--shapes", type=int, default=400, help="how many to time (default: %(default)s)")
    shapes = parser.parse_args().shapes
    if shapes < _HELD_OUT:
        parser.error(f"--shapes must be at least {_HELD_OUT}")

    backend, chance, trials = CpuDevice(), random.Random(0), []
    kernels = variant("conv", backend.isa, FLOAT32)
    current = conv_prices.prices_for(kernels.lanes * FLOAT32.itemsize)
    limits = Limits(ndnn.get_num_threads(), avx2=backend.isa == "avx2")
    cycles_per_second = limits.float32_flops / (4 * kernels.lanes)  # two FMAs, of two operations, in each lane
    for problem in islice(problems(chance), shapes):
        rivals = rival_schemes(backend, problem, chance)
        measured = time_schemes(backend, problem, [rival.scheme for rival in rivals]) * cycles_per_second
        trials.append(Trial(*count_work(backend, problem, rivals, current), measured))

    chance.shuffle(trials)
    held_out, used = trials[: shapes // _HELD_OUT], trials[shapes // _HELD_OUT :]
    columns = {"current": np.array([current[name] for name in conv_prices.FITTED]), "fitted": fit(used)}
    print(f"{'price':16}{'current':>10}{'fitted':>10}")
    for name, old, new in zip(conv_prices.FITTED, *columns.values(), strict=True):
        print(f"{name:16}{old:10.3g}{new:10.3g}")
    print(f"\nThe chosen scheme's time over the fastest one's, on {len(held_out)} other shapes ({backend.isa}):")
    for name, prices in columns.items():
        ratios = regrets(held_out, prices)
        print(f"{name:16}{statistics.geometric_mean(ratios):.3f} (worst {max(ratios):.2f})")


if __name__ == "__main__":
    main()
