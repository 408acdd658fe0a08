"""Values that break naive kernels: NaN, infinities, outliers, long sums and large means."""

import numpy as np
import pytest

import ndnn
import reference
from accuracy import BOUNDS, FLOATS, assert_close
from cases import check, drawn
from layouts import laid_out

each_type = pytest.mark.parametrize("dtype", FLOATS)
each_layout = pytest.mark.parametrize("data_format", ["NCHW", "NHWC"])
each_norm = pytest.mark.parametrize("name", ["instance_norm", "batch_norm_training"])
WINDOWED = ["fc", "conv", "max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool", "batch_norm"]


def norm_arguments(name, x, data_format, **arguments):
    """The arguments of either norm for `x`, which is channels first."""
    own = {"mean": np.zeros(x.shape[1]), "var": np.ones(x.shape[1])} if "batch" in name else {"return_stats": True}
    return {"x": laid_out(x, data_format), "data_format": data_format, **own, **arguments}


@each_type
@pytest.mark.parametrize("position", range(4))
def test_max_pool_finds_nan_wherever_it_is(device, dtype, position):
    x = np.array([[1, 2], [3, 4]], dtype)
    x.flat[position] = np.nan
    y, index = device.max_pool(x, 2, return_indices=True, data_format="HW")
    assert np.isnan([y, device.max_pool(x, 2, data_format="HW")]).all()
    assert index == position


@each_type
def test_max_pool_of_minus_infinity(device, dtype):
    x = np.full((1, 1, 2, 2), -np.inf, dtype)
    assert device.max_pool(x, 2, return_indices=True) == (-np.inf, 0)
    check(device, "max_pool", x, kernel_size=2, stride=1, padding=1, return_indices=True)


@pytest.mark.parametrize("name", ["max_pool", "adaptive_max_pool", "max_pool2d_with_index"])
@drawn(25)
def test_max_pool_is_exact_on_extreme_values(device, draw, name):
    case, limits = draw.case(name), np.finfo(draw.dtype)
    tiny = limits.smallest_subnormal
    values = draw.pick(
        [-np.inf] * 9 + [limits.min],
        [-tiny, tiny, 2 * tiny, 0],
        [-0.0, 0.0, -1],
        [1, np.inf, -np.inf] * 3 + [np.nan, -np.nan],
    )
    case.arguments["x"] = draw.values.choice(np.array(values, draw.dtype), case.arguments["x"].shape)
    case.check(device)


def test_ceil_mode_drops_a_window_past_the_data(device):
    x = np.arange(42, dtype=np.float32).reshape(1, 1, 6, 7)
    np.testing.assert_array_equal(device.max_pool(x, 1, 2, ceil_mode=True), x[..., ::2, ::2], strict=True)


def test_inclusive_average_counts_padding_but_no_overhang(device):
    y = device.avg_pool(np.ones(9, np.float32), 7, 3, 3, ceil_mode=True, exclusive=False, data_format="L")
    assert_close(y, [4 / 7, 1, 6 / 7, 1 / 2])


@each_layout
@pytest.mark.parametrize("value", [2.0, 60_000.0])
def test_float16_sums_do_not_saturate(device, data_format, value):
    x = laid_out(np.full((1, 2, 256, 256), value, np.float16), data_format)
    assert (device.adaptive_avg_pool(x, 1, data_format=data_format) == value).all()
    assert (device.avg_pool(x, 64, data_format=data_format) == value).all()


@each_type
def test_relu_lets_nan_through(device, dtype):
    x, one, zero = np.array([[np.nan, -1, 1, np.inf, -np.inf]] * 4, dtype).reshape(-1, 1), np.ones(1), np.zeros(1)
    expected = [[np.nan], [0], [1], [np.inf], [0]] * 4
    unit = ndnn.ConvBN(np.ones((1, 1, 1)), scale=one, bias=zero, mean=zero, var=one)
    for y in (
        device.fc(x, one[None], activation="relu"),
        device.conv(x, one[None, None], activation="relu", data_format="LC"),
        device.batch_norm(x, zero, one, epsilon=0, activation="relu"),
        device.batch_norm_training(np.ones_like(x), zero, one, residual=x, activation="relu")[0],
        device.resnet_basic_block(x, unit, unit, epsilon=0, data_format="LC") / 2,
    ):
        np.testing.assert_array_equal(y, expected)


def assert_fill_stays_in_its_windows(device, case, where, fill, prepared):
    """The outputs that do not read `x[where]` keep the bound, taken over them alone."""
    x = case.arguments["x"]
    x[where] = np.nan
    clean = np.isfinite(case.expected())
    x[where] = fill
    y, expected = device.call(case.function(prepared), **case.arguments), case.expected()
    few = 1.0 if clean.sum() < 32 else 0.0
    assert_close(y[clean], expected[clean], magnitude=max(few, case.activation_input(clean)))
    few = abs(fill) if np.isfinite(fill) and y[~clean].size < 32 else 1.0
    assert_close(y[~clean], expected[~clean], magnitude=max(few, case.activation_input(~clean)))


def fills(dtype):
    return np.nan, np.inf, -np.inf, 1e4 if dtype is np.float16 else 1e20, -3e3


@pytest.mark.parametrize("name", WINDOWED)
@drawn(30)
def test_fill_values_stay_in_their_windows(device, draw, name):
    case = draw.case(name)
    case.arguments.pop("return_indices", None)
    x = case.arguments["x"]
    where = np.unravel_index(draw.values.integers(x.size, size=draw.pick(1, 3)), x.shape)
    assert_fill_stays_in_its_windows(device, case, where, draw.pick(*fills(draw.dtype)), draw.flag())


def wide_conv(draw):
    """A convolution large enough for algorithms that mix the pixels of a tile, and its `x` seen as channels first."""
    rank = draw.rank()
    inputs, outputs = draw.pick((32, 32), (64, 48), (19, 70))
    sizes = [draw.pick(0, 1, 2, 3) + side for side in {1: [200], 2: [18, 21], 3: [5, 8, 9]}[rank]]
    image = draw.image(draw.pick(1, 2), inputs, sizes)
    kernel, stride = draw.pick((3, 1), (3, 1), (3, 1), (3, 2), (5, 1), (7, 2)) if rank < 3 else (3, 1)
    window = {"stride": stride, "padding": draw.pick("same", 0, 2), "dilation": 1}
    case = draw.noted("conv", image | window | {"weight": draw.weight(outputs, inputs, [kernel] * rank)})
    names = (image["data_format"] or "NC").upper()
    x = image["x"] if "N" in names else image["x"][None]
    return case, np.moveaxis(x, -1, 1) if names.endswith("C") and image["data_format"] else x


@drawn(39)
def test_fill_values_stay_in_their_windows_in_wide_convolutions(device, draw):
    case, x = wide_conv(draw)
    marks = np.zeros_like(x, bool)
    corner = [draw.pick(0, size - 1, *[draw.random.randrange(size)] * 2) for size in x.shape[2:]]
    channels = draw.pick(draw.random.randrange(x.shape[1]), x.shape[1] - 1, slice(None))
    marks[(-1, channels, *(slice(start, start + draw.pick(1, 1, 6)) for start in corner))] = True
    x[marks] = np.nan
    where = np.isnan(case.arguments["x"])
    assert_fill_stays_in_its_windows(device, case, where, draw.pick(*fills(draw.dtype)), draw.pick(True, True, False))


@drawn(12)
def test_a_large_valued_channel_hides_no_outlier(device, draw):
    case, x = wide_conv(draw)
    factor = 1e3 if draw.dtype is np.float16 else 1e6
    x[:, 0] = (np.abs(x[:, 0]) + 1) * factor
    case.arguments["weight"] = case.arguments["weight"].astype(np.float64)
    case.arguments["weight"][:, 0] /= factor
    x[(0, 1, *(size // 2 for size in x.shape[2:]))] = np.nan
    assert_fill_stays_in_its_windows(device, case, np.isnan(case.arguments["x"]), factor, draw.flag())


@drawn(12)
def test_blank_regions_beside_huge_values(device, draw):
    case, x = wide_conv(draw)
    x[..., : x.shape[-1] // 2] = 0
    x[..., -draw.pick(1, 2, 3, 4) :] = np.nan
    assert_fill_stays_in_its_windows(device, case, np.isnan(case.arguments["x"]), fills(draw.dtype)[3], draw.flag())


@drawn(12)
def test_wide_convolutions_of_positive_tiny_and_huge_data(device, draw):
    case, x = wide_conv(draw)
    limits = np.finfo(draw.dtype)
    x[...] = draw.pick(np.abs(x) + 3, x * (limits.max / 64), x * min(float(limits.tiny) * 2**24, 1e-2))
    case.check(device, prepared=draw.flag(), magnitude=0.0)


@pytest.mark.parametrize(("channels", "value", "weight"), [(128, 1.31, 1.71), (256, 0.38, 0.36), (512, 1.59, 1.44)])
def test_flat_data_in_wide_convolutions(device, channels, value, weight):
    """Equal terms round the same way each time, so that errors add up."""
    x = np.full((1, channels, 14, 14), value, np.float32)
    check(device, "conv", x, weight=np.full((32, channels, 3, 3), weight), padding=1)


@each_layout
def test_one_nan_reaches_nine_outputs_of_each_channel(device, draw, data_format):
    x, weight = draw.array((16, 16, 12, 12)), draw.weight(16, 16, (3, 3))
    x[1, 5, 6, 7] = np.nan
    expected = np.zeros(x.shape, bool)
    expected[1, :, 5:8, 6:9] = True
    x, options = laid_out(x, data_format), {"padding": 1, "data_format": data_format}
    for y in (device.conv(x, weight, **options), device.call(ndnn.Conv(weight, **options), x)):
        np.testing.assert_array_equal(np.isnan(y), laid_out(expected, data_format))


@each_layout
def test_a_nan_weight_reaches_one_channel(device, draw, data_format):
    x, weight = draw.array((1, 17, 14, 14)), draw.weight(20, 17, (3, 3))
    weight[3, 2, 1, 1], weight[9, 0, 1, 1] = np.nan, np.inf
    check(device, "conv", laid_out(x, data_format), weight=weight, padding=1, data_format=data_format)


@each_layout
@pytest.mark.parametrize("fill", [np.nan, np.inf, 1e20])
def test_a_fill_value_stays_in_the_windows_of_a_block(device, draw, data_format, fill):
    x, units = draw.array((1, 32, 20, 20)), [draw.unit(32, 32, (3, 3), padding=1) for _ in "12"]
    expected, clean = reference.resnet_basic_block(x, *units), np.ones(x.shape, bool)
    x[0, 3, 9, 12], clean[..., 7:12, 10:15] = fill, False
    y = device.call(ndnn.ResNetBasicBlock(*units, data_format=data_format), laid_out(x, data_format))
    assert_close(reference.standard(y, data_format)[0][clean], expected[clean], bound=2e-5)


@each_norm
@each_layout
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_norms_of_a_large_mean(device, draw, name, data_format, dtype):
    check(device, name, **norm_arguments(name, draw.array((2, 4, 32, 32), 0.1, 1000, dtype), data_format))


@each_layout
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_stored_mean_keeps_all_its_precision(device, draw, data_format, dtype):
    x, mean = draw.array((2, 4, 8, 8), 0.1, 1000, dtype), draw.array(4, 0.01, 1000, np.float64)
    check(device, "batch_norm", laid_out(x, data_format), mean=mean, var=np.full(4, 0.01), data_format=data_format)


def test_parameters_are_not_narrowed_to_float16(device, draw):
    x, tiny, huge = draw.array((2, 3, 8), 1000, dtype=np.float16), np.full(3, 1e-7), np.full(3, 1e6)
    check(device, "affine_channel", x, scale=tiny)
    check(device, "batch_norm", x, mean=huge, var=huge * 1e3)
    check(device, "fc", np.full((2, 1), 300, np.float16), weight=np.full((1, 3), 300), bias=np.full(3, -90_001.0))


def test_weights_and_residuals_are_rounded_to_the_type_of_x(device):
    x, almost = np.ones((1, 1, 1), np.float16), np.full((1, 1, 1), 1 + 2.0**-12)
    assert device.fc(x, almost[0], [-1]) == 0
    assert device.conv(x, almost, [-2], residual=almost) == 0
    assert device.call(ndnn.Conv(almost, [-2]), x, residual=almost) == 0


@each_norm
@each_layout
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("epsilon", [1e-5, 0])
def test_a_constant_channel_gives_exactly_its_bias(device, draw, name, data_format, dtype, epsilon):
    x = np.ones((3, 5, 37, 41), dtype) * np.array([100.1, 10_000_001, 0, -1e-30, 3e38], dtype)[:, None, None]
    scale, bias = draw.array((2, 5), dtype=dtype)
    y, stats = getattr(device, name)(**norm_arguments(name, x, data_format, scale=scale, bias=bias, epsilon=epsilon))
    assert (reference.standard(y, data_format)[0] == bias[:, None, None]).all()
    assert (stats.var == 0).all()


@each_norm
@each_layout
@pytest.mark.parametrize("spread", [1e-18, 1e18, 1e30])
def test_norms_whose_squares_leave_the_range_of_float32(device, draw, name, data_format, spread):
    arguments = norm_arguments(name, draw.array((2, 3, 30, 30), spread), data_format, epsilon=0)
    assert_close(getattr(device, name)(**arguments)[0], getattr(reference, name)(**arguments)[0])


@each_norm
@each_layout
@pytest.mark.parametrize("fill", [np.nan, np.inf, 1e20, 1e4])
def test_a_fill_value_stays_in_its_channel(device, draw, name, data_format, fill):
    x = draw.array((2, 5, 30, 30))
    x[0, 2, 0, 0] = fill
    arguments = norm_arguments(name, x, data_format)
    with np.errstate(all="ignore"):
        results = [
            reference.standard(getattr(each, name)(**arguments)[0], data_format)[0] for each in (device, reference)
        ]
    for channel in range(5):
        assert_close(*(y[:, channel] for y in results))


@each_layout
@pytest.mark.parametrize(("dtype", "mean"), [(np.float16, 3), (np.float32, 1000), (np.float64, 1000)])
def test_long_sums_in_a_plane(device, draw, data_format, dtype, mean):
    side = 300 if device.is_emulated else 1030
    x = np.tile(draw.array((1, 2, side, 103), 0.1, mean, dtype), side // 50)
    check(device, "instance_norm", **norm_arguments("instance_norm", x, data_format))
    x = laid_out(x, data_format)
    check(device, "adaptive_avg_pool", x, output_size=1, data_format=data_format)
    check(device, "avg_pool", x, kernel_size=(side - 1, side), data_format=data_format)


@pytest.mark.parametrize("shape", [(2_000_003,), (700_001, 3), (1, 2_000_003), (300_007, 17)])
def test_long_sums_along_one_axis(cpu, shape):
    x, names = np.full(shape, 0.1, np.float32), "LC"[: len(shape)] if shape[0] > 1 else "CL"
    assert_close(y := cpu.adaptive_avg_pool(x, 1, data_format=names), np.full(y.shape, x.flat[0]))
    assert_close(y := cpu.avg_pool(x, max(shape) - 1, 1, data_format=names), np.full(y.shape, x.flat[0]))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (1, 20), (9, 20)])
def test_long_sums_in_products(device, dtype, rows, columns):
    depth = 3_000 if device.is_emulated else 1_000_000 // min(columns, 4)
    x, weight = np.full((rows, depth), 0.7, dtype), np.full((columns, depth), 0.01, dtype)
    expected = np.full((rows, columns), depth * float(x[0, 0]) * float(weight[0, 0]))
    for y in (
        device.fc(x, weight.T),
        device.fc(x, weight.T.copy()),
        device.call(ndnn.FC(weight.T), x),
        device.conv(x[None], weight[..., None], data_format="NLC")[0],
        device.conv(x[:, None], weight[:, None])[..., 0],
    ):
        assert_close(y, expected)


@each_norm
def test_one_element_is_normalised_like_any_other(device, draw, name):
    check(device, name, **norm_arguments(name, draw.array((1, 3, 1, 1)), "NCHW", bias=draw.array(3)))


@pytest.mark.parametrize("shape", [(131072, 1), (2, 70000)])
def test_batch_norm_of_very_many_samples_or_channels(device, draw, shape):
    for name in ("batch_norm", "batch_norm_training"):
        check(device, name, draw.array(shape, mean=1), mean=draw.array(shape[1]), var=np.ones(shape[1]))


def test_the_bounds_can_fail():
    for dtype, bound in BOUNDS.items():
        for wrong in ([1, 2 + 5 * bound], [np.nan, 2], [1]):
            with pytest.raises(AssertionError):
                assert_close(np.array(wrong, dtype), [1, 2])


@each_type
@pytest.mark.parametrize("channels", [1, 3, 40])
def test_long_moving_windows(cpu, draw, dtype, channels):
    length, window = 60_000 // channels, 20_001 // channels
    x = np.full((length, channels), 0.1, dtype)
    x[length // 2 :] = draw.array(x[length // 2 :].shape, mean=3, dtype=dtype)
    x[-2, 0], x[-1, -1] = np.inf, np.nan
    starts = [*range(0, length - window, 97), *range(length - window - 3, length - window + 1)]
    for name, reduce in [("avg_pool", np.mean), ("max_pool", np.max)]:
        y = getattr(cpu, name)(x, window, 1, data_format="LC")
        expected = [reduce(x[start : start + window].T.astype(np.float64, order="C"), 1) for start in starts]
        assert_close(y[starts], expected)
        assert_close(y[:1], expected[:1])  # flat data, alone
