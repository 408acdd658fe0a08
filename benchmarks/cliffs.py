"""Measure ways of use that could cost far more than a close neighbour, each in a fresh process beside it."""

from __future__ import annotations

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import ndnn

from .cases import Case, case
from .comparisons import Comparison, in_fresh_process, mean_seconds, normal, resident_bytes
from .contenders import CONTENDERS, OURS, drop_blas_settings
from .graph import Array
from .tables import table_head, table_line
from .training import autograd_step, optimiser
from .workload import make_workload

PHOTO_WIDTHS = (224, 240, 256, 280, 299, 320, 336, 360, 398)
NOISE = 1.15  # what "no slower" allows
UNITS = {"ms": 1e-3, "MB": 1e6}
BLAS_SPIN_SECONDS = 0.3  # for which OpenBLAS's threads go on spinning after a product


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
    [resnet] = make_workload(case("resnet18", "resnet18", 1, 3, 8, 8), fused=True).nodes
    model = ndnn.models.ResNet(resnet.arrays)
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


def few_channels() -> Iterator[Comparison]:
    planes, photo = normal(3, 900, 1100), normal(900, 1100, 3)
    for name, groups in [("a filter for each channel", 3), ("a filter over all channels", 1)]:
        conv = partial(ndnn.conv, weight=normal(3, 3 // groups, 3, 3), padding=1, groups=groups)
        first, last = (mean_seconds(partial(conv, x, data_format=f), 0.1) for x, f in [(planes, "CHW"), (photo, "HWC")])
        yield Comparison(f"{name} of an HWC photo", last, "CHW", first, 2)
    spread = partial(ndnn.grad.adaptive_avg_pool, normal(3, 1, 1), planes, 1, data_format="CHW")
    copy = partial(ndnn.activate, planes, None)
    yield Comparison(
        "the gradient of a photo's mean", mean_seconds(spread, 0.1), "a copy", mean_seconds(copy, 0.1), 1.5
    )


class Layer(NamedTuple):
    name: str
    x: tuple[int, ...]
    weight: tuple[int, ...]
    stride: int = 1
    dilation: int = 1
    padding: int = 0


AWKWARD_LAYERS = [
    Layer("a text CNN", (32, 1, 50, 300), (100, 1, 5, 300)),
    Layer("filters as large as x", (16, 32, 28, 28), (64, 32, 28, 28)),
    Layer("filters nearly as large as x", (16, 32, 30, 31), (64, 32, 28, 28)),
    Layer("an STFT", (1, 1, 34_048), (1026, 1, 1024), stride=256),
    Layer("7x7 to one pixel", (64, 256, 7, 7), (100, 256, 7, 7)),
    Layer("a 63x63 filter", (1, 1, 256, 256), (1, 1, 63, 63)),
    Layer("a 100x100 filter on 128x128", (1, 1, 128, 128), (1, 1, 100, 100)),
    Layer("a filter of 2,001 taps", (1, 1, 100_000), (1, 1, 2001)),
    Layer("3x3 at a dilation of 18", (1, 256, 33, 33), (64, 256, 3, 3), dilation=18, padding=18),
]


def awkward_layer(layer: Layer) -> Iterator[Comparison]:
    import torch

    x, weight, rank = normal(*layer.x), normal(*layer.weight), len(layer.x) - 2
    options: dict[str, Any] = {"stride": layer.stride, "padding": layer.padding, "dilation": layer.dilation}
    dy = ndnn.conv(x, weight, **options)
    tensors = [torch.from_numpy(array) for array in (dy, x, weight)]
    window = [layer.stride] * rank, [layer.padding] * rank, [layer.dilation] * rank, False, [0] * rank, 1

    forward = mean_seconds(partial(ndnn.conv, x, weight, **options), 0.05)
    gradients = {
        wrt: mean_seconds(partial(ndnn.grad.conv, dy, x, weight, **options, wrt=wrt), 0.05) for wrt in ("x", "weight")
    }
    peer = mean_seconds(partial(torch.ops.aten.convolution, *tensors[1:], None, *window), 0.05)
    yield Comparison(layer.name, forward, "PyTorch's", peer, NOISE)
    for wrt, own in gradients.items():
        wanted = [wrt == "x", wrt == "weight", False]
        peer = mean_seconds(partial(torch.ops.aten.convolution_backward, *tensors, None, *window, wanted), 0.05)
        yield Comparison(f"{layer.name}: the gradient of {wrt}", own, "the forward pass", forward, 3)
        yield Comparison(f"{layer.name}: the gradient of {wrt}", own, "PyTorch's", peer, NOISE)


def awkward_layers() -> Iterator[Comparison]:
    """The gradient of x is also the transposed convolution, such as an inverse STFT."""
    for layer in AWKWARD_LAYERS:
        yield from awkward_layer(layer)


def narrow_weights() -> Iterator[Comparison]:
    row, weight = normal(1, 768), normal(768, 50_257)
    for name, wide in [("", weight), (" transposed", np.asfortranarray(weight))]:
        narrow, usual = (mean_seconds(partial(ndnn.fc, row, each), 0.1) for each in (wide.astype(np.float16), wide))
        yield Comparison(f"fc of a float32 row by a{name} float16 weight", narrow, "a float32 weight", usual, NOISE)


def peak_of_steps(step: Case, contender: str) -> int:
    """How far three steps raise the resident memory above that of the library, the parameters and the batch."""
    call = CONTENDERS[contender].build(make_workload(step, fused=contender in OURS))
    before = resident_bytes("VmRSS")
    for _ in range(3):
        call()
    return resident_bytes("VmHWM") - before


def training_memory() -> Iterator[Comparison]:
    step = case("training", "resnet18", 16, 3, 224, 224)
    own, *peers = (in_fresh_process(peak_of_steps, step, name) for name in ("function", "torch", "torch-cl"))
    yield Comparison("peak memory of a ResNet-18 training step", own, "PyTorch's", min(peers), 1, "MB")


CLIFFS = [
    between_products,
    photo_shapes,
    first_calls,
    scales_of_data,
    long_windows,
    large_filters,
    few_channels,
    awkward_layers,
    narrow_weights,
    training_memory,
    autograd_step,
    optimiser,
]


def run(cliff: Callable[[], Iterator[Comparison]]) -> list[Comparison]:
    return list(cliff())


def main() -> None:
    by_name = {cliff.__name__: cliff for cliff in CLIFFS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cliffs", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {', '.join(by_name)} (default: all)")
    names, missed = parser.parse_args().names or list(by_name), 0
    if unknown := set(names) - set(by_name):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    drop_blas_settings()
    print(table_head(["Case", "Cost", "Beside", "Cost", "Ratio", "At most"]))
    for name in names:
        for row in in_fresh_process(run, by_name[name]):
            ratio = row.cost / row.neighbour_cost
            own, other = (f"{cost / UNITS[row.unit]:.3g} {row.unit}" for cost in (row.cost, row.neighbour_cost))
            print(table_line([row.name, own, row.neighbour, other, f"{ratio:.2f}", row.most]), flush=True)
            missed += ratio > row.most
    sys.exit(f"{missed} cases are past their limits" if missed else 0)


if __name__ == "__main__":
    main()
