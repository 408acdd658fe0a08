"""Resizing and its gradient, where generated calls would seldom go."""

import numpy as np
import pytest

import ndnn
from accuracy import FLOATS, assert_close
from cases import Case, check, drawn

LINE = {"data_format": "L"}
FILTERS = [{"mode": "cubic"}, {"mode": "cubic", "antialias": True}, {"mode": "linear", "antialias": True}]
each_filter = pytest.mark.parametrize("weighing", FILTERS, ids=["cubic", "antialiased-cubic", "antialiased-linear"])


def check_both_ways(device, draw, x, **options):
    check(device, "resize", x, **options)
    dy = draw.array(Case("resize", {"x": x, **options}).expected().shape, dtype=x.dtype)
    check(device, "grad.resize", x, dy=dy, **options)


@pytest.mark.parametrize(
    ("x", "options", "expected"),
    [
        ([0, 1, 2], {"mode": "nearest"}, [0, 1]),
        ([0, 1, 2], {"mode": "nearest_exact"}, [0, 2]),
        ([0, 3], {}, [0, 0.75, 2.25, 3]),
        ([0, 3], {"align_corners": True}, [0, 1, 2, 3]),
        ([5, 3], {"align_corners": True}, [5]),
        ([0, 32], {"mode": "cubic"}, [-3.375, 7.25, 24.75, 35.375]),
        ([0, 32, 0], {"mode": "cubic", "align_corners": True}, [0, 19, 32, 19, 0]),
        ([0, 0, 0, 70], {"antialias": True}, [0, 30]),
    ],
)
def test_known_values(device, x, options, expected):
    assert_close(device.resize(np.float32(x), len(expected), **options, **LINE), expected)


@pytest.mark.parametrize("mode", ["nearest", "nearest_exact", "linear", "cubic"])
def test_positions_are_exact(device, draw, mode):
    """In float32, these would be off by up to a hundredth."""
    check_both_ways(device, draw, draw.array(70_001), output_size=59_999, mode=mode, **LINE)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("data_format", ["CHW", "HWC"])
def test_nearest_copies_every_bit(device, draw, dtype, data_format):
    limits = np.finfo(dtype)
    values = np.array([-0.0, 0.0, np.inf, -np.inf, np.nan, limits.max, limits.smallest_subnormal, 0.1], dtype)
    x = draw.values.choice(values, (17, 9, 17))
    axes = [data_format.index(name) for name in "HW"]
    y = device.resize(x, [2 * x.shape[axis] for axis in axes], mode="nearest", data_format=data_format)
    assert y.tobytes() == x.repeat(2, axes[0]).repeat(2, axes[1]).tobytes()


@pytest.mark.parametrize("channels", [1, 3, 32])
@pytest.mark.parametrize(("size", "align_corners"), [(7, False), (63, False), (41, True), (21, False)])
def test_an_element_of_weight_zero_plays_no_part(device, draw, channels, size, align_corners):
    options = {"output_size": size, "align_corners": align_corners, "data_format": "HWC"}
    x, dy = draw.array((21, 21, channels)), draw.array((size, size, channels))
    x[1::5, 2::7], dy[1::5, 2::7] = np.nan, np.inf
    check(device, "resize", x, **options)
    check(device, "grad.resize", x, dy=dy, **options)


@each_filter
@pytest.mark.parametrize(
    ("shape", "size", "data_format"),
    [
        ((21, 21, 32), 63, "HWC"),
        ((21, 21, 3), 7, "HWC"),
        ((2, 21, 21), (63, 7), "CHW"),
        ((3, 405), 45, "CL"),
        ((21,), 63, "L"),
    ],
)
def test_a_filter_s_zeros_play_no_part(device, draw, shape, size, data_format, weighing):
    """With an odd factor, some inputs lie exactly where a cubic crosses 0."""
    options = weighing | {"output_size": size, "data_format": data_format}
    x = draw.array(shape)
    dy = draw.array(Case("resize", {"x": x, **options}).expected().shape)
    x.flat[13::97], dy.flat[13::97] = np.nan, np.nan
    check(device, "resize", x, **options)
    check(device, "grad.resize", x, dy=dy, **options)


@each_filter
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("size", "count"), [(100_003, 1), (30_000, 7), (2, 20_001)])
def test_filters_of_many_taps(device, draw, size, count, dtype, weighing):
    x = draw.array(size, mean=1, dtype=dtype)
    options = weighing | LINE | {"output_size": count}
    check(device, "resize", x, **options)
    check(device, "grad.resize", x, dy=draw.array(count, mean=3, dtype=dtype), **options)


@pytest.mark.parametrize("mode", ["linear", "cubic"])
@pytest.mark.parametrize("size", [(24, 31), (90, 200), (7, 150), (1, 1)])
def test_antialiasing_is_pillow_s(device, draw, mode, size):
    image = pytest.importorskip("PIL.Image")
    x = draw.array((67, 101), mean=1)
    expected = image.fromarray(x).resize(size[::-1], image.BILINEAR if mode == "linear" else image.BICUBIC)
    assert_close(device.resize(x, size, mode=mode, antialias=True, data_format="HW"), np.asarray(expected))


@pytest.mark.parametrize(
    ("shape", "size", "data_format"),
    [
        ((1,), 1_000_000, "L"),
        ((2, 3), 30_001, "LC"),
        ((3, 32), 1000, "LC"),
        ((5, 1, 2), (300, 210), "CHW"),
        ((2, 1, 40), (70, 90, 3), "DHW"),
    ],
)
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_long_sums_keep_the_bound(device, shape, size, data_format, mode):
    x, options = np.zeros(shape, np.float32), {"output_size": size, "mode": mode, "data_format": data_format}
    dy = np.full(Case("resize", {"x": x, **options}).expected().shape, 0.1, np.float32)
    check(device, "grad.resize", x, dy=dy, **options)


@pytest.mark.parametrize(
    ("shape", "size", "data_format"),
    [
        ((50_000,), 100_000, "L"),
        ((3, 30_000), 45_000, "CL"),
        ((700, 7, 7), (14, 14), "CHW"),
        ((300, 3, 5, 3), (4, 2), "NHWC"),
        ((40, 1400, 3), (80, 2800), "HWC"),
        ((450, 350, 3), (112, 112), "HWC"),
        ((5, 4, 3000), (10, 8), "HWC"),
        ((2, 300_000), (5, 5), "HW"),
        ((20, 20, 50, 2), (30, 20, 100), "DHWC"),
    ],
)
def test_arrays_of_many_boxes(cpu, draw, shape, size, data_format):
    for options in [{"mode": "nearest_exact"}, {}, {"align_corners": True}, *FILTERS]:
        check_both_ways(cpu, draw, draw.array(shape), output_size=size, data_format=data_format, **options)


@pytest.mark.parametrize(
    ("shape", "options", "error", "message"),
    [
        ((1, 1, 2, 2), {"mode": "bilinear"}, ValueError, "mode is 'bilinear'; expected .*'linear'"),
        ((1, 1, 2, 2), {"mode": "nearest", "align_corners": True}, ValueError, "align_corners is True"),
        ((1, 1, 2, 2), {"mode": "nearest_exact", "antialias": True}, ValueError, "antialias is True and mode"),
        ((1, 1, 2, 2), {"antialias": True, "align_corners": True}, ValueError, "antialias and align_corners"),
        ((1, 1, 2, 2), {"output_size": 0}, ValueError, "output_size has 0"),
        ((1, 1, 2, 2), {"output_size": 2.0}, TypeError, "output_size is 2.0"),
        ((1, 1, 2, 2), {"output_size": (1, 2, 3)}, ValueError, "output_size is"),
        ((1, 1, 0, 2), {}, ValueError, "x has shape .* at least one element"),
        ((2, 2, 3), {}, ValueError, "data_format is None"),
        ((0, 2**31), {"output_size": 2**30, "data_format": "NL"}, ValueError, r"output_size .* 2\*\*60"),
    ],
)
def test_a_wrong_argument_is_named(shape, options, error, message):
    with pytest.raises(error, match=message):
        ndnn.resize(np.zeros(shape), **{"output_size": 4} | options)


@pytest.mark.peers
@drawn(40, elements=5000)
def test_resize_agrees_with_pytorch(device, draw):
    """PyTorch finds the nearest element in float32, so the new sizes are powers of two, which that holds exactly."""
    torch = pytest.importorskip("torch")
    rank, mode = draw.rank(), draw.pick("nearest", "nearest_exact", "linear")
    x = draw.array((2, 3, *draw.lengths(rank, 800)), dtype=np.float64)
    size = [draw.pick(1, 2, 4, 16) if mode != "linear" else draw.random.randint(1, 20) for _ in range(rank)]
    corners = mode == "linear" and draw.flag()
    theirs = {"mode": mode.replace("_", "-")}
    if mode == "linear":
        theirs = {"mode": ("linear", "bilinear", "trilinear")[rank - 1], "align_corners": corners}
    tensor = torch.tensor(x, requires_grad=True)
    y = torch.nn.functional.interpolate(tensor, size, **theirs)
    dy = draw.array(y.shape, dtype=np.float64)
    y.backward(torch.tensor(dy))
    options = {"mode": mode, "align_corners": corners, "data_format": "NC" + ("L", "HW", "DHW")[rank - 1]}
    assert_close(device.resize(x, size, **options), y.detach().numpy())
    assert_close(device.call(ndnn.grad.resize, dy, x, size, **options), tensor.grad.numpy())


@pytest.mark.peers
@drawn(60, elements=5000)
def test_filters_agree_with_pytorch(device, draw):
    torch = pytest.importorskip("torch")
    options = draw.pick(*FILTERS, {"mode": "cubic", "align_corners": True})
    x = draw.array((2, 3, *draw.lengths(2, 800)), dtype=np.float64)
    size = [draw.random.randint(2, 40) for _ in range(2)]
    tensor = torch.tensor(x, requires_grad=True)
    y = torch.nn.functional.interpolate(tensor, size, **options | {"mode": "bi" + options["mode"]})
    dy = draw.array(y.shape, dtype=np.float64)
    y.backward(torch.tensor(dy))
    assert_close(device.resize(x, size, **options), y.detach().numpy())
    assert_close(device.call(ndnn.grad.resize, dy, x, size, **options), tensor.grad.numpy())
