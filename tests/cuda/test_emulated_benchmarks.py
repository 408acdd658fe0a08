"""The GPU benchmark with no GPU: its cases, shrunk, on the emulator, and its choice of tests."""

from dataclasses import replace

import numpy as np
import pytest
from benchmarks import verify
from benchmarks.cases import FIXED, case
from benchmarks.contenders import ours
from benchmarks.gpu.__main__ import ROOT, SANITIZED_TESTS, TESTS
from benchmarks.gpu.cases import GOALS, gpu_cases, x_bytes
from benchmarks.kinds import KINDS
from benchmarks.workload import make_workload

from emulator import emulated
from processes import python

MOST_CHANNELS = 8


def tiniest(large):
    batch, channels, *plane = large.shape
    args = {name: min(value, MOST_CHANNELS) if name in ("out", "size") else value for name, value in large.args.items()}
    args |= {"groups": 2} if "groups" in args else {}
    shape = (min(batch, 2), min(channels, MOST_CHANNELS), *(min(size, 8) for size in plane))
    return replace(large, shape=shape, args=args)


def first_of_each_operator():
    """Whole networks add no operator to these, and each of their layers costs a compilation."""
    cases = {}
    for _, large in gpu_cases(None):
        if large.group not in ("resnet18", "networks", "training"):
            cases.setdefault(large.operator, tiniest(large))
    return list(cases.values())


@pytest.mark.parametrize("seed", [None, 1])
def test_every_goal_has_cases(seed):
    cases = gpu_cases(seed)
    assert {group for group, _ in cases} == set(GOALS)
    assert all(2**28 <= x_bytes(large) < 2**29 for group, large in cases if group == "256 MB")
    assert [large.shape[0] for group, large in cases if group == "training step"] == [64]


def test_every_operator_and_gradient_has_a_case():
    offline = {fixed.operator for fixed in FIXED if not KINDS[fixed.op].downloads}
    assert {large.operator for _, large in gpu_cases(None)} == offline


@pytest.mark.parametrize(
    "small",
    [
        *first_of_each_operator(),
        case("unprepared", "fc", 9, 20, out=12, weight="padded"),
        case("fast-products", "fc", 9, 20, out=12),
        case("fast-products", "block", 1, 4, 6, 6, out=4, stride=1),
        case("views", "max_pool", 1, 3, 6, 8, k=2, stride=2, dtype="uint8", view="last"),
        case("training", "resnet20", 2, 3, 8, 8, thin=4),
        case("resnet18", "resnet18", 1, 3, 33, 40),
        case("resnet18", "resnet18", 1, 3, 33, 40, dtype="float16"),
    ],
    ids=lambda small: small.name,
)
def test_a_case_runs_on_the_device_and_is_right(small):
    with emulated(reverse=small.dtype == "float16") as cupy:
        w = ours.in_its_precision(make_workload(small, fused=True)).converted(cupy.asarray)
        got = [part.get() for part in verify.parts(ours.program(w, ours.uses_layers(w))(w.x, w.dy)())]
    plain = make_workload(small, fused=False)
    assert got[0].dtype == np.dtype(small.dtype)
    assert verify.excess(plain, got, verify.expected(plain), fast=small.is_fast) <= 1


def test_its_tests_load_without_the_packages_that_a_gpu_machine_may_lack():
    absent = ["PIL", "autograd", "dask", "huggingface_hub", "matplotlib", "safetensors", "skimage", "sklearn", "tqdm"]
    arguments = ["--collect-only", "-q", "--backend=cuda", *(str(ROOT / path) for path in (*TESTS, *SANITIZED_TESTS))]
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({absent})); sys.exit(pytest.main({arguments}))"
    assert "test_function[cuda-grad.softmax]" in python(script, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
