"""The GPU's direct and matrix-product convolutions, and each algorithm's padding modes and phases."""

from unittest import mock

import numpy as np
import pytest

import reference
from accuracy import FLOATS, assert_close
from adjoints import adjoints_by
from launching import F16, F32, F64, LARGE_GPU, SMALL_GPU, check, check_conv, each_layout, launches, normal
from layouts import laid_out


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    "case",
    [
        ("NHWC", (2, 11, 6, 16), (16, 1, 3, 3), {"groups": 16, "padding": 1}),
        ("NCHW", (2, 3, 21, 6), (3, 1, 5, 3), {"groups": 3, "padding": 2, "stride": 2}),
        ("NCDHW", (1, 4, 4, 9, 5), (16, 2, 2, 3, 2), {"groups": 2, "padding": 1, "dilation": 2}),
        ("NLC", (2, 37, 2), (12, 2, 9), {"stride": 3, "padding": 4}),
    ],
)
def test_direct_convolution(gpu, case, dtype):
    check_conv(gpu, "conv_direct", dtype, *case)


@pytest.mark.parametrize(
    ("dtype", "box"), [(F16, i) for i in range(6)] + [(F32, i) for i in range(6)] + [(F64, 0), (F64, 1)]
)
@pytest.mark.parametrize(
    "case",
    [
        ("NHWC", (3, 10, 9, 16), (136, 16, 3, 2), {"padding": 1}),
        ("NCHW", (2, 22, 17, 7), (38, 11, 5, 1), {"groups": 2, "padding": (4, 0), "dilation": (2, 1)}),
    ],
)
def test_every_box(gpu, case, dtype, box):
    from ndnn._cuda.conv import gemm as conv_gemm

    with mock.patch.dict(conv_gemm.BOXES, {np.dtype(dtype): [conv_gemm.BOXES[np.dtype(dtype)][box]]}):
        check_conv(gpu, "conv_gemm", dtype, *case)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_volume(gpu, dtype):
    check_conv(gpu, "conv_gemm", dtype, "NCDHW", (2, 11, 5, 6, 7), (18, 11, 3, 3, 2), {"padding": 1})


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("case", [("NHWC", (1, 3, 3, 200), (24, 200, 3, 3)), ("NCHW", (2, 203, 3, 2), (9, 203, 3, 3))])
def test_a_deep_product_on_a_small_grid_is_split(gpu, case, dtype):
    check_conv(gpu, "conv_gemm finish", dtype, *case, {"padding": 1}, processors=LARGE_GPU)


def test_rounding_does_not_pile_up_along_a_deep_product(gpu):
    x, weight = np.full((1, 128, 8192), 0.1, F32), np.full((16, 8192, 1), 0.1, F32)
    with mock.patch("ndnn._cuda.conv.gemm._SPLITS", [1]):
        check(gpu, "conv_gemm", "conv", x, weight, data_format="NLC")


# The data format, the shapes of x (as if channels were first) and the weight, options, and the last kernel.
ALGORITHMS = [
    ("NHWC", (2, 8, 9, 2), (8, 1, 3, 3), {"groups": 8}, "conv_direct"),
    ("NCDHW", (1, 2, 2, 1, 5), (4, 2, 2, 3, 2), {"dilation": 2}, "conv_direct"),
    ("NHWC", (2, 16, 5, 3), (16, 16, 2, 3), {}, "conv_gemm"),
    ("NCDHW", (1, 11, 2, 3, 4), (9, 11, 2, 1, 2), {}, "conv_gemm"),
    ("NCHW", (2, 12, 6, 5), (13, 12, 3, 3), {}, "winograd_output"),
]


@pytest.mark.parametrize(("data_format", "shape", "weight_shape", "options", "kernel"), ALGORITHMS)
def test_every_algorithm_repeats_x(gpu, always_winograd, data_format, shape, weight_shape, options, kernel):
    x, weight = laid_out(normal(F32, *shape), data_format), normal(F32, *weight_shape)
    options = options | {"data_format": data_format, "padding": [(5, 1), (0, 7), (3, 2)][: len(shape) - 2]}
    for mode in ("reflect", "symmetric", "edge", "wrap"):
        with launches() as names:
            y = gpu.conv(x, weight, padding_mode=mode, **options)
        assert kernel in names
        assert_close(y, reference.conv(x, weight, padding_mode=mode, **options))


@each_layout
@pytest.mark.parametrize(
    ("shape", "weight_shape", "groups", "kernel"),
    [
        ((2, 8, 5, 4), (8, 1, 3, 3), 8, "conv_direct"),
        ((2, 16, 5, 4), (16, 12, 3, 2), 1, "conv_gemm"),
        ((1, 400, 1, 1), (400, 12, 4, 4), 1, "finish"),
        ((2, 12, 7, 6), (12, 12, 6, 6), 1, "winograd_output"),
    ],
)
def test_every_algorithm_places_a_phase(gpu, always_winograd, shape, weight_shape, groups, kernel, data_format):
    """The padding is wide enough to skip inputs."""
    x, weight = laid_out(normal(F32, *shape), data_format), normal(F32, *weight_shape)
    options = {"stride": 2, "padding": [(min(shape[2], 4), 0), (0, 1)], "groups": groups, "data_format": data_format}
    residual = normal(F32, *reference.conv_transpose(x, weight, **options).shape)
    options |= {"bias": normal(F32, weight_shape[1] * groups), "residual": residual, "activation": "relu"}
    with adjoints_by(scatters=False), launches(LARGE_GPU if kernel == "finish" else SMALL_GPU) as names:
        y = gpu.conv_transpose(x, weight, **options)
    assert kernel in names
    assert_close(y, reference.conv_transpose(x, weight, **options))
