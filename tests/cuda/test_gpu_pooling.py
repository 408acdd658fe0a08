"""The GPU's pooling kernels, at the smallest sizes that reach them and their edges."""

import numpy as np
import pytest

from accuracy import FLOATS, assert_close
from launching import F32, F64, LARGE_GPU, SMALL_GPU, SPLIT_TEAMS, TEAMS, TILES, check, normal
from planning import planned_for

WINDOWS = [
    (TILES, "NCHW", (2, 3, 13, 32), {"kernel_size": 3, "stride": 2, "padding": 1}),
    (TILES, "NCHW", (1, 2, 15, 12), {"kernel_size": 9, "stride": 1, "padding": 4}),
    (TILES, "NHWC", (2, 9, 7, 16), {"kernel_size": (3, 2), "stride": (1, 2), "dilation": 2, "padding": "same"}),
    (TILES, "NHWC", (1, 9, 11, 8), {"kernel_size": (6, 7), "stride": 1, "padding": 3}),
    (TILES, "NDHWC", (2, 7, 9, 8, 3), {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}),
    (TEAMS, "NCHW", (2, 3, 21, 45), {"kernel_size": (5, 19), "stride": (4, 7), "padding": (2, 9)}),
    (TEAMS, "NDHWC", (1, 4, 5, 40, 16), {"kernel_size": (2, 3, 17), "stride": 3, "dilation": 2, "padding": 1}),
    (SPLIT_TEAMS, "NCHW", (1, 2, 401, 403), {"kernel_size": (400, 401), "stride": 2}),
    (SPLIT_TEAMS, "NLC", (2, 6000, 24), {"kernel_size": 6000}),
]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("kernels", "data_format", "shape", "window"), WINDOWS)
def test_pooling(gpu, kernels, data_format, shape, window, dtype):
    x, options = normal(dtype, *shape), window | {"data_format": data_format}
    options["processors"] = LARGE_GPU if kernels == SPLIT_TEAMS else SMALL_GPU
    check(gpu, kernels, "avg_pool", x + 1, exclusive=dtype is F32, **options)
    x = x.round()  # ties
    x.flat[5 : x.size // 3 : 97], x.flat[x.size // 2 : x.size * 3 // 4] = np.nan, -np.inf
    check(gpu, kernels, "max_pool", x, return_indices=True, **options)
    if dtype is F32:
        check(gpu, kernels, "max_pool", x * F32(1e-44), **options)


def pyramids(*levels):
    return " ".join("pyramid_level " * count + "pool_axis" for count in levels)


LONG_WINDOWS = [
    (pyramids(3), "NCL", (1, 2, 2503), {"kernel_size": 1100, "stride": 1, "padding": 300}),
    (pyramids(2), "NLC", (2, 1501, 3), {"kernel_size": 700, "stride": 3, "padding": 9, "ceil_mode": True}),
    (pyramids(1, 1), "NCHW", (2, 1, 45, 70), {"kernel_size": (17, 40), "stride": 1, "padding": (8, 3)}),
    (
        pyramids(0, 0, 1),
        "NDHWC",
        (1, 6, 50, 13, 2),
        {"kernel_size": (3, 33, 4), "stride": 1, "padding": (1, 20, 2), "dilation": (1, 1, 2)},
    ),
]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("kernels", "data_format", "shape", "window"), LONG_WINDOWS)
def test_long_overlapping_windows(gpu, kernels, data_format, shape, window, dtype):
    x, options = normal(dtype, *shape) + 1, window | {"data_format": data_format}
    check(gpu, kernels, "avg_pool", x, exclusive=dtype is F32, **options)
    x.flat[x.size // 9] = np.nan
    check(gpu, kernels, "max_pool", x - 9, **options)


@pytest.mark.parametrize("outlier", [np.nan, np.inf, 1e30])
def test_a_moving_average_keeps_an_outlier_in_its_windows(gpu, outlier):
    x, window, place = normal(F32, 1, 1, 4000) + 1, 1025, 2001
    expected = np.convolve(x[0, 0].astype(F64), np.ones(window) / window, "valid")
    x[0, 0, place], touched = outlier, np.s_[place - window + 1 : place + 1]
    with planned_for(SMALL_GPU) as launched:
        y = gpu.avg_pool(x, window, 1, data_format="NCL")[0, 0]
    assert launched[-1].name == "pool_axis"
    assert_close(y[touched], np.full(window, outlier / window))
    assert_close(np.delete(y, touched), np.delete(expected, touched))
