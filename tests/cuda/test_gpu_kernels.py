"""Each of the CUDA back end's kernels, at the smallest sizes that reach it and its edges."""

from unittest import mock

import numpy as np
import pytest

import ndnn
import reference
from accuracy import BOUNDS, FLOATS, assert_close, assert_matches
from planning import planned_for

F16, F32, F64 = FLOATS
SMALL_GPU, LARGE_GPU = 1, 132


def normal(dtype, *shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


def check(gpu, kernels, name, x, *arguments, processors=SMALL_GPU, **options):
    """`ndnn.name` launches just those kernels, and agrees with the reference."""
    with planned_for(processors) as launched:
        actual = getattr(gpu, name)(x, *arguments, **options)
    assert " ".join(kernel.name for kernel in launched if kernel.name != "repack") == kernels
    assert_matches(actual, getattr(reference, name)(x, *arguments, **options), x.dtype.type)


FUSED, SPLIT = "standardize", "partial_moments merge_moments affine"
NORMS = [
    (FUSED, "NCL", (3, 5, 16)),
    (FUSED, "NCL", (2, 3, 4096)),
    (FUSED, "NCL", (7, 3, 49)),
    (FUSED, "NCL", (40, 8, 9)),
    (FUSED, "NLC", (1, 1000, 40)),
    (FUSED, "NLC", (2, 300, 72)),
    (FUSED, "NLC", (2, 77, 35)),
    (SPLIT, "NCL", (2, 2, 140_001)),
    (SPLIT, "NLC", (2, 6000, 24)),
    (SPLIT, "NLC", (2, 20_000, 3)),
    (SPLIT, "NLC", (1, 5001, 3)),
]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("kernels", "data_format", "shape"), NORMS)
def test_norms(gpu, kernels, data_format, shape, dtype):
    x, channels = normal(dtype, *shape), shape[data_format.index("C")]
    mean, var, scale, bias = normal(F64, channels), 1 + normal(F16, channels) ** 2, *normal(F32, 2, channels)
    options = {"activation": "relu", "residual": x[::-1].copy(), "data_format": data_format}
    check(gpu, kernels, "instance_norm", x, scale, bias, return_stats=True, data_format=data_format)
    check(gpu, kernels, "batch_norm_training", x, mean, var, scale, bias, **options)
    check(gpu, "affine", "batch_norm", x, mean, var, scale, bias, **options)


@pytest.mark.parametrize(
    ("dtype", "mean", "deviation"), [(F32, 1e3, 0.1), (F32, 0, 1e30), (F32, 0, 1e-30), (F64, 1e9, 1)]
)
@pytest.mark.parametrize("length", [1001, 70_001], ids=["fused", "split"])
def test_moments_keep_their_precision(gpu, length, dtype, mean, deviation):
    x = (normal(F64, 1, 3, length) * deviation + mean).astype(dtype)
    x[0, 1, 0] += 1e6 * deviation  # the pivot
    x[0, 2] = x[0, 2, 0]
    y = gpu.instance_norm(x, epsilon=0, data_format="NCL")
    for channel in (0, 1):
        centred = x[0, channel].astype(F64) - mean  # exact
        assert_close(y[0, channel], (centred - centred.mean()) / centred.std())
    assert not y[0, 2].any()


TILES, TEAMS, SPLIT_TEAMS = "pool_tiles", "pool_teams", "pool_teams merge_pooled"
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


ACTIVATIONS = ["relu", "relu6", "leaky_relu", ("leaky_relu", -1 / 3), "sigmoid", "tanh", "silu", "gelu", "gelu_tanh"]
ACTIVATIONS += ["hardsigmoid", "hardswish"]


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
    with mock.patch("ndnn._cuda.conv.winograd.pays", return_value=True):
        fused(f"judge_weight {WINOGRAD} conv_gemm", "conv", (3, 11, 6, 12), normal(F32, 13, 11, 3, 3), padding=1)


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


@pytest.mark.parametrize("data_format", ["NCL", "NLC"])
@pytest.mark.parametrize(("scales", "biases"), [((3, 5), (5,)), ((5,), (3, 5)), ((3, 5), (3, 5))])
def test_affine_takes_either_parameter_for_each_sample(gpu, scales, biases, data_format):
    x, scale, bias = normal(F32, 3, 5, 5), normal(F16, *scales), normal(F64, *biases) + 1
    axis = data_format.index("L") - x.ndim
    expected = x * np.expand_dims(scale, axis) + np.expand_dims(bias, axis)
    assert_close(gpu.affine_channel(x, scale, bias, data_format=data_format), expected)


def test_float16_is_rounded_to_nearest_even(gpu):
    x, scale = np.arange(2**16, dtype=np.uint16).view(F16).reshape(1, 1, -1), np.array([1.5], F32)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(gpu.affine_channel(x, scale), (x * scale).astype(F16))


def check_conv(gpu, kernels, dtype, data_format, shape, weight_shape, options, processors=SMALL_GPU):
    x, weight, bias = normal(dtype, *shape), normal(dtype, *weight_shape), normal(F32, weight_shape[0])
    options = options | {"data_format": data_format}
    residual = normal(dtype, *reference.conv(x, weight, **options).shape)
    check(gpu, kernels, "conv", x, weight, bias, activation="relu", residual=residual, processors=processors, **options)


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


WINOGRAD = "winograd_input winograd_weight conv_gemm winograd_output"


@pytest.fixture
def always_winograd(gpu):
    with mock.patch("ndnn._cuda.conv.winograd.pays", return_value=True):
        yield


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


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("outlier", [np.nan, np.inf, 1e20, -1e5])
def test_winograd_keeps_an_outlier_in_its_windows(gpu, always_winograd, data_format, outlier):
    """Sample 6i + j has it at (i, j) of the middle tile's patch. Half of the filters only shift."""
    clean, weight = normal(F32, 36, 8, 10, 10), normal(F32, 16, 8, 3, 3)
    weight[8:] *= np.arange(9).reshape(3, 3) == 8
    x, marks = clean.copy(), np.zeros_like(clean)
    for sample, (i, j) in enumerate(np.ndindex(6, 6)):
        x[sample, 3, 3 + i, 3 + j], marks[sample, 3, 3 + i, 3 + j] = outlier, 1
    x, marks, options = (
        in_format(x, data_format),
        in_format(marks, data_format),
        {"padding": 1, "data_format": data_format},
    )
    with planned_for(SMALL_GPU), np.errstate(invalid="ignore"):
        y, expected = gpu.conv(x, weight, **options), reference.conv(x, weight, **options)
    untouched = reference.conv(marks, np.ones_like(weight), **options) == 0
    assert_close(y, expected)
    assert_close(y[untouched], expected[untouched])


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("sparse", [False, True])
def test_winograd_trusts_ordinary_data(gpu, always_winograd, sparse, data_format):
    """With the plain weight lost, any tile that is summed again would show it."""
    x, weight = np.maximum(normal(F32, 2, 16, 30, 30), 0), normal(F32, 16, 16, 3, 3)
    if sparse:  # and with filters of uneven strength, so that some tiles' results are small by chance
        x, weight = np.maximum(normal(F32, 24, 32, 14, 14) - 1, 0), normal(F32, 128, 32, 3, 3)
        weight *= np.exp(normal(F32, 128, 1, 1, 1) / 2)
    x[1] = 0
    x, options = in_format(x, data_format), {"padding": 1, "data_format": data_format}
    with planned_for(SMALL_GPU):
        layer = ndnn.Conv(weight, **options)
        first = gpu.call(layer, x)
        layer._weights.on(ndnn._core.arrays.take_input(gpu.put(x))[0], x.dtype).weight.fill(np.nan)
        assert_close(gpu.call(layer, x), first, bound=0)
    assert_close(first, reference.conv(x, weight, **options))


def in_format(x, data_format):
    return x.transpose(["NCHW".index(axis) for axis in data_format])


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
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
            arranged = in_format(x, data_format)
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


@pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
@pytest.mark.parametrize("processors", [SMALL_GPU, LARGE_GPU])
@pytest.mark.parametrize("kind", ["zero corners", "masks", "whole numbers", "equal channels"])
def test_hand_made_weights_are_summed_directly(gpu, always_winograd, kind, processors, data_format):
    x, weight, bound = hand_made_case(kind)
    x, options = in_format(x, data_format), {"data_format": data_format}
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


def flat(*shape):
    """One value for each index of the first axis, so that all the roundings of a sum go one way."""
    values = np.random.default_rng(shape).uniform(0.25, 0.5, shape[0]).astype(F32)
    return np.broadcast_to(values.reshape(-1, *[1] * (len(shape) - 1)), shape).copy()


@pytest.mark.parametrize("depth", [1024, 4096, 40_000])
def test_fc_keeps_the_bound_on_flat_data(gpu, depth):
    rows = 24 if gpu.is_emulated else 2048  # with many tiles, cuBLAS does not split the depth
    x, weight = flat(rows, depth), flat(rows + 8, depth).T
    expected = depth * np.outer(x[:, 0].astype(F64), weight[0])
    assert np.abs(gpu.fc(x, weight) / expected - 1).max() < 1e-5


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
