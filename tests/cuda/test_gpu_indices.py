"""Coordinates and indices on the GPU that do not fit in 32 bits."""

from unittest import mock

import numpy as np
import pytest

import ndnn
import reference
from accuracy import BOUNDS, assert_close, assert_matches
from launching import F16, F32, F64, FUSED, TEAMS, TILES, check, launches, normal


@pytest.mark.parametrize("far", [2**30, 2**31 - 1])
@pytest.mark.parametrize("channels", [1, 16])
def test_windows_far_outside_x(gpu, far, channels):
    x, weight = normal(F32, 1, channels, 3, 3), normal(F32, channels, channels, 3, 3)
    centre = weight[..., 1:2, 1:2]
    assert_close(gpu.conv(x, weight, dilation=far, padding=far), reference.conv(x, centre))
    y = gpu.conv(x, centre, stride=far, padding=far)
    assert_close(y, np.pad(reference.conv(x[..., :1, :1], centre), [(0, 0), (0, 0), (1, 1), (1, 1)]))
    assert_close(gpu.max_pool(x, 3, 1, far, dilation=far), x, bound=0)
    assert_close(gpu.avg_pool(x, far, padding=far // 2 - 1), x.mean((2, 3), F64, keepdims=True))


def test_wide_indices(gpu):
    x, first = normal(F16, 2, 16, 13, 15), {"data_format": "NCHW"}
    with mock.patch("ndnn._cuda.runtime.launch.NARROW_REACH", 0):
        check(gpu, FUSED, "instance_norm", x, **first)
        check(gpu, "activate", "activate", x, ("leaky_relu", 0.3))
        check(gpu, TILES, "max_pool", x, 3, 2, 1, return_indices=True, **first)
        check(gpu, TEAMS, "adaptive_avg_pool", x, (5, 1), **first)
        check(gpu, "conv_direct", "conv", x, normal(F16, 16, 1, 3, 3), groups=16, padding=1)
        check(gpu, "conv_gemm", "conv", x, normal(F16, 16, 16, 3, 3), padding=1)


def test_wide_indices_in_every_other_kernel(gpu, always_winograd):
    x, weight, scale = normal(F32, 2, 12, 9, 7), normal(F32, 12, 12, 3, 3), normal(F32, 12)
    calls = [
        ("softmax", x, 1),
        ("layer_norm", x, normal(F32, 7)),
        ("group_norm", x, 3, scale),
        ("resize", x, (50, 5)),
        ("max_pool", x, 3, 2, 1),
    ]
    with mock.patch("ndnn._cuda.runtime.launch.NARROW_REACH", 0), launches() as names:
        for name, *arguments in calls:
            check_with_gradient(gpu, name, *arguments)
        check_with_gradient(gpu, "conv", x, weight, padding=2, padding_mode="reflect")
        check_with_gradient(gpu, "conv_transpose", x, weight, stride=2)
        check_with_gradient(gpu, "avg_pool", normal(F32, 1, 1, 2000), 900, 1, data_format="NCL")
    assert set(names) >= {"parameter_sums", "group_sums", "gather_few", "gather_teams", "fold_padding", "pool_axis"}
    assert set(names) >= {"winograd_output", "winograd_taps"}


def check_with_gradient(gpu, name, *arguments, **options):
    y = getattr(reference, name)(*arguments, **options)
    assert_close(getattr(gpu, name)(*arguments, **options), y)
    dy = normal(F32, *y.shape)
    gradients = gpu.call(getattr(ndnn.grad, name), dy, *arguments, **options)
    assert_matches(gradients, getattr(reference.grad, name)(dy, *arguments, **options), F32, 2 * BOUNDS[F32])
