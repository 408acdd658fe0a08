"""Time ways of use that could be far slower than a close neighbour, each in a fresh process beside that neighbour."""

from __future__ import annotations

import argparse
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import ndnn

from .cases import case
from .contenders import ours
from .data import Array, Data

PHOTO_WIDTHS = (224, 240, 256, 280, 299, 320, 336, 360, 398)
NOISE = 1.15  # what "no slower" allows
BLAS_SPIN_SECONDS = 0.3  # for which OpenBLAS's threads go on spinning after a product


class Comparison(NamedTuple):
    name: str
    seconds: float
    neighbour: str
    neighbour_seconds: float
    most: float  # times the neighbour


def normal(*shape: int) -> Array:
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def mean_seconds(call: Callable[[], Any], duration: float = 0.25) -> float:
    """The best of three rounds' means. A median would hide stalls."""

    def one_round() -> float:
        start, calls = time.perf_counter(), 0
        while (elapsed := time.perf_counter() - start) < duration:
            call()
            calls += 1
        return elapsed / calls

    call()
    return min(one_round() for _ in range(3))


def between_products() -> Iterator[Comparison]:
    a, threads = normal(384, 384), ndnn.get_num_threads()
    layer, product = ndnn.Conv(normal(64, 64, 3, 3), padding=1), partial(np.matmul, a, a)
    for batch, side in [(1, 32), (1, 56), (4, 56), (12, 56), (32, 56)]:
        call = partial(layer, normal(batch, 64, side, side))
        ndnn.set_num_threads(1)
        time.sleep(BLAS_SPIN_SECONDS)
        apart = mean_seconds(call) + mean_seconds(product)
        ndnn.set_num_threads(threads)
        together = mean_seconds(lambda: (call(), product()))  # noqa: B023 (called at once)
        yield Comparison(f"conv {batch}x64x{side}x{side}, then a @ b", together, "one thread, plus @", apart, 1.25)


def photo_shapes() -> Iterator[Comparison]:
    resnet = case("resnet18", "resnet18", 1, 3, 8, 8)
    model = ours.layer(resnet, Data(resnet))
    photos = [normal(1, 3, *shape) for width in PHOTO_WIDTHS for shape in {(224, width), (width, 224)}]
    repeated = sum(mean_seconds(partial(model, photo), 0.05) for photo in photos)
    in_turn = mean_seconds(lambda: [model(photo) for photo in photos])
    yield Comparison("ResNet-18 on photo shapes in turn", in_turn, "each shape repeated", repeated, 1.15)


def first_calls() -> Iterator[Comparison]:
    import torch

    def median_first_call(call: Callable[[Array], Any]) -> float:
        times = []
        for size in range(40, 72):
            x = normal(1, 32, size, size + 7)
            start = time.perf_counter()
            call(x)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    weight = normal(32, 32, 3, 3)
    calls: dict[str, Callable[[Array], Any]] = {
        "Conv": ndnn.Conv(weight, padding=1),
        "conv": lambda x: ndnn.conv(x, weight, padding=1),
    }
    seconds = {name: median_first_call(call) for name, call in calls.items()}
    peer = median_first_call(lambda x: torch.conv2d(torch.from_numpy(x), torch.from_numpy(weight), padding=1))
    for name, own in seconds.items():
        yield Comparison(f"{name}'s first call at a new size", own, "PyTorch's", peer, 2)


def scales_of_data() -> Iterator[Comparison]:
    layer, x = ndnn.Conv(normal(64, 64, 3, 3), padding=1), normal(4, 64, 56, 56)
    for scale in (1e-16, 1e-25, 1e20):
        usual, scaled = (mean_seconds(partial(layer, x * np.float32(factor)), 0.1) for factor in (1, scale))
        yield Comparison(f"3x3 conv of data near {scale:g}", scaled, "near 1", usual, NOISE)


def long_windows() -> Iterator[Comparison]:
    signal = normal(1_000_000)
    for pool in (ndnn.avg_pool, ndnn.max_pool):
        seconds = [mean_seconds(partial(pool, signal, 10**power + 1, 1, data_format="L"), 0.1) for power in (3, 4, 5)]
        for power in (4, 5):
            name = f"{pool.__name__} of 1M samples, window {10**power + 1:,}"
            yield Comparison(name, seconds[power - 3], "window 1,001", seconds[0], 1.5)


def large_filters() -> Iterator[Comparison]:
    def seconds_per_billion(side: int) -> float:
        x, weight = normal(1, 1, side + 199, side + 199), normal(1, 1, side, side)
        return mean_seconds(partial(ndnn.conv, x, weight), 0.1) / (200 * side) ** 2 * 1e9

    smaller = seconds_per_billion(201)
    for side in (251, 401, 701):
        yield Comparison(
            f"10**9 products of a {side}x{side} filter", seconds_per_billion(side), "201x201", smaller, 1.5
        )


CLIFFS = [between_products, photo_shapes, first_calls, scales_of_data, long_windows, large_filters]


def run(cliff: Callable[[], Iterator[Comparison]]) -> list[Comparison]:
    return list(cliff())


def main() -> None:
    by_name = {cliff.__name__: cliff for cliff in CLIFFS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cliffs", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {', '.join(by_name)} (default: all)")
    names, missed = parser.parse_args().names or list(by_name), 0
    if unknown := set(names) - set(by_name):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    print("| Case | ms | Beside | ms | Ratio | At most |\n|---|---|---|---|---|---|")
    for name in names:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            for row in fresh.submit(run, by_name[name]).result():
                ratio = row.seconds / row.neighbour_seconds
                times = f"{row.seconds * 1e3:.3g} | {row.neighbour} | {row.neighbour_seconds * 1e3:.3g}"
                print(f"| {row.name} | {times} | {ratio:.2f} | {row.most} |", flush=True)
                missed += ratio > row.most
    sys.exit(f"{missed} cases are past their limits" if missed else 0)


if __name__ == "__main__":
    main()
