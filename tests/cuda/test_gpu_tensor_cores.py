"""Tensor cores round towards zero, as the emulator's do, so their sums must be short."""

from unittest import mock

import numpy as np
import pytest

import ndnn
from accuracy import assert_close
from launching import F16, launches


def operands(lines, terms):
    """Two matrices of (lines, terms), and their product. It is the worst case: two large terms lead many small ones.

    The first is 2**14, so a tensor core cuts off all that is under 2**-10. Rounding to float16 then drops the second.
    """
    left, right = np.full((lines, terms), 0.99 * 2**-10, F16), np.ones((lines, terms), F16)
    left[:, 0] = right[:, 0] = 2**7
    left[:, 1] = 7
    return left, right, left.astype(np.float64) @ right.T


@pytest.fixture
def fewest_splits(gpu):
    """As for a result with enough boxes to fill the GPU."""
    with (
        mock.patch("ndnn._cuda.conv.gemm._SPLITS", (1,)),
        mock.patch("ndnn._cuda.conv.weight_gradient.gemm._BLOCKS_PER_PROCESSOR", (1,)),
    ):
        yield


@pytest.mark.usefixtures("fewest_splits")
@pytest.mark.parametrize("product", ["forward", "adjoint", "weight gradient"])
@pytest.mark.parametrize("terms", [16_384, 32_000])
def test_a_long_float16_sum_keeps_the_bound(gpu, product, terms):
    left, right, expected = operands(16, terms)
    options = {"data_format": "LC"}
    with launches() as names:
        if product == "forward":
            sums = gpu.conv(left, right[..., None], **options)
        elif product == "adjoint":
            sums = gpu.conv_transpose(left, right.T[..., None], **options)
        else:
            weight = np.ones((16, 16, 1), F16)
            sums = gpu.call(ndnn.grad.conv, left.T, right.T, weight, **options, wrt="weight").weight[..., 0]
    assert names[0].endswith("gemm")
    assert_close(sums, expected, bound=1e-3)


def test_cublas_gets_short_float16_sums(gpu):
    import cupy

    left, right, expected = operands(17, 32_000)
    with launches(), mock.patch.object(cupy.cuda.cublas, "gemmEx", wraps=cupy.cuda.cublas.gemmEx) as multiply:
        assert_close(gpu.fc(left, right.T), expected)
    assert max(call.args[5] for call in multiply.call_args_list) <= 8192
