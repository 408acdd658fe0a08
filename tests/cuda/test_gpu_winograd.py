"""The GPU's Winograd convolution, its guard, and its choice for hand-made weights."""

from unittest import mock

import numpy as np
import pytest

import ndnn
import reference
from accuracy import assert_close
from launching import F32, F64, LARGE_GPU, SMALL_GPU, WINOGRAD, check_conv, each_layout, flat, normal
from layouts import laid_out
from planning import planned_for


@pytest.mark.parametrize(
    "case",
    [
        ("NHWC", (2, 9, 7, 12), (37, 12, 3, 3), {"padding": ((2, 0), (1, 3))}),
        ("NCHW", (3, 11, 6, 12), (13, 11, 3, 3), {"padding": 1}),
        ("NCHW", (1, 1024, 8, 7), (16, 1024, 3, 3), {}),
    ],
)
def test_winograd(gpu, always_winograd, case):
    skipped = "conv_gemm finish" if 1024 in case[1] else "conv_gemm"
    check_conv(gpu, f"judge_weight {WINOGRAD} {skipped}", F32, *case)


@each_layout
@pytest.mark.parametrize("outlier", [np.nan, np.inf, 1e20, -1e5])
def test_winograd_keeps_an_outlier_in_its_windows(gpu, always_winograd, data_format, outlier):
    """Sample 6i + j has it at (i, j) of the middle tile's patch. Half of the filters only shift."""
    clean, weight = normal(F32, 36, 8, 10, 10), normal(F32, 16, 8, 3, 3)
    weight[8:] *= np.arange(9).reshape(3, 3) == 8
    x, marks = clean.copy(), np.zeros_like(clean)
    for sample, (i, j) in enumerate(np.ndindex(6, 6)):
        x[sample, 3, 3 + i, 3 + j], marks[sample, 3, 3 + i, 3 + j] = outlier, 1
    x, marks = laid_out(x, data_format), laid_out(marks, data_format)
    options = {"padding": 1, "data_format": data_format}
    with planned_for(SMALL_GPU), np.errstate(invalid="ignore"):
        y, expected = gpu.conv(x, weight, **options), reference.conv(x, weight, **options)
    untouched = reference.conv(marks, np.ones_like(weight), **options) == 0
    assert_close(y, expected)
    assert_close(y[untouched], expected[untouched])


@each_layout
@pytest.mark.parametrize("sparse", [False, True])
def test_winograd_trusts_ordinary_data(gpu, always_winograd, sparse, data_format):
    """With the plain weight lost, any tile that is summed again would show it."""
    x, weight = np.maximum(normal(F32, 2, 16, 30, 30), 0), normal(F32, 16, 16, 3, 3)
    if sparse:  # and with filters of uneven strength, so that some tiles' results are small by chance
        x, weight = np.maximum(normal(F32, 24, 32, 14, 14) - 1, 0), normal(F32, 128, 32, 3, 3)
        weight *= np.exp(normal(F32, 128, 1, 1, 1) / 2)
    x[1] = 0
    x, options = laid_out(x, data_format), {"padding": 1, "data_format": data_format}
    with planned_for(SMALL_GPU):
        layer = ndnn.Conv(weight, **options)
        first = gpu.call(layer, x)
        layer._weights.on(ndnn._core.arrays.take_input(gpu.put(x))[0], x.dtype).weight.fill(np.nan)
        assert_close(gpu.call(layer, x), first, bound=0)
    assert_close(first, reference.conv(x, weight, **options))


@each_layout
@pytest.mark.parametrize(("size", "padding"), [(4, 0), (5, 0), (7, 0), (7, 1)])
@pytest.mark.parametrize("border", ["corners", "last row"])
def test_winograd_keeps_the_bound_where_large_values_meet_faint_taps(
    gpu, always_winograd, border, size, padding, data_format
):
    """The weights count as learned. The hard values are too small to stand out as outliers."""
    x, weight = normal(F32, 1, 32, size, size), normal(F32, 32, 32, 3, 3)
    if border == "corners":
        weight[..., ::2, ::2] *= F32(1e-6)
        places = np.s_[..., :: size - 1, :: size - 1]
    else:
        weight[:, :4, 2 - padding :] = 0
        places = np.s_[:, :4, -1]
    options = {"padding": padding, "data_format": data_format}
    with planned_for(SMALL_GPU):
        for value in [*np.geomspace(10, 3000, 14), 1e6]:
            x[places] = value
            arranged = laid_out(x, data_format)
            assert_close(gpu.conv(arranged, weight, **options), reference.conv(arranged, weight, **options))


def test_winograd_keeps_the_bound_where_half_of_the_channels_hide_a_large_row(gpu, always_winograd):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((1, 7, 7, 256), F32)
    options = {"padding": 1, "data_format": "NHWC"}
    with planned_for(SMALL_GPU):
        for value in np.geomspace(50, 400, 40):
            weight = rng.standard_normal((16, 256, 3, 3), F32)
            x[:, -1, :, :128], weight[:, :128, 1:] = value, 0
            assert_close(gpu.conv(x, weight, **options), reference.conv(x, weight, **options))


@pytest.mark.parametrize("channels", [64, 256])
def test_winograd_keeps_the_bound_on_equal_channels(gpu, always_winograd, channels):
    x, weight = np.repeat(abs(normal(F32, 2, 1, 10, 10)), channels, 1), normal(F32, 18, channels, 3, 3)
    one_strong_tap = np.where(np.arange(18).reshape(18, 1, 1, 1) % 9 == np.arange(9).reshape(3, 3), 1, 1e-4)
    with planned_for(SMALL_GPU):
        for each in weight, abs(weight), (abs(weight) * one_strong_tap).astype(F32):
            assert_close(gpu.conv(x, each), reference.conv(x, each))


def hand_made_case(kind):
    """x, a weight, and the bound."""
    rng = np.random.default_rng(0)
    x, weight = normal(F32, 2, 32, 11, 11), normal(F32, 32, 32, 3, 3)
    if kind == "zero corners":
        x[..., ::10, ::10], weight[..., ::2, ::2] = 100, 0
        return x, weight, None
    if kind == "masks":
        classes = rng.integers(32, size=(2, 1, 11, 11))
        return (
            (classes == np.arange(32)[:, None, None]).astype(F32),
            np.eye(32, dtype=F32)[..., None, None] + 0 * weight,
            0,
        )
    if kind == "whole numbers":
        return rng.integers(256, size=x.shape).astype(F32), rng.integers(-100, 101, weight.shape).astype(F32), 0
    one_tap = np.arange(32).reshape(32, 1, 1, 1) % 9 == np.arange(9).reshape(3, 3)
    return np.repeat(abs(x[:, :1]), 256, 1), np.repeat(abs(weight[:, :1]) * one_tap, 256, 1), None


@each_layout
@pytest.mark.parametrize("processors", [SMALL_GPU, LARGE_GPU])
@pytest.mark.parametrize("kind", ["zero corners", "masks", "whole numbers", "equal channels"])
def test_hand_made_weights_are_summed_directly(gpu, always_winograd, kind, processors, data_format):
    x, weight, bound = hand_made_case(kind)
    x, options = laid_out(x, data_format), {"data_format": data_format}
    with planned_for(processors), mock.patch("ndnn._cuda.conv.winograd.pays", return_value=False):
        direct = gpu.conv(x, weight, **options)
    assert_close(direct, reference.conv(x, weight, **options), bound)
    with planned_for(processors):
        assert_close(gpu.conv(x, weight, **options), direct, bound=0)
        assert_close(gpu.call(ndnn.Conv(weight, **options), x), direct, bound=0)


@pytest.mark.parametrize("rounded", [False, True])
def test_only_one_algorithm_adds_to_a_residual_in_place(gpu, always_winograd, rounded):
    x, weight = normal(F32, 1, 200, 4, 4), normal(F32, 24, 200, 3, 3)
    weight, residual = weight.round() if rounded else weight, normal(F32, 1, 24, 2, 2)
    with planned_for(LARGE_GPU):
        y = gpu.put(residual)
        ndnn.conv(gpu.put(x), gpu.put(weight), residual=y, out=y)
    assert_close(gpu.get(y), reference.conv(x, weight, residual=residual))


def is_hand_made(weight):
    """The rule, in NumPy."""
    kernels = weight.reshape(-1, 9)
    count = len(kernels)
    sample = np.arange(count) if count <= 128 else (np.arange(128) * 0.6180339887 % 1 * count).astype(int)
    taps, previous = kernels[sample], np.where(sample[:, None] % weight.shape[1], kernels[sample - 1], 0)
    return not (taps * 2**12 % 1).any() or ((taps == 0) | (taps == previous)).mean() > 0.6 or not taps.any(0).all()


@pytest.mark.parametrize("channels", [(16, 8), (9, 11), (24, 20)])
def test_a_layer_judges_its_weight_once(gpu, always_winograd, channels):
    learned, chance = normal(F32, *channels, 3, 3), np.random.default_rng(0).random((*channels, 3, 3))
    weights = [learned, learned * (np.arange(9).reshape(3, 3) != 5)]
    weights += [np.round(learned * 2**bits) / 2**bits for bits in (12, 13)]
    weights += [learned * (chance > share) for share in np.linspace(0.56, 0.64, 9)]
    weights += [np.where(chance < share, learned[:, :1], learned) for share in np.linspace(0.7, 0.9, 9)]
    assert [is_hand_made(weight) for weight in weights[:4]] == [False, True, True, False]
    for weight in weights:
        layer = ndnn.Conv(weight)
        with planned_for(SMALL_GPU) as launched:
            for size in (4, 5):
                gpu.call(layer, normal(F32, 1, channels[1], size, size))
        names = [kernel.name for kernel in launched]
        assert names.count("judge_weight") == 1
        assert names.count("winograd_output") == (0 if is_hand_made(weight) else 2)


@pytest.mark.parametrize("channels", [64, 256, 1024])
def test_winograd_keeps_the_bound_on_flat_data(gpu, always_winograd, channels):
    count = 24 if gpu.is_emulated else 256
    x, weight = flat(count, 6, 6, channels), flat(count + 8, channels, 3, 3)
    weight[:, ::2] *= F32(1.25)  # or it would count as hand-made
    expected = np.outer(x[:, 0, 0, 0], weight.sum((1, 2, 3), F64))[:, None, None]
    with planned_for(SMALL_GPU):
        assert np.abs(gpu.conv(x, weight, data_format="NHWC") / expected - 1).max() < 1e-5


def test_a_winograd_tile_that_is_summed_again_keeps_the_bound_on_flat_data(gpu, always_winograd):
    x, weight = flat(24, 6, 6, 1024), flat(32, 1024, 3, 3)
    weight[:, ::2, :2, 0] *= 2  # with the next line, not hand-made, though each channel adds the same
    weight[:, 1::2, :2, 1:] *= F32(1.5)
    expected = np.outer(x[:, 0, 0, 0], weight.sum((1, 2, 3), F64))[:, None, None]
    x[:, 0, 0] = np.nan
    with planned_for(SMALL_GPU):
        assert np.abs(gpu.conv(x, weight, data_format="NHWC")[:, 1:] / expected - 1).max() < 1e-5
