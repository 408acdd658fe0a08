"""The GPU benchmark's cases, and the whole model, on the emulator."""

import numpy as np
import pytest
from benchmarks import reference
from benchmarks.cases import case
from benchmarks.data import Data
from benchmarks.gpu.cases import GOALS, gpu_cases, x_bytes
from benchmarks.gpu.programs import ndnn_program

import ndnn
from accuracy import assert_close
from emulator import emulated


@pytest.mark.parametrize("seed", [None, 1])
def test_every_goal_has_cases(seed):
    cases = gpu_cases(seed)
    assert {group for group, _ in cases} == set(GOALS)
    assert all(2**28 <= x_bytes(large) < 2**29 for group, large in cases if group == "256 MB")


@pytest.mark.parametrize(
    "small",
    [
        case("unprepared", "fc", 9, 20, out=12, weight="padded"),
        case("block-training", "block_training", 2, 4, 6, 5, out=8, stride=2),
        case("stream", "batch_norm", 2, 4, 6, 5, last=True),
    ],
    ids=lambda small: small.op,
)
def test_a_program_takes_its_parameters_to_the_device(small):
    data = Data(small)
    with emulated() as cupy:
        y = ndnn_program(small, data, cupy.asarray)(cupy.asarray(data.x)).get()
    assert reference.excess(small, y, reference.expected(small, data)) <= 1


@pytest.mark.parametrize(("dtype", "bound"), [("float32", 1e-4), ("float16", 1e-2)])
def test_resnet18_matches_the_cpu(dtype, bound):
    small = case("resnet18", "resnet18", 1, 3, 33, 40, dtype=dtype)
    data = Data(small)
    with emulated(reverse=dtype == "float16") as cupy:
        model = ndnn_program(small, data, cupy.asarray)
        assert isinstance(model, ndnn.models.ResNet)
        logits = model(cupy.asarray(data.x)).get()
    assert_close(logits, model(data.x.astype(np.float32)), bound)
