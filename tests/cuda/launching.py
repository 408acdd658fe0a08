"""Data for tests of the GPU's kernels, and checks of which kernels a call launches."""

import contextlib

import numpy as np
import pytest

import reference
from accuracy import BOUNDS, FLOATS, assert_matches
from planning import planned_for

F16, F32, F64 = FLOATS
SMALL_GPU, LARGE_GPU = 1, 132
WIDE_BOUNDS = BOUNDS | {F16: 1e-4}  # of results that are never rounded to float16
FUSED, SPLIT = "standardize", "partial_moments merge_moments affine"
TILES, TEAMS, SPLIT_TEAMS = "pool_tiles", "pool_teams", "pool_teams merge_pooled"
WINOGRAD = "winograd_input winograd_weight conv_gemm winograd_output"
each_layout = pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])


def normal(dtype, *shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def flat(*shape):
    """One value for each index of the first axis, so that all the roundings of a sum go one way."""
    values = np.random.default_rng(shape).uniform(0.25, 0.5, shape[0]).astype(F32)
    return np.broadcast_to(values.reshape(-1, *[1] * (len(shape) - 1)), shape).copy()


@contextlib.contextmanager
def launches(processors=SMALL_GPU):
    """Yields a list that gets the names of the kernels launched, apart from copies."""
    names = []
    with planned_for(processors) as launched:
        yield names
    names += [kernel.name for kernel in launched if kernel.name != "repack"]


def check(gpu, kernels, name, x, *arguments, processors=SMALL_GPU, **options):
    """`ndnn.name` launches just those kernels, and agrees with the reference."""
    with launches(processors) as names:
        actual = getattr(gpu, name)(x, *arguments, **options)
    assert " ".join(names) == kernels
    assert_matches(actual, getattr(reference, name)(x, *arguments, **options), x.dtype.type)


def check_conv(gpu, kernels, dtype, data_format, shape, weight_shape, options, processors=SMALL_GPU):
    x, weight, bias = normal(dtype, *shape), normal(dtype, *weight_shape), normal(F32, weight_shape[0])
    options = options | {"data_format": data_format}
    residual = normal(dtype, *reference.conv(x, weight, **options).shape)
    check(gpu, kernels, "conv", x, weight, bias, activation="relu", residual=residual, processors=processors, **options)
