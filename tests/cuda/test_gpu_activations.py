"""The GPU's activations, alone and fused into each kernel."""

import numpy as np
import pytest

import reference
from accuracy import BOUNDS, FLOATS
from launching import F16, F32, FUSED, LARGE_GPU, SMALL_GPU, SPLIT, WINOGRAD, check, normal
from planning import winograd_wherever_it_applies

ACTIVATIONS = ["relu", "relu6", "leaky_relu", ("leaky_relu", -1 / 3), "sigmoid", "tanh", "silu", "gelu", "gelu_tanh"]
ACTIVATIONS += ["hardsigmoid", "hardswish", ("elu", 0.7), "softplus", "mish", "quick_gelu"]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activate_keeps_the_bound_of_each_result(gpu, activation, dtype):
    sizes = np.concatenate([np.linspace(0, 14, 5001), np.linspace(14, 750, 3000), np.geomspace(1e-30, 1, 300)])
    x = np.concatenate([-sizes, sizes[1:]]).astype(dtype)
    y, expected = gpu.activate(x, activation), reference.activate(x, activation)
    # A GPU flushes denormals, and where GELU's second factor is one, its first is under 20. float16 only rounds.
    least = np.finfo(F16).smallest_subnormal if dtype is F16 else 20 * np.finfo(dtype).tiny
    np.testing.assert_allclose(y, expected, rtol=BOUNDS[dtype], atol=least)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=str)
def test_activate_gives_limits(gpu, activation, dtype):
    largest = np.finfo(dtype).max
    x = np.array([np.nan, -np.inf, np.inf, -largest, largest], dtype)
    with np.errstate(all="ignore"):
        expected = reference.activate(x, activation)
    np.testing.assert_allclose(gpu.activate(x, activation), expected, rtol=BOUNDS[dtype])


@pytest.mark.parametrize("activation", ["silu", ("leaky_relu", 0.3)], ids=str)
def test_every_kernel_fuses_any_activation(gpu, activation):
    def fused(kernels, name, shape, *arguments, processors=SMALL_GPU, **options):
        x = normal(F32, *shape)
        options |= {
            "activation": activation,
            "residual": getattr(reference, name)(x, *arguments, **options).astype(F32),
        }
        check(gpu, kernels, name, x, *arguments, processors=processors, **options)

    fused("dot_products", "fc", (2, 700), normal(F32, 700, 19))
    fused("finish", "fc", (33, 65), normal(F32, 65, 24))
    fused("affine", "affine_channel", (3, 5, 4, 4), normal(F32, 5))
    fused(FUSED, "instance_norm", (7, 3, 49), data_format="NCL")
    fused(SPLIT, "instance_norm", (2, 20_000, 3), data_format="NLC")
    fused("conv_direct", "conv", (2, 3, 9, 6), normal(F32, 3, 1, 3, 3), groups=3)
    fused("conv_gemm", "conv", (2, 16, 9, 6), normal(F32, 16, 16, 1, 1))
    fused("conv_gemm finish", "conv", (1, 200, 3, 3), normal(F32, 24, 200, 3, 3), padding=1, processors=LARGE_GPU)
    with winograd_wherever_it_applies():
        fused(f"judge_weight {WINOGRAD} conv_gemm", "conv", (3, 11, 6, 12), normal(F32, 13, 11, 3, 3), padding=1)
