"""Each route of the CPU's weighted gathers, and of its gradient of a maximum, is chosen for some problem."""

from unittest import mock

import numpy as np
import pytest

import reference
from accuracy import FLOATS, assert_close
from cases import Case, check
from ndnn._cpu import gather
from ndnn._cpu.gather import maxima, route
from replanning import normal, replanned


def check_gradient(cpu, name, x, **options):
    dy = normal(Case(name, {"x": x, **options}).expected().shape, x.dtype)
    check(cpu, f"grad.{name}", x, dy=dy, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("shape", "output_size"),
    [
        ((2, 32, 7, 7), (14, 14)),
        ((1, 37, 9, 5), (4, 11)),  # the last box has fewer planes than a vector
        ((3, 23, 2, 1), (3, 2)),  # and here planes have fewer elements
        ((1, 40, 150, 13), (190, 9)),  # boxes are some rows of their planes
        ((1, 16, 5, 4, 3), (3, 7, 5)),
        ((2, 19, 1, 30), (1, 11)),
    ],
)
def test_planes_as_channels(cpu, shape, output_size, dtype):
    x = normal(shape, dtype)
    with replanned(gather, "cheapest_route") as routes, mock.patch.object(route, "_TRANSPOSING_COST", -1000):
        check(cpu, "resize", x, output_size=output_size)
        check_gradient(cpu, "resize", x, output_size=output_size)
        check_gradient(cpu, "adaptive_avg_pool", x, output_size=output_size)
    assert [each.staged_size() > 0 for each in routes] == [True] * 3


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("shape", "output_size", "data_format"),
    [
        ((2, 70, 300), (37, 100), "CHW"),  # the last rows are fewer than a vector, and some weights are 0
        ((16, 500, 1), (50, 11), "HWC"),  # the width comes first
        ((3, 20, 40), (2, 17, 3), "DHW"),  # rows of fewer targets than a vector
        ((17, 40_000), (16, 30_000), "HW"),  # rows are cut to fit scratch
        ((17, 3000), (16, 2), "HW"),  # taps come in pieces
    ],
)
def test_rows_as_lanes(cpu, shape, output_size, data_format, dtype):
    x = normal(shape, dtype) + dtype(1)
    options = {"output_size": output_size, "mode": "cubic", "antialias": True, "data_format": data_format}
    with replanned(gather, "cheapest_route") as routes, mock.patch.object(route, "_ACROSS_COST", -1e6):
        check(cpu, "resize", x, **options)
        check_gradient(cpu, "resize", x, **options)
    assert [each.walks[-1] for each in routes] == [route.Walk.ACROSS] * 2


@pytest.mark.parametrize(("size", "is_across"), [((64, 64), True), ((3, 64), False), ((600, 1200), False)])
def test_only_many_rows_that_shrink_are_transposed(cpu, size, is_across):
    x = np.random.default_rng(0).integers(256, size=(300, 600, 3), dtype=np.uint8)
    options = {"output_size": size, "mode": "cubic", "antialias": True, "data_format": "HWC"}
    with replanned(gather, "cheapest_route") as routes:
        assert_close(cpu.resize(x, **options), reference.resize(x, **options))
    assert (routes[0].walks[-1] == route.Walk.ACROSS) == is_across


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("value", [0.1, 0.7, 255])
@pytest.mark.parametrize("size", [127, 255, 257])
def test_a_filter_s_longest_sums_keep_the_bound(cpu, size, value, mode):
    x = np.full((5 * size, 16), value, np.float32)
    check(cpu, "resize", x, output_size=5, mode=mode, antialias=True, data_format="LC")


@pytest.mark.parametrize(("shape", "transposed"), [((4, 64, 5, 5), True), ((1, 64, 200, 200), False)])
def test_only_small_planes_are_transposed(cpu, shape, transposed):
    with replanned(gather, "cheapest_route") as routes:
        check_gradient(cpu, "resize", normal(shape), output_size=[size + 4 for size in shape[2:]])
    assert (routes[0].staged_size() > 0) == transposed


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("mode", ["nearest", "nearest_exact"])
@pytest.mark.parametrize(("data_format", "output_size"), [("NCHW", (18, 34)), ("NHWC", (5, 27)), ("NHWC", (15, 9))])
def test_the_gradient_of_whole_repeats_is_sum_pooling(cpu, data_format, output_size, mode, dtype):
    x = normal((2, 5, 9, 17), dtype)
    with replanned(gather, "cheapest_route") as routes:
        check_gradient(cpu, "resize", x, output_size=output_size, mode=mode, data_format=data_format)
    assert not routes


@pytest.mark.parametrize("dtype", FLOATS)
def test_the_gradient_of_a_global_average_spreads_one_source(cpu, dtype):
    check_gradient(cpu, "adaptive_avg_pool", normal((3, 7, 5, 7), dtype), output_size=1)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("name", "shape", "options", "is_spread"),
    [
        ("adaptive_avg_pool", (2, 3, 67, 65), {"output_size": 1}, True),
        ("adaptive_avg_pool", (2, 67, 65, 3), {"output_size": 1, "data_format": "NHWC"}, True),
        ("avg_pool", (2, 15_003), {"kernel_size": 5001, "data_format": "CL"}, True),
        ("avg_pool", (15_000,), {"kernel_size": 5000, "stride": 4999, "data_format": "L"}, False),
        ("avg_pool", (10_000,), {"kernel_size": 5000, "padding": [(7, 0)], "data_format": "L"}, False),
    ],
)
def test_the_gradient_of_averaging_long_blocks_lists_no_weights(cpu, name, shape, options, is_spread, dtype):
    with replanned(gather, "cheapest_route") as routes:
        check_gradient(cpu, name, normal(shape, dtype), **options)
    assert bool(routes) != is_spread


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("channels", [16, 43, 179])
def test_a_maximum_s_gradient_pixel_by_pixel(cpu, channels, dtype):
    window = {"kernel_size": (2, 2, 3), "stride": (1, 2, 4), "dilation": (2, 3, 1), "padding": 1}
    with replanned(maxima, "_plan_by_pixel", BOX_BYTES=1024) as kernels:
        check_gradient(cpu, "max_pool", normal((2, 4, 9, 10, channels), dtype), data_format="NDHWC", **window)
    assert kernels
