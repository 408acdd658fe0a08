"""What NDNN_VERBOSE prints of the GPU's plans."""

import re
from unittest import mock

import numpy as np
import pytest

import ndnn
from backends import map_arrays
from cases import NAMES
from emulator import emulated
from ndnn._core import verbose
from planning import planned_for

LINE = re.compile(r"ndnn: [a-z_]+ [^()]*(padding=\S+)?[^()]* on cuda:0: \w+(\+\w+)*, \d+ tasks?")


@pytest.fixture
def cupy():
    """Plans, but compiles and runs nothing."""
    with emulated(run=False) as cupy, planned_for(132), mock.patch.object(verbose, "IS_ON", True):
        yield cupy


def test_a_plan_is_announced_once(cupy, capsys):
    x = cupy.asarray(np.ones((8, 16, 32, 32), np.float32))
    for _ in range(2):
        ndnn.activate(x, "relu")
    assert capsys.readouterr().err == "ndnn: activation float32 size=131072 relu on cuda:0: activate, 32 tasks\n"


@pytest.mark.parametrize("name", [*NAMES, *(f"grad.{name}" for name in ndnn.grad.__all__)])
def test_each_operator_announces_its_plans(cupy, capsys, draw, name):
    case = draw.case(name)
    case.arguments.pop("wrt", None)
    case.function()(**map_arrays(cupy.asarray, case.arguments))
    lines = capsys.readouterr().err.splitlines()
    assert lines
    assert all(LINE.fullmatch(line) for line in lines), lines
