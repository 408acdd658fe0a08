"""The gradients of the norms and of the block, on hard data and on shapes that reach each algorithm."""

import numpy as np
import pytest

import ndnn
from accuracy import FLOATS, assert_close


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("data_format", "shape"), [("NCL", (3, 5, 3001)), ("NLC", (2, 5000, 6))])
def test_a_product_s_bias_gets_the_sum_of_each_channel(device, data_format, shape, dtype):
    dy = (np.random.default_rng(0).standard_normal(shape) + 1).astype(dtype)
    channels = shape[data_format.index("C")]
    weight, bias = np.ones((channels, channels, 1), dtype), np.ones(channels, dtype)
    g = device.call(ndnn.grad.conv, dy, dy, weight, bias, data_format=data_format, wrt="bias")
    assert_close(g.bias, dy.sum((0, data_format.index("L")), dtype=np.float64))
