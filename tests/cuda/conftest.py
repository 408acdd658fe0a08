import pytest

import backends
from planning import winograd_wherever_it_applies


def pytest_generate_tests(metafunc):
    if "gpu" in metafunc.fixturenames:
        chosen = metafunc.config.getoption("backend") or ["emulator", "emulator-reversed", *backends.default_names()]
        metafunc.parametrize("gpu", [name for name in chosen if name not in backends.ISAS], indirect=True)


@pytest.fixture
def gpu(request):
    """Each chosen GPU back end in turn. By default that includes the emulator."""
    with backends.activated(request.param) as device:
        yield device


@pytest.fixture
def always_winograd(gpu):
    with winograd_wherever_it_applies():
        yield
