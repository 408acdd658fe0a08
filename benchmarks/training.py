"""The cost of training through ndnn.autograd, and of `adamw_step`, for `make bench-cliffs`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import ndnn

from .cases import case
from .comparisons import Comparison, in_fresh_process, mean_seconds, normal, resident_bytes
from .graph import Array
from .programs import Tape
from .workload import make_workload

BATCH_SHAPE = 16, 3, 224, 224
ROUNDS = 3  # in turns, as the memory's speed drifts on a shared machine


def _resnet18_state() -> dict[str, Array]:
    [resnet] = make_workload(case("resnet18", "resnet18", 1, 3, 8, 8), fused=True).nodes
    return resnet.arrays


def _resnet18_parameters() -> dict[str, Array]:
    return {key: array for key, array in _resnet18_state().items() if key.endswith(("weight", "bias"))}


def _steps_by_hand() -> Iterator[Any]:
    """It frees each activation and each gradient as soon as that is used."""
    w = make_workload(case("training", "resnet18", *BATCH_SHAPE), fused=True)
    x, tape = np.ascontiguousarray(w.x.transpose(0, 2, 3, 1)), Tape(ndnn, w.nodes, channels_last=True)
    parameters = [node.arrays[name] for node in w.nodes for name in node.trained]
    moments = {id(array): (np.zeros_like(array), np.zeros_like(array)) for array in parameters}

    def update(step: int) -> None:
        for backward in tape.backward(tape.forward(x), w.dy, of_input=False):
            for name, gradient in zip(backward.node.trained, backward.gradients, strict=True):
                array = backward.node.arrays[name]
                ndnn.adamw_step(array, gradient, *moments[id(array)], step=step, rate=1e-3, weight_decay=0.05)
            del backward

    return map(update, itertools.count(1))


def _steps_through_autograd() -> Iterator[Any]:
    from examples import fine_tune

    parameters = _resnet18_parameters()
    statistics = {key: array for key, array in _resnet18_state().items() if key not in parameters}
    batch = np.ascontiguousarray(normal(*BATCH_SHAPE).transpose(0, 2, 3, 1)), np.arange(BATCH_SHAPE[0])
    return fine_tune.train(parameters, statistics, itertools.repeat(batch), 10**6, np.random.default_rng(0))


def _seconds_and_bytes(make_steps: Callable[[], Iterator[Any]]) -> tuple[float, int]:
    """The bytes are the peak above the libraries alone, so they count the parameters and the moments too."""
    import examples.fine_tune  # noqa: F401

    before = resident_bytes("VmRSS")
    return mean_seconds(partial(next, make_steps())), resident_bytes("VmHWM") - before


def autograd_step() -> Iterator[Comparison]:
    ways = _steps_through_autograd, _steps_by_hand
    rounds = [[in_fresh_process(_seconds_and_bytes, way) for way in ways] for _ in range(ROUNDS)]
    (seconds, peak), (seconds_by_hand, peak_by_hand) = np.min(rounds, axis=0)
    yield Comparison("a step of examples/fine_tune.py", seconds, "by hand", seconds_by_hand, 1.1)
    yield Comparison("its peak memory", peak, "by hand", peak_by_hand, 1.25, "MB")


def _seconds_of_adamw(shapes: list[tuple[int, ...]]) -> float:
    groups = [(normal(*shape), normal(*shape), np.zeros(shape, "f"), np.zeros(shape, "f")) for shape in shapes]

    def step() -> None:
        for arrays in groups:
            ndnn.adamw_step(*arrays, step=9, rate=1e-3, weight_decay=0.01)

    return mean_seconds(step, 0.05)


def _seconds_of_fused_adamw(shapes: list[tuple[int, ...]]) -> float:
    import torch

    tensors = [torch.tensor(normal(*shape), requires_grad=True) for shape in shapes]
    for tensor in tensors:
        tensor.grad = tensor.detach().clone()
    return mean_seconds(torch.optim.AdamW(tensors, 1e-3, weight_decay=0.01, fused=True).step, 0.05)


def optimiser() -> Iterator[Comparison]:
    models = {
        "ResNet-18": [array.shape for array in _resnet18_parameters().values()],
        "one 768x768 matrix": [(768, 768)],
        "100 vectors of 256": [(256,)] * 100,
    }
    for name, shapes in models.items():
        ways = _seconds_of_adamw, _seconds_of_fused_adamw
        own, peer = np.min([[in_fresh_process(way, shapes) for way in ways] for _ in range(ROUNDS)], axis=0)
        yield Comparison(f"adamw_step of {name}", own, "PyTorch's fused AdamW", peer, 1)
