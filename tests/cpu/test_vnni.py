"""The int16 engine's two micro-kernels, of which a CPU runs only one by itself."""

from unittest import mock

import numpy as np
import pytest

import ndnn
from accuracy import FAST_BOUND, assert_close
from ndnn._cpu.compiled import variant
from rounding import always_rounding, rounds


def products(x, weight, precision):
    """Every kind of product: forward and both gradients, of fc and of direct and Winograd convolution."""
    matrix, options = weight[:, :, 0, 0].T.copy(), {"padding": 1, "data_format": "NHWC", "precision": precision}
    y = ndnn.fc(x, matrix, precision=precision)
    gradients = ndnn.grad.fc(y, x, matrix, precision=precision)
    yield from (y, gradients.x, gradients.weight)
    for stride in (1, 2):
        y = ndnn.conv(x, weight, stride=stride, **options)
        gradients = ndnn.grad.conv(y, x, weight, stride=stride, **options)
        yield from (y, gradients.x, gradients.weight)


@pytest.mark.parametrize(("inputs", "outputs"), [(64, 64), (37, 101), (300, 19)])
def test_the_bits_are_the_same_without_vnni(cpu, draw, inputs, outputs):
    if not rounds(cpu):
        pytest.skip("this instruction set has no int16 engine")
    x, weight = draw.array((2, 13, 14, inputs)), draw.weight(outputs, inputs, (3, 3))
    module = variant("int16_engine", cpu.name, x.dtype)
    with always_rounding():
        chosen = list(products(x, weight, "fast"))
    with mock.patch.object(module, "engine", module.engine_without_vnni), always_rounding():
        plain = list(products(x, weight, "fast"))
    np.testing.assert_equal(plain, chosen)
    for rounded, full in zip(plain, products(x, weight, "full"), strict=True):
        assert_close(rounded, full, FAST_BOUND)
