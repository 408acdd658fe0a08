import random
from pathlib import Path

import hypothesis
import numpy as np
import pytest

import backends
import ndnn
from cases import Draw
from ndnn._cpu.compiled.cpu import supported_isas

hypothesis.settings.register_profile(
    "ndnn", deadline=None, database=None, derandomize=True, suppress_health_check=list(hypothesis.HealthCheck)
)
hypothesis.settings.load_profile("ndnn")


def pytest_addoption(parser):
    group = parser.getgroup("ndnn")
    group.addoption(
        "--backend",
        action="append",
        choices=backends.NAMES,
        type=lambda name: supported_isas[-1] if name == "best" else name,
        help="a back end, or 'best' for the widest instruction set; repeatable (default: each set and GPU at hand)",
    )
    group.addoption("--effort", type=float, default=1.0, help="multiply the number of generated cases")
    group.addoption("--seed", type=int, default=0, help="generate other cases")


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        names = metafunc.config.getoption("backend") or backends.default_names()
        if "cpu" in metafunc.fixturenames:
            names = [name for name in names if name in backends.ISAS]
        metafunc.parametrize("device", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    """A run on GPU back ends alone leaves out the tests that never leave the CPU."""
    if set(config.getoption("backend") or backends.ISAS).isdisjoint(backends.ISAS):
        cuda = Path(__file__).with_name("cuda")
        items[:] = [
            item for item in items if item.path.parent == cuda or {"device", "cpu"} & {*item.fixturenames} == {"device"}
        ]


@pytest.fixture
def device(request):
    """Each chosen back end in turn, as a `backends.Device`."""
    with backends.activated(request.param) as device:
        yield device


@pytest.fixture
def cpu(device):
    """Each chosen instruction set in turn. Plain calls of ndnn on NumPy arrays use it too."""
    return device


@pytest.fixture
def draw():
    """A seeded source of float32 arrays and cases."""
    return Draw(random.Random(0), dtype=np.float32)


@pytest.fixture
def set_threads():
    """`ndnn.set_num_threads`, undone after the test."""
    before = ndnn.get_num_threads()
    yield ndnn.set_num_threads
    ndnn.set_num_threads(before)
