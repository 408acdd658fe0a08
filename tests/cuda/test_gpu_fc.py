"""Each of the GPU's ways to an `fc` and its gradient."""

from unittest import mock

import numpy as np
import pytest

import ndnn
import reference
from accuracy import FAST_BOUND, FLOATS, assert_close
from launching import F16, F32, F64, SMALL_GPU, WIDE_BOUNDS, flat, launches, normal
from ndnn._core.arrays import take_input
from ndnn._core.device import make_kernel
from ndnn._core.epilogue import RELU
from ndnn._core.problems import FCProblem
from ndnn._core.weights import Weights
from planning import planned_for


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("kernels", "rows", "depth", "columns"),
    [
        ("dot_products", 2, 700, 19),
        ("finish", 33, 65, 24),
        ("dot_products", 3, 70_001, 1),
        ("finish", 9, 5001, 1),
        ("finish", 17, 66_000, 17),
        ("finish", 200, 1, 201),
    ],
)
def test_fc(gpu, kernels, rows, depth, columns, transposed, dtype):
    x, weight, bias = normal(dtype, rows, depth), normal(dtype, depth + 4, columns + 4), normal(F32, columns)
    with planned_for(SMALL_GPU) as launched:
        put = (lambda array: gpu.put(array.T.copy()).T if array is weight else gpu.put(array)) if transposed else None
        y = gpu.fc(x, weight, bias, padding_weights=True, put=put)
    assert [kernel.name for kernel in launched] == [kernels]
    assert_close(y, reference.fc(x, weight[:-4, :-4], bias))


@pytest.mark.parametrize("dtype", [F16, F32])
def test_a_shallow_prepared_fc_is_one_launch(gpu, dtype):
    x, weight, bias = normal(dtype, 150, 24), normal(dtype, 24, 37), normal(F32, 37)
    layer = ndnn.FC(weight, bias, activation="relu")
    with planned_for(SMALL_GPU) as launched:
        for _ in range(2):
            assert_close(gpu.call(layer, x), reference.fc(x, weight, bias, activation="relu"))
    assert [kernel.name for kernel in launched] == ["repack", "conv_gemm", "conv_gemm"]


@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize(
    ("kernel", "rows", "depth"), [("dot_products", 2, 9), ("finish", 33, 65), ("conv_gemm", 150, 24)]
)
def test_fc_adds_to_a_residual(gpu, kernel, rows, depth, activation):
    x, weight, residual = normal(F32, rows, depth), normal(F32, depth, 37), normal(F32, rows, 37)
    layer, y = ndnn.FC(weight, activation=activation), gpu.put(residual)
    expected = reference.fc(x, weight, activation=activation, residual=residual)
    with planned_for(SMALL_GPU) as launched:
        assert_close(gpu.call(layer, x, residual=residual), expected)
        layer(gpu.put(x), residual=y, out=y)
    assert launched[-1].name == kernel
    assert_close(gpu.get(y), expected)


@pytest.mark.parametrize("depth", [1024, 4096, 40_000])
def test_fc_keeps_the_bound_on_flat_data(gpu, depth):
    rows = 24 if gpu.is_emulated else 2048  # with many tiles, cuBLAS does not split the depth
    x, weight = flat(rows, depth), flat(rows + 8, depth).T
    expected = depth * np.outer(x[:, 0].astype(F64), weight[0])
    assert np.abs(gpu.fc(x, weight) / expected - 1).max() < 1e-5


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "kernel"),
    [(3, 70, 19, "dot_products"), (33, 600, 24, "finish"), (9, 33_000, 17, "finish")],
)
def test_a_transposed_x_and_a_wide_result_take_an_epilogue(gpu, rows, depth, columns, kernel, dtype):
    wide = np.promote_types(dtype, F32)
    x, weight, bias = normal(dtype, depth, rows), normal(dtype, depth, columns), normal(wide, columns)
    problem = FCProblem(np.dtype(dtype), rows, depth, columns, RELU, False, x_transposed=True, wide_result=True)
    with launches() as names, mock.patch("ndnn._cuda.fc._FEW_LINES", 0):
        y = gpu.put(np.full((rows, columns), np.nan, wide))
        make_kernel(take_input(y)[0], problem)(gpu.put(x), Weights(gpu.put(weight), None, gpu.put(bias)), None, y)
    assert names[0] == kernel
    assert_close(gpu.get(y), reference.fc(x.T, weight, bias, activation="relu"), WIDE_BOUNDS[dtype])


@pytest.mark.parametrize("has_tf32", [False, True])
def test_fast_precision_takes_tf32_where_the_gpu_has_it(gpu, has_tf32):
    """Each operand is just short of a step of TF32, and each term loses as much as any can."""
    x, weight = np.full((33, 9000), 1 + 2**-10 - 2**-23, F32), np.full((9000, 24), 1 + 2**-10 - 2**-23, F32)
    with planned_for(SMALL_GPU):
        device = take_input(gpu.put(x))[0]
        device.has_tf32 &= has_tf32
        fast, full = gpu.fc(x, weight, precision="fast"), gpu.fc(x, weight)
    assert_close(fast, reference.fc(x, weight), FAST_BOUND)
    assert_close(full, reference.fc(x, weight))
    if gpu.is_emulated or not device.has_tf32:  # cuBLAS may choose not to round
        assert np.array_equal(fast, full) != device.has_tf32
