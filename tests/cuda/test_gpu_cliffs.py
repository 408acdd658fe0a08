"""Awkward layers take few launches and little memory on a GPU, forward and backward. The kernels are not run."""

import math
from unittest import mock

import numpy as np
import pytest
from benchmarks.cliffs import AWKWARD_LAYERS

import ndnn
from emulator import emulated
from ndnn._core import replay
from ndnn._core.arrays import take_input
from planning import planned_for

MOST_LAUNCHES = 8
SPLITS_BYTES = 64 << 20  # that partial sums may take, to fill a large GPU


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("wrt", [None, "x", "weight"])
@pytest.mark.parametrize("layer", AWKWARD_LAYERS, ids=lambda layer: layer.name)
def test_launches_and_memory(layer, wrt, dtype):
    options = {"stride": layer.stride, "dilation": layer.dilation, "padding": layer.padding}
    with emulated(run=False) as cupy, planned_for(132) as launched:
        x, weight = cupy.ndarray(layer.x, dtype), cupy.ndarray(layer.weight, dtype)
        dy, (device, _) = ndnn.conv(x, weight, **options), take_input(x)
        launched.clear()
        replay.forget()  # a replay would keep the device's own `empty`
        allocations, empty = [], device.empty
        with mock.patch.object(device, "empty", lambda *layout: allocations.append(layout) or empty(*layout)):
            if wrt:
                ndnn.grad.conv(dy, x, weight, **options, wrt=wrt)
            else:
                ndnn.conv(x, weight, **options)
    allocated = sum(math.prod(shape) * kind.itemsize for shape, kind in allocations)
    assert 0 < len(launched) <= MOST_LAUNCHES
    assert 0 < allocated <= 4 * (x.nbytes + weight.nbytes + dy.nbytes) + SPLITS_BYTES
