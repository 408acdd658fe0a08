"""The CPU benchmarks' cases at sizes that fill a GPU, in the groups that have GPU targets."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..cases import FIXED, Case, Mode
from ..fresh import fresh_cases
from ..kinds import KINDS


class Goal(NamedTuple):
    """The least that a group's figures may be, in geometric mean and one by one. For `tiny`, the most."""

    figure: str
    geomean: float = 0
    each: float = 0
    or_copy_share: float = math.inf  # a mean share of a copy's bandwidth that does in place of `geomean`


SPEEDUP, COPY_SHARE, HOST_TIME = "PyTorch's time over ndnn's", "share of a copy's bandwidth", "host microseconds"
TF32_SPEEDUP = "PyTorch's time in TF32 over ndnn's"
GOALS = {
    "memory-bound": Goal(SPEEDUP, geomean=2, each=1, or_copy_share=0.9),
    "256 MB": Goal(COPY_SHARE, each=0.8),
    "fc float32": Goal(SPEEDUP, geomean=1.5, each=0.95),
    "fc other types": Goal(SPEEDUP, each=0.95),
    "conv float32": Goal(SPEEDUP, geomean=2, each=1),
    "conv float16": Goal(SPEEDUP, geomean=1.3, each=0.9),
    "conv adjoints float32": Goal(SPEEDUP, geomean=1.5),  # the gradients, and transposed convolution
    "conv adjoints float16": Goal(SPEEDUP, geomean=1),
    "fc fast": Goal(TF32_SPEEDUP, each=0.95),
    "conv fast": Goal(TF32_SPEEDUP, geomean=1.2),
    "one image": Goal(SPEEDUP, each=3),
    "training step": Goal(SPEEDUP, each=1.5),
    "tiny": Goal(HOST_TIME, each=15),
    "other": Goal(SPEEDUP),
}
WALL_CLOCK = ("one image", "tiny")

_TRAINING_BATCH = 64
_LARGE_BYTES = 256 * 2**20
_ON_CHIP_BYTES = 256 * 2**10  # of one multiprocessor
_SECTOR_BYTES = 32


def x_bytes(case: Case) -> int:
    return math.prod(case.shape) * np.dtype(case.dtype).itemsize


def _batched(case: Case, factor: int) -> Case:
    return replace(case, shape=(case.shape[0] * factor, *case.shape[1:]))


def _on_gpu(case: Case) -> Iterator[tuple[str, Case]]:
    larger, forward = _batched(case, 8), case.mode is Mode.FORWARD
    if case.group == "tiny":
        yield "tiny", case
    elif case.is_fast:
        if case.group == "fast-products":
            yield f"{case.op} fast", larger
    elif case.mode is Mode.TRAINING and case.op == "resnet18":
        yield "training step", replace(case, shape=(_TRAINING_BATCH, *case.shape[1:]))
    elif case.op == "resnet18":
        yield ("one image", case) if case.shape[0] == 1 else ("other", _batched(case, 4))
    elif (
        case.group in ("networks", "training", "views")
        or case.op == "attention"
        or case.operator in ("grad.fc", "grad.block_training")
    ):
        yield "other", larger
    elif case.op == "fc":
        yield "fc float32" if case.dtype == "float32" else "fc other types", _batched(case, 16)
        if case.dtype == "float32" and case.shape[0] >= 64:
            yield "fc other types", replace(_batched(case, 16), dtype="float16")
    elif case.group in ("pool", "norm", "stream"):
        yield "memory-bound", larger
        yield "256 MB", _batched(case, -(-_LARGE_BYTES // x_bytes(case)))
    elif case.group in ("other-ops", "grad-others", "additions", "grad-additions") and case.op != "conv":
        yield "memory-bound", larger
    elif case.dtype == "float64":
        yield "other", larger
    else:
        family = "conv" if forward and case.op != "conv_transpose" else "conv adjoints"
        for dtype in dict.fromkeys([case.dtype, "float16"]):
            yield f"{family} {dtype}", replace(larger, dtype=dtype)
        if case.group in ("conv", "block") and case.dtype == "float32":
            yield "conv fast", replace(larger, group="fast-products")


def gpu_cases(seed: int | None) -> list[tuple[str, Case]]:
    """Without those that need pretrained weights, since a GPU machine may have no network."""
    cases = FIXED if seed is None else fresh_cases(seed)
    return [pair for case in cases if not KINDS[case.op].downloads for pair in _on_gpu(case)]


def passes(case: Case) -> int:
    """A norm reads its inputs again if what it must see before it can write does not fit on one multiprocessor."""
    batch, channels, *plane = case.shape
    element_bytes = _SECTOR_BYTES if case.channels_last else np.dtype(case.dtype).itemsize
    together = {"instance_norm": 1, "batch_norm_training": batch, "group_norm": channels // case.args.get("groups", 1)}
    return 1 if together.get(case.op, 0) * math.prod(plane) * element_bytes <= _ON_CHIP_BYTES else 2
